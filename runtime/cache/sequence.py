"""The cache manager's record of a sequence."""

from collections.abc import Sequence
from typing import NamedTuple

from quantkit.models.ops import BLOCK_TOKENS, BlockTable
from quantkit.runtime.cache.block_pool import block_hash


class CachedSequence:
    """A sequence's tokens and its place in the cache. Only the manager changes its blocks."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.tokens = list(prompt)
        self.computed = 0  # leading tokens that need not run again
        self.tables: list[BlockTable] = []  # for each group of layers, while it runs
        self.slots: list[BlockTable] = []  # the same in the swap pool, while it is swapped out
        self.committed = 0  # leading blocks that have joined the prefix cache
        # Where other requests are likely to part from it, in blocks: where it parted from the
        # cached prefixes, and at the end of its prompt. The windows before these are spared.
        self.forks: tuple[int, ...] = ()
        self.spared: list[tuple[int, int]] = []  # each as its group, and its index in the sequence
        # Its recurrent states, by the tokens that each has taken in. Between steps there is one.
        self.states: dict[int, int] = {}
        self.next_state: int | None = None  # for its first chunk, if that starts from a snapshot
        self.swapped_state: int | None = None
        self.snapshots: set[int] = set()  # the lengths, in blocks, at which it keeps one
        self.rolling = 0  # the length of a further one, which moves on as it decodes
        self.adapter: int | None = None  # as in its chunks
        self.salt = b""  # it shares blocks only with those that have the same
        self._hashes: list[bytes] = []

    @property
    def blocks(self) -> list[int]:
        """Those of the first group."""
        return self.tables[0].blocks

    def hash(self, block: int) -> bytes:
        hashes = self._hashes
        while len(hashes) <= block:
            tokens = self.tokens[len(hashes) * BLOCK_TOKENS : (len(hashes) + 1) * BLOCK_TOKENS]
            hashes.append(block_hash(hashes[-1] if hashes else self.salt, tokens))
        return hashes[block]


class Swap(NamedTuple):
    out: bool  # from the block to the slot, or back
    block: int
    slot: int

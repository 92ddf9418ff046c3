"""The cache manager: all that the scheduler knows of what is kept for a sequence. No tensors.

The scheduler asks in tokens, and the manager answers how many of them the cache holds. Here that
is paged KV for every token. Only full blocks are shared, and nobody writes to a full block, so
nothing is copied on write.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from quantkit.models.ops import BLOCK_TOKENS, Chunk, blocks_for
from quantkit.runtime.cache.block_pool import BlockPool, block_hash


class CachedSequence:
    """A sequence's tokens and its place in the cache. Only the manager changes its blocks."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.tokens = list(prompt)
        self.computed = 0  # leading tokens that need not run again
        self.blocks: list[int] = []  # its block table
        self.slots: list[int] = []  # in the swap pool, while it is swapped out
        self.committed = 0  # leading blocks that are in the prefix cache
        self._hashes: list[bytes] = []

    def hash(self, block: int) -> bytes:
        hashes = self._hashes
        while len(hashes) <= block:
            tokens = self.tokens[len(hashes) * BLOCK_TOKENS : (len(hashes) + 1) * BLOCK_TOKENS]
            hashes.append(block_hash(hashes[-1] if hashes else b"", tokens))
        return hashes[block]


class Swap(NamedTuple):
    out: bool  # from the block to the slot, or back
    block: int
    slot: int


class PrefixMatch(NamedTuple):
    blocks: Sequence[int] = ()
    pending: bool = False  # a running sequence is about to make the match longer


class CacheManager:
    def __init__(self, blocks: int, swap_slots: int, idle_limit: int | None = None) -> None:
        self.pool, self.swap = BlockPool(blocks, idle_limit), BlockPool(swap_slots)

    def match(
        self, sequence: CachedSequence, limit: int, running: Iterable[CachedSequence]
    ) -> PrefixMatch:
        """The longest cached prefix of its first `limit` tokens. Nothing is held until `admit`."""
        blocks = self.pool.lookup(map(sequence.hash, range(limit // BLOCK_TOKENS)))
        missing, end = len(blocks), (len(blocks) + 1) * BLOCK_TOKENS
        pending = end <= limit and any(
            other.computed < end <= len(other.tokens)
            and other.hash(missing) == sequence.hash(missing)
            for other in running
        )
        return PrefixMatch(blocks, pending)

    def fits(
        self, sequence: CachedSequence, match: PrefixMatch, evicting: Iterable[CachedSequence] = ()
    ) -> bool:
        """Whether its known tokens fit. With `evicting`, whether they might once those are gone."""
        in_use = sum(self.pool.references(block) > 0 for block in match.blocks)
        room = self.pool.free + sum(len(other.blocks) for other in evicting)
        return blocks_for(len(sequence.tokens)) - in_use <= room

    def admit(self, sequence: CachedSequence, match: PrefixMatch) -> list[Swap]:
        """Give a sequence that fits its matched prefix, and swap in whatever it had beyond that."""
        for block in match.blocks:
            self.pool.add_reference(block)
        matched = len(match.blocks)
        swaps = [Swap(False, self.pool.allocate(), slot) for slot in sequence.slots[matched:]]
        self.swap.release(sequence.slots)
        sequence.blocks, sequence.slots = [*match.blocks, *(swap.block for swap in swaps)], []
        sequence.committed = matched
        sequence.computed = max(sequence.computed, matched * BLOCK_TOKENS)
        return swaps

    def allocate(
        self, sequence: CachedSequence, tokens: Sequence[int], start: int, outputs: int
    ) -> Chunk | None:
        """The chunk that writes `tokens` from position `start`, or None if there is no room."""
        blocks, stop = sequence.blocks, start + len(tokens)
        if stop > len(blocks) * BLOCK_TOKENS:
            missing = blocks_for(stop) - len(blocks)
            if missing > self.pool.free:
                return None
            blocks += [self.pool.allocate() for _ in range(missing)]
        return Chunk(tokens, start, blocks, outputs)

    def roll_back(self, sequence: CachedSequence, length: int) -> None:
        """Discard what was computed past `length` tokens, such as rejected draft tokens."""
        self.pool.release(sequence.blocks[blocks_for(length) :])
        del sequence.blocks[blocks_for(length) :]
        sequence.computed = length

    def commit(self, sequences: Iterable[CachedSequence]) -> None:
        """Their computed tokens are final, so the blocks that they fill join the prefix cache."""
        for sequence in sequences:
            while (i := sequence.committed) < sequence.computed // BLOCK_TOKENS:
                sequence.blocks[i] = self.pool.cache(sequence.blocks[i], sequence.hash(i))
                sequence.committed += 1

    def swap_out(self, sequence: CachedSequence) -> list[Swap] | None:
        """Move it to the swap pool. None, with nothing changed, if that has no room."""
        if len(sequence.blocks) > self.swap.free:
            return None
        swaps = [Swap(True, block, self.swap.allocate()) for block in sequence.blocks]
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.slots = [], [swap.slot for swap in swaps]
        return swaps

    def free(self, sequence: CachedSequence) -> None:
        self.pool.release(sequence.blocks)
        self.swap.release(sequence.slots)
        sequence.blocks, sequence.slots, sequence.computed = [], [], 0

    def is_resident(self, sequence: CachedSequence) -> bool:
        return bool(sequence.blocks)

    def is_swapped(self, sequence: CachedSequence) -> bool:
        return bool(sequence.slots)

    def usage(self, lengths: Iterable[int]) -> tuple[int, int]:
        """The token slots in use, and those that running sequences of `lengths` leave empty."""
        return self.pool.held * BLOCK_TOKENS, sum([-length % BLOCK_TOKENS for length in lengths])

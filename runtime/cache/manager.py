"""The cache manager: all that the scheduler knows of what is kept for a sequence. No tensors.

The scheduler asks in tokens, and the manager answers how many of them the cache holds. Here that
is paged KV, with a block table for each group of layers. Only full blocks are shared, and nobody
writes to a full block, so nothing is copied on write.

A group with a window frees its blocks as committed tokens leave them behind, so no rollback needs
one again. They stay in the prefix cache, where a hit takes only the prefix's last window of them.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.kernels.layer_groups import ONE_GROUP, LayerGroups, first_block
from quantkit.models.ops import BLOCK_TOKENS, BlockTable, Chunk, blocks_for
from quantkit.runtime.cache.block_pool import BlockPool, block_hash

_FORK_SLACK = 256  # tokens before a fork, such as a prompt's last message, that may differ too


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
        self._hashes: list[bytes] = []

    @property
    def blocks(self) -> list[int]:
        """Those of the first group."""
        return self.tables[0].blocks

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
    length: int = 0  # in blocks
    tables: Sequence[BlockTable] = ()  # the blocks of it that the sequence needs, for each group
    common: int = 0  # the length that it would have, had no window lost a block
    pending: bool = False  # a running sequence is about to make the match longer


def _listed(tables: Iterable[BlockTable]) -> list[int]:
    return [block for table in tables for block in table.blocks]


class CacheManager:
    def __init__(
        self,
        blocks: int,
        swap_slots: int,
        idle_limit: int | None = None,
        groups: LayerGroups = ONE_GROUP,
        step_tokens: int = MAX_STEP_TOKENS,
    ) -> None:
        """No chunk may be longer than `step_tokens`."""
        self.pool, self.swap = BlockPool(blocks, idle_limit), BlockPool(swap_slots)
        self.groups, self._step_tokens = groups, step_tokens
        self._windowed = [(group, window) for group, window in enumerate(groups.windows) if window]

    def match(
        self, sequence: CachedSequence, limit: int, running: Iterable[CachedSequence]
    ) -> PrefixMatch:
        """The longest cached prefix of its first `limit` tokens. Nothing is held until `admit`."""
        common = self._common_blocks(sequence, limit // BLOCK_TOKENS)
        length = self._with_whole_windows(sequence, common)
        edge = max(length, sequence.computed // BLOCK_TOKENS) * BLOCK_TOKENS
        firsts = enumerate(first_block(window, edge) for window in self.groups.windows)
        tables = [BlockTable(i, self._lookup(sequence, group, i, length)) for group, i in firsts]
        end = (length + 1) * BLOCK_TOKENS
        pending = end <= limit and any(
            other.computed < end <= len(other.tokens)
            and other.hash(length) == sequence.hash(length)
            for other in running
        )
        return PrefixMatch(length, tables, common, pending)

    def fits(
        self, sequence: CachedSequence, match: PrefixMatch, evicting: Iterable[CachedSequence] = ()
    ) -> bool:
        """Whether its known tokens fit. With `evicting`, whether they might once those are gone."""
        start = max(sequence.computed, match.length * BLOCK_TOKENS)
        needed = self.groups.peak_blocks(len(sequence.tokens), self._step_tokens, start)
        in_use = sum(self.pool.references(block) > 0 for block in _listed(match.tables))
        freed = sum(len(table.blocks) for other in evicting for table in other.tables)
        return needed - in_use <= self.pool.free + freed

    def admit(self, sequence: CachedSequence, match: PrefixMatch) -> list[Swap]:
        """Give a sequence that fits its matched prefix, and swap in whatever it had beyond that."""
        for block in _listed(match.tables):
            self.pool.add_reference(block)
        swaps = []
        for table, slots in zip(match.tables, sequence.slots, strict=False):
            for slot in slots.blocks[table.stop - slots.first :]:
                table.blocks.append(block := self.pool.allocate())
                swaps.append(Swap(False, block, slot))
        self.swap.release(_listed(sequence.slots))
        sequence.tables, sequence.slots = list(match.tables), []
        sequence.committed = match.length
        sequence.computed = max(sequence.computed, match.length * BLOCK_TOKENS)
        sequence.forks = sequence.forks or (match.common, len(sequence.tokens) // BLOCK_TOKENS)
        return swaps

    def allocate(
        self, sequence: CachedSequence, tokens: Sequence[int], start: int, outputs: int
    ) -> Chunk | None:
        """The chunk that writes `tokens` from position `start`, or None if there is no room."""
        tables = sequence.tables
        if (missing := blocks_for(start + len(tokens)) - tables[0].stop) > 0:
            if missing * len(tables) > self.pool.free:
                return None
            for table in tables:
                table.blocks += [self.pool.allocate() for _ in range(missing)]
        return Chunk(tokens, start, (), outputs, tables)

    def roll_back(self, sequence: CachedSequence, length: int) -> None:
        """Discard what was computed past `length` tokens, such as rejected draft tokens."""
        for table in sequence.tables:
            kept = blocks_for(length) - table.first
            self.pool.release(table.blocks[kept:])
            del table.blocks[kept:]
        sequence.computed = length

    def commit(self, sequences: Iterable[CachedSequence]) -> None:
        """Their computed tokens are final: full blocks join the prefix cache, and windows move."""
        for sequence in sequences:
            while (i := sequence.committed) < sequence.computed // BLOCK_TOKENS:
                for group, table in enumerate(sequence.tables):
                    if (at := i - table.first) >= 0:  # one that was swapped in may lack the oldest
                        key = group, sequence.hash(i)
                        table.blocks[at] = self.pool.cache(table.blocks[at], key)
                sequence.committed += 1
                self._slide(sequence)

    def swap_out(self, sequence: CachedSequence) -> list[Swap] | None:
        """Move it to the swap pool. None, with nothing changed, if that has no room."""
        blocks = _listed(sequence.tables)
        if len(blocks) > self.swap.free:
            return None
        sequence.slots = [
            BlockTable(table.first, [self.swap.allocate() for _ in table.blocks])
            for table in sequence.tables
        ]
        self._release(sequence)
        return [Swap(True, *pair) for pair in zip(blocks, _listed(sequence.slots), strict=True)]

    def free(self, sequence: CachedSequence) -> None:
        self._release(sequence)
        self.swap.release(_listed(sequence.slots))
        sequence.slots, sequence.computed = [], 0

    def is_resident(self, sequence: CachedSequence) -> bool:
        return bool(sequence.tables)

    def is_swapped(self, sequence: CachedSequence) -> bool:
        return any(table.blocks for table in sequence.slots)

    def usage(self, lengths: Iterable[int]) -> tuple[int, int]:
        """The token slots in use, and those that running sequences of `lengths` leave empty."""
        empty = sum([-length % BLOCK_TOKENS for length in lengths])
        return self.pool.held * BLOCK_TOKENS, empty * len(self.groups)

    def _lookup(self, sequence: CachedSequence, group: int, first: int, stop: int) -> list[int]:
        return self.pool.lookup((group, sequence.hash(i)) for i in range(first, stop))

    def _common_blocks(self, sequence: CachedSequence, length: int) -> int:
        """How many of its first `length` blocks the cache shows that an earlier sequence had."""
        for group, window in enumerate(self.groups.windows):
            if not window:
                length = len(self._lookup(sequence, group, 0, length))
        while length and (0, sequence.hash(length - 1)) not in self.pool:  # if all have a window
            length -= 1
        return length

    def _with_whole_windows(self, sequence: CachedSequence, length: int) -> int:
        """The longest prefix, of up to `length` blocks, whose last window is cached in full."""
        for i in reversed(range(length)):
            end = length * BLOCK_TOKENS
            seeing = [group for group, window in self._windowed if i >= first_block(window, end)]
            if not seeing:
                break
            if any((group, sequence.hash(i)) not in self.pool for group in seeing):
                length = i
        return length

    def _slide(self, sequence: CachedSequence) -> None:
        """Free the blocks that no token after the committed ones sees."""
        for group, window in self._windowed:
            table = sequence.tables[group]
            while (i := table.first) < first_block(window, sequence.committed * BLOCK_TOKENS):
                block, table.first = table.blocks.pop(0), i + 1
                if any(
                    first_block(window, fork * BLOCK_TOKENS - _FORK_SLACK) <= i < fork
                    for fork in sequence.forks
                ):
                    self.pool.spare((group, sequence.hash(i)))
                    sequence.spared.append((group, i))
                self.pool.release([block])

    def _release(self, sequence: CachedSequence) -> None:
        """All groups go together by position, with the spared, so that the end is evicted first."""
        blocks = [
            each for table in sequence.tables for each in enumerate(table.blocks, table.first)
        ]
        for group, i in sequence.spared:
            self.pool.stop_sparing((group, sequence.hash(i)))
            for block in self._lookup(sequence, group, i, i + 1):
                self.pool.add_reference(block)
                blocks.append((i, block))
        self.pool.release([block for _, block in sorted(blocks)])
        sequence.tables, sequence.spared = [], []

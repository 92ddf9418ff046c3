"""The cache manager: all that the scheduler knows of what is kept for a sequence. No tensors.

The scheduler asks in tokens, and the manager answers how many of them the cache holds. Here that
is paged KV, with a block table for each group of layers. Only full blocks are shared, and nobody
writes to a full block, so nothing is copied on write.

A group with a window frees its blocks as committed tokens leave them behind, so no rollback needs
one again. They stay in the prefix cache, where a hit takes only the prefix's last window of them.

A model with recurrent layers also has `States`, in blocks of the same pool.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.kernels.layer_groups import ONE_GROUP, LayerGroups, first_block
from quantkit.models.ops import BLOCK_TOKENS, BlockTable, Chunk, blocks_for
from quantkit.runtime.cache.block_pool import BlockPool
from quantkit.runtime.cache.sequence import CachedSequence, Swap
from quantkit.runtime.cache.states import States

_FORK_SLACK = 256  # tokens before a fork, such as a prompt's last message, that may differ too


class PrefixMatch(NamedTuple):
    length: int = 0  # in blocks
    tables: Sequence[BlockTable] = ()  # the blocks of it that the sequence needs, for each group
    common: int = 0  # the length that it would have, were no window or snapshot missing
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
        state_blocks: int = 0,
    ) -> None:
        """No chunk may be longer than `step_tokens`."""
        self.pool = BlockPool(blocks, idle_limit, state_blocks)
        self.swap = BlockPool(swap_slots, state_blocks=state_blocks)
        self._states = States(self.pool, self.swap) if state_blocks else None
        self.groups, self._step_tokens = groups, step_tokens
        self._windowed = [(group, window) for group, window in enumerate(groups.windows) if window]

    def match(
        self, sequence: CachedSequence, limit: int, running: Iterable[CachedSequence]
    ) -> PrefixMatch:
        """The longest cached prefix of its first `limit` tokens. Nothing is held until `admit`."""
        common = self._common_blocks(sequence, limit // BLOCK_TOKENS)
        length = self._with_whole_windows(sequence, common)
        while self._states and (shorter := self._states.resumable(sequence, length)) < length:
            length = self._with_whole_windows(sequence, shorter)
        edge = max(length, sequence.computed // BLOCK_TOKENS) * BLOCK_TOKENS
        firsts = enumerate(first_block(window, edge) for window in self.groups.windows)
        tables = [BlockTable(i, self._lookup(sequence, group, i, length)) for group, i in firsts]
        return PrefixMatch(length, tables, common, self._pending(sequence, length, limit, running))

    def anticipate(
        self, sequence: CachedSequence, limit: int, running: Iterable[CachedSequence]
    ) -> None:
        """For one whose turn is yet to come: keep what it will need of the prompts that run now."""
        if self._states:
            self._pending(sequence, 0, limit, running)

    def fits(
        self, sequence: CachedSequence, match: PrefixMatch, evicting: Iterable[CachedSequence] = ()
    ) -> bool:
        """Whether its known tokens fit. With `evicting`, whether they might once those are gone."""
        freed = sum(self._held_by(other) for other in evicting)
        return self._needed(sequence, match) <= self.pool.free + freed

    def admit(
        self, sequence: CachedSequence, match: PrefixMatch, behind: Iterable[CachedSequence] = ()
    ) -> list[Swap]:
        """Give a sequence that fits its matched prefix, and swap in whatever it had beyond that.

        The running sequences `behind` it have yet to take their blocks for this step.
        """
        left = self.pool.free - self._needed(sequence, match)
        for block in _listed(match.tables):
            self.pool.add_reference(block)
        swaps = []
        if self._states:
            left -= sum(map(self._missing, behind))
            swaps = self._states.admit(sequence, match.length, left >= self.pool.state_blocks)
            if not sequence.forks:
                self._states.expect_forks(sequence, match.common)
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
        return Chunk(tokens, start, (), outputs, tables, adapter=sequence.adapter)

    def add_states(self, sequences: Sequence[CachedSequence], chunks: list[Chunk]) -> list[Chunk]:
        """Complete the chunks of a step. This comes last, so that snapshots preempt nobody."""
        if not self._states:
            return chunks
        return [self._states.place(*pair) for pair in zip(sequences, chunks, strict=True)]

    @property
    def draft_room(self) -> int:
        """The most draft tokens whose states there is room for."""
        if not self._states:
            return self._step_tokens
        room = self.pool.free - self.pool.spared - len(self.groups)  # a token may begin a block too
        return max(room, 0) // self.pool.state_blocks

    def extend(self, sequence: CachedSequence, chunk: Chunk, draft_token: int) -> Chunk | None:
        """The chunk with a token that may be rolled back, or None if there is no room."""
        if not self.draft_room:
            return None
        tokens = [*chunk.tokens, draft_token]
        longer = self.allocate(sequence, tokens, chunk.start, chunk.outputs + 1)
        if longer and self._states:
            state = self._states.add_draft(sequence, chunk.state, chunk.start + len(tokens))
            return replace(longer, state=state)
        return longer

    def roll_back(self, sequence: CachedSequence, length: int) -> None:
        """Discard what was computed past `length` tokens, such as rejected draft tokens."""
        for table in sequence.tables:
            kept = blocks_for(length) - table.first
            self.pool.release(table.blocks[kept:])
            del table.blocks[kept:]
        if self._states:
            self._states.roll_back(sequence, length)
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
            if self._states and len(sequence.states) > 1:
                self._states.retire(sequence, sequence.computed)

    def swap_out(self, sequence: CachedSequence) -> list[Swap] | None:
        """Move it to the swap pool. None, with nothing changed, if that has no room."""
        blocks = _listed(sequence.tables)
        if len(blocks) + self.swap.state_blocks > self.swap.free:
            return None
        sequence.slots = [
            BlockTable(table.first, [self.swap.allocate() for _ in table.blocks])
            for table in sequence.tables
        ]
        swaps = [Swap(True, *pair) for pair in zip(blocks, _listed(sequence.slots), strict=True)]
        if self._states:
            swaps += self._states.swap_out(sequence)
        self._release(sequence)
        return swaps

    def free(self, sequence: CachedSequence) -> None:
        self._release(sequence)
        self.swap.release(_listed(sequence.slots))
        if self._states:
            self._states.free_slot(sequence)
        sequence.slots, sequence.computed = [], 0

    def is_resident(self, sequence: CachedSequence) -> bool:
        return bool(sequence.tables)

    def is_swapped(self, sequence: CachedSequence) -> bool:
        return sequence.swapped_state is not None or any(each.blocks for each in sequence.slots)

    def usage(self, lengths: Iterable[int]) -> tuple[int, int]:
        """The token slots in use, and those that running sequences of `lengths` leave empty."""
        empty = sum([-length % BLOCK_TOKENS for length in lengths])
        blocks = self.pool.held - self.pool.held_states * self.pool.state_blocks
        return blocks * BLOCK_TOKENS, empty * len(self.groups)

    def _needed(self, sequence: CachedSequence, match: PrefixMatch) -> int:
        """The free blocks that it takes to compute its known tokens."""
        start = max(sequence.computed, match.length * BLOCK_TOKENS)
        peak = self.groups.peak_blocks(len(sequence.tokens), self._step_tokens, start)
        in_use = sum(self.pool.references(block) > 0 for block in _listed(match.tables))
        return peak - in_use + self.pool.state_blocks

    def _missing(self, sequence: CachedSequence) -> int:
        """The most blocks that a running sequence takes for its next chunk."""
        stop = blocks_for(min(len(sequence.tokens), sequence.computed + self._step_tokens))
        return max(stop - sequence.tables[0].stop, 0) * len(self.groups)

    def _held_by(self, sequence: CachedSequence) -> int:
        return sum(len(table.blocks) for table in sequence.tables) + self.pool.state_blocks

    def _pending(
        self, sequence: CachedSequence, length: int, limit: int, running: Iterable[CachedSequence]
    ) -> bool:
        if self._states:
            return self._states.ask_for_snapshot(sequence, length, limit // BLOCK_TOKENS, running)
        end = (length + 1) * BLOCK_TOKENS
        return end <= limit and any(
            other.computed < end <= len(other.tokens)
            and other.hash(length) == sequence.hash(length)
            for other in running
        )

    def _lookup(self, sequence: CachedSequence, group: int, first: int, stop: int) -> list[int]:
        return self.pool.lookup((group, sequence.hash(i)) for i in range(first, stop))

    def _common_blocks(self, sequence: CachedSequence, length: int) -> int:
        """How many of its first `length` blocks the cache shows that an earlier sequence had."""
        for group, window in enumerate(self.groups.windows):
            if not window:
                length = len(self._lookup(sequence, group, 0, length))
        while length and (0, sequence.hash(length - 1)) not in self.pool:  # if all have a window
            if self._states and self._states.is_cached(sequence, length):
                break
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
        if self._states:
            self._states.release(sequence)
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

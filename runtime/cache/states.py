"""The recurrent states of running sequences, and their snapshots in the prefix cache. No tensors.

A state cannot be cut short. So a prefix hits only where a snapshot of it was kept, and each draft
token saves a state to roll back to. A running sequence is sure of one state, which its chunks save
over. All others take what room is left once a step is planned, and none is held between steps.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterable
from dataclasses import replace

from quantkit.models.ops import BLOCK_TOKENS, Chunk, StateBlocks, blocks_for
from quantkit.runtime.cache.block_pool import BlockPool
from quantkit.runtime.cache.sequence import CachedSequence, Swap

_GROUP = -1  # in a snapshot's key, which is otherwise that of the last block before it
_PROMPT_TAIL = 8  # tokens that a chat's next turn may lack, such as those that open the reasoning
_INTERVAL = 128  # the fewest blocks between the snapshots along a long sequence


def _key(sequence: CachedSequence, length: int) -> Hashable:
    return _GROUP, sequence.hash(length - 1)


def _shared_blocks(one: CachedSequence, other: CachedSequence, least: int, most: int) -> int:
    """How many of their first `most` blocks are the same, or 0 if fewer than `least`."""
    most = min(most, len(other.tokens) // BLOCK_TOKENS)
    if most < least or one.hash(least - 1) != other.hash(least - 1):
        return 0
    return bisect_left(range(most), True, least, key=lambda i: one.hash(i) != other.hash(i))


class States:
    """A `length` counts blocks, and a `position` tokens."""

    def __init__(self, pool: BlockPool, swap: BlockPool) -> None:
        self._pool, self._swap = pool, swap
        self._interval = max(_INTERVAL, pool.state_blocks)  # so they take no more than the KV

    def is_cached(self, sequence: CachedSequence, length: int) -> bool:
        return _key(sequence, length) in self._pool

    def resumable(self, sequence: CachedSequence, length: int) -> int:
        """The longest prefix, up to `length`, that a snapshot or its swapped state goes on from."""
        while length * BLOCK_TOKENS > sequence.computed and not self.is_cached(sequence, length):
            length -= 1
        return length

    def ask_for_snapshot(
        self, sequence: CachedSequence, length: int, most: int, running: Iterable[CachedSequence]
    ) -> bool:
        """Have a running sequence keep one where the two part, if that is still to come."""
        least = max(length, sequence.computed // BLOCK_TOKENS) + 1
        shared = {
            other: _shared_blocks(sequence, other, max(least, blocks_for(other.computed)), most)
            for other in running
        }
        if not any(shared.values()):
            return False
        closest = max(shared, key=shared.__getitem__)
        closest.snapshots.add(shared[closest])
        return True

    def expect_forks(self, sequence: CachedSequence, common: int) -> None:
        """Of a new sequence: where it parts from the cache, and a repeat or next turn will."""
        ends = (len(sequence.tokens) - back for back in (1, _PROMPT_TAIL))
        sequence.snapshots |= {common, *(end // BLOCK_TOKENS for end in ends)}

    def admit(self, sequence: CachedSequence, length: int, room_to_copy: bool) -> list[Swap]:
        """Give it a state. Without room for both, it takes over the snapshot that it hit."""
        pool, slot, swaps = self._pool, sequence.swapped_state, []
        if (position := length * BLOCK_TOKENS) > sequence.computed:
            (snapshot,) = pool.lookup([_key(sequence, length)])
            pool.add_reference(snapshot)
            if room_to_copy or pool.references(snapshot) > 1:
                sequence.next_state = pool.allocate_state()
            else:
                pool.uncache(snapshot)
            sequence.states = {position: snapshot}
            sequence.snapshots.add(length)
        else:
            sequence.states = {sequence.computed: (state := pool.allocate_state())}
            if slot is not None:
                swaps = self._swaps(False, state, slot)
        self.free_slot(sequence)
        return swaps

    def place(self, sequence: CachedSequence, chunk: Chunk) -> Chunk:
        """The chunk, with the state that it starts from and those that it saves."""
        pool, states = self._pool, sequence.states
        start, stop = chunk.start, chunk.start + len(chunk.tokens)
        source, own, sequence.next_state = states[start], sequence.next_state, None
        saved = {}
        for length in range(blocks_for(start) or 1, blocks_for(stop)):
            if (state := self._allocate_snapshot(sequence, length)) is None:
                continue
            if length * BLOCK_TOKENS == start:  # the source is left as the snapshot, with no copy
                own = state
            else:
                saved[length * BLOCK_TOKENS] = state
        saved[stop] = states.pop(start) if own is None else own
        states |= saved
        saves = {position: pool.blocks_of(state) for position, state in saved.items()}
        return replace(chunk, state=StateBlocks(pool.blocks_of(source), saves))

    def add_draft(self, sequence: CachedSequence, before: StateBlocks, stop: int) -> StateBlocks:
        sequence.states[stop] = state = self._pool.allocate_state()
        return StateBlocks(before.source, {**before.saves, stop: self._pool.blocks_of(state)})

    def roll_back(self, sequence: CachedSequence, position: int) -> None:
        states = sequence.states
        self._pool.release([states.pop(each) for each in [*states] if each > position])

    def retire(self, sequence: CachedSequence, before: int) -> None:
        """Release its states before a position. Those at the end of a block become snapshots."""
        for position in sorted(each for each in sequence.states if each < before):
            state, (length, rest) = sequence.states.pop(position), divmod(position, BLOCK_TOKENS)
            if length and not rest:
                state = self._cache(sequence, length, state)
            self._pool.release([state])

    def swap_out(self, sequence: CachedSequence) -> list[Swap]:
        if not sequence.computed:
            return []
        sequence.swapped_state = slot = self._swap.allocate_state()
        return self._swaps(True, sequence.states[sequence.computed], slot)

    def release(self, sequence: CachedSequence) -> None:
        self.roll_back(sequence, sequence.computed)
        self.retire(sequence, sequence.computed + 1)
        if sequence.next_state is not None:
            self._pool.release([sequence.next_state])
        sequence.next_state, sequence.rolling = None, 0

    def free_slot(self, sequence: CachedSequence) -> None:
        if sequence.swapped_state is not None:
            self._swap.release([sequence.swapped_state])
        sequence.swapped_state = None

    def _swaps(self, out: bool, state: int, slot: int) -> list[Swap]:
        pairs = zip(self._pool.blocks_of(state), self._swap.blocks_of(slot), strict=True)
        return [Swap(out, *pair) for pair in pairs]

    def _stays(self, sequence: CachedSequence, length: int) -> bool:
        return length in sequence.snapshots or length % self._interval == 0

    def _allocate_snapshot(self, sequence: CachedSequence, length: int) -> int | None:
        """None if no new one is wanted there, or if there is no room."""
        pool, stays = self._pool, self._stays(sequence, length)
        last = length == (len(sequence.tokens) - 1) // BLOCK_TOKENS
        if not (stays or last) or self.is_cached(sequence, length):
            return None
        if not stays:
            self._drop_rolling(sequence)
        # A rolling one is soon outdated, so it evicts nothing that a running sequence spares.
        room = pool.free if stays else pool.free - pool.spared
        return pool.allocate_state() if room >= pool.state_blocks else None

    def _cache(self, sequence: CachedSequence, length: int, state: int) -> int:
        """Returns the state to release. It is spared, and so evicted in turn with the blocks."""
        if not self._stays(sequence, length):
            if self.is_cached(sequence, length):
                return state
            self._drop_rolling(sequence)
            sequence.rolling = length
        self._pool.spare(_key(sequence, length))
        sequence.spared.append((_GROUP, length - 1))
        return self._pool.cache(state, _key(sequence, length))

    def _drop_rolling(self, sequence: CachedSequence) -> None:
        if length := sequence.rolling:
            sequence.spared.remove((_GROUP, length - 1))
            self._pool.stop_sparing(_key(sequence, length))
            self._pool.discard(_key(sequence, length))
            sequence.rolling = 0

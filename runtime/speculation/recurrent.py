"""A draft model with recurrent layers, whose states lie after the blocks in its own pool.

A sequence that drafts has two. One has taken in only known tokens, and the other goes on from it
through the draft. Nothing is rolled back: the next draft reads the accepted tokens again, in the
pass that it needs anyway for the newest. A few snapshots serve shared prefixes and later turns.
"""

from collections import OrderedDict
from dataclasses import dataclass, replace
from itertools import cycle
from weakref import WeakKeyDictionary

from torch import Tensor

from quantkit.kernels.backend import Backend
from quantkit.models.ops import BLOCK_TOKENS, Chunk, StateBlocks
from quantkit.models.spec import ModelSpec
from quantkit.runtime.request import Sequence
from quantkit.runtime.sampling.filters import Ids
from quantkit.runtime.scheduler import StepPlan
from quantkit.runtime.speculation.cached import DraftModel
from quantkit.runtime.worker import Worker

_MOST_SNAPSHOTS = 8
_TIMED_STATES = 8  # enough to outgrow a processor's cache. Each takes memory from then on
_Prefix = tuple[int, bytes]  # its count of tokens, and its hash


@dataclass
class _Pair:
    known: range
    drafted: range
    length: int = 0  # the tokens that `known` has taken in


def _prefix(sequence: Sequence, length: int) -> _Prefix:
    return length, sequence.hash(length // BLOCK_TOKENS - 1)


class RecurrentDraftModel(DraftModel):
    def __init__(self, name: str, backend: Backend, spec: ModelSpec, draft_vocabulary: Ids) -> None:
        super().__init__(name, backend, spec, draft_vocabulary)
        self._count = 2  # of its states, which `reserve` sets
        self._pairs: list[tuple[range, range]] = []
        # The keys are weak, since an engine that is reset does not free its sequences.
        self._taken: WeakKeyDictionary[Sequence, _Pair] = WeakKeyDictionary()
        # The least recently used comes first.
        self._snapshots: OrderedDict[range, _Prefix | None] = OrderedDict()

    def reserve(self, most: int, sequences: int) -> int:
        size = self._backend.state_blocks * self.block_bytes
        self._count = min(max(most // size, 2), 2 * sequences + _MOST_SNAPSHOTS)
        return self._count * size

    def allocate(self, worker: Worker) -> None:
        first, size = len(worker.pool), self._backend.state_blocks
        states = [range(first + i * size, first + (i + 1) * size) for i in range(self._count)]
        self._allocate(states[-1].stop)
        paired = (self._count - min(self._count // 3, _MOST_SNAPSHOTS)) // 2 * 2
        self._pairs = list(zip(states[:paired:2], states[1:paired:2], strict=True))
        self._snapshots = OrderedDict.fromkeys(states[paired:])

    def room(self, sequence: Sequence) -> int:
        able = sequence in self._taken or len(self._taken) < len(self._pairs)
        return super().room(sequence) if able else 0

    def before_step(self, plan: StepPlan[Sequence]) -> None:
        super().before_step(plan)
        for sequence in [each for each in self._taken if not each.tables]:  # ended or preempted
            del self._taken[sequence]

    def _timed_chunks(self, rows: int, decode: bool) -> list[Chunk]:
        chunks, pairs = super()._timed_chunks(rows, decode), self._pairs[:_TIMED_STATES]
        if not decode:  # a prompt saves one state, however long it is
            return chunks
        states = (StateBlocks((), {1: known}) for known, _ in cycle(pairs))
        return [replace(chunk, state=next(states)) for chunk in chunks]

    def _first_missing(self, sequence: Sequence) -> int:
        """Its furthest state that has valid keys and values before it."""
        valid, pair = super()._first_missing(sequence), self._taken.get(sequence)
        length = pair.length if pair and pair.length <= valid else 0
        for prefix in filter(None, self._snapshots.values()):
            if length < prefix[0] <= valid and prefix == _prefix(sequence, prefix[0]):
                length = prefix[0]
        return length

    def _prefill(self, sequences: list[Sequence]) -> dict[Sequence, Chunk]:
        if new := [each for each in sequences if each not in self._taken]:
            used = {pair.known for pair in self._taken.values()}
            free = (_Pair(*pair) for pair in self._pairs if pair[0] not in used)
            self._taken.update(zip(new, free, strict=False))
        chunks = super()._prefill([each for each in sequences if each in self._taken])
        # Every source is found first, as no chunk may save over another's.
        sources = {each: self._state_at(each, chunk.start) for each, chunk in chunks.items()}
        busy = {*sources.values()}
        for snapshot in busy.intersection(self._snapshots):
            self._snapshots.move_to_end(snapshot)
        for sequence, chunk in chunks.items():
            pair = self._taken[sequence]
            pair.length = chunk.start + len(chunk.tokens)
            saves = self._new_snapshots(sequence, chunk, busy) | {pair.length: pair.known}
            chunks[sequence] = replace(chunk, state=StateBlocks(sources[sequence], saves))
        return chunks

    def _state_at(self, sequence: Sequence, length: int) -> range:
        pair = self._taken[sequence]
        if length in (0, pair.length):
            return pair.known
        wanted = _prefix(sequence, length)
        return next(state for state, prefix in self._snapshots.items() if prefix == wanted)

    def _new_snapshots(
        self, sequence: Sequence, chunk: Chunk, busy: set[range]
    ) -> dict[int, range]:
        """Where it parted from the cached prefixes, and a little before the end of its prompt."""
        (common, prompt), snapshots, saves = sequence.forks, self._snapshots, {}
        for length in common * BLOCK_TOKENS, (prompt - 1) * BLOCK_TOKENS:
            if chunk.start < length < chunk.start + len(chunk.tokens):
                oldest, prefix = next(iter(snapshots), None), _prefix(sequence, length)
                if oldest and oldest not in busy and prefix not in snapshots.values():
                    snapshots[oldest], saves[length] = prefix, oldest
                    snapshots.move_to_end(oldest)
                    busy.add(oldest)
        return saves

    def _run(self, chunks: dict[Sequence, Chunk], depth: int) -> Tensor:
        if depth:
            for sequence, chunk in chunks.items():
                pair = self._taken[sequence]
                source = pair.known if depth == 1 else pair.drafted
                state = StateBlocks(source, {chunk.start + 1: pair.drafted})
                chunks[sequence] = replace(chunk, state=state)
        return super()._run(chunks, depth)

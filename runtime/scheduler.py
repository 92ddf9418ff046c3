"""Decides what each step computes. It counts tokens and blocks, and knows no tensors.

There are no prefill and decode phases: a sequence has `computed` tokens in the cache and more that
are known, and a step spends its budget on those gaps, most urgent first. Only full blocks are ever
shared, and nobody writes a full block, so nothing is copied on write.

A chunk may run on past the known tokens with drafted ones. Those that are rejected never count as
computed, so they never reach the prefix cache, and the next step writes over them.
"""

import math
from bisect import insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from quantkit.models.ops import BLOCK_TOKENS, Chunk, blocks_for
from quantkit.runtime.cache.block_pool import BlockPool, block_hash

PATIENCE = 256  # steps that the oldest sequence may be passed over before it outranks all others
_RANK, _COMPUTED = attrgetter("rank"), attrgetter("computed")


class SequenceState:
    """The scheduler's record of one sequence. Its tokens must never outgrow the pool."""

    def __init__(self, prompt: Sequence[int], priority: int = 0, score: bool = False) -> None:
        self.tokens = list(prompt)
        self.computed = 0  # tokens in `blocks`, or in `slots` while it is swapped out
        self.wanted = 0 if score else len(prompt) - 1  # the first position whose logits are due
        self.rank: tuple[float, int] = (priority, 0)  # and the order of arrival; lower goes first
        self.blocks: list[int] = []
        self.slots: list[int] = []
        self.published = 0  # leading blocks that the prefix cache knows
        self.passed_over = 0
        self.started = False
        self._keys: list[bytes] = []

    def key(self, block: int) -> bytes:
        keys = self._keys
        while len(keys) <= block:
            tokens = self.tokens[len(keys) * BLOCK_TOKENS : (len(keys) + 1) * BLOCK_TOKENS]
            keys.append(block_hash(keys[-1] if keys else b"", tokens))
        return keys[block]


T = TypeVar("T", bound=SequenceState)


class Swap(NamedTuple):
    out: bool  # from the block to the slot, or back
    block: int
    slot: int


@dataclass(slots=True)
class StepPlan(Generic[T]):
    swaps: list[Swap] = field(default_factory=list)  # made in order, before the chunks run
    chunks: list[Chunk] = field(default_factory=list)
    sequences: list[T] = field(default_factory=list)  # one for each chunk

    def add(self, sequence: T, start: int, stop: int) -> None:
        outputs = stop - start if sequence.wanted <= start else max(0, stop - sequence.wanted)
        self.chunks.append(Chunk(sequence.tokens[start:stop], start, sequence.blocks, outputs))
        self.sequences.append(sequence)


@dataclass(slots=True)
class Counts:
    """Totals since the start."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt tokens, those found in the prefix cache
    generated_tokens: int = 0
    drafted_tokens: int = 0  # guesses that a step computed
    accepted_tokens: int = 0  # of those, the ones that saved a step
    swapped: int = 0  # preemptions that kept their blocks in the swap pool
    dropped: int = 0  # preemptions that left them to be computed again
    held_slots: int = 0  # token slots of the blocks held, summed over steps
    empty_slots: int = 0  # of those, the ones that held no token

    @property
    def acceptance_rate(self) -> float:
        return self.accepted_tokens / max(self.drafted_tokens, 1)


class Scheduler(Generic[T]):
    """Call `plan`, run it, call `update`. Sequences are added and removed between steps."""

    def __init__(self, pool: BlockPool, swap: BlockPool, budget: int, max_running: int) -> None:
        assert max_running < budget, "prompts need a share of the budget"
        self.pool, self.swap, self.budget, self.max_running = pool, swap, budget, max_running
        self.running: list[T] = []  # both in order of rank
        self.waiting: list[T] = []
        self.sequences: dict[T, None] = {}  # in order of arrival
        self.counts = Counts()
        self._arrivals = 0

    def add(self, sequence: T) -> None:
        self._arrivals += 1
        sequence.rank = (sequence.rank[0], self._arrivals)
        self.sequences[sequence] = None
        insort(self.waiting, sequence, key=_RANK)

    def remove(self, sequence: T) -> None:
        """For one that has ended or was cancelled, wherever it is."""
        del self.sequences[sequence]
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.pool.release(sequence.blocks)
        self.swap.release(sequence.slots)

    def plan(self) -> StepPlan[T]:
        """Never empty while there are sequences."""
        plan: StepPlan[T] = StepPlan()
        spare = self.budget - len(self.running)  # each running sequence is sure of one token
        self._count_step(self._fill(plan, spare, _COMPUTED))
        return plan

    def reserve(self, sequence: T, stop: int) -> bool:
        """Find room for drafted tokens up to `stop`, until `update`. A guess preempts nobody."""
        while len(sequence.blocks) * BLOCK_TOKENS < stop:
            if not self.pool.free:
                return False
            sequence.blocks.append(self.pool.take())
        return True

    def update(self, plan: StepPlan[T], new_tokens: Sequence[Sequence[int]]) -> None:
        """A chunk that reached its sequence's end gives the drafts that stood, and one more."""
        counts = self.counts
        for sequence, chunk, new in zip(plan.sequences, plan.chunks, new_tokens, strict=True):
            stop = chunk.start + len(chunk.tokens)
            if stop > len(sequence.tokens):
                accepted = max(len(new) - 1, 0)
                counts.drafted_tokens += stop - len(sequence.tokens)
                counts.accepted_tokens += accepted
                stop = len(sequence.tokens) + accepted
                self.pool.release(sequence.blocks[blocks_for(stop) :])
                del sequence.blocks[blocks_for(stop) :]
            sequence.tokens += new
            counts.generated_tokens += len(new)
            sequence.computed = stop
            if stop > sequence.wanted:
                sequence.wanted = stop
            while sequence.published < stop // BLOCK_TOKENS:
                i = sequence.published
                sequence.blocks[i] = self.pool.publish(sequence.blocks[i], sequence.key(i))
                sequence.published += 1

    def _fill(self, plan: StepPlan[T], spare: int, start_of: Callable[[T], int | None]) -> int:
        """Give each sequence a chunk from its start, or none, admitting others in their turn.

        Returns the slots that the chunks leave empty in their last blocks.
        """
        running, waiting = self.running, self.waiting
        admitting, empty, i = True, 0, 0
        while True:
            if admitting and waiting and (i == len(running) or waiting[0].rank < running[i].rank):
                # Nobody overtakes one that does not fit, or a long prompt could wait for ever.
                admitting = spare > 0 and self._admit(waiting[0], i, plan)
                spare -= admitting
            if i == len(running):
                return empty
            sequence, i = running[i], i + 1
            if (start := start_of(sequence)) is None:
                continue
            stop = min(len(sequence.tokens), start + 1 + spare)
            if stop > len(sequence.blocks) * BLOCK_TOKENS and not self._grow(sequence, stop, plan):
                return empty
            plan.add(sequence, start, stop)
            spare -= stop - start - 1
            empty += -stop % BLOCK_TOKENS

    def _count_step(self, empty_slots: int) -> None:
        self.counts.steps += 1
        self.counts.held_slots += self.pool.held * BLOCK_TOKENS
        self.counts.empty_slots += empty_slots
        if self.waiting:
            self._rescue_oldest()

    def _admit(self, sequence: T, place: int, plan: StepPlan[T]) -> bool:
        """Start or resume the first in the queue, at the cost of less urgent ones if need be."""
        pool, running = self.pool, self.running
        if place == self.max_running:
            return False
        reusable = (
            sequence.wanted // BLOCK_TOKENS
        )  # logits are not cached, so their tokens must run
        found = pool.find(map(sequence.key, range(reusable)))
        if len(found) < reusable and self._under_way(sequence, len(found), running[:place]):
            return False

        def shortfall() -> int:
            shared = sum(pool.references(block) > 0 for block in found)
            return blocks_for(len(sequence.tokens)) - shared - pool.free

        if shortfall() > sum(len(other.blocks) for other in running[place:]):
            return False
        while shortfall() > 0 or len(running) == self.max_running:
            if len(running) == place:
                return False
            self._preempt(plan)
        running.insert(place, self.waiting.pop(0))
        for block in found:
            pool.add_reference(block)
        sequence.blocks, sequence.published = found, len(found)
        sequence.computed = max(sequence.computed, len(found) * BLOCK_TOKENS)
        for slot in sequence.slots[len(found) :]:
            sequence.blocks.append(pool.take())
            plan.swaps.append(Swap(False, sequence.blocks[-1], slot))
        self.swap.release(sequence.slots)
        sequence.slots = []
        if not sequence.started:
            sequence.started = True
            self.counts.prompt_tokens += len(sequence.tokens)
            self.counts.cached_tokens += sequence.computed
        return True

    def _under_way(self, sequence: T, block: int, ahead: Sequence[T]) -> bool:
        """Whether another is computing this very block, so that it is better to wait and share.

        This is how the choices of one request come to share their prompt.
        """
        end = (block + 1) * BLOCK_TOKENS
        return any(
            other.computed < end <= len(other.tokens) and other.key(block) == sequence.key(block)
            for other in ahead
        )

    def _grow(self, sequence: T, stop: int, plan: StepPlan[T]) -> bool:
        """Give it blocks for `stop` tokens. False if it was itself the one to be preempted."""
        missing = blocks_for(stop) - len(sequence.blocks)
        while self.pool.free < missing:
            if self._preempt(plan) is sequence:
                return False
        sequence.blocks += [self.pool.take() for _ in range(missing)]
        return True

    def _preempt(self, plan: StepPlan[T]) -> T:
        sequence = self.running.pop()
        if len(sequence.blocks) <= self.swap.free:
            sequence.slots = [self.swap.take() for _ in sequence.blocks]
            plan.swaps += [
                Swap(True, *at) for at in zip(sequence.blocks, sequence.slots, strict=True)
            ]
            self.counts.swapped += 1
        else:
            sequence.computed = 0
            self.counts.dropped += 1
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        insort(self.waiting, sequence, key=_RANK)
        return sequence

    def _rescue_oldest(self) -> None:
        """Everyone becomes the oldest in time, so nobody starves. Only one jumps the queue."""
        oldest = next(iter(self.sequences))
        if not oldest.blocks:
            oldest.passed_over += 1
            if oldest.passed_over == PATIENCE:
                oldest.rank = (-math.inf, 0)
                self.waiting.sort(key=_RANK)

"""Decides what each step computes. It counts tokens, and knows no tensors and no blocks.

There are no prefill and decode phases: a sequence has `computed` tokens in the cache and more that
are known, and a step spends its budget on those gaps, most urgent first.

A chunk may run on past the known tokens with draft tokens. Those that are rejected are rolled back
before the step is committed, so they never reach the prefix cache.
"""

import math
from bisect import insort
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from quantkit.models.ops import Chunk
from quantkit.runtime.cache.manager import CacheManager
from quantkit.runtime.cache.sequence import CachedSequence, Swap
from quantkit.runtime.sampling.rejection import DraftToken

PATIENCE = 256  # steps that the oldest sequence may be passed over before it outranks all others
_ORDER, _COMPUTED = attrgetter("order"), attrgetter("computed")


class ScheduledSequence(CachedSequence):
    """The scheduler's record of one sequence. Its tokens must never outgrow the cache."""

    def __init__(self, prompt: Sequence[int], priority: int, logits_from: int) -> None:
        super().__init__(prompt)
        self.logits_from = logits_from  # the first position whose logits are still needed
        self.order: tuple[float, int] = (priority, 0)  # then by arrival; lower goes first
        self.passed_over = 0
        self.cached_tokens: int | None = None  # of its prompt, once it has been admitted


S = TypeVar("S", bound=ScheduledSequence)


@dataclass(slots=True)
class StepPlan(Generic[S]):
    swaps: list[Swap] = field(default_factory=list)  # made in order, before the chunks run
    chunks: list[Chunk] = field(default_factory=list)
    sequences: list[S] = field(default_factory=list)  # one for each chunk
    # The draft tokens to verify. A sequence's chunk ends with them, or with all but the last.
    drafts: dict[S, list[DraftToken]] = field(default_factory=dict)
    may_draft: bool = False  # the speculator drafts only in steps that compute no prompt


@dataclass(slots=True)
class Counts:
    """Totals since the start."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt tokens, those found in the prefix cache
    generated_tokens: int = 0
    drafted_tokens: int = 0  # draft tokens that a step computed
    accepted_tokens: int = 0  # of those, the ones that saved a step
    swapped: int = 0  # preemptions that kept their blocks in the swap pool
    dropped: int = 0  # preemptions that left them to be computed again
    held_slots: int = 0  # token slots of the blocks held, summed over steps
    empty_slots: int = 0  # of those, the ones that held no token

    @property
    def acceptance_rate(self) -> float:
        return self.accepted_tokens / max(self.drafted_tokens, 1)


class Scheduler(Generic[S]):
    """Call `schedule`, run the plan, call `update`. Add and remove sequences between steps."""

    max_in_flight = 1  # steps that may be scheduled before the first of them is updated

    def __init__(self, cache: CacheManager, budget: int, max_running: int) -> None:
        assert max_running < budget, "prompts need part of the budget"
        self.cache, self.budget, self.max_running = cache, budget, max_running
        self.running: list[S] = []  # both sorted by `order`
        self.waiting: list[S] = []
        self.sequences: dict[S, None] = {}  # in order of arrival
        self.counts = Counts()
        self._arrivals = 0

    def add(self, sequence: S) -> None:
        self._arrivals += 1
        sequence.order = (sequence.order[0], self._arrivals)
        self.sequences[sequence] = None
        insort(self.waiting, sequence, key=_ORDER)

    def remove(self, sequence: S) -> None:
        """For one that has finished or was aborted, whether running or waiting."""
        del self.sequences[sequence]
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.cache.free(sequence)

    def schedule(self) -> StepPlan[S]:
        """The plan is never empty while there are sequences."""
        plan: StepPlan[S] = StepPlan()
        spare = self.budget - len(self.running)  # each running sequence is sure of one token
        self._count_step(self._fill(plan, spare, _COMPUTED))
        plan.chunks = self.cache.add_states(plan.sequences, plan.chunks)
        return plan

    def extend(self, plan: StepPlan[S], index: int, draft_token: int) -> bool:
        """Add a draft token to a chunk. False if there is no room, as a draft preempts nobody."""
        if longer := self.cache.extend(plan.sequences[index], plan.chunks[index], draft_token):
            plan.chunks[index] = longer
        return longer is not None

    def update(self, plan: StepPlan[S], new_tokens: Sequence[Sequence[int]]) -> None:
        """A chunk that reached its sequence's end gives its accepted draft tokens, and one more."""
        counts = self.counts
        for sequence, chunk, new in zip(plan.sequences, plan.chunks, new_tokens, strict=True):
            sequence.computed = stop = chunk.start + len(chunk.tokens)
            if stop > (known := len(sequence.tokens)):
                accepted = max(len(new) - 1, 0)
                counts.drafted_tokens += stop - known
                counts.accepted_tokens += accepted
                self.cache.roll_back(sequence, stop := known + accepted)
            sequence.tokens += new
            if stop > sequence.logits_from:
                sequence.logits_from = stop
        counts.generated_tokens += sum(map(len, new_tokens))
        self.cache.commit(plan.sequences)

    def _fill(
        self, plan: StepPlan[S], spare: int, start_of: Callable[[S], int | None]
    ) -> list[int]:
        """Give each sequence a chunk from its start, or none, admitting others in their turn.

        Returns the positions where the chunks stop.
        """
        running, waiting, allocate = self.running, self.waiting, self.cache.allocate
        stops: list[int] = []
        admitting, i = True, 0
        while True:
            if admitting and waiting and (i == len(running) or waiting[0].order < running[i].order):
                if spare <= 0:
                    self.cache.anticipate(waiting[0], waiting[0].logits_from, running[:i])
                # Nobody overtakes one that does not fit, or a long prompt could wait for ever.
                admitting = spare > 0 and self._admit(waiting[0], i, plan)
                spare -= admitting
            if i == len(running):
                return stops
            sequence, i = running[i], i + 1
            if (start := start_of(sequence)) is None:
                continue
            stop, first = min(len(sequence.tokens), start + 1 + spare), sequence.logits_from
            outputs = stop - start if first <= start else max(0, stop - first)
            while not (chunk := allocate(sequence, sequence.tokens[start:stop], start, outputs)):
                if self._preempt(plan) is sequence:
                    return stops
            plan.chunks.append(chunk)
            plan.sequences.append(sequence)
            stops.append(stop)
            spare -= stop - start - 1

    def _count_step(self, lengths: Iterable[int]) -> None:
        held, empty = self.cache.usage(lengths)
        self.counts.steps += 1
        self.counts.held_slots += held
        self.counts.empty_slots += empty
        if self.waiting:
            self._prevent_starvation()

    def _admit(self, sequence: S, place: int, plan: StepPlan[S]) -> bool:
        """Start or resume the first in the queue, preempting less urgent ones if need be."""
        cache, running = self.cache, self.running
        if place == self.max_running:
            return False
        # Logits are not cached, so the tokens that need them must run.
        match = cache.match(sequence, sequence.logits_from, running[:place])
        # Waiting for a pending prefix is how the `n` sequences of a request share their prompt.
        if match.pending or not cache.fits(sequence, match, evicting=running[place:]):
            return False
        while not cache.fits(sequence, match) or len(running) == self.max_running:
            if len(running) == place:
                return False
            self._preempt(plan)
        running.insert(place, self.waiting.pop(0))
        plan.swaps += cache.admit(sequence, match, behind=running[place + 1 :])
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.counts.prompt_tokens += len(sequence.tokens)
            self.counts.cached_tokens += sequence.computed
        return True

    def _preempt(self, plan: StepPlan[S]) -> S:
        """Swap out the least urgent running sequence, or else leave it to be recomputed."""
        sequence = self.running.pop()
        if (swaps := self.cache.swap_out(sequence)) is None:
            self.cache.free(sequence)
            self.counts.dropped += 1
        else:
            plan.swaps += swaps
            self.counts.swapped += 1
        insort(self.waiting, sequence, key=_ORDER)
        return sequence

    def _prevent_starvation(self) -> None:
        """Only the oldest sequence may jump the queue, and every one becomes the oldest in time."""
        oldest = next(iter(self.sequences))
        if not self.cache.is_resident(oldest):
            oldest.passed_over += 1
            if oldest.passed_over == PATIENCE:
                oldest.order = (-math.inf, 0)
                self.waiting.sort(key=_ORDER)

"""Planning steps while earlier ones are still in a pipeline.

Every stage runs the steps in one order, so a block that is freed can go to a later step at once.
Swaps take effect ahead of that order, so they and all preemptions wait for an empty pipeline.
"""

from collections.abc import Sequence
from contextlib import suppress

from quantkit.runtime.cache.manager import CacheManager, PrefixMatch
from quantkit.runtime.scheduler import S, Scheduler, StepPlan


class _MustDrainError(Exception):
    """Raised before anything has changed."""


class PipelineScheduler(Scheduler[S]):
    """Call `schedule` until its plan is empty, then `update` for the oldest plan, and so on.

    A step decodes 1/`stages` of the sequences, and takes about `prompt_tokens` of prompts.
    """

    def __init__(
        self, cache: CacheManager, budget: int, max_running: int, stages: int, prompt_tokens: int
    ) -> None:
        super().__init__(cache, budget, max_running)
        self.max_in_flight, self._prompt_tokens = stages, prompt_tokens
        self._scheduled: dict[S, int] = {}  # where the last chunk in flight stops
        self._in_flight = 0
        self._decodes = 0  # in the step that is being planned
        self._draining = False

    def remove(self, sequence: S) -> None:
        """The caller must leave its chunks that are still in flight out of `update`."""
        super().remove(sequence)
        self._scheduled.pop(sequence, None)

    def schedule(self) -> StepPlan[S]:
        """Empty if the pipeline is full, or all that could run must wait for a step in it."""
        plan: StepPlan[S] = StepPlan()
        if self._in_flight < self.max_in_flight and not (self._draining and self._in_flight):
            spare = min(self.budget - len(self.running), self._prompt_tokens)
            self._draining, self._decodes = True, 0
            with suppress(_MustDrainError):
                self._fill(plan, spare, self._next_start)
                self._draining = False
        if plan.chunks:
            self._in_flight += 1
            plan.chunks = self.cache.add_states(plan.sequences, plan.chunks)
            for sequence, chunk in zip(plan.sequences, plan.chunks, strict=True):
                self._scheduled[sequence] = chunk.start + len(chunk.tokens)
            self._count_step(self._scheduled.get(each, each.computed) for each in self.running)
        return plan

    def update(self, plan: StepPlan[S], new_tokens: Sequence[Sequence[int]]) -> None:
        self._in_flight -= 1
        for sequence, chunk in zip(plan.sequences, plan.chunks, strict=True):
            if self._scheduled[sequence] <= chunk.start + len(chunk.tokens):
                del self._scheduled[sequence]
        super().update(plan, new_tokens)

    def _next_start(self, sequence: S) -> int | None:
        """None if all its tokens are in flight, or if this step decodes enough others already."""
        start = self._scheduled.get(sequence, sequence.computed)
        gap = len(sequence.tokens) - start
        if not gap or (gap == 1 and self._decodes * self.max_in_flight >= len(self.running)):
            return None
        self._decodes += gap == 1
        return start

    def _admit(self, sequence: S, place: int, plan: StepPlan[S]) -> bool:
        if not (self.cache.is_swapped(sequence) and self._in_flight):
            return super()._admit(sequence, place, plan)
        fits = self.cache.fits(sequence, PrefixMatch()) and place < self.max_running
        if fits or place < len(self.running):
            raise _MustDrainError
        return False

    def _preempt(self, plan: StepPlan[S]) -> S:
        if self._in_flight:
            raise _MustDrainError
        return super()._preempt(plan)

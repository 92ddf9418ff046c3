"""Planning steps while earlier ones are still in a pipeline.

Every stage runs the steps in one order, so a block that is freed can go to a later step at once.
Swaps take effect ahead of that order, so they and all preemptions wait for an empty pipeline.
"""

from collections.abc import Sequence
from contextlib import suppress

from quantkit.models.ops import BLOCK_TOKENS, blocks_for
from quantkit.runtime.cache.block_pool import BlockPool
from quantkit.runtime.scheduler import Scheduler, StepPlan, T


class _MustDrainError(Exception):
    """Raised before anything has changed."""


class PipelineScheduler(Scheduler[T]):
    """Call `plan` until it is empty, then `update` for the oldest, and so on.

    A step decodes a stage's share of the sequences, and takes about `prompt_tokens` of prompts.
    """

    def __init__(
        self,
        pool: BlockPool,
        swap: BlockPool,
        budget: int,
        max_running: int,
        stages: int,
        prompt_tokens: int,
    ) -> None:
        super().__init__(pool, swap, budget, max_running)
        self._stages, self._prompt_tokens = stages, prompt_tokens
        self._scheduled: dict[T, int] = {}  # where the last chunk in flight stops
        self._in_flight = 0
        self._decodes = 0  # in the step that is being planned
        self._draining = False

    def remove(self, sequence: T) -> None:
        """Leave its chunks that are in flight out of `update`."""
        super().remove(sequence)
        self._scheduled.pop(sequence, None)

    def plan(self) -> StepPlan[T]:
        """Empty if the pipeline is full, or all that could run must wait for a step in it."""
        plan: StepPlan[T] = StepPlan()
        if self._in_flight < self._stages and not (self._draining and self._in_flight):
            spare = min(self.budget - len(self.running), self._prompt_tokens)
            self._draining, self._decodes = True, 0
            with suppress(_MustDrainError):
                self._fill(plan, spare, self._next_start)
                self._draining = False
        if plan.chunks:
            self._in_flight += 1
            for sequence, chunk in zip(plan.sequences, plan.chunks, strict=True):
                self._scheduled[sequence] = chunk.start + len(chunk.tokens)
            ends = (self._scheduled.get(sequence, sequence.computed) for sequence in self.running)
            self._count_step(sum(-end % BLOCK_TOKENS for end in ends))
        return plan

    def update(self, plan: StepPlan[T], new_tokens: Sequence[Sequence[int]]) -> None:
        self._in_flight -= 1
        for sequence, chunk in zip(plan.sequences, plan.chunks, strict=True):
            if self._scheduled[sequence] <= chunk.start + len(chunk.tokens):
                del self._scheduled[sequence]
        super().update(plan, new_tokens)

    def _next_start(self, sequence: T) -> int | None:
        """None if all its tokens are in flight, or if this step has its share of decoding."""
        start = self._scheduled.get(sequence, sequence.computed)
        gap = len(sequence.tokens) - start
        if not gap or (gap == 1 and self._decodes * self._stages >= len(self.running)):
            return None
        self._decodes += gap == 1
        return start

    def _admit(self, sequence: T, place: int, plan: StepPlan[T]) -> bool:
        if not (sequence.slots and self._in_flight):
            return super()._admit(sequence, place, plan)
        fits = blocks_for(len(sequence.tokens)) <= self.pool.free and place < self.max_running
        if fits or place < len(self.running):
            raise _MustDrainError
        return False

    def _preempt(self, plan: StepPlan[T]) -> T:
        if self._in_flight:
            raise _MustDrainError
        return super()._preempt(plan)

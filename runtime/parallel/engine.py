"""The engine on rank 0: it fails when any rank does, and keeps a pipeline's stages busy."""

import signal
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quantkit.distributed.worker_group import RankError, WorkerGroup
from quantkit.runtime.engine import Engine, EngineStoppedError
from quantkit.runtime.parallel.executor import DriverWorker
from quantkit.runtime.parallel.scheduler import PipelineScheduler
from quantkit.runtime.request import Request, Sequence
from quantkit.runtime.scheduler import Scheduler, StepPlan

# Stages overlap best when steps are short and alike, and the CPU's kernels gain nothing past this.
_CPU_PROMPT_TOKENS = 128


class RankLostError(EngineStoppedError, RankError):
    """Its message says all that this rank knows, so it needs no traceback."""


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Ctrl-C in the middle of a step would leave the ranks out of step for good."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not (usual and threading.current_thread() is threading.main_thread()):
        yield
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if caught:
        raise KeyboardInterrupt


class DistributedEngine(Engine):
    worker: DriverWorker
    workers: WorkerGroup

    def __init__(self, worker: DriverWorker, *arguments: Any, **options: Any) -> None:
        super().__init__(worker, *arguments, **options)
        self.workers = worker.backend.workers
        self.workers.on_end = self._called.set
        self.wake()  # in case a rank has ended already
        weakref.finalize(self, self.workers.leave)

    def step(self) -> list[Request]:
        with _interrupts_deferred():
            unnoticed = self.workers.failure and not self.failure
            changed = self._fail(RankError(self.workers.failure)) if unnoticed else []
            try:
                return changed + super().step()
            except BaseException:  # from a signal handler of the caller's own
                self.failure = RankLostError("A step was cut short. Load the model again.")
                raise

    def _fail(self, error: Exception) -> list[Request]:
        if isinstance(cause := self.workers.explain(error), RankError):
            self.failure = RankLostError(str(cause))
            return self._abandon(self.failure)
        self.workers.failure = f"Rank 0 has stopped: {error!r}"
        return super()._fail(error)


class PipelineEngine(DistributedEngine):
    def _new_scheduler(self) -> Scheduler[Sequence]:
        self._flights: deque[tuple[StepPlan[Sequence], int]] = deque()  # with `Speculator.begin`'s
        plain, executor = super()._new_scheduler(), self.worker.backend
        prompts = _CPU_PROMPT_TOKENS if executor.device.type == "cpu" else plain.budget
        limits = plain.budget, plain.max_running, executor.layout.pp, prompts
        return PipelineScheduler(plain.pool, plain.swap, *limits)

    def _read_inbox(self, changed: list[Request]) -> None:
        super()._read_inbox(changed)
        while self._flights and not self._open:  # all were cancelled
            self._land(changed)

    def _run(self, changed: list[Request]) -> None:
        while (plan := self.scheduler.plan()).chunks:
            if self.speculator:
                rows = self.speculator.begin(plan, self.scheduler)
            else:
                rows = 0
                self.worker.move(plan.swaps)
            self.worker.backend.start(plan.chunks)
            self._flights.append((plan, rows))
        self._land(changed)

    def _land(self, changed: list[Request]) -> None:
        plan, rows = self._flights.popleft()
        if self.speculator:
            result = self.speculator.end(plan, rows)
        else:
            result = self.worker.run(
                [], plan.chunks, [sequence.sampler for sequence in plan.sequences]
            )
        live = [
            i for i, sequence in enumerate(plan.sequences) if sequence in self.scheduler.sequences
        ]
        plan = StepPlan([], [plan.chunks[i] for i in live], [plan.sequences[i] for i in live])
        self._settle(plan, [result[i] for i in live], changed)

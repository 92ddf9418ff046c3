"""The engine on rank 0: it fails when any rank does, and keeps a pipeline's stages busy."""

import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quantkit.distributed.worker_group import RankError, WorkerGroup
from quantkit.runtime.engine import Engine, EngineStoppedError
from quantkit.runtime.parallel.executor import DriverWorker
from quantkit.runtime.parallel.scheduler import PipelineScheduler
from quantkit.runtime.request import Request, Sequence
from quantkit.runtime.scheduler import Scheduler, StepPlan
from quantkit.runtime.worker import StepResult

# Stages overlap best when steps are short and alike, and the CPU's kernels gain nothing past this.
_CPU_PROMPT_TOKENS = 128


class RankLostError(EngineStoppedError, RankError):
    """Its message says all that this rank knows, so it needs no traceback."""


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Ctrl-C in the middle of a step would leave the ranks out of sync for good."""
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

    def __init__(self, worker: DriverWorker, *arguments: Any) -> None:
        super().__init__(worker, *arguments)
        self.workers = worker.backend.workers
        self.workers.on_end = self._woken.set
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

    def _update(self, plan: StepPlan[Sequence], result: StepResult, changed: list[Request]) -> None:
        if self.workers.failure:  # an aborted collective ends with no error, and wrong sums
            raise RankError(self.workers.failure)
        super()._update(plan, result, changed)

    def _fail(self, error: Exception) -> list[Request]:
        if isinstance(cause := self.workers.explain(error), RankError):
            self.failure = RankLostError(str(cause))
            return self._fail_all(self.failure)
        self.workers.failure = f"Rank 0 has stopped: {error!r}"
        return super()._fail(error)


class PipelineEngine(DistributedEngine):
    """Several steps are in flight at once, and rank 0, in the last stage, finishes each in turn."""

    def _new_scheduler(self) -> Scheduler[Sequence]:
        plain, executor = super()._new_scheduler(), self.worker.backend
        prompts = _CPU_PROMPT_TOKENS if executor.device.type == "cpu" else plain.budget
        stages = executor.layout.pp
        return PipelineScheduler(plain.cache, plain.budget, plain.max_running, stages, prompts)

    def _launch(self, plan: StepPlan[Sequence]) -> None:
        self.worker.backend.start(plan.chunks)
        super()._launch(plan)

    def _update(self, plan: StepPlan[Sequence], result: StepResult, changed: list[Request]) -> None:
        """Leave out the sequences that were aborted while the step was in flight."""
        live = [i for i, each in enumerate(plan.sequences) if each in self.scheduler.sequences]
        plan = StepPlan([], [plan.chunks[i] for i in live], [plan.sequences[i] for i in live])
        super()._update(plan, [result[i] for i in live], changed)

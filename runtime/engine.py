"""The loop that joins the scheduler to the worker: requests in, tokens out.

The engine starts no thread. Whoever loaded the model calls `step`, so that the process has one
team of kernel threads. `prepare`, `submit`, `cancel` and `wake` may be called from any thread.
"""

import threading
import time
from collections import abc, deque
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import TYPE_CHECKING

from quantkit.errors import QuantkitError
from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.cache.block_pool import BlockPool
from quantkit.runtime.params import SamplingParams, with_defaults
from quantkit.runtime.request import Request, Sequence
from quantkit.runtime.scheduler import Scheduler, StepPlan
from quantkit.runtime.speculation.speculator import Speculator
from quantkit.runtime.worker import StepResult, Worker

if TYPE_CHECKING:
    from quantkit.distributed.worker_group import WorkerGroup

Prompt = str | abc.Sequence[int]


class EngineStoppedError(RuntimeError):
    """The engine ended before a request did, through no fault of that request."""


class PromptTooLongError(QuantkitError):
    """The prompt leaves no room in the context."""


class BrokenModelError(QuantkitError):
    def __init__(self) -> None:
        super().__init__(
            "The model's logits are NaN or infinite for this prompt. Its weights are damaged, or "
            "overflow: download or quantize it again."
        )


def check_length(length: int, params: SamplingParams, context: int) -> None:
    if not length:
        raise QuantkitError("The prompt is empty. Give at least one token.")
    if length + (params.max_tokens != 0) > context:
        raise PromptTooLongError(
            f"The prompt has {length} tokens, and the maximum context length is "
            f"{context} tokens, answer included. Shorten the prompt. The context is the "
            "least of the model's, --max-model-len and what --kv-memory holds."
        )


def _ignore(seconds: float) -> None:
    """For an engine whose latencies nobody records."""


class Engine:
    workers: "WorkerGroup | None" = None  # if the model is on several ranks

    def __init__(
        self,
        worker: Worker,
        tokenizer: Tokenizer,
        defaults: SamplingParams,
        *,
        vocabulary: int,
        context: int,
        max_requests: int,
        idle_blocks: int | None,
        speculator: Speculator | None,
    ) -> None:
        self.speculator = speculator
        self.worker, self.tokenizer, self.defaults = worker, tokenizer, defaults
        self.vocabulary, self.context, self.max_requests = vocabulary, context, max_requests
        self.failure: EngineStoppedError | None = None
        # Called with the seconds from arrival to a first token, and from each token to the next.
        self.on_first_token: Callable[[float], None] = _ignore
        self.on_next_token: Callable[[float], None] = _ignore
        self._idle_blocks = idle_blocks
        self._inbox: deque[tuple[Request, bool]] = (
            deque()
        )  # with True to start it, False to cancel it
        self._called = threading.Event()
        self._open: dict[Request, int] = {}  # with the count of its choices that have not ended
        self.scheduler = self._new_scheduler()

    def prepare(
        self,
        prompts: Iterable[tuple[Prompt, SamplingParams]],
        *,
        stream: bool = False,
        chat: bool = False,
    ) -> Request:
        """Tokenize and check. Whatever passes will run to its end, and harm no other request."""
        request = Request(stream)
        for prompt, params in prompts:
            ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            check_length(len(ids), params, self.context)
            ids = self.check_ids(ids, "The prompt")
            self.check_ids(params.logit_bias, "logit_bias")
            self.check_ids(params.stop_token_ids, "stop_token_ids")
            params = with_defaults(params, self.defaults)
            for number in range(params.n):
                sequence = Sequence(
                    request, ids, params, number, self.tokenizer, self.context, chat
                )
                request.sequences.append(sequence)
        return request

    def check_ids(self, ids: Iterable[int], where: str) -> list[int]:
        for token in ids:
            whole = type(token) is int or isinstance(token, Integral)  # the first test is faster
            if not (whole and 0 <= token < self.vocabulary):
                raise QuantkitError(
                    f"{where} holds {token!r:.40}, which is not a token id of this model. "
                    f"Use ids from 0 to {self.vocabulary - 1}."
                )
        return [int(token) for token in ids]

    def submit(self, request: Request) -> None:
        self._inbox.append((request, True))
        self.wake()

    def cancel(self, request: Request) -> None:
        """Its blocks are free before the next step. Harmless if it has ended."""
        self._inbox.append((request, False))
        self.wake()

    def wake(self) -> None:
        self._called.set()

    def wait(self) -> None:
        """Sleep until there is work, or `wake` is called."""
        if not (self._open or self._inbox):
            self._called.wait()
            self._called.clear()

    def step(self) -> list[Request]:
        """Run one step, if there is work, and return the jobs that have news.

        A fault that no one request explains fails them all, and all that come later.
        """
        changed: list[Request] = []
        try:
            self._read_inbox(changed)
            if self._open:
                self._run(changed)
        except Exception as error:
            changed += self._fail(error)
        except BaseException:  # Ctrl-C can land anywhere, so no record can be trusted
            self._abandon(EngineStoppedError("The engine was interrupted."))
            raise
        return changed

    def forget(self) -> None:
        """Empty the prefix cache and the counts of an idle engine."""
        self.scheduler = self._new_scheduler()

    def _read_inbox(self, changed: list[Request]) -> None:
        while self._inbox:
            request, start = self._inbox.popleft()
            if not start:
                self._close(request)
            elif self.failure:
                request.outputs.append(self.failure)
                changed.append(request)
            elif request.sequences:
                self._open[request] = len(request.sequences)
                for sequence in request.sequences:
                    self.scheduler.add(sequence)

    def _run(self, changed: list[Request]) -> None:
        plan = self.scheduler.plan()
        if self.speculator:
            result = self.speculator.run(plan, self.scheduler)
        else:
            result = self.worker.run(plan.swaps, plan.chunks, [c.sampler for c in plan.sequences])
        self._settle(plan, result, changed)

    def _settle(self, plan: StepPlan[Sequence], result: StepResult, changed: list[Request]) -> None:
        broken = {
            c.request for c, sampled in zip(plan.sequences, result, strict=True) if sampled is None
        }
        new_tokens = [
            sequence.advance(sampled) if sampled and sequence.request not in broken else []
            for sequence, sampled in zip(plan.sequences, result, strict=True)
        ]
        self.scheduler.update(plan, new_tokens)
        for request in broken:
            request.outputs.append(BrokenModelError())
            changed.append(request)
            self._close(request)
        now = time.perf_counter()
        for sequence, new in zip(plan.sequences, new_tokens, strict=True):
            request = sequence.request
            if request in broken:
                continue
            if new:
                if sequence.last_token_at is None:
                    self.on_first_token(now - request.arrived)
                else:
                    for _ in new:
                        self.on_next_token((now - sequence.last_token_at) / len(new))
                sequence.last_token_at = now
            if sequence.finish_reason or (new and request.stream):
                changed.append(request)
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
                self._open[request] -= 1
                if not self._open[request]:
                    self._close(request)

    def _close(self, request: Request) -> None:
        if self._open.pop(request, 0):
            for sequence in request.sequences:
                if not sequence.finish_reason:
                    self.scheduler.remove(sequence)
        request.sequences = []

    def _fail(self, error: Exception) -> list[Request]:
        self.failure = EngineStoppedError(f"The engine has stopped: {error!r}")
        self.failure.__cause__ = error
        return self._abandon(self.failure)

    def _abandon(self, error: Exception) -> list[Request]:
        requests, self._open = list(self._open), {}
        for request in requests:
            request.outputs.append(error)
        counts = self.scheduler.counts
        self.scheduler = self._new_scheduler()
        self.scheduler.counts = counts
        return requests

    def _new_scheduler(self) -> Scheduler[Sequence]:
        pool = BlockPool(len(self.worker.pool), self._idle_blocks)
        return Scheduler(pool, BlockPool(len(self.worker.swap)), MAX_STEP_TOKENS, self.max_requests)

"""The loop that joins the scheduler to the worker: requests in, tokens out.

The engine starts no thread. Whoever loaded the model calls `step`, so that the process has one
pool of kernel threads. `make_request`, `add_request`, `abort_request` and `wake` may be called from
any thread.
"""

import threading
from collections import abc, deque
from collections.abc import Callable, Iterable
from functools import cache
from numbers import Integral
from time import perf_counter
from typing import TYPE_CHECKING
from uuid import uuid4

from quantkit.errors import QuantkitError
from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.kernels.layer_groups import LayerGroups
from quantkit.runtime.cache.manager import CacheManager
from quantkit.runtime.grammar.compiler import GrammarCompiler
from quantkit.runtime.grammar.guide import Guide
from quantkit.runtime.grammar.limits import GrammarError
from quantkit.runtime.grammar.rules import answer_rule
from quantkit.runtime.params import SamplingParams, with_defaults
from quantkit.runtime.reply import EncodedPrompt, Reply
from quantkit.runtime.request import Request, Sequence
from quantkit.runtime.sampling.rejection import DraftToken
from quantkit.runtime.scheduler import Scheduler, StepPlan
from quantkit.runtime.speculation.proposer import Proposer
from quantkit.runtime.speculation.speculator import Speculator
from quantkit.runtime.worker import StepResult, Worker

if TYPE_CHECKING:
    from quantkit.distributed.worker_group import WorkerGroup
    from quantkit.runtime.startup import EngineConfig

Prompt = str | abc.Sequence[int]
_MOST_FORCED = 32  # tokens for one sequence in one step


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


class Engine:
    workers: "WorkerGroup | None" = None  # if the model is on several ranks
    return_hidden_states = False  # in `Sequence.hidden_states`, for an engine with no speculator

    def __init__(
        self,
        worker: Worker,
        config: "EngineConfig",
        proposer: Proposer | None,
        idle_limit: int | None,
        groups: LayerGroups,
    ) -> None:
        """A `proposer` is profiled on the worker's KV pool. `idle_limit` is as in `BlockPool`."""
        self.worker, self.tokenizer, self.generation = worker, config.tokenizer, config.generation
        self.vocabulary, self.max_requests = config.model.spec.vocabulary, config.max_running
        self.adapters = config.model.spec.adapters  # the names that requests can choose
        kv_blocks = len(worker.pool) - worker.backend.state_blocks  # of a sequence that runs alone
        self.context = groups.longest(kv_blocks, MAX_STEP_TOKENS, config.model.spec.context)
        # The caches of transformers can be neither shared nor cut short.
        self._paged = config.model.spec.shares_prefixes
        self.chat, self.grammars = config.chat, GrammarCompiler(self.tokenizer, self.vocabulary)
        self.speculator = proposer and Speculator(
            worker, config.model.spec, proposer, self.tokenizer, self.context, len(groups)
        )
        self.failure: EngineStoppedError | None = None
        # Called with the seconds from arrival to a first token, and from each token to the next.
        self.on_first_token: Callable[[float], None] = lambda seconds: None
        self.on_next_token: Callable[[float], None] = lambda seconds: None
        self._idle_limit, self._groups = idle_limit, groups
        self._inbox: deque[tuple[Request, bool]] = deque()  # with True to add it, False to abort it
        self._woken = threading.Event()
        self._unfinished: dict[Request, int] = {}  # with the count of its unfinished sequences
        self._in_flight: deque[StepPlan[Sequence]] = deque()
        self.scheduler = self._new_scheduler()

    def make_request(
        self,
        prompts: Iterable[tuple[Prompt | EncodedPrompt, SamplingParams]],
        *,
        stream: bool = False,
    ) -> Request:
        """Tokenize, validate and compile grammars. Whatever passes can harm no other request."""
        request = Request(stream)
        compile_once = cache(self.grammars.compile)  # a batch usually has one grammar
        rules: dict[int, tuple[object, str]] = {}  # by id, so each entry keeps its key alive
        for prompt, params in prompts:
            adapter, encoded = self._find_adapter(params.adapter), self._encode(prompt, params)
            self.check_ids(params.logit_bias, "logit_bias")
            self.check_ids(params.stop_token_ids, "stop_token_ids")
            if (wanted := params.structured_outputs) and id(wanted) not in rules:
                rules[id(wanted)] = wanted, answer_rule(wanted)
            grammar = encoded.reply.grammar(rules[id(wanted)][1] if wanted else None)
            compiled = compile_once(grammar) if grammar else None
            guided = compiled or params.thinking_token_budget is not None
            generation = self.generation[params.adapter]
            params = with_defaults(params, generation.defaults)
            for number in range(params.n):
                guide = Guide(compiled, self.grammars.ends, params.ignore_eos) if guided else None
                Sequence(
                    request,
                    encoded,
                    params,
                    number,
                    self.tokenizer,
                    self.context,
                    guide,
                    adapter,
                    generation,
                )
        if not self._paged:
            for sequence in request.sequences:
                sequence.salt = uuid4().bytes
        return request

    def _find_adapter(self, name: str | None) -> int | None:
        if name is None:
            return None
        if name not in self.adapters:
            known = ", ".join(self.adapters)
            fix = f"Use one of: {known}" if known else 'Load it by name, as adapter={"NAME": DIR}'
            raise QuantkitError(f"There is no adapter named {name!r:.80}. {fix}.")
        return self.adapters.index(name)

    def _encode(self, prompt: Prompt | EncodedPrompt, params: SamplingParams) -> EncodedPrompt:
        ids: abc.Sequence[int]
        if isinstance(prompt, EncodedPrompt):
            ids, reply = prompt.ids, prompt.reply
        elif params.thinking_token_budget is not None:
            raise QuantkitError("thinking_token_budget needs a chat. Give messages, or drop it.")
        else:
            ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            reply = Reply()
        check_length(len(ids), params, self.context)
        return EncodedPrompt(self.check_ids(ids, "The prompt"), reply)

    def check_ids(self, ids: Iterable[int], where: str) -> list[int]:
        for token in ids:
            whole = type(token) is int or isinstance(token, Integral)  # the first test is faster
            if not (whole and 0 <= token < self.vocabulary):
                raise QuantkitError(
                    f"{where} holds {token!r:.40}, which is not a token id of this model. "
                    f"Use ids from 0 to {self.vocabulary - 1}."
                )
        return [int(token) for token in ids]

    def add_request(self, request: Request) -> None:
        self._inbox.append((request, True))
        self.wake()

    def abort_request(self, request: Request) -> None:
        """Its blocks are free before the next step. Harmless if it has finished."""
        self._inbox.append((request, False))
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def wait(self) -> None:
        """Sleep until there is work, or `wake` is called."""
        if not (self._unfinished or self._inbox):
            self._woken.wait()
            self._woken.clear()

    def step(self) -> list[Request]:
        """Run one step, if there is work, and return the requests that have new outputs.

        An error that is not the fault of one request fails them all, and all that come later.
        """
        changed: list[Request] = []
        try:
            self._read_inbox(changed)
            if self._unfinished:
                self._start_steps()
                self._finish_step(changed)
            while self._in_flight and not self._unfinished:  # all their requests were aborted
                self._finish_step(changed)
        except Exception as error:
            changed += self._fail(error)
        except BaseException:  # Ctrl-C can land anywhere, so no record can be trusted
            self._fail_all(EngineStoppedError("The engine was interrupted."))
            raise
        return changed

    def reset(self) -> None:
        """Empty the prefix cache, the earlier answers and the counts of an idle engine."""
        self._in_flight.clear()
        if self.speculator:
            self.speculator.forget()
        self.scheduler = self._new_scheduler()

    def _read_inbox(self, changed: list[Request]) -> None:
        while self._inbox:
            request, add = self._inbox.popleft()
            if not add:
                self._close(request)
            elif self.failure:
                request.outputs.append(self.failure)
                changed.append(request)
            elif request.sequences:
                self._unfinished[request] = len(request.sequences)
                for sequence in request.sequences:
                    self.scheduler.add(sequence)

    def _start_steps(self) -> None:
        """Schedule a step, or as many as a pipeline has room for, and add draft tokens."""
        scheduler, in_flight = self.scheduler, self._in_flight
        while len(in_flight) < scheduler.max_in_flight and (plan := scheduler.schedule()).chunks:
            self.worker.swap_blocks(plan.swaps)
            if self._paged:
                self._draft_forced_tokens(plan)
            if self.speculator:
                self.speculator.propose(plan, scheduler)
            self._launch(plan)

    def _draft_forced_tokens(self, plan: StepPlan[Sequence]) -> None:
        """What a grammar forces is a draft that is never rejected, so it is worth any row."""
        room = MAX_STEP_TOKENS - sum(len(chunk.tokens) for chunk in plan.chunks)
        for i, sequence in enumerate(plan.sequences):
            if sequence.guide and plan.chunks[i].start + 1 == len(sequence.tokens):
                left = sequence.limit - len(sequence.tokens)
                for token in sequence.guide.forced(max(min(_MOST_FORCED, room, left - 1), 0)):
                    if not self.scheduler.extend(plan, i, token):
                        break
                    plan.drafts.setdefault(sequence, []).append(DraftToken(token, 1.0))
                    room -= 1

    def _launch(self, plan: StepPlan[Sequence]) -> None:
        """Queue the step. A pipeline's engine also starts it on the earlier stages."""
        self._in_flight.append(plan)

    def _finish_step(self, changed: list[Request]) -> None:
        """Run the model on the oldest plan, and sample."""
        plan, worker, speculator = self._in_flight.popleft(), self.worker, self.speculator
        started = perf_counter()
        if speculator:
            hidden = speculator.proposer.run_target(worker.backend, plan.chunks)
        else:
            hidden = worker.backend.forward(plan.chunks)
        result = worker.sample(hidden, plan)
        if speculator:
            speculator.update(plan, hidden, result, perf_counter() - started)
        elif self.return_hidden_states:
            parts = hidden.to("cpu", copy=True).split([chunk.outputs for chunk in plan.chunks])
            for sequence, rows in zip(plan.sequences, parts, strict=True):
                sequence.hidden_states.append(rows)
        self._update(plan, result, changed)

    def _update(self, plan: StepPlan[Sequence], result: StepResult, changed: list[Request]) -> None:
        """Give the sequences their new tokens, and remove those that have finished."""
        pairs = list(zip(plan.sequences, result, strict=True))
        failed: dict[Request, QuantkitError] = {
            sequence.request: BrokenModelError() for sequence, sampled in pairs if sampled is None
        }
        new_tokens: list[list[int]] = [[] for _ in pairs]
        for new, (sequence, sampled) in zip(new_tokens, pairs, strict=True):
            if sampled and sequence.request not in failed:
                try:
                    new += sequence.advance(sampled)
                except GrammarError as error:
                    failed[sequence.request] = error
        self.scheduler.update(plan, new_tokens)
        now = perf_counter()
        for sequence, new in zip(plan.sequences, new_tokens, strict=True):
            request = sequence.request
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
                self._unfinished[request] -= 1
                if not self._unfinished[request]:
                    self._close(request)
        for request, failure in failed.items():
            request.outputs.append(failure)
            changed.append(request)
            self._close(request)

    def _close(self, request: Request) -> None:
        if self._unfinished.pop(request, 0):
            for sequence in request.sequences:
                if not sequence.finish_reason:
                    self.scheduler.remove(sequence)
        request.sequences = []

    def _fail(self, error: Exception) -> list[Request]:
        self.failure = EngineStoppedError(f"The engine has stopped: {error!r}")
        self.failure.__cause__ = error
        return self._fail_all(self.failure)

    def _fail_all(self, error: Exception) -> list[Request]:
        requests, self._unfinished = list(self._unfinished), {}
        for request in requests:
            request.outputs.append(error)
        counts = self.scheduler.counts
        self.reset()
        self.scheduler.counts = counts
        return requests

    def _new_scheduler(self) -> Scheduler[Sequence]:
        worker = self.worker
        sizes = len(worker.pool), worker.swap_slots, self._idle_limit
        manager = CacheManager(*sizes, self._groups, state_blocks=worker.backend.state_blocks)
        return Scheduler(manager, MAX_STEP_TOKENS, self.max_requests)

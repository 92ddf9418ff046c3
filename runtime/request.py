"""A request inside the engine: its sequences, when each finishes, and their outputs."""

import time
from collections import deque
from typing import Literal

from torch import Tensor

from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.detokenizer import Detokenizer
from quantkit.runtime.params import Completion, SamplingParams, TokenLogprob, stop_strings
from quantkit.runtime.sampling.sampler import SampledToken, Sampler
from quantkit.runtime.scheduler import ScheduledSequence


class Request:
    """One call to the engine, with a sequence for each answer to each of its prompts.

    The engine appends to `outputs`, and the caller, in any thread, takes from the other end.
    """

    def __init__(self, stream: bool) -> None:
        self.stream = stream  # report each token, not only whole answers
        self.sequences: list[Sequence] = []  # emptied when it ends, which frees them at once
        self.outputs: deque[Completion | Exception] = deque()
        self.unread = 0  # sequences whose last output the caller has yet to take
        self.arrived = time.perf_counter()

    def next_output(self) -> Completion:
        """The oldest output. If that is a failure, it is raised."""
        output = self.outputs.popleft()
        if isinstance(output, Exception):
            raise output
        self.unread -= output.finish_reason is not None
        return output


class Sequence(ScheduledSequence):
    """One answer to one prompt. `number` says which of its `n`. It joins its request."""

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        params: SamplingParams,
        number: int,
        tokenizer: Tokenizer,
        context: int,
        chat: bool,
    ) -> None:
        logits_from = len(prompt) - 1 if params.prompt_logprobs is None else 0
        super().__init__(prompt, params.priority, logits_from)
        self.request, self.index = request, len(request.sequences)
        request.sequences.append(self)
        request.unread += 1
        self.sampler = Sampler(params, self.tokens, number)
        self.last_token_at: float | None = None
        self.finish_reason: Literal["stop", "length"] | None = None
        # If the engine returns them: on the CPU, a row for each position that had logits.
        self.hidden_states: list[Tensor] = []
        self._prompt, self._params = prompt, params
        most = context if params.max_tokens is None else len(prompt) + params.max_tokens
        self.limit = min(most, context)  # on the tokens, the prompt's included
        self._stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else tokenizer.eos_ids)}
        self._detokenizer = Detokenizer(tokenizer, stop_strings(params), new_turn=chat)
        self._output = self._empty_output(scores_prompt=params.prompt_logprobs is not None)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self._prompt)

    def advance(self, sampled: list[SampledToken]) -> list[int]:
        """Take in what a step sampled. Returns the tokens to append, cut at any stop."""
        new: list[int] = []
        for token, logprob in sampled:
            if token is not None:
                new.append(token)
                self._add_token(token, logprob, last=len(self.tokens) + len(new) == self.limit)
            elif logprob is None:  # max_tokens is 0, and the prompt is done
                self.finish_reason = "length"
            elif self._output.prompt_logprobs is not None:
                self._output.prompt_logprobs.append(logprob)
            if self.finish_reason or (self.request.stream and new):
                self._output.finish_reason = self.finish_reason
                self.request.outputs.append(self._output)
                self._output = self._empty_output()
            if self.finish_reason:
                break
        return new

    def _add_token(self, token: int, logprob: TokenLogprob | None, last: bool) -> None:
        output, detokenizer = self._output, self._detokenizer
        output.token_ids.append(token)
        if logprob and output.logprobs is not None:
            output.logprobs.append(logprob)
        ended = token in self._stop_ids
        if not ended:
            output.text += detokenizer.push(token)
        if ended or detokenizer.stopped or last:
            output.text += detokenizer.flush()
            self.finish_reason = "stop" if ended or detokenizer.stopped else "length"

    def _empty_output(self, scores_prompt: bool = False) -> Completion:
        return Completion(
            index=self.index,
            text="",
            token_ids=[],
            finish_reason=None,
            prompt_token_ids=self._prompt,
            logprobs=None if self._params.logprobs is None else [],
            prompt_logprobs=[] if scores_prompt else None,
        )

"""A caller's request inside the engine: its choices, when each ends, and what they report."""

import time
from collections import deque
from typing import Literal

from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.detokenizer import Detokenizer
from quantkit.runtime.params import Completion, SamplingParams, TokenLogprob, stop_strings
from quantkit.runtime.sampling.sampler import SampledToken, Sampler
from quantkit.runtime.scheduler import SequenceState


class Request:
    """The engine appends to `news`, and the caller, in any thread, takes from its other end."""

    def __init__(self, stream: bool) -> None:
        self.stream = stream  # report each token, not only whole answers
        self.sequences: list[Sequence] = []  # emptied when it ends, which frees them at once
        self.outputs: deque[Completion | Exception] = deque()
        self.arrived = time.perf_counter()

    def take(self) -> Completion:
        """The oldest news. If that is a failure, it is raised."""
        piece = self.outputs.popleft()
        if isinstance(piece, Exception):
            raise piece
        return piece


class Sequence(SequenceState):
    """One answer to one prompt. `number` counts the answers to that prompt."""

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
        super().__init__(prompt, params.priority, score=params.prompt_logprobs is not None)
        self.request, self.index = request, len(request.sequences)
        self.sampler = Sampler(params, self.tokens, number)
        self.last_token_at: float | None = None
        self.finish_reason: Literal["stop", "length"] | None = None
        self._prompt, self._params = prompt, params
        most = context if params.max_tokens is None else len(prompt) + params.max_tokens
        self.limit = min(most, context)  # on the tokens, the prompt's included
        self._ends = {*params.stop_token_ids, *(() if params.ignore_eos else tokenizer.eos_ids)}
        self._stream = Detokenizer(tokenizer, stop_strings(params), fresh=chat)
        # What has not been reported yet.
        self._ids: list[int] = []
        self._text = ""
        self._scores: list[TokenLogprob] = []
        self._prompt_scores: list[TokenLogprob] | None = None
        if params.prompt_logprobs is not None:
            self._prompt_scores = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self._prompt)

    def advance(self, sampled: list[SampledToken]) -> list[int]:
        """Take in a step's picks. Returns the tokens to add, which end where the answer does."""
        new: list[int] = []
        for token, score in sampled:
            if token is not None:
                new.append(token)
                self._accept(token, score, last=len(self.tokens) + len(new) == self.limit)
            elif score is None:  # max_tokens is 0, and the prompt is done
                self.finish_reason = "length"
            elif self._prompt_scores is not None:
                self._prompt_scores.append(score)
            if self.finish_reason or (self.request.stream and new):
                self._report()
            if self.finish_reason:
                break
        return new

    def _accept(self, token: int, score: TokenLogprob | None, last: bool) -> None:
        self._ids.append(token)
        if score is not None:
            self._scores.append(score)
        ended = token in self._ends
        if not ended:
            self._text += self._stream.push(token)
        if ended or self._stream.stopped or last:
            self._text += self._stream.flush()
            self.finish_reason = "stop" if ended or self._stream.stopped else "length"

    def _report(self) -> None:
        self.request.outputs.append(
            Completion(
                index=self.index,
                text=self._text,
                token_ids=self._ids,
                finish_reason=self.finish_reason,
                prompt_token_ids=self._prompt,
                logprobs=None if self._params.logprobs is None else self._scores,
                prompt_logprobs=self._prompt_scores,
            )
        )
        self._ids, self._text = [], ""
        self._scores, self._prompt_scores = [], None

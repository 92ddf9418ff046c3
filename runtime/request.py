"""A request inside the engine: its sequences, when each finishes, and their outputs."""

import hashlib
import time
from collections import deque

from torch import Tensor

from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.detokenizer import Detokenizer
from quantkit.runtime.generation_config import GenerationConfig
from quantkit.runtime.grammar.guide import Guide
from quantkit.runtime.params import (
    Completion,
    FinishReason,
    SamplingParams,
    TokenLogprob,
    stop_strings,
)
from quantkit.runtime.reply import EncodedPrompt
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
        encoded: EncodedPrompt,
        params: SamplingParams,
        number: int,
        tokenizer: Tokenizer,
        context: int,
        guide: Guide | None = None,
        adapter: int | None = None,
        generation: GenerationConfig | None = None,
    ) -> None:
        generation = generation or GenerationConfig()
        prompt, self._reply, self.guide = encoded.ids, encoded.reply, guide
        logits_from = len(prompt) - 1 if params.prompt_logprobs is None else 0
        super().__init__(prompt, params.priority, logits_from)
        self.adapter = adapter
        if params.cache_salt or adapter is not None:
            # Hashed otherwise than blocks, so that it cannot stand for a prefix.
            self.salt = hashlib.sha256(ascii((adapter, params.cache_salt)).encode()).digest()
        self.request, self.index = request, len(request.sequences)
        request.sequences.append(self)
        request.unread += 1
        self.sampler = Sampler(params, self.tokens, number, guide, generation.rules)
        self.last_token_at: float | None = None
        self.finish_reason: FinishReason | None = None
        # If the engine returns them: on the CPU, a row for each position that had logits.
        self.hidden_states: list[Tensor] = []
        self._prompt, self._params = prompt, params
        most = context if params.max_tokens is None else len(prompt) + params.max_tokens
        self.limit = min(most, context)  # on the tokens, the prompt's included
        # Nothing can follow an end token in a grammar, so its guide sees to `ignore_eos`.
        endless = params.ignore_eos and not (guide and guide.has_grammar)
        ends = () if endless else (*tokenizer.eos_ids, *generation.rules.end_ids)
        self._stop_ids = {*params.stop_token_ids, *ends}
        # The model's own stop strings are its other way to end, and must not cut a grammar short.
        own = () if params.ignore_eos or (guide and guide.has_grammar) else generation.stop_strings
        stops = (*stop_strings(params), *own)
        self._detokenizer = Detokenizer(tokenizer, stops, self._reply.new_turn)
        self._parser = self._reply.parser(params)
        self._reasoning_tokens = 0
        self._output = self._empty_output(scores_prompt=params.prompt_logprobs is not None)
        self._close_reasoning()

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self._prompt)

    def advance(self, sampled: list[SampledToken]) -> list[int]:
        """Take in what a step sampled. Returns the tokens to append, cut at any stop.

        They are also cut where the reasoning runs out of budget, since the rest did not know.
        """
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
                self._output.cached_tokens = self.cached_tokens or 0
                self.request.outputs.append(self._output)
                self._output = self._empty_output()
            if self.finish_reason or (new and self._close_reasoning()):
                break
        return new

    def _add_token(self, token: int, logprob: TokenLogprob | None, last: bool) -> None:
        output, detokenizer, parser = self._output, self._detokenizer, self._parser
        was_thinking = parser.thinking and not (self.guide and self.guide.imposed)
        if self.guide:
            self.guide.advance(token)
        output.token_ids.append(token)
        if logprob and output.logprobs is not None:
            output.logprobs.append(logprob)
        ended = token in self._stop_ids
        spans = [] if ended else detokenizer.push(token)
        if finished := ended or detokenizer.stopped_at or last:
            spans += detokenizer.flush()
        for text, special in spans:
            parser.push(text, special, output)
        if was_thinking and parser.thinking and not ended:  # the markers do not count
            output.reasoning_tokens += 1
            self._reasoning_tokens += 1
        if finished:
            parser.flush(output)
            output.stop_string = detokenizer.stopped_at
            stop: FinishReason = "tool_calls" if parser.called else "stop"
            self.finish_reason = stop if ended or detokenizer.stopped_at else "length"

    def _close_reasoning(self) -> bool:
        """True if the budget has just run out, so that the next tokens will end the reasoning."""
        budget = self._params.thinking_token_budget
        if budget is None or not self.guide or self._reasoning_tokens < budget:
            return False
        can_close = self._parser.thinking and not self._detokenizer.within_character
        return can_close and self.guide.impose(self._reply.end_of_thinking)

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

"""Completions and chat completions, which answer with a list of choices."""

import codecs
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.detokenizer import Utf8Decoder
from quantkit.runtime.params import Completion, TokenLogprob, ToolCall
from quantkit.runtime.server.bodies.base import Json
from quantkit.runtime.server.bodies.completions import ChatBody, ChoicesBody, CompletionBody
from quantkit.runtime.server.errors import ApiError
from quantkit.runtime.server.formatters.base import Formatter, dumps, fragments, new_id

_DONE = "data: [DONE]\n\n"
_FEW_SCORES = 32  # a piece with more is written a little at a time


def _token_name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # part of a character, spelled as OpenAI does
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class _ChoicesFormatter(Formatter):
    id_prefix: str
    objects: tuple[str, str]  # the `object` of a whole response, and of a streamed chunk

    def __init__(self, tokenizer: Tokenizer, model: str, body: ChoicesBody) -> None:
        super().__init__(body.stream)
        self._tokenizer, self._n = tokenizer, body.n or 1
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.objects[self.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._opening = f'{dumps(self._head)[:-1]},"choices":['
        self._event_end = '],"usage":null}\n\n' if self._include_usage else "]}\n\n"
        self._begun: set[int] = set()

    def add(self, piece: Completion) -> Iterator[str]:
        yield "," if piece.index else ""
        yield from self._written(piece)

    def response(self) -> tuple[str, str]:
        usage = {
            "prompt_tokens": self.usage.prompt_tokens,
            "completion_tokens": self.usage.completion_tokens,
            "total_tokens": self.usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens},
        }
        return self._opening, f'],"usage":{dumps(usage)}}}'

    def events(self, piece: Completion) -> Iterator[str]:
        if not self._begun:
            for choice in self._introductions():
                yield f"data: {self._opening}{dumps(choice)}{self._event_end}"
        yield f"data: {self._opening}"
        yield from self._written(piece)
        yield self._event_end

    def end(self) -> str:
        return f"data: {''.join(self.response())}\n\n{_DONE}" if self._include_usage else _DONE

    def fail(self, error: ApiError) -> str:
        return f"data: {dumps(error.for_openai())}\n\n{_DONE}"

    def _introductions(self) -> list[Json]:
        """The choices of the chunks that open a stream."""
        return []

    def _written(self, piece: Completion) -> Iterable[str]:
        scores = len(piece.logprobs or ()) + len(piece.prompt_logprobs or ())
        choice = self._choice(piece)
        return fragments(choice) if scores > _FEW_SCORES else [dumps(choice)]

    def _choice(self, piece: Completion) -> Json:
        first = piece.index not in self._begun
        self._begun.add(piece.index)
        self.usage.add(piece, with_prompt=first and piece.index % self._n == 0)
        choice = {"index": piece.index, "finish_reason": piece.finish_reason}
        return choice | self._content(piece, first)

    @abstractmethod
    def _content(self, piece: Completion, first: bool) -> Json: ...


class ChatFormatter(_ChoicesFormatter):
    id_prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, tokenizer: Tokenizer, model: str, body: ChatBody) -> None:
        super().__init__(tokenizer, model, body)
        self._legacy, self._may_call = bool(body.functions), bool(body.tools or body.functions)
        self._shows_reasoning, self._scores = body.include_reasoning is not False, body.logprobs
        self._calls: dict[int, int] = defaultdict(int)  # how many each choice has begun

    def _introductions(self) -> list[Json]:
        """All at once and in order, since OpenAI's SDK lists choices as it first meets them."""
        delta = {"role": "assistant", "content": None if self._may_call else ""}
        scores: Json | None = {"content": []} if self._scores else None
        return [
            {"index": index, "finish_reason": None, "delta": delta, "logprobs": scores}
            for index in range(self._n)
        ]

    def _content(self, piece: Completion, first: bool) -> Json:
        calls = [self._call(piece.index, call) for call in piece.tool_calls]
        message: Json = {} if self.stream else {"role": "assistant", "content": None}
        # Content stays null in an answer that has only calls, or may yet turn out to.
        ends_without_calls = piece.finish_reason and not self._calls[piece.index]
        if piece.text or ends_without_calls or not self._may_call:
            message["content"] = piece.text
        if piece.reasoning and self._shows_reasoning:  # vLLM's name for it, and llama.cpp's
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        if calls and not self._legacy:
            message["tool_calls"] = calls
        elif calls and piece.tool_calls[0].index == 0:
            message["function_call"] = calls[0]["function"]
        content: Json = {"delta" if self.stream else "message": message, "logprobs": None}
        if piece.logprobs is not None:
            # The token that ends an answer is no part of its content.
            ended = piece.finish_reason in ("stop", "tool_calls") and piece.stop_string is None
            scores = piece.logprobs[:-1] if ended else piece.logprobs
            content["logprobs"] = {"content": map(self._scored, scores)}
        if self._legacy and piece.finish_reason == "tool_calls":
            content["finish_reason"] = "function_call"
        return content

    def _call(self, choice: int, call: ToolCall) -> Json:
        """Clients join every string of a call's deltas, so only the first has its id and name."""
        place = {"index": call.index} if self.stream else {}
        if call.index < self._calls[choice]:
            return {**place, "function": {"arguments": call.arguments}}
        self._calls[choice] = call.index + 1
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": call.id, "type": "function", "function": function}

    def _scored(self, score: TokenLogprob) -> Json:
        top = [self._entry(*pair) for pair in score.top.items()]
        return {**self._entry(score.token_id, score.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self._tokenizer.piece(token)
        return {"token": _token_name(piece), "logprob": logprob, "bytes": list(piece)}


class CompletionFormatter(_ChoicesFormatter):
    id_prefix = "cmpl-"
    objects = ("text_completion", "text_completion")

    def __init__(self, tokenizer: Tokenizer, model: str, body: CompletionBody) -> None:
        super().__init__(tokenizer, model, body)
        self._echo = body.prompts if body.echo else []
        self._offsets: dict[int, int] = defaultdict(int)
        self._decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: Utf8Decoder("replace")
        )

    def _content(self, piece: Completion, first: bool) -> Json:
        echoed = ""
        if first and self._echo:
            prompt = self._echo[piece.index // self._n]
            echoed = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
        logprobs = None if piece.logprobs is None else self._logprobs(piece, echoed)
        return {"text": echoed + piece.text, "logprobs": logprobs}

    def _logprobs(self, piece: Completion, echoed: str) -> Json:
        spell, index = self._tokenizer.piece, piece.index
        tokens = piece.token_ids
        scores: list[TokenLogprob | None] = list(piece.logprobs or ())
        offsets = []
        if piece.prompt_logprobs is not None:
            tokens = piece.prompt_token_ids + tokens
            scores = [None, *piece.prompt_logprobs, *scores]
            offsets = self._find(piece.prompt_token_ids, echoed)
            self._offsets[index] = len(echoed)
        for token in piece.token_ids:
            offsets.append(self._offsets[index])
            if token not in self._tokenizer.special_ids:
                self._offsets[index] += len(self._decoders[index].decode(spell(token)))
        return {
            "tokens": [_token_name(spell(token)) for token in tokens],
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": (score and self._top(score) for score in scores),
            "text_offset": offsets,
        }

    def _find(self, tokens: Sequence[int], text: str) -> list[int]:
        """Where each token starts. The tokenizer may have added a BOS or a space of its own."""
        decoder, offsets = Utf8Decoder("replace"), [0]
        for token in tokens[:-1]:
            spelled, at = decoder.decode(self._tokenizer.piece(token)), offsets[-1]
            fits = (s for s in (spelled, spelled.removeprefix(" ")) if text.startswith(s, at))
            offsets.append(at + len(next(fits, "")))
        return offsets

    def _top(self, score: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*score.top.items(), (score.token_id, score.logprob)):
            top.setdefault(_token_name(self._tokenizer.piece(token)), logprob)
        return top

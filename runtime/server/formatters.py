"""The engine's outputs in OpenAI's JSON. Plain dicts, since a stream makes one for every token."""

import codecs
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.detokenizer import Utf8Decoder
from quantkit.runtime.params import Completion, TokenLogprob
from quantkit.runtime.server.protocol import CompletionBody, Generation

Json = dict[str, Any]
dumps = json.JSONEncoder(separators=(",", ":")).encode  # ASCII, so no client finds a line break


def _token_name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # part of a character, spelled as OpenAI does
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class Formatter(ABC):
    """Formats one request's outputs, as server-sent events or a response, and counts usage."""

    id_prefix: str
    objects: tuple[str, str]  # the `object` of a whole response, and of a streamed chunk

    def __init__(self, tokenizer: Tokenizer, model: str, body: Generation) -> None:
        self._tokenizer, self._n, self._stream = tokenizer, body.n or 1, bool(body.stream)
        self.include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.objects[self._stream],
            "created": int(time.time()),
            "model": model,
        }
        self._event_prefix = f'data: {dumps(self._head)[:-1]},"choices":['
        self._begun: set[int] = set()
        self._prompt_tokens = self._completion_tokens = 0

    def choice(self, piece: Completion) -> Json:
        first = piece.index not in self._begun
        if first:
            self._begun.add(piece.index)
            if piece.index % self._n == 0:
                self._prompt_tokens += len(piece.prompt_token_ids)
        self._completion_tokens += len(piece.token_ids)
        choice = self._content(piece, first)
        choice["index"], choice["finish_reason"] = piece.index, piece.finish_reason
        return choice

    def event(self, piece: Completion) -> str:
        return f"{self._event_prefix}{dumps(self.choice(piece))}]}}\n\n"

    def response(self, choices: Sequence[Json]) -> str:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        ordered = sorted(choices, key=lambda choice: choice["index"])
        return dumps({**self._head, "choices": ordered, "usage": usage})

    @abstractmethod
    def _content(self, piece: Completion, first: bool) -> Json: ...


class ChatFormatter(Formatter):
    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def _content(self, piece: Completion, first: bool) -> Json:
        message = {"role": "assistant", "content": piece.text} if first else {"content": piece.text}
        logprobs = None
        if piece.logprobs is not None:
            logprobs = {"content": [self._scored(score) for score in piece.logprobs]}
        return {"delta" if self._stream else "message": message, "logprobs": logprobs}

    def _scored(self, score: TokenLogprob) -> Json:
        top = [self._entry(*pair) for pair in score.top.items()]
        return {**self._entry(score.token_id, score.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self._tokenizer.piece(token)
        return {"token": _token_name(piece), "logprob": logprob, "bytes": list(piece)}


class CompletionFormatter(Formatter):
    id_prefix = "cmpl"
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
            "top_logprobs": [score and self._top(score) for score in scores],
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

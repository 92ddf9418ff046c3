"""What the server asks of each API's formatter."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from quantkit.runtime.params import Completion
from quantkit.runtime.server.errors import ApiError

# ASCII, so no client finds a line break. An iterator is written as a list.
dumps = json.JSONEncoder(separators=(",", ":"), default=list).encode


def fragments(value: object) -> Iterator[str]:
    """As `dumps`, but an iterator in a dict is taken a few items at a time."""
    if isinstance(value, dict) and value:
        for at, (key, inner) in enumerate(value.items()):
            yield f"{',' if at else '{'}{dumps(key)}:"
            yield from fragments(inner)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        comma = ""
        while items := list(islice(value, 32)):
            yield comma + dumps(items)[1:-1]
            comma = ","
        yield "]"
    else:
        yield dumps(value)


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # among the prompt's
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion's

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def add(self, piece: Completion, with_prompt: bool) -> None:
        if with_prompt:
            self.prompt_tokens += len(piece.prompt_token_ids)
            self.cached_tokens += piece.cached_tokens
        self.completion_tokens += len(piece.token_ids)
        self.reasoning_tokens += piece.reasoning_tokens


class Formatter(ABC):
    """Formats one request's outputs.

    A whole response is the texts that `add` gives for each, in the order of their indices, between
    the two of `response`. A stream is the server-sent events of `begin`, of `events` for each, and
    of `end` or `fail`.
    """

    needs_deltas = False  # even for a whole response

    def __init__(self, stream: bool | None) -> None:
        self.stream, self.usage = bool(stream), Usage()

    @abstractmethod
    def add(self, piece: Completion) -> Iterable[str]: ...

    @abstractmethod
    def response(self) -> tuple[str, str]: ...

    def begin(self) -> str:
        return ""

    @abstractmethod
    def events(self, piece: Completion) -> Iterable[str]: ...

    @abstractmethod
    def end(self) -> str: ...

    @abstractmethod
    def fail(self, error: ApiError) -> str: ...

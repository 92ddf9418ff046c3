"""What the server asks of each API's formatter."""

import json
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass

from quantkit.runtime.params import Completion
from quantkit.runtime.server.errors import ApiError

dumps = json.JSONEncoder(separators=(",", ":")).encode  # ASCII, so no client finds a line break


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion's

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def add(self, piece: Completion, with_prompt: bool) -> None:
        self.prompt_tokens += len(piece.prompt_token_ids) if with_prompt else 0
        self.completion_tokens += len(piece.token_ids)
        self.reasoning_tokens += piece.reasoning_tokens


class Formatter(ABC):
    """Formats one request's outputs.

    A whole response takes each through `add`, and is then `response`. A stream is the server-sent
    events of `begin`, of `events` for each, and of `end` or `fail`.
    """

    needs_deltas = False  # even for a whole response

    def __init__(self, stream: bool | None) -> None:
        self.stream, self.usage = bool(stream), Usage()

    @abstractmethod
    def add(self, piece: Completion) -> None: ...

    @abstractmethod
    def response(self) -> str: ...

    def begin(self) -> str:
        return ""

    @abstractmethod
    def events(self, piece: Completion) -> str: ...

    @abstractmethod
    def end(self) -> str: ...

    @abstractmethod
    def fail(self, error: ApiError) -> str: ...

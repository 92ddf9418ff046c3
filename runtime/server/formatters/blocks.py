"""An answer as a sequence of blocks, which is how the Responses and Messages APIs give it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from quantkit.runtime.params import Completion, FinishReason, ToolCall
from quantkit.runtime.server.bodies.base import Json
from quantkit.runtime.server.formatters.base import Formatter, dumps, new_id

Kind = Literal["reasoning", "text", "call"]
Events = Iterator[Json]


@dataclass
class Block:
    kind: Kind
    index: int
    call: ToolCall | None  # its first piece
    id: str = field(default_factory=lambda: new_id(""))
    deltas: list[str] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.deltas)

    def takes(self, kind: Kind, call: ToolCall | None) -> bool:
        return self.call.index == call.index if self.call and call else self.kind == kind


class BlockFormatter(Formatter):
    """One block is open at a time. A subclass gives the events as each opens, grows and closes."""

    needs_deltas = True  # a whole answer does not say which of its text came after a call

    def __init__(self, stream: bool | None) -> None:
        super().__init__(stream)
        self.blocks: list[Block] = []
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None

    def add(self, piece: Completion) -> Iterable[str]:
        for _ in self._take(piece):
            pass
        return ()

    def events(self, piece: Completion) -> Iterable[str]:
        return [self.encode(self._take(piece))]

    def encode(self, events: Iterable[Json]) -> str:
        return "".join(f"event: {event['type']}\ndata: {dumps(event)}\n\n" for event in events)

    def _take(self, piece: Completion) -> Events:
        blocks, first = self.blocks, not self.usage.prompt_tokens
        self.usage.add(piece, with_prompt=first)
        if first:
            yield from self.started()
        for kind, delta, call in self._deltas(piece):
            if not (blocks and blocks[-1].takes(kind, call)):
                if blocks:
                    yield from self.closed(blocks[-1])
                blocks.append(Block(kind, len(blocks), call))
                yield from self.opened(blocks[-1])
            if delta:
                blocks[-1].deltas.append(delta)
                yield from self.grown(blocks[-1], delta)
        if piece.finish_reason:
            self.finish_reason, self.stop_string = piece.finish_reason, piece.stop_string
            if blocks:
                blocks[-1].cut_short = piece.finish_reason == "length"
                yield from self.closed(blocks[-1])

    def _deltas(self, piece: Completion) -> list[tuple[Kind, str, ToolCall | None]]:
        """One token may end a block and begin the next, so the open block's delta goes first."""
        texts: list[tuple[Kind, str]] = [("reasoning", piece.reasoning), ("text", piece.text)]
        deltas: list[tuple[Kind, str, ToolCall | None]] = [(k, t, None) for k, t in texts if t]
        deltas += [("call", call.arguments, call) for call in piece.tool_calls]
        if self.blocks:
            deltas.sort(key=lambda delta: not self.blocks[-1].takes(delta[0], delta[2]))
        return deltas

    def started(self) -> Events:
        """The first output has come, so the prompt's tokens are counted."""
        yield from ()

    @abstractmethod
    def opened(self, block: Block) -> Events: ...

    @abstractmethod
    def grown(self, block: Block, delta: str) -> Events: ...

    @abstractmethod
    def closed(self, block: Block) -> Events: ...

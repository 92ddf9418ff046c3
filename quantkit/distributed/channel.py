"""The control channel: JSON messages between the driver, which is rank 0, and each worker.

Commands, heartbeats and the handshake all use this one wire format. Nothing is ever pickled, so
nothing here or in its users calls torch's `*_object` collectives.
"""

import json
import operator
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.models.model import Model

# A receive must know its size. So a message begins with a frame of fixed size, which holds its
# length and usually all of its text, and only a longer one takes a second send.
_FRAME_BYTES, _LENGTH_BYTES = 4096, 8
_GROUP_TIMEOUT = timedelta(0)  # torch then waits for as long as the process group allows
_MODEL, _PATH = "quantkit.model", "quantkit.path"  # keys that mark these types in JSON


def _to_json(value: Any) -> object:
    if isinstance(value, Model):
        return {_MODEL: [value.source.name, value.source.revision, value.spec.context]}
    return {_PATH: str(value)} if isinstance(value, Path) else operator.index(value)  # NumPy's


def _from_json(value: dict[str, Any]) -> object:
    if _PATH in value:
        return Path(value[_PATH])
    return Model(*value[_MODEL]) if _MODEL in value else value


def _frames(message: object) -> tuple[Tensor, Tensor]:
    text = json.dumps(message, separators=(",", ":"), default=_to_json).encode()
    raw = bytearray(len(text).to_bytes(_LENGTH_BYTES) + text).ljust(_FRAME_BYTES)
    whole = torch.frombuffer(raw, dtype=torch.uint8)
    return whole[:_FRAME_BYTES], whole[_FRAME_BYTES:]


class Connection:
    """To one other member of a group. Up to `depth` sends are in flight before one is awaited."""

    def __init__(self, group: Any, other: int, depth: int = 0) -> None:
        self._group, self.other, self._depth = group, other, depth
        self._in_flight: deque[Any] = deque()

    def send_tensor(self, tensor: Tensor, timeout: timedelta = _GROUP_TIMEOUT) -> None:
        """It must be contiguous, and not change afterwards."""
        if len(tensor):
            self._in_flight.append(self._group.send([tensor], self.other, 0))
            if len(self._in_flight) > self._depth:
                self._in_flight.popleft().wait(timeout)

    def receive_tensor(self, into: Tensor, timeout: timedelta = _GROUP_TIMEOUT) -> Tensor:
        if len(into):
            self._group.recv([into], self.other, 0).wait(timeout)
        return into

    def send(self, message: object, timeout: timedelta = _GROUP_TIMEOUT) -> None:
        for frame in _frames(message):
            self.send_tensor(frame, timeout)

    def receive(self, timeout: timedelta = _GROUP_TIMEOUT) -> Any:
        def read(count: int) -> bytes:
            frame = torch.empty(max(count, 0), dtype=torch.uint8)
            return self.receive_tensor(frame, timeout).numpy().tobytes()

        first = read(_FRAME_BYTES)
        length, text = int.from_bytes(first[:_LENGTH_BYTES]), first[_LENGTH_BYTES:]
        return json.loads(text[:length] + read(length - len(text)), object_hook=_from_json)


def connect_to_driver(group: Any, depth: int = 0) -> list[Connection]:
    """The driver's connections to all workers, or a worker's one connection to the driver."""
    others = [0] if group.rank() else range(1, group.size())
    return [Connection(group, other, depth) for other in others]


@dataclass(frozen=True)
class ControlChannel:
    """Every rank must make the same calls in the same order. With one rank, they cost nothing.

    A message is JSON data, so tuples arrive as lists. It may also hold paths and models. A `Model`
    travels by name: the receiver opens its own copy, of which it reads only the config so far.
    """

    rank: int = 0
    size: int = 1
    connections: Sequence[Connection] = ()  # as from `connect_to_driver`

    @property
    def is_driver(self) -> bool:
        return self.rank == 0

    def broadcast(self, message: object = None, ranks: int | None = None) -> Any:
        """The driver's `message`, on every rank. The driver may send it to only the first few."""
        if not self.is_driver:
            return self.connections[0].receive()
        if connections := self.connections[: (ranks or self.size) - 1]:
            frames = _frames(message)
            for connection in connections:
                for frame in frames:
                    connection.send_tensor(frame)
        return message

    def gather(self, message: object) -> list[Any]:
        """Each rank's `message` on the driver, and an empty list on the workers."""
        if self.is_driver:
            return [message, *(connection.receive() for connection in self.connections)]
        self.connections[0].send(message)
        return []

    def all_gather(self, message: object = None) -> list[Any]:
        return list(self.broadcast(self.gather(message)))

    def barrier(self) -> None:
        self.all_gather()

    def handshake(self, terms: Mapping[str, object]) -> None:
        """Refuse to go on unless all ranks have the same terms, which are named for the user."""
        ours = {name: str(term) for name, term in terms.items()}
        for rank, theirs in enumerate(self.gather(ours)):
            for name in ours:
                if ours[name] != theirs.get(name):
                    raise QuantkitError(
                        f"Ranks 0 and {rank} differ in {name}: {ours[name]} and "
                        f"{theirs.get(name)}. Run the same command on every host, with one "
                        "version of quantkit and copies of the same files."
                    )
        self.broadcast()

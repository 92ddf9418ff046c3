"""The control channel: messages between the driver, which is rank 0, and each worker.

Commands, heartbeats and results all have one wire format: JSON, and then the bytes of any tensors
in it. Nothing is pickled, so neither this nor its users may call torch's `*_object` collectives.
"""

import json
import operator
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from quantkit.errors import QuantkitError
from quantkit.models.model import Model

# A receive must know its size. So a message begins with a frame of fixed size, which holds its
# length and usually all of its text, and only a longer one takes a second send.
_FRAME_BYTES, _LENGTH_BYTES = 4096, 8
_GROUP_TIMEOUT = timedelta(0)  # torch then waits for as long as the process group allows
_TYPE = "quantkit.type"  # the key that marks a value which JSON has no type for
_CPU = torch.device("cpu")


def _bytes(tensor: Tensor) -> Tensor:
    """A view of its bytes, since not every dtype can be sent."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _encode(message: object) -> tuple[Sequence[Tensor], list[Tensor]]:
    """The frames of its text, and the bytes of its tensors."""
    tensors = []

    def tag(value: Any) -> object:
        match value:
            case Tensor():
                tensors.append(_bytes(value))
                return {_TYPE: ["tensor", str(value.dtype).removeprefix("torch."), value.shape]}
            case Model(source=source, spec=spec):
                return {_TYPE: ["model", source.name, source.revision, spec.context]}
            case Path():
                return {_TYPE: ["path", str(value)]}
        return operator.index(value)  # NumPy's integers

    text = json.dumps(message, separators=(",", ":"), default=tag).encode()
    raw = bytearray(len(text).to_bytes(_LENGTH_BYTES) + text).ljust(_FRAME_BYTES)
    return torch.frombuffer(raw, dtype=torch.uint8).tensor_split([_FRAME_BYTES]), tensors


def _decode(text: bytes, device: torch.device) -> tuple[Any, list[Tensor]]:
    """The message, and the bytes of its tensors, which are still to be received."""
    tensors = []

    def untag(value: dict[str, Any]) -> object:
        match value.get(_TYPE):
            case ["tensor", dtype, shape]:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
                tensors.append(_bytes(tensor))
                return tensor
            case ["model", name, revision, context]:
                return Model(name, revision, context)
            case ["path", path]:
                return Path(path)
        return value

    return json.loads(text, object_hook=untag), tensors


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
        for part in chain(*_encode(message)):
            self.send_tensor(part.cpu(), timeout)

    def receive(self, timeout: timedelta = _GROUP_TIMEOUT) -> Any:
        message, tensors = _decode(self.receive_text(timeout), _CPU)
        for tensor in tensors:
            self.receive_tensor(tensor, timeout)
        return message

    def receive_text(self, timeout: timedelta = _GROUP_TIMEOUT) -> bytes:
        def read(count: int) -> bytes:
            frame = torch.empty(max(count, 0), dtype=torch.uint8)
            return self.receive_tensor(frame, timeout).numpy().tobytes()

        first = read(_FRAME_BYTES)
        length, text = int.from_bytes(first[:_LENGTH_BYTES]), first[_LENGTH_BYTES:]
        return text[:length] + read(length - len(text))


def connect_to_driver(group: Any, depth: int = 0) -> list[Connection]:
    """The driver's connections to all workers, or a worker's one connection to the driver."""
    others = [0] if group.rank() else range(1, group.size())
    return [Connection(group, other, depth) for other in others]


@dataclass(frozen=True)
class ControlChannel:
    """Every rank must make the same calls in the same order. With one rank, they cost nothing.

    A message is JSON data, so tuples arrive as lists. It may also hold tensors, paths and models.
    A `Model` travels by name, and the receiver opens its own copy.
    """

    rank: int = 0
    size: int = 1
    connections: Sequence[Connection] = ()  # as from `connect_to_driver`
    device: torch.device = _CPU

    @property
    def is_driver(self) -> bool:
        return self.rank == 0

    def broadcast(self, message: object = None, ranks: int | None = None) -> Any:
        """The driver's `message` on every rank, or on only the first `ranks`.

        Its tensors go to each rank's device through torch's default group, so by NCCL on GPUs.
        """
        tensors: list[Tensor] = []
        if not self.is_driver:
            message, tensors = _decode(self.connections[0].receive_text(), self.device)
        elif connections := self.connections[: (ranks or self.size) - 1]:
            frames, tensors = _encode(message)
            for connection, frame in product(connections, frames):
                connection.send_tensor(frame)
        for tensor in tensors:
            distributed.broadcast(tensor.to(self.device), 0)
        return message

    def gather(self, message: object) -> list[Any]:
        """On the driver, each rank's `message`, the workers' tensors on the CPU. Elsewhere, []."""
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

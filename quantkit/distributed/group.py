"""Long work on several ranks. Rank 0 runs the command and gives orders, which the others carry out.

So only rank 0 reads the data, decides, writes the output and speaks, and the ranks cannot come to
different conclusions. They exchange JSON and bare tensors.
"""

import gc
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from quantkit import __version__
from quantkit.distributed.channel import ControlChannel
from quantkit.distributed.launch import Place
from quantkit.distributed.session import torch_session
from quantkit.errors import QuantkitError
from quantkit.formats.workspace import Workspace
from quantkit.kernels.select import choose_device, choose_threads

Task = Callable[..., object]
"""What another rank does for an order, given the group, its own workspace and the arguments."""
_CPU = torch.device("cpu")


def _layout(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: [str(x.dtype).removeprefix("torch."), x.shape] for name, x in tensors.items()}


def _bytes(tensor: Tensor) -> Tensor:
    """Not every dtype can be sent."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


@dataclass(frozen=True)
class ProcessGroup(ControlChannel):
    """The control channel, with collectives for tensors and this rank's device and threads."""

    device: torch.device = _CPU
    device_option: str = "cpu"  # for the kernels, which "auto" lets fall back to the CPU
    threads: int | None = None

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def broadcast_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rank 0's tensors, on every rank."""
        layout = self.broadcast(_layout(tensors))
        shared = self._room(layout) if self.rank else dict(tensors)
        for tensor in shared.values():
            distributed.broadcast(_bytes(tensor).to(self.device), 0)
        return shared

    def gather_tensors(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        """On rank 0, each rank's tensors, those of the others in host memory. Elsewhere, none."""
        layouts = self.gather(_layout(tensors))
        if not self.is_driver:
            for tensor in tensors.values():
                self.connections[0].send_tensor(_bytes(tensor).cpu())
            return []
        parts = [self._room(layout, "cpu") for layout in layouts[1:]]
        for connection, part in zip(self.connections, parts, strict=True):
            for tensor in part.values():
                connection.receive_tensor(_bytes(tensor))
        return [dict(tensors), *parts]

    def reduce(self, tensor: Tensor) -> None:
        """Rank 0's becomes the sum of all. The others' are spoilt."""
        distributed.reduce(tensor, 0)

    def order(self, task: Task, **arguments: object) -> None:
        """Start the others on `task`, in which rank 0 must then play its part."""
        self.broadcast({"task": task.__name__, "arguments": arguments})

    @contextmanager
    def claim(self, workspace: Workspace, identity: dict[str, Any]) -> Iterator[None]:
        """`workspace.claim`, with a folder in it for each other rank, on that rank's host.

        The software, the kind of device and the number of ranks join the `identity`.
        """
        identity = identity | {"software": [__version__, torch.__version__, self.device.type]}
        identity |= {"ranks": self.size} if self.size > 1 else {}
        with workspace.claim(identity):
            self.broadcast([workspace.folder, identity])
            self.all_gather()
            yield

    def dismiss(self, result: object) -> None:
        self.broadcast({"result": result})
        self.all_gather()  # they have cleared up

    def obey(self, tasks: Sequence[Task]) -> Any:
        """All that the other ranks do. It returns what rank 0 dismisses them with."""
        known, (folder, identity) = {task.__name__: task for task in tasks}, self.broadcast()
        workspace = Workspace(folder / f"rank-{self.rank}")
        with workspace.claim(identity):
            self.all_gather()
            while "task" in (order := self.broadcast()):
                known[order["task"]](self, workspace, **order["arguments"])
                gc.collect()  # one task's weights must be gone before the next reads its own
        shutil.rmtree(workspace.folder, ignore_errors=True)
        with suppress(OSError):  # another rank of this host may be the last to leave it
            folder.rmdir()
        self.all_gather()
        return order["result"]

    def _room(self, layout: dict[str, Any], device: str | None = None) -> dict[str, Tensor]:
        return {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device=device or self.device)
            for name, (dtype, shape) in layout.items()
        }


SINGLE_PROCESS = ProcessGroup()


def given_ranks() -> tuple[int, int]:
    """This process's rank and the number of ranks, if a launcher started it, or 0 and 1."""
    place = Place.given()
    return (place.rank, place.size) if place else (0, 1)


@contextmanager
def open_group(
    size: int, device: str, threads: int | None, arguments: Sequence[str] = ()
) -> Iterator[ProcessGroup]:
    """A `torch_session` on the ranks of a launcher, or on others started as `python ARGUMENTS`."""
    chosen = choose_device(device)
    if size == 1:
        with torch_session(threads):
            yield ProcessGroup(device=chosen, device_option=device, threads=threads)
        return
    from quantkit.distributed.worker_group import WorkerGroup

    if distributed.is_initialized():
        raise QuantkitError(
            "This process already has a default process group, and quantkit makes its own. "
            "Call torch.distributed.destroy_process_group() first."
        )
    place = Place.among(size)
    chosen, logger = place.device(chosen), logging.getLogger("quantkit")
    threads, level = place.threads(choose_threads(threads)), logger.level
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)  # which is also what "auto" then means
        device = device if device == "auto" else str(chosen)
    try:
        logger.setLevel(logging.ERROR if place.rank else level)
        with WorkerGroup(size, arguments) as workers:
            connections = workers.connect({"--device": chosen.type}).connections
            with workers.default_group(chosen), torch_session(threads):
                yield ProcessGroup(place.rank, size, connections, chosen, device, threads)
    finally:
        logger.setLevel(level)
        if distributed.is_initialized():
            distributed.destroy_process_group()

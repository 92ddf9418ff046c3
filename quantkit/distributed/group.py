"""The process group of calibration and training, which run the same program on every rank (SPMD).

Reading the data, deciding, and writing the output go through `on_driver`, so only rank 0 needs the
files, and the ranks cannot come to different conclusions.
"""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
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
from quantkit.models.identity import fingerprint
from quantkit.models.model import Model


@dataclass(frozen=True)
class ProcessGroup(ControlChannel):
    """The control channel, with the steps that such programs have in common."""

    device_option: str = "cpu"  # for the kernels, which "auto" lets fall back to the CPU
    threads: int | None = None

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def on_driver(self, function: Callable[..., object], *arguments: object) -> Any:
        """Call `function` on the driver alone, and give every rank its result as a message."""
        return self.broadcast(function(*arguments) if self.is_driver else None)

    def once(self, workspace: Workspace, name: str, compute: Callable[[], object]) -> Any:
        """`Workspace.once` for work that takes every rank. The driver keeps the record."""
        if self.on_driver(lambda: workspace.recall(name) is None):
            self.on_driver(workspace.record, name, compute())
        return self.on_driver(workspace.recall, name)

    def check_copies(self, model: Model) -> None:
        """Refuse a worker's copy of the model if it differs. This downloads the weights."""
        if self.size > 1 and (own := fingerprint(model)) != self.broadcast(own):
            raise QuantkitError(
                f"{model.source.name} is not the model that rank 0 has under that name. "
                "Copy the same files to every host."
            )

    def reduce(self, tensor: Tensor) -> None:
        """The driver's tensor becomes the sum of all. The workers' are left undefined."""
        if self.size > 1:
            distributed.reduce(tensor, 0)

    @contextmanager
    def claim(self, workspace: Workspace, identity: dict[str, Any]) -> Iterator[Workspace]:
        """`Workspace.claim` with the driver's arguments. It gives this rank's own workspace.

        A worker's is a folder in the driver's, on the worker's host, and is removed on success.
        The software, the kind of device and the number of ranks join the `identity`.
        """
        if self.is_driver:
            identity = identity | {"software": [__version__, torch.__version__, self.device.type]}
            identity |= {"ranks": self.size} if self.size > 1 else {}
            with workspace.claim(identity):  # before the workers do, as it may empty the folder
                self.broadcast([workspace.folder, identity])
                self.barrier()
                yield workspace
            self.broadcast()  # the output is published, so nothing need be resumed
        else:
            folder, identity = self.broadcast()
            own = Workspace(folder / f"rank-{self.rank}")
            with own.claim(identity):
                self.barrier()
                yield own
            self.broadcast()
            shutil.rmtree(own.folder, ignore_errors=True)
            with suppress(OSError):  # another worker of this host may be the last to leave it
                folder.rmdir()
        self.barrier()


SINGLE_PROCESS = ProcessGroup()


def given_ranks() -> tuple[int, int]:
    """This process's rank and the number of ranks, if a launcher started it, or 0 and 1."""
    place = Place.given()
    return (place.rank, place.size) if place else (0, 1)


@contextmanager
def open_group(
    size: int, device: str, threads: int | None, arguments: Sequence[str] = ()
) -> Iterator[ProcessGroup]:
    """A `torch_session` on the ranks of a launcher, or with workers run as `python ARGUMENTS`."""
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

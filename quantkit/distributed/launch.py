"""This process's rank, and starting the workers of one host with torchrun's launcher."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from quantkit.errors import QuantkitError

_STORE, _PARENT = "QUANTKIT_RANKS_STORE", "QUANTKIT_RANKS_PARENT"
_COUNTS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int  # among those on this host
    local_size: int
    store: str | None = None  # the file at which the ranks meet, unless torchrun started them
    parent: int | None = None  # the process of rank 0, if that started this one

    @staticmethod
    def given() -> "Place | None":
        """If a launcher has made this process one of several ranks."""
        values = [os.environ.get(name, "") for name in _COUNTS]
        meeting = _STORE in os.environ or "MASTER_PORT" in os.environ
        if not (meeting and all(map(str.isdecimal, values)) and int(values[1]) > 1):
            return None
        rank, size, local_rank, local_size = map(int, values)
        parent = int(os.environ[_PARENT]) if _PARENT in os.environ else None
        return Place(rank, size, local_rank, local_size, os.environ.get(_STORE), parent)

    @staticmethod
    def among(size: int) -> "Place":
        """The given one, or else that of a rank 0 which will start the others on this host."""
        return Place.given() or Place(0, size, 0, size)

    def threads(self, on_host: int) -> int:
        return max(1, on_host // self.local_size)

    def device(self, first: torch.device) -> torch.device:
        """The ranks of a host take the GPUs from `first` on."""
        if first.type == "cpu":
            return first
        if first.index + self.local_size > (count := torch.cuda.device_count()):
            raise QuantkitError(
                f"{self.local_size} ranks need a GPU each from {first} on, and this host has "
                f"{count}. Use fewer ranks, more hosts with torchrun, or --device cpu."
            )
        return torch.device("cuda", first.index + self.local_rank)


class LocalRanks:
    """Ranks 1 and up, each running `python ARGUMENTS`, out of reach of the terminal's Ctrl-C."""

    def __init__(self, place: Place, arguments: Sequence[str]) -> None:
        # torchrun's higher-level launchers would take over this process's signals.
        from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

        # With -P and this path, they import the very code that this process has.
        path = os.pathsep.join(entry or "." for entry in sys.path)
        common = {_STORE: str(place.store), _PARENT: str(os.getpid()), "PYTHONPATH": path}
        command = sys.executable, ("-P", *arguments)
        self._processes: list[subprocess.Popen[bytes]] = []
        for rank in range(1, place.size):
            counts = dict(zip(_COUNTS, map(str, (rank, place.size) * 2), strict=True))
            environment = counts | common
            handler = SubprocessHandler(*command, environment, None, None, rank, numa_options=None)
            self._processes.append(handler.proc)

    def ended(self) -> int | None:
        """A rank that is no longer running."""
        statuses = enumerate((process.poll() for process in self._processes), 1)
        return next((rank for rank, status in statuses if status is not None), None)

    def reap(self, timeout: float) -> None:
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            process.kill()
            process.wait()

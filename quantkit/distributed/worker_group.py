"""Joining the ranks that torchrun started, or starting them here. When one fails, all end.

Rank 0 is the driver, which reports to the user, and the others are workers. Ranks on one host meet
at a private file and listen only on loopback.
"""

import ipaddress
import logging
import math
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import torch

from quantkit import __version__
from quantkit.distributed.channel import ControlChannel, connect_to_driver
from quantkit.distributed.heartbeat import FOREVER, Heartbeat
from quantkit.distributed.launch import LocalRanks, Place
from quantkit.errors import QuantkitError
from quantkit.phrases import first_line

distributed: Any = torch.distributed  # whose classes are not exported to type checkers
_log = logging.getLogger(__name__)
_ARRIVAL = timedelta(minutes=30)  # other hosts may be downloading the model
_QUIET_SECONDS = 10
_UNUSED_TAG = 1
_HEARTBEAT = "heartbeat"  # the first group. Until it is up, only polling sees a rank die
_joined = count()  # gives each WorkerGroup its own keys in torchrun's store, which outlives it


class RankError(QuantkitError):
    """Another rank has failed, or is gone."""


def _one_host(place: Place) -> bool:
    address = os.environ.get("MASTER_ADDR", "")
    with suppress(ValueError):
        if ipaddress.ip_address(address).is_loopback:
            return True
    return place.local_size == place.size or address == "localhost"


class WorkerGroup(AbstractContextManager["WorkerGroup"]):
    """Joins the ranks of a launcher, if there is one. Else this process is the driver of `size`.

    It then starts the workers as `python ARGUMENTS`, each of which must make a `WorkerGroup` too.
    """

    def __init__(self, size: int, arguments: Sequence[str] = ()) -> None:
        self.failure: str | None = None
        self.on_end: Callable[[], None] = lambda: None  # called when another rank leaves or fails
        self._failed, self._left = threading.Event(), False
        self._groups: list[Any] = []
        self._on_gpus: list[Any] = []  # the groups that have NCCL alone
        self._local: LocalRanks | None = None
        given = Place.given()
        if given and given.size != size:
            raise QuantkitError(
                f"torchrun started {given.size} ranks, and the options call for {size}. Make "
                "--nnodes times --nproc-per-node equal to --tp times --pp."
            )
        store = None if given else f"{tempfile.mkdtemp(prefix='quantkit-ranks-')}/store"
        self.place = place = given or Place(0, size, 0, size, store)
        self.rank, self.size = place.rank, size
        try:
            if not given:
                self._local = LocalRanks(place, arguments)
            self._open_store()
            connections = connect_to_driver(self.group(_HEARTBEAT, range(size)))
        except BaseException as error:
            self._clear_up(timeout=0)
            if self._orphaned():
                self.failure = "Rank 0 is gone."
                self.exit(1)
            if isinstance(error, RuntimeError):
                raise RankError(
                    f"The ranks could not connect ({first_line(error)}). See the logs of the "
                    "others. Between hosts, set GLOO_SOCKET_IFNAME to the network interface that "
                    "joins them."
                ) from None
            raise
        self.heartbeat = Heartbeat(connections, place.local_size < size, self._ended)
        self.heartbeat.start()

    def connect(self, terms: Mapping[str, object], depth: int = 0) -> ControlChannel:
        """The control channel, once all ranks are found to agree on the version and the `terms`."""
        group = self.group("control", range(self.size))
        channel = ControlChannel(self.rank, self.size, connect_to_driver(group, depth))
        channel.handshake({"quantkit's version": __version__, **terms})
        return channel

    def group(self, name: str, ranks: Sequence[int], device: torch.device | None = None) -> Any:
        """A gloo group, or for a GPU an NCCL one, that torch's global state knows nothing of.

        Only its members call this, and they are numbered in the order of `ranks`.
        """
        self._await(name, ranks)
        where = distributed.PrefixStore(name, self._store), ranks.index(self.rank), len(ranks)
        with self._interfaces():
            if device and device.type == "cuda":
                group = distributed.ProcessGroupNCCL(*where, distributed.ProcessGroupNCCL.Options())
                group.eager_connect_single_device(device)
                self._on_gpus.append(group)
            else:  # its receives keep this first timeout, and an idle rank waits in one
                group = distributed.ProcessGroupGloo(*where, FOREVER)
        group.set_timeout(FOREVER)  # the heartbeat tells a dead rank from a slow one
        self._groups.append(group)
        return group

    @contextmanager
    def default_group(self, device: torch.device) -> Iterator[None]:
        """Make all ranks torch's default group, for the functions of `torch.distributed`."""
        self._await("default", range(self.size))
        on_gpu = device.type == "cuda"
        with self._interfaces():
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
                store=distributed.PrefixStore("default", self._store),
                rank=self.rank,
                world_size=self.size,
                timeout=FOREVER,
                device_id=device if on_gpu else None,
            )
        self._groups.append(distributed.group.WORLD)
        yield
        distributed.destroy_process_group()

    def explain(self, error: BaseException) -> BaseException:
        """A connection breaks when another rank fails, and the heartbeat then brings the cause."""
        if isinstance(error, RuntimeError) and self._failed.wait(2):
            return RankError(self.failure)
        return error

    def leave(self, error: BaseException | None = None) -> None:
        """An `error` ends every rank. The driver waits for the workers that it started."""
        if self._left:
            return
        self._left = True
        cause = self.failure or ""
        if error and not cause:
            reason = str(error) if isinstance(error, QuantkitError) else repr(error)
            cause = f"Rank {self.rank} has stopped: {reason}"
        self.heartbeat.end(cause)
        self.heartbeat.join()
        self._clear_up(timeout=5)

    def exit(self, status: int) -> NoReturn:
        """From any thread, as the main one may be waiting for a rank that is gone."""
        if self.place.store and self.failure:
            shutil.rmtree(Path(self.place.store).parent, ignore_errors=True)
        for stream in sys.stdout, sys.stderr:
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        cause = error and self.explain(error)
        self.leave(cause)
        if self.rank and isinstance(cause, QuantkitError) and self.place.store:
            self.exit(1)  # the driver reports it, on the same terminal
        if cause and cause is not error:
            raise cause from None

    def _open_store(self) -> None:
        place = self.place
        if place.store:
            store, prefix = distributed.FileStore(place.store, -1), "quantkit"
        else:
            store = next(distributed.rendezvous("env://", timeout=_ARRIVAL))[0]
            prefix = f"quantkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_joined)}"
        self._store = distributed.PrefixStore(prefix, store)

    def _orphaned(self) -> bool:
        """Whether the driver that started this process is gone, perhaps during its imports."""
        return self.place.parent not in (None, os.getppid())

    def _await(self, name: str, ranks: Sequence[int]) -> None:
        """It polls, since a wait inside torch would see neither Ctrl-C nor a rank's death."""
        self._store.set(f"here/{name}/{self.rank}", "")
        deadline = time.monotonic() + _ARRIVAL.total_seconds()
        note_at = math.inf if self.place.store else time.monotonic() + _QUIET_SECONDS
        while not self._store.check([f"here/{name}/{rank}" for rank in ranks]):
            if self.failure:
                raise RankError(self.failure)
            if name == _HEARTBEAT and self._local and (rank := self._local.ended()):
                raise RankError(f"Rank {rank} ended as it started. Its output is above, if any.")
            if time.monotonic() > deadline or self._orphaned():
                raise RankError("Not all ranks arrived. Run the same command on every host.")
            if time.monotonic() > note_at:
                note_at = math.inf
                _log.info("Rank %d is waiting for the other ranks.", self.rank)
            time.sleep(0.02)

    @contextmanager
    def _interfaces(self) -> Iterator[None]:
        """Left alone, gloo and NCCL listen on the host's outward address."""
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if _one_host(self.place) else ()
        before = {name: os.environ.get(name) for name in names}
        loopback = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"
        for name, chosen in before.items():  # under torchrun, the user knows better
            os.environ[name] = chosen if chosen and not self.place.store else loopback
        try:
            yield
        finally:
            for name, chosen in before.items():
                del os.environ[name]
                os.environ.update({} if chosen is None else {name: chosen})

    def _ended(self, cause: str) -> None:
        if self._left or self.failure:
            return
        if cause:
            self.failure = cause
            if self.rank:
                if not self.place.store:
                    _log.error(cause)
                self.exit(1)
            self._failed.set()
            self.heartbeat.end(cause)
            self._interrupt_waits()
        self.on_end()

    def _interrupt_waits(self) -> None:
        """A group has NCCL, gloo or both, and each ignores or refuses the call for the other."""
        for group in self._groups:
            if group in self._on_gpus:
                # It ends the kernels that wait at once, but from NCCL 2.26 it returns only when
                # the CUDA graphs that hold them are gone.
                threading.Thread(target=group.abort, name="nccl-abort", daemon=True).start()
                continue
            with suppress(RuntimeError):
                group.abort()
            with suppress(RuntimeError):  # gloo has no abort, but a timeout closes its connections
                group.recv_anysource([torch.zeros(1)], _UNUSED_TAG).wait(timedelta(seconds=0.1))

    def _clear_up(self, timeout: float) -> None:
        if self._local:
            self._local.reap(timeout)
        if self.place.store and not self.rank:
            shutil.rmtree(Path(self.place.store).parent, ignore_errors=True)

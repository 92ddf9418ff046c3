"""How ranks learn that one of them has ended, whatever their main threads are waiting for.

The driver has a connection to each worker, on which a thread sleeps at either end. A process that
dies closes its sockets, which wakes that thread. A host that vanishes does not, so between hosts
the connections also carry a heartbeat.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from enum import StrEnum, auto

from quantkit.distributed.channel import Connection

FOREVER = timedelta(days=3650)
_BEAT_SECONDS = 3
_SILENCE = timedelta(seconds=15)


class _Status(StrEnum):
    ALIVE = auto()
    DRAINING = auto()
    ENDED = auto()  # with the cause, if it is a failure


class Heartbeat:
    """`on_end` is called from another thread with the cause of a failure, or with ""."""

    def __init__(
        self, connections: Sequence[Connection], between_hosts: bool, on_end: Callable[[str], None]
    ) -> None:
        self.draining, self._on_end = threading.Event(), on_end
        self._open, self._lock = list(connections), threading.RLock()  # not yet told of the end
        self._closed = threading.Event()
        timeout = _SILENCE if between_hosts else FOREVER
        self._threads = [
            threading.Thread(target=self._listen, args=(connection, timeout), daemon=True)
            for connection in connections
        ]
        if between_hosts:
            self._threads.append(threading.Thread(target=self._beat, daemon=True))

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def announce_draining(self) -> None:
        """The driver has been told to stop, and needs the workers until its requests finish."""
        self._send(_Status.DRAINING)

    def end(self, cause: str) -> None:
        self._closed.set()
        self._send(_Status.ENDED, cause)

    def join(self) -> None:
        """A thread that woke inside torch while Python shuts down would abort the process."""
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_SILENCE.total_seconds())

    def _send(self, status: _Status, cause: str = "", only: Connection | None = None) -> None:
        with self._lock:
            for connection in [each for each in self._open if only in (None, each)]:
                if status == _Status.ENDED:
                    self._open.remove(connection)
                with suppress(RuntimeError):  # the thread that listens on it will fail too
                    connection.send([status, cause], _SILENCE)

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS):
            self._send(_Status.ALIVE)

    def _listen(self, connection: Connection, timeout: timedelta) -> None:
        status, rank = _Status.ALIVE, connection.other
        try:
            while status != _Status.ENDED:
                status, cause = connection.receive(timeout)
                if status == _Status.DRAINING:
                    self.draining.set()
        except RuntimeError:
            cause = f"Rank {rank} was killed or cut off. See the log of its host, and start again."
        self._send(_Status.ENDED, only=connection)  # which lets the thread at the far end go
        self._on_end(cause)

"""How ranks learn that one of them has ended, whatever their main threads are waiting for.

Rank 0 has a line to each of the others, on which a thread sleeps at either end. A process that
dies closes its sockets, which wakes that thread. A host that vanishes does not, so between hosts
the lines also carry a pulse.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch

FOREVER = timedelta(days=3650)
_PULSE_SECONDS = 3
_SILENCE = timedelta(seconds=15)
_NOTE_BYTES = 1024


class _Note(IntEnum):
    PULSE = 1
    DRAINING = 2
    END = 3  # with the cause, if it is a failure


class Heartbeat:
    """`on_end` is called from another thread with the cause of a failure, or with ""."""

    def __init__(
        self, group: Any, peers: Sequence[int], pulse: bool, on_end: Callable[[str], None]
    ) -> None:
        self.draining = threading.Event()
        self._group, self._on_end = group, on_end
        self._open, self._lock = set(peers), threading.RLock()  # those not yet told of the end
        self._closed = threading.Event()
        patience = _SILENCE if pulse else FOREVER
        self._threads = [
            threading.Thread(target=self._listen, args=(peer, patience), daemon=True)
            for peer in peers
        ]
        if pulse:
            self._threads.append(threading.Thread(target=self._beat, daemon=True))
        for thread in self._threads:
            thread.start()

    def announce_draining(self) -> None:
        self._tell(_Note.DRAINING)

    def end(self, cause: str) -> None:
        self._closed.set()
        self._tell(_Note.END, cause)

    def join(self) -> None:
        """A thread that woke inside torch while Python shuts down would abort the process."""
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_SILENCE.total_seconds())

    def _tell(self, kind: _Note, text: str = "", only: int | None = None) -> None:
        note = (bytes([kind]) + text.encode(errors="replace"))[:_NOTE_BYTES]
        tensor = torch.frombuffer(bytearray(note.ljust(_NOTE_BYTES)), dtype=torch.uint8)
        with self._lock:
            for peer in [each for each in self._open if only in (None, each)]:
                if kind == _Note.END:
                    self._open.remove(peer)
                with suppress(RuntimeError):  # its listener hears of that
                    self._group.send([tensor], peer, 0).wait(_SILENCE)

    def _beat(self) -> None:
        while not self._closed.wait(_PULSE_SECONDS):
            self._tell(_Note.PULSE)

    def _listen(self, peer: int, patience: timedelta) -> None:
        note = torch.zeros(_NOTE_BYTES, dtype=torch.uint8)
        try:
            while note[0] != _Note.END:
                self._group.recv([note], peer, 0).wait(patience)
                if note[0] == _Note.DRAINING:
                    self.draining.set()
            cause = note[1:].numpy().tobytes().decode(errors="replace").strip()
        except RuntimeError:
            cause = f"Rank {peer} was killed or cut off. See the log of its host, and start again."
        self._tell(_Note.END, only=peer)  # which lets the thread at the far end go
        self._on_end(cause)

"""Deadlines and a cap for connections.

uvicorn has no deadline for a request's headers or for a reader, and its own cap refuses everyone,
/health included, for as long as silent connections stay.
"""

import asyncio
import logging
import resource
import socket
import time
from contextlib import suppress
from typing import Any

import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

from quantkit.runtime.server.access import Record, Recorder
from quantkit.runtime.server.errors import ApiError
from quantkit.runtime.server.formatters.base import dumps
from quantkit.runtime.server.limits import Limits

_log = logging.getLogger(__name__)
_SPARE_FILES = 16
_READ_BYTES = 32_768  # from one connection in a turn, which keeps turns short
_PIPELINED_BYTES = 262_144
_SEND_BYTES = 131_072  # the kernel would take megabytes, and hide that nobody reads them


def _batch(connections: int) -> int:
    """How many to accept in a turn of the loop. In a flood, /health waits for those turns."""
    return max(connections // 16, 4)


def _affordable(wanted: int) -> int:
    """How many connections the limit on open files allows, once it is raised if it can be."""
    others = psutil.Process().num_fds() + _SPARE_FILES
    # It takes up to four turns to close the connections that a batch replaces.
    needed = others + wanted + 4 * _batch(wanted)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with suppress(ValueError, OSError):
        raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    most = wanted
    while most > 8 and others + most + 4 * _batch(most) > soft:
        most -= 1
    if most < wanted:
        _log.warning("There are files for only %d connections. Raise `ulimit -n` for more.", most)
    return most


class Connections:
    """At the cap, a new connection replaces the one that has kept the server waiting longest."""

    def __init__(self, limits: Limits, recorder: Recorder) -> None:
        self.limits, self.recorder = limits, recorder
        self.most = _affordable(limits.connections)
        self.batch = _batch(self.most)
        self.open: set[Connection] = set()
        self.awaited: dict[Connection, None] = {}  # those that owe a request or a read, in order

    def admit(self, connection: "Connection") -> None:
        if len(self.open) >= self.most:
            next(iter(self.awaited), connection).drop("crowded_out")
        if not connection.transport.is_closing():
            self.open.add(connection)

    def check_room(self) -> None:
        """An eighth is kept from long work, so that /health can always connect."""
        if len(self.open) - len(self.awaited) > self.most * 7 // 8:
            message = f"Most of the server's {self.most} connections are busy. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")


class Connection(H11Protocol):
    """Requests find theirs in `scope["state"]["connection"]`."""

    def __init__(self, group: Connections, **given: Any) -> None:
        super().__init__(**given)
        self.group, self.app_state = group, {**self.app_state, "connection": self}
        self.dropped_for: str | None = None
        self._request_timer: asyncio.TimerHandle | None = None
        self._asked_at = self.loop.time()
        self._stall_timer: asyncio.TimerHandle | None = None

    def drop(self, reason: str) -> None:
        if self.dropped_for is None:
            self.dropped_for = reason
            self.group.recorder.dropped.labels(reason).inc()
        self._forget()
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.max_size = _READ_BYTES  # type: ignore[attr-defined]
        transport.set_write_buffer_limits(0)  # so that any unsent byte starts the deadline
        with suppress(OSError):  # the client may have left already
            ours = transport.get_extra_info("socket")
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BYTES)
        self.group.admit(self)
        self._review()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if len(self.conn.trailing_data[0]) > _PIPELINED_BYTES:  # uvicorn reads on at each request
            self.drop("too_far_ahead")
        self._review()

    def on_response_complete(self) -> None:
        self.cycle.body = bytearray()  # the rest of a body that was refused
        self.group.awaited.pop(self, None)
        super().on_response_complete()
        self._review()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(None)
        self._review()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
        self._review()

    def send_400_response(self, msg: str) -> None:
        """As uvicorn's, but in JSON, with an id, and in the log."""
        if not self._answering:
            record = Record(started=time.perf_counter(), status=400)
            error = ApiError(400, "The request is not valid HTTP/1.1, or its headers are too long.")
            body = dumps(error.for_openai())
            head = (
                "HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: application/json"
                f"\r\nx-request-id: {record.id}\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write((head + body).encode())
            self.group.recorder.finish(record)
        self.transport.close()

    @property
    def _answering(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    def _review(self) -> None:
        """Note what the server now waits for. A body's deadline is `read_body`'s."""
        if self not in self.group.open:
            return
        between_requests = not (self._answering or self._stall_timer)
        if between_requests and not self._request_timer:
            # The rest of a body that was refused gets no more time than it had.
            since = self._asked_at if self.cycle and self.cycle.more_body else self.loop.time()
            due = since + self.group.limits.request_seconds
            self._request_timer = self.loop.call_at(due, self.drop, "no_request")
        elif self._request_timer and not between_requests:
            self._request_timer.cancel()
            self._request_timer, self._asked_at = None, self.loop.time()
        if between_requests or self._stall_timer or self.cycle.more_body:
            self.group.awaited.setdefault(self)
        else:
            self.group.awaited.pop(self, None)

    def _watch_reader(self, unsent_before: int | None) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == unsent_before:
            self.drop("not_reading")
        else:
            seconds = self.group.limits.stall_seconds
            self._stall_timer = self.loop.call_later(seconds, self._watch_reader, unsent)

    def _forget(self) -> None:
        self.group.open.discard(self)
        self.group.awaited.pop(self, None)
        for timer in (self._request_timer, self._stall_timer):
            if timer:
                timer.cancel()

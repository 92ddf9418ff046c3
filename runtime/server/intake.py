"""From a request's bytes to its body, in bounded memory, and off the event loop if it is long."""

import asyncio
import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from quantkit.runtime.server.bodies.base import Body
from quantkit.runtime.server.errors import ApiError
from quantkit.runtime.server.guards import MAX_BODY_BYTES
from quantkit.runtime.server.limits import Share

MAX_NODES = 250_000  # objects, arrays and keys in a body: each takes two bytes to send
_NODE_BYTES, _ITEM_BYTES = 100, 8  # about what Python takes for one of those, and for any value
_SMALL_PART = 4096
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{[:,'))
T = TypeVar("T")
B = TypeVar("B", bound=Body)


class Lane:
    """Threads whose queue is in the event loop, where work that is cancelled leaves at once."""

    def __init__(self, threads: int) -> None:
        self._threads, self._free = ThreadPoolExecutor(threads), asyncio.Semaphore(threads)

    async def run(self, work: Callable[[], T]) -> T:
        await self._free.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._threads, work)
        running.add_done_callback(self._release)
        return await asyncio.shield(running)

    def _release(self, running: "asyncio.Future[T]") -> None:
        self._free.release()
        running.exception()  # or asyncio would log it, if the client has left


class TrimmingLane(Lane):
    """For huge bodies. glibc would keep what each one freed, where no other thread can use it."""

    async def run(self, work: Callable[[], T]) -> T:
        def trimmed() -> T:
            _trim()
            try:
                return work()
            finally:
                _trim()

        return await super().run(trimmed)


def _trim() -> None:
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


async def run(lane: Lane | None, work: Callable[[], T]) -> T:
    return await lane.run(work) if lane else work()


async def read_body(http_request: Request, share: Share) -> bytearray:
    # One growing buffer for each of many bodies would fragment the heap.
    size, parts = 0, [bytearray()]
    if int(http_request.headers.get("content-length", 0)) <= MAX_BODY_BYTES:
        try:
            async for part in http_request.stream():
                if len(parts[-1]) < _SMALL_PART:  # or a trickle would take an object for each byte
                    parts[-1] += part
                else:
                    parts.append(bytearray(part))
                share.add(len(part))
                if (size := size + len(part)) > MAX_BODY_BYTES:
                    break
            else:
                share.settle()
                return bytearray().join(parts)
        except ClientDisconnect:
            raise ApiError(400, "The connection closed before the body ended.") from None
    raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send less.")


def _count(raw: bytearray) -> tuple[int, int]:
    """The nodes and the commas outside strings, found without building anything."""
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    outside = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    commas = int(np.count_nonzero(outside == ord(",")))
    return len(outside) - commas, commas


def parse(kind: type[B], raw: bytearray) -> tuple[B, int]:
    """Also gives about how many bytes more than `raw` the body takes."""
    nodes, commas = _count(raw) if len(raw) > 1000 else (0, 0)
    if nodes > MAX_NODES:
        message = f"The body has {nodes:,} objects, arrays and keys"
        raise ApiError(400, f"{message}, and the limit is {MAX_NODES:,}. Send less.")
    # pydantic's own JSON mode would copy a bad value for each branch of a union that refuses it.
    try:
        data = from_json(raw)
    except ValueError as error:
        raise ApiError(400, f"The body must be a JSON object. Invalid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return kind.model_validate(data), nodes * _NODE_BYTES + commas * _ITEM_BYTES

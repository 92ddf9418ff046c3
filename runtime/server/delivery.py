"""Sends an answer. Outputs become text as they come, whether or not the client keeps up."""

import asyncio
import zlib
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from typing import Any

from starlette.types import Receive, Send

from quantkit.errors import QuantkitError
from quantkit.runtime.engine import EngineStoppedError
from quantkit.runtime.params import Completion
from quantkit.runtime.server.access import Record
from quantkit.runtime.server.errors import explain
from quantkit.runtime.server.formatters.base import Formatter
from quantkit.runtime.server.limits import Share

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]
_CHUNK_BYTES = 32_768  # made or sent in one turn of the event loop
Outputs = AsyncIterator[list[Completion]]


async def _race(*works: Coroutine[Any, Any, object]) -> None:
    """Run them until one ends or fails."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def until_hang_up(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    async def hang_up() -> None:
        await receive()  # after the body, only a disconnect can come

    await _race(work, hang_up())


def _chunks(texts: Iterable[str]) -> Iterator[bytes]:
    parts, size = [], 0
    for text in texts:
        parts.append(text)
        if (size := size + len(text)) >= _CHUNK_BYTES:
            joined, parts, size = "".join(parts).encode(), [], 0
            yield from (
                joined[at : at + _CHUNK_BYTES] for at in range(0, len(joined), _CHUNK_BYTES)
            )
    if size:
        yield "".join(parts).encode()


class _Backlog:
    """Text that waits to be sent. It is mostly the same few keys, so much of it is compressed."""

    def __init__(self, share: Share, growth_is_progress: bool) -> None:
        self._share, self._progress = share, growth_is_progress
        self.chunks: deque[tuple[bytes, bool]] = deque()
        self.length = 0  # of all the text that was put in
        self.filled = asyncio.Event()

    async def put(self, texts: Iterable[str]) -> None:
        for chunk in _chunks(texts):
            self.length += len(chunk)
            packed = self._share.size > _CHUNK_BYTES and len(chunk) > 1000
            kept = zlib.compress(chunk, 1) if packed else chunk
            self.chunks.append((kept, packed))
            self._share.add(len(kept), progress=self._progress)
            self.filled.set()
            if len(chunk) > 1000:
                await asyncio.sleep(0)

    def take(self) -> bytes:
        taken = bytearray()
        while self.chunks and len(taken) < _CHUNK_BYTES:
            kept, packed = self.chunks.popleft()
            self._share.add(-len(kept))
            taken += zlib.decompress(kept) if packed else kept
        return bytes(taken)


class Delivery:
    def __init__(self, send: Send, share: Share, record: Record) -> None:
        self._send, self._share, self._record = send, share, record
        self.started = False

    async def whole(self, outputs: Outputs, formatter: Formatter) -> None:
        parts: dict[int, _Backlog] = defaultdict(lambda: _Backlog(self._share, True))
        async for pieces in outputs:
            pieces.reverse()
            while pieces:  # each is freed once it is text
                piece = pieces.pop()
                await parts[piece.index].put(formatter.add(piece))
        before, after = formatter.response()
        ordered = [parts[index] for index in sorted(parts)]
        await self.json([await self.keep([before]), *ordered, await self.keep([after])])

    async def stream(self, outputs: Outputs, formatter: Formatter) -> None:
        backlog, ended = _Backlog(self._share, False), False

        async def fill() -> None:
            nonlocal ended
            await backlog.put([formatter.begin()])
            try:
                async for pieces in outputs:
                    await backlog.put(text for piece in pieces for text in formatter.events(piece))
                last = formatter.end()
            except (QuantkitError, EngineStoppedError) as error:
                last, self._record.cut_short = formatter.fail(explain(error)), "error"
            await backlog.put([last])
            ended = True
            backlog.filled.set()
            await asyncio.Future()  # the race is over when the client has it all

        async def drain() -> None:
            while not ended or backlog.chunks:
                await backlog.filled.wait()
                backlog.filled.clear()
                await self._write([backlog], more=True)
            await self._write([], more=False)

        await self._start(_EVENT_HEADERS)
        await _race(fill(), drain())

    async def keep(self, texts: Iterable[str]) -> _Backlog:
        backlog = _Backlog(self._share, True)
        await backlog.put(texts)
        return backlog

    async def json(self, parts: list[_Backlog]) -> None:
        length = b"%d" % sum(part.length for part in parts)
        await self._start([(b"content-type", b"application/json"), (b"content-length", length)])
        await self._write(parts, more=False)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, parts: list[_Backlog], more: bool) -> None:
        body = b""
        for part in parts:
            while part.chunks:
                if len(body) >= _CHUNK_BYTES:
                    await self._send(
                        {"type": "http.response.body", "body": body, "more_body": True}
                    )
                    await asyncio.sleep(0)  # a quick reader never makes `send` wait
                    body = b""
                body += part.take()
        if body or not more:
            await self._send({"type": "http.response.body", "body": body, "more_body": more})

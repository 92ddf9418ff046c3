"""Carries jobs from the event loop to the engine's thread, and their news back to clients."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quantkit.errors import QuantkitError
from quantkit.runtime.engine import Engine, EngineStoppedError
from quantkit.runtime.params import Completion
from quantkit.runtime.request import Request
from quantkit.runtime.server.errors import ApiError, explain
from quantkit.runtime.server.formatters import Formatter

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class AsyncEngine:
    """Belongs to the event loop's thread."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine = engine
        self._unfinished = 0  # choices, running or waiting
        self._max_queue = max_queue
        self._alarms: dict[Request, asyncio.Event] = {}

    def notify(self, requests: Sequence[Request]) -> None:
        """Once for each step, however many requests it served."""
        for request in requests:
            if alarm := self._alarms.get(request):
                alarm.set()

    def check_alive(self) -> None:
        if self.engine.failure:
            raise ApiError(503, str(self.engine.failure))

    def _check_room(self, choices: int) -> None:
        # An idle server takes anything, or a large batch would be told to retry for ever.
        if (
            self._unfinished
            and self._unfinished + choices > self.engine.max_requests + self._max_queue
        ):
            message = f"The queue is full: it holds {self._max_queue} requests. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")

    async def generate(self, request: Request) -> AsyncGenerator[list[Completion], None]:
        """Run `job`, and yield what is new whenever there is any. Closing this cancels it."""
        left = len(request.sequences)
        self.check_alive()
        self._check_room(left)
        alarm = self._alarms[request] = asyncio.Event()
        self._unfinished += left
        self.engine.add_request(request)
        try:
            yield []
            while left:
                await alarm.wait()
                alarm.clear()
                pieces = []
                while request.outputs:
                    pieces.append(piece := request.next_output())
                    if piece.finish_reason:
                        left -= 1
                        self._unfinished -= 1
                yield pieces
        finally:
            del self._alarms[request]
            if left:
                self._unfinished -= left
                self.engine.abort_request(request)


class GenerationResponse(Response):
    """Runs a job for as long as its client is there, streamed or not."""

    def __init__(
        self, async_engine: AsyncEngine, request: Request, formatter: Formatter, usage: bool
    ) -> None:
        super().__init__()
        self._async_engine, self._request, self._formatter, self._usage = (
            async_engine,
            request,
            formatter,
            usage,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outputs = self._async_engine.generate(self._request)
        answering = asyncio.create_task(self._answer(outputs, scope, receive, send))
        hung_up = asyncio.ensure_future(receive())  # the body is read, so only that can come
        try:
            await asyncio.wait((answering, hung_up), return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            hung_up.cancel()
            await asyncio.wait((answering,))
            await outputs.aclose()
        if not answering.cancelled():
            answering.result()

    async def _answer(
        self, outputs: AsyncIterator[list[Completion]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        formatter = self._formatter
        await anext(outputs)  # a refusal is raised here, while it can still have its own status
        if not self._request.stream:
            choices = [formatter.choice(piece) async for pieces in outputs for piece in pieces]
            await Response(formatter.whole(choices), media_type="application/json")(
                scope, receive, send
            )
            return
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            async for pieces in outputs:
                body = "".join(map(formatter.event, pieces)).encode()
                await send({"type": "http.response.body", "body": body, "more_body": True})
            last = f"data: {formatter.whole([])}\n\n" if self._usage else ""
        except (QuantkitError, EngineStoppedError) as error:
            last = f"data: {explain(error).body}\n\n"
        await send({"type": "http.response.body", "body": f"{last}data: [DONE]\n\n".encode()})

"""Carries requests from the event loop to the engine's thread, and outputs back to clients."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from itertools import takewhile

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quantkit.errors import QuantkitError
from quantkit.runtime.engine import Engine, EngineStoppedError
from quantkit.runtime.params import Completion
from quantkit.runtime.request import Request
from quantkit.runtime.server.errors import ApiError, explain
from quantkit.runtime.server.formatters.base import Formatter

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class AsyncEngine:
    """The engine as the event loop sees it. The engine itself steps in another thread."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine = engine
        self._max_queue = max_queue
        self._events: dict[Request, asyncio.Event] = {}

    def notify(self, requests: Sequence[Request]) -> None:
        """Wake the requests that have new outputs. The engine's thread schedules this call."""
        for request in requests:
            if event := self._events.get(request):
                event.set()

    def check_alive(self) -> None:
        if self.engine.failure:
            raise ApiError(503, str(self.engine.failure))

    def _check_room(self, sequences: int) -> None:
        # An idle server takes anything, or a large batch would be told to retry for ever.
        unfinished = sum(request.unread for request in self._events)
        if unfinished and unfinished + sequences > self.engine.max_requests + self._max_queue:
            message = f"The queue is full: it holds {self._max_queue} requests. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")

    async def generate(self, request: Request) -> AsyncGenerator[list[Completion], None]:
        """Run `request`, and yield its outputs as they come. Closing the generator aborts it.

        The first list is empty, and says only that the request was accepted.
        """
        self.check_alive()
        self._check_room(request.unread)
        event = self._events[request] = asyncio.Event()
        self.engine.add_request(request)
        try:
            yield []
            while request.unread:
                await event.wait()
                event.clear()
                ready = list(request.outputs)
                sound = sum(1 for _ in takewhile(lambda each: isinstance(each, Completion), ready))
                yield [request.next_output() for _ in range(sound)]
                if sound < len(ready):
                    request.next_output()  # raises the failure, after all that came before it
        finally:
            del self._events[request]
            if request.unread:
                self.engine.abort_request(request)


class GenerationResponse(Response):
    """Runs a request, streamed or not, and aborts it if its client disconnects."""

    def __init__(self, async_engine: AsyncEngine, request: Request, formatter: Formatter) -> None:
        super().__init__()
        self._async_engine, self._request, self._formatter = async_engine, request, formatter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outputs = self._async_engine.generate(self._request)
        answering = asyncio.create_task(self._answer(outputs, scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait((answering, disconnect), return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            disconnect.cancel()
            await asyncio.wait((answering,))
            await outputs.aclose()
        if not answering.cancelled():
            answering.result()

    async def _answer(
        self, outputs: AsyncIterator[list[Completion]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        formatter = self._formatter
        await anext(outputs)  # a refusal is raised here, while it can still have its own status
        if not formatter.stream:
            async for pieces in outputs:
                for piece in pieces:
                    formatter.add(piece)
            response = Response(formatter.response(), media_type="application/json")
            await response(scope, receive, send)
            return

        async def write(events: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await write(formatter.begin())
        try:
            async for pieces in outputs:
                await write("".join(map(formatter.events, pieces)))
            last = formatter.end()
        except (QuantkitError, EngineStoppedError) as error:
            last = formatter.fail(explain(error))
        await write(last, more=False)

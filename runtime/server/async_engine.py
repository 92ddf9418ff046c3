"""Carries requests from the event loop to the engine's thread, and their outputs back."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

from quantkit.runtime.engine import Engine
from quantkit.runtime.params import Completion
from quantkit.runtime.request import Request
from quantkit.runtime.server.access import Record
from quantkit.runtime.server.errors import ApiError


class AsyncEngine:
    """The engine as the event loop sees it. The engine itself steps in another thread."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine = engine
        self._max_queue = max_queue
        self._events: dict[Request, asyncio.Event] = {}
        self._reserved = 0

    def notify(self, requests: Sequence[Request]) -> None:
        """Wake the requests that have new outputs. The engine's thread schedules this call."""
        for request in requests:
            if event := self._events.get(request):
                event.set()

    def check_alive(self) -> None:
        if self.engine.failure:
            raise ApiError(503, str(self.engine.failure))

    @contextmanager
    def reserve(self, sequences: int) -> Iterator[None]:
        """Keep places for a request while it is built. Start to `generate` it straight after."""
        self.check_alive()
        # A sequence that has finished takes no place, whether or not its client has read it.
        running = (each for request in self._events for each in request.sequences)
        taken = self._reserved + sum(not each.finish_reason for each in running)
        # An idle server takes anything, or a large batch would be told to retry for ever.
        if taken and taken + sequences > self.engine.max_requests + self._max_queue:
            message = f"The queue is full: it holds {self._max_queue} requests. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._reserved += sequences
        try:
            yield
        finally:
            self._reserved -= sequences

    async def generate(
        self, request: Request, record: Record
    ) -> AsyncGenerator[list[Completion], None]:
        """Run `request`, and yield its outputs as they come. Closing the generator aborts it.

        The first list is empty, and says only that the request was accepted.
        """
        self.check_alive()
        event = self._events[request] = asyncio.Event()
        self.engine.add_request(request)
        try:
            yield []
            while request.unread:
                await event.wait()
                event.clear()
                if request.stream and record.first_token_at is None:
                    record.first_token_at = time.perf_counter()
                ready = list(request.outputs)
                sound = sum(1 for _ in takewhile(lambda each: isinstance(each, Completion), ready))
                failed = sound < len(ready)
                ready.clear()
                yield [request.next_output() for _ in range(sound)]
                if failed:
                    request.next_output()  # raises the failure, after all that came before it
        finally:
            del self._events[request]
            if request.unread:
                if not request.stream:  # so no output has told of these
                    unfinished = (each for each in request.sequences if not each.finish_reason)
                    record.undelivered_tokens = sum(each.generated for each in unfinished)
                self.engine.abort_request(request)

"""The course of a request that has a body: read it, prepare it, and answer, until a hang-up."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quantkit.runtime.request import Request as EngineRequest
from quantkit.runtime.server.access import Record
from quantkit.runtime.server.async_engine import AsyncEngine
from quantkit.runtime.server.bodies.base import Body
from quantkit.runtime.server.bodies.generation import Generation
from quantkit.runtime.server.delivery import Delivery, until_hang_up
from quantkit.runtime.server.errors import ApiError
from quantkit.runtime.server.formatters.base import Formatter, dumps
from quantkit.runtime.server.intake import Lane, TrimmingLane, parse, read_body, run
from quantkit.runtime.server.limits import Limits, Room, Share

_QUICK_BYTES = 4_000  # a larger body is prepared in another thread, so that streams keep flowing
_HUGE_BYTES = 200_000  # a larger one waits only for others of its kind
_QUICK_SEQUENCES = 16
_GRAMMAR_THREADS = 4
B = TypeVar("B", bound=Body)
G = TypeVar("G", bound=Generation)
Endpoint = Callable[[Request], Awaitable[Response]]


@dataclass
class _Exchange:
    """A request whose body has arrived."""

    raw: bytearray
    share: Share
    record: Record
    state: dict[str, Any]
    send: Send

    def release_body(self) -> None:
        self.share.add(-self.share.size)


Handler = Callable[[_Exchange], Coroutine[Any, Any, None]]


class _Handled(Response):
    """Reads the body itself, so that one task has the request from start to end."""

    def __init__(self, room: Room, seconds: float, handler: Handler) -> None:
        super().__init__()
        self._room, self._seconds, self._handler = room, seconds, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        try:
            async with self._room.share(self._seconds) as share:
                raw = await read_body(Request(scope, receive), share)
                state["connection"].group.check_room()
                exchange = _Exchange(raw, share, state["record"], state, send)
                await until_hang_up(receive, self._handler(exchange))
        except TimeoutError:
            message = f"The body did not arrive within {self._seconds:g} seconds. Send it again."
            raise ApiError(408, message) from None


class Endpoints:
    def __init__(self, async_engine: AsyncEngine, name: str, limits: Limits) -> None:
        self._async_engine, self._engine, self._limits = async_engine, async_engine.engine, limits
        self.models = [name, *self._engine.adapters]
        self.bodies = Room(limits.body_bytes, limits.spared_bytes, "requests' bodies")
        self.outputs = Room(limits.output_bytes, limits.spared_bytes, "unsent answers")
        self._tokenizer_lane = Lane(1)
        self._huge_lane = TrimmingLane(1)  # one thread bounds the memory of tokenizing
        self._grammar_lane = Lane(_GRAMMAR_THREADS)

    def find_model(self, name: str | None) -> str:
        if name and name not in self.models:
            raise ApiError(
                404,
                f"This server has no model {name!r:.200}. Ask for "
                f"{' or '.join(map(repr, self.models))}, or start it with --served-model-name.",
                param="model",
                code="model_not_found",
            )
        return name or self.models[0]

    def generating(self, kind: type[G], make_formatter: Callable[[str, G], Formatter]) -> Endpoint:
        async def prepare(exchange: _Exchange) -> tuple[EngineRequest, Formatter]:
            body, lane = await self._parse(exchange, kind)
            model = exchange.record.model = self.find_model(body.model)
            inputs = await run(lane, lambda: body.engine_inputs(self._engine))
            adapter = model if model in self._engine.adapters else None
            params = replace(inputs[0][1], adapter=adapter)  # its prompts share them
            inputs = [(prompt, params) for prompt, _ in inputs]
            formatter = make_formatter(model, body)
            deltas = formatter.stream or formatter.needs_deltas
            if (answers := len(inputs) * inputs[0][1].n) > _QUICK_SEQUENCES:
                lane = lane or self._tokenizer_lane
            with self._async_engine.reserve(answers):
                request = await run(
                    self._grammar_lane if body.may_compile else lane,
                    lambda: self._engine.make_request(inputs, stream=deltas),
                )
            firsts = request.sequences[:: inputs[0][1].n]
            exchange.record.prompt_tokens = sum(len(each.tokens) for each in firsts)
            return request, formatter

        async def handle(exchange: _Exchange) -> None:
            request, formatter = await prepare(exchange)
            exchange.release_body()
            exchange.record.usage = formatter.usage
            outputs = self._async_engine.generate(request, exchange.record)
            async with self._delivery(exchange) as delivery, aclosing(outputs):
                await anext(outputs)  # a refusal is raised here, while it can have its own status
                await (delivery.stream if formatter.stream else delivery.whole)(outputs, formatter)

        return self._endpoint(handle)

    def answering(self, kind: type[B], answer: Callable[[B], object]) -> Endpoint:
        """An endpoint that does not run the model."""

        async def prepare(exchange: _Exchange) -> str:
            body, lane = await self._parse(exchange, kind)
            self.find_model(body.model)
            return await run(lane, lambda: dumps(answer(body)))

        async def handle(exchange: _Exchange) -> None:
            async with self._delivery(exchange) as delivery:
                kept = await delivery.keep([await prepare(exchange)])
                exchange.release_body()
                await delivery.json([kept])

        return self._endpoint(handle)

    def _endpoint(self, handler: Handler) -> Endpoint:
        async def endpoint(http_request: Request) -> Response:
            return _Handled(self.bodies, self._limits.request_seconds, handler)

        return endpoint

    async def _parse(self, exchange: _Exchange, kind: type[B]) -> tuple[B, Lane | None]:
        """The body, and where to encode its prompt: None if the event loop can spare the time."""
        size = len(exchange.raw)
        lane = self._tokenizer_lane if size > _QUICK_BYTES else None
        lane = self._huge_lane if size > _HUGE_BYTES else lane
        body, growth = await run(lane, lambda: parse(kind, exchange.raw))
        exchange.raw.clear()
        exchange.share.add(growth)
        exchange.share.settle()
        exchange.record.ignore(body.ignored())
        return body, self._grammar_lane if size <= _HUGE_BYTES and body.may_compile else lane

    @asynccontextmanager
    async def _delivery(self, exchange: _Exchange) -> AsyncIterator[Delivery]:
        delivery = None
        try:
            async with self.outputs.share() as share:
                yield (delivery := Delivery(exchange.send, share, exchange.record))
        except ApiError:
            if not (delivery and delivery.started):
                raise
            exchange.state["connection"].drop("too_far_behind")

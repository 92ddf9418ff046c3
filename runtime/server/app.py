"""The HTTP routes.

A request is parsed by one of `bodies`, checked by `Engine.make_request`, and handed to the engine's
thread by `AsyncEngine`. There `serve` calls `Engine.step`. Outputs come back the same way, and one
of `formatters` turns them into JSON.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from quantkit.errors import QuantkitError
from quantkit.runtime.engine import EngineStoppedError
from quantkit.runtime.server.async_engine import AsyncEngine, GenerationResponse
from quantkit.runtime.server.bodies.base import Body
from quantkit.runtime.server.bodies.completions import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from quantkit.runtime.server.bodies.generation import Generation
from quantkit.runtime.server.bodies.messages import MessagesBody
from quantkit.runtime.server.bodies.responses import ResponsesBody
from quantkit.runtime.server.errors import ApiError, explain
from quantkit.runtime.server.formatters.base import Formatter, dumps
from quantkit.runtime.server.formatters.choices import ChatFormatter, CompletionFormatter
from quantkit.runtime.server.formatters.messages import MessagesFormatter
from quantkit.runtime.server.formatters.responses import ResponsesFormatter
from quantkit.runtime.server.guards import RequireKey, no_such_route, read_body
from quantkit.runtime.server.metrics import make_registry
from quantkit.runtime.server.page import chat_page

_QUICK_BYTES = 20_000  # a larger body is tokenized in another thread, so that streams keep flowing
_HUGE_BYTES = 200_000  # a larger one waits only for others of its kind
_GRAMMAR_THREADS = 4
T = TypeVar("T")
B = TypeVar("B", bound=Body)
G = TypeVar("G", bound=Generation)
Endpoint = Callable[[Request], Awaitable[Response]]


def _json(content: object) -> Response:
    return Response(dumps(content), media_type="application/json")


async def _fail(http_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        error = no_such_route(http_request, (error.headers or {}).get("Allow"))
    return explain(error).response(http_request)


async def _run(threads: Executor | None, work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(threads.submit(work)) if threads else work()


class _Routes:
    def __init__(self, async_engine: AsyncEngine, name: str) -> None:
        self._async_engine, self._engine, self._name = async_engine, async_engine.engine, name
        self._registry = make_registry(self._engine)
        self._tokenizer_thread = ThreadPoolExecutor(1)
        self._huge_thread = ThreadPoolExecutor(1)  # one bounds the memory of tokenizing
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS)
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "quantkit",
            "max_model_len": self._engine.context,
        }

    def generating(self, kind: type[G], make_formatter: Callable[[str, G], Formatter]) -> Endpoint:
        engine = self._engine

        async def endpoint(http_request: Request) -> Response:
            body, threads = await self._parse(http_request, kind)
            inputs = await _run(threads, lambda: body.engine_inputs(engine))
            formatter = make_formatter(self._name, body)
            deltas = formatter.stream or formatter.needs_deltas
            request = await _run(
                self._grammar_threads if body.may_compile else threads,
                lambda: engine.make_request(inputs, stream=deltas),
            )
            return GenerationResponse(self._async_engine, request, formatter)

        return endpoint

    def answering(self, kind: type[B], answer: Callable[[B], Response]) -> Endpoint:
        """An endpoint that does not run the model."""

        async def endpoint(http_request: Request) -> Response:
            body, threads = await self._parse(http_request, kind)
            return await _run(threads, lambda: answer(body))

        return endpoint

    def tokenize(self, body: TokenizeBody) -> Response:
        ids = body.encode(self._engine)
        return _json({"tokens": ids, "count": len(ids), "max_model_len": self._engine.context})

    def count_tokens(self, body: MessagesBody) -> Response:
        return _json({"input_tokens": len(body.chat_request().encode(self._engine).ids)})

    def detokenize(self, body: DetokenizeBody) -> Response:
        ids = self._engine.check_ids(body.tokens, "tokens")
        return _json({"prompt": self._engine.tokenizer.decode(ids)})

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return _json(self._card)

    async def health(self) -> Response:
        self._async_engine.check_alive()
        return _json({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    async def page(self) -> Response:
        return chat_page()

    async def _parse(self, http_request: Request, kind: type[B]) -> tuple[B, Executor | None]:
        """The body, and where to encode its prompt: None if the event loop can spare the time."""
        raw = await read_body(http_request)
        threads = self._huge_thread if len(raw) > _HUGE_BYTES else None
        body = await _run(threads, lambda: kind.model_validate_json(raw))
        self._check_name(body.model or self._name)
        if threads or body.may_compile:
            return body, threads or self._grammar_threads
        return body, self._tokenizer_thread if len(raw) > _QUICK_BYTES else None

    def _check_name(self, name: str) -> None:
        if name != self._name:
            raise ApiError(
                404,
                f"This server has no model {name!r:.200}. Ask for {self._name!r}, or start it "
                "with --served-model-name.",
                param="model",
                code="model_not_found",
            )


def make_app(async_engine: AsyncEngine, name: str, api_key: str | None) -> ASGIApp:
    app, routes = FastAPI(openapi_url=None), _Routes(async_engine, name)
    chat = partial(ChatFormatter, async_engine.engine.tokenizer)
    completion = partial(CompletionFormatter, async_engine.engine.tokenizer)
    app.post("/v1/chat/completions")(routes.generating(ChatBody, chat))
    app.post("/v1/completions")(routes.generating(CompletionBody, completion))
    app.post("/v1/responses")(routes.generating(ResponsesBody, ResponsesFormatter))
    app.post("/v1/messages")(routes.generating(MessagesBody, MessagesFormatter))
    app.post("/v1/messages/count_tokens")(routes.answering(MessagesBody, routes.count_tokens))
    app.post("/tokenize")(routes.answering(TokenizeBody, routes.tokenize))
    app.post("/detokenize")(routes.answering(DetokenizeBody, routes.detokenize))
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/")(routes.page)
    expected = (ApiError, QuantkitError, EngineStoppedError, ValidationError, HTTPException)
    for kind in (*expected, Exception):  # only the last kind is also logged
        app.add_exception_handler(kind, _fail)
    return app if api_key is None else RequireKey(app, api_key)

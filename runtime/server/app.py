"""The HTTP routes, and the guards in front of them.

A completion is parsed by `protocol`, checked by `Engine.make_request`, and handed to the engine's
thread by `AsyncEngine`. There `serve` calls `Engine.step`. Outputs come back the same way, and a
`Formatter` turns them into JSON.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from quantkit.errors import QuantkitError
from quantkit.runtime.engine import EngineStoppedError
from quantkit.runtime.server.async_engine import AsyncEngine, GenerationResponse
from quantkit.runtime.server.errors import ApiError, explain
from quantkit.runtime.server.formatters import ChatFormatter, CompletionFormatter, Formatter, dumps
from quantkit.runtime.server.metrics import make_registry
from quantkit.runtime.server.protocol import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)

MAX_BODY_BYTES = 4_000_000
_QUICK_BYTES = 20_000  # a larger body is tokenized in another thread, so that streams keep flowing
B = TypeVar("B", bound=Body)
Endpoint = Callable[[Request], Awaitable[Response]]


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        known = scheme.lower() == b"bearer" and secrets.compare_digest(key.strip(), self._key)
        if known or scope["path"] == "/health":
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
            await ApiError(401, message, code="invalid_api_key").response()(scope, receive, send)


async def _read(http_request: Request) -> bytes:
    size, parts = 0, []
    if int(http_request.headers.get("content-length", 0)) <= MAX_BODY_BYTES:
        try:
            async for part in http_request.stream():
                parts.append(part)
                if (size := size + len(part)) > MAX_BODY_BYTES:
                    break
            else:
                return b"".join(parts)
        except ClientDisconnect:
            raise ApiError(400, "The connection closed before the body ended.") from None
    raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send less.")


def _json(content: object) -> Response:
    return Response(dumps(content), media_type="application/json")


async def _fail(http_request: Request, error: Exception) -> Response:
    return explain(error).response()


class _Routes:
    def __init__(self, async_engine: AsyncEngine, name: str) -> None:
        self._async_engine, self._engine, self._name = async_engine, async_engine.engine, name
        self._registry = make_registry(self._engine)
        self._tokenizer_thread = ThreadPoolExecutor(1)  # one bounds the memory of tokenizing
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "quantkit",
            "max_model_len": self._engine.context,
        }

    def generate(self, body: CompletionBody | ChatBody) -> Response:
        tokenizer = self._engine.tokenizer
        prompts = body.engine_inputs(self._engine)
        formatter: Formatter
        if isinstance(body, ChatBody):
            formatter = ChatFormatter(tokenizer, self._name, body)
        else:
            formatter = CompletionFormatter(tokenizer, self._name, body)
        request = self._engine.make_request(prompts, stream=bool(body.stream))
        return GenerationResponse(self._async_engine, request, formatter)

    def tokenize(self, body: TokenizeBody) -> Response:
        ids = body.encode(self._engine)
        return _json({"tokens": ids, "count": len(ids), "max_model_len": self._engine.context})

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

    def with_body(self, kind: type[B], answer: Callable[[B], Response]) -> Endpoint:
        """An endpoint that reads a body of this `kind`, checks its model, and calls `answer`."""

        def work(raw: bytes) -> Response:
            body = kind.parse(raw)
            self._check_name(body.model or self._name)
            return answer(body)

        async def endpoint(http_request: Request) -> Response:
            if len(raw := await _read(http_request)) <= _QUICK_BYTES:
                return work(raw)
            return await asyncio.wrap_future(self._tokenizer_thread.submit(work, raw))

        return endpoint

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
    app.post("/v1/completions")(routes.with_body(CompletionBody, routes.generate))
    app.post("/v1/chat/completions")(routes.with_body(ChatBody, routes.generate))
    app.post("/tokenize")(routes.with_body(TokenizeBody, routes.tokenize))
    app.post("/detokenize")(routes.with_body(DetokenizeBody, routes.detokenize))
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    app.get("/metrics")(routes.metrics)
    expected = (ApiError, QuantkitError, EngineStoppedError, ValidationError, HTTPException)
    for kind in (*expected, Exception):  # only the last kind is also logged
        app.add_exception_handler(kind, _fail)
    return app if api_key is None else _RequireKey(app, api_key)

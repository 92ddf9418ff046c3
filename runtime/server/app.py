"""The HTTP routes.

A request is read by `intake`, parsed by one of `bodies`, checked by `Engine.make_request`, and
handed to the engine's thread by `AsyncEngine`. There `serve` calls `Engine.step`. Outputs come back
the same way, one of `formatters` turns them into JSON, and `delivery` sends that.
"""

import time
from collections.abc import Sequence
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from quantkit.errors import QuantkitError
from quantkit.runtime.engine import EngineStoppedError
from quantkit.runtime.server.access import Recorded, Recorder
from quantkit.runtime.server.async_engine import AsyncEngine
from quantkit.runtime.server.bodies.completions import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from quantkit.runtime.server.bodies.lengths import check_spelling
from quantkit.runtime.server.bodies.messages import MessagesBody
from quantkit.runtime.server.bodies.responses import ResponsesBody
from quantkit.runtime.server.endpoints import Endpoints
from quantkit.runtime.server.errors import ApiError, explain
from quantkit.runtime.server.formatters.base import dumps
from quantkit.runtime.server.formatters.choices import ChatFormatter, CompletionFormatter
from quantkit.runtime.server.formatters.messages import MessagesFormatter
from quantkit.runtime.server.formatters.responses import ResponsesFormatter
from quantkit.runtime.server.guards import MAX_BODY_BYTES, RequireKey, allow_origins, no_such_route
from quantkit.runtime.server.limits import Limits
from quantkit.runtime.server.metrics import make_registry
from quantkit.runtime.server.openapi.description import describe
from quantkit.runtime.server.openapi.reference import reference
from quantkit.runtime.server.page import chat_html, page


def _json(content: object) -> Response:
    return Response(dumps(content), media_type="application/json")


async def _fail(http_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        error = no_such_route(http_request, (error.headers or {}).get("Allow"))
    return explain(error).response(http_request)


async def _refuse(http_request: Request, error: Exception) -> Response:
    # Its frames hold the body, in a cycle that would last until the next full collection.
    error.__traceback__ = error.__context__ = None
    return await _fail(http_request, error)


class _Routes:
    def __init__(self, async_engine: AsyncEngine, endpoints: Endpoints, keyed: bool) -> None:
        self._async_engine, self._engine = async_engine, async_engine.engine
        self._endpoints, self._started = endpoints, int(time.time())
        self.registry = make_registry(self._engine)
        description = describe(keyed)
        self._description, self._reference = dumps(description), reference(description)

    def tokenize(self, body: TokenizeBody) -> object:
        ids = body.encode(self._engine)
        return {"tokens": ids, "count": len(ids), "max_model_len": self._engine.context}

    def count_tokens(self, body: MessagesBody) -> object:
        return {"input_tokens": len(body.chat_request().encode(self._engine, must_fit=False).ids)}

    def detokenize(self, body: DetokenizeBody) -> object:
        check_spelling(self._engine, body.tokens, MAX_BODY_BYTES)
        return {"prompt": self._engine.tokenizer.decode(body.tokens)}

    async def models(self) -> Response:
        return _json({"object": "list", "data": [*map(self._card, self._endpoints.models)]})

    async def model(self, name: str) -> Response:
        return _json(self._card(self._endpoints.find_model(name)))

    async def health(self) -> Response:
        self._async_engine.check_alive()
        return _json({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)

    async def page(self) -> Response:
        return page(chat_html())

    async def description(self) -> Response:
        return Response(self._description, media_type="application/json")

    async def docs(self) -> Response:
        return page(self._reference)

    def _card(self, name: str) -> object:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "quantkit",
            "max_model_len": self._engine.context,
        }


def make_app(
    async_engine: AsyncEngine,
    name: str,
    api_key: str | None,
    origins: Sequence[str] = (),
    limits: Limits | None = None,
) -> FastAPI:
    app, endpoints = FastAPI(openapi_url=None), Endpoints(async_engine, name, limits or Limits())
    routes = _Routes(async_engine, endpoints, keyed=api_key is not None)
    generating, answering = endpoints.generating, endpoints.answering
    chat = partial(ChatFormatter, async_engine.engine.tokenizer)
    completion = partial(CompletionFormatter, async_engine.engine.tokenizer)
    app.post("/v1/chat/completions")(generating(ChatBody, chat))
    app.post("/v1/completions")(generating(CompletionBody, completion))
    app.post("/v1/responses")(generating(ResponsesBody, ResponsesFormatter))
    app.post("/v1/messages")(generating(MessagesBody, MessagesFormatter))
    app.post("/v1/messages/count_tokens")(answering(MessagesBody, routes.count_tokens))
    app.post("/tokenize")(answering(TokenizeBody, routes.tokenize))
    app.post("/detokenize")(answering(DetokenizeBody, routes.detokenize))
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/")(routes.page)
    app.get("/docs")(routes.docs)
    app.get("/openapi.json")(routes.description)
    for kind in (ApiError, QuantkitError, ValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    app.add_exception_handler(EngineStoppedError, _fail)
    app.add_exception_handler(Exception, _fail)  # only this kind is also logged

    # Around FastAPI's own handler of failures, so that a 500 has its id and CORS headers too.
    stack = app.build_middleware_stack()
    stack = stack if api_key is None else RequireKey(stack, api_key)
    stack = allow_origins(stack, origins) if origins else stack
    app.state.recorder, app.state.endpoints = Recorder(routes.registry), endpoints
    paths = {getattr(route, "path_format", "") for route in app.routes}
    app.middleware_stack = Recorded(stack, app.state.recorder, paths)
    return app

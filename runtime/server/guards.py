"""What stands in front of the routes: the API key, browsers' origins, and unknown paths."""

import re
import secrets
from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from quantkit.errors import QuantkitError
from quantkit.runtime.server.access import ID_HEADER, IGNORED_HEADER
from quantkit.runtime.server.errors import ApiError

MAX_BODY_BYTES = 4_000_000
OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")  # the chat page asks for the key itself
_BASE_URLS = "The base URL ends in /v1 for OpenAI's clients, and has no /v1 for Anthropic's."
_HINTS = {
    "/responses/": "quantkit stores no responses, so keep each one that you need.",
    "/conversations": "quantkit stores no conversations, so send the whole of one each time.",
    "/embeddings": "quantkit only generates text, so get embeddings from another server.",
    "/api/": "That is Ollama's API. Set the client to OpenAI's or Anthropic's.",
}


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        known = any(secrets.compare_digest(each.strip(), self._key) for each in given)
        if known or scope["path"] in OPEN_PATHS:
            await self._app(scope, receive, send)
        else:
            message = (
                "The API key is missing or wrong. Send `Authorization: Bearer KEY` or "
                "`x-api-key: KEY`."
            )
            error = ApiError(401, message, code="invalid_api_key")
            await error.response(HTTPConnection(scope))(scope, receive, send)


def check_origins(origins: Sequence[str]) -> None:
    """A browser's origin is compared as text, so any other spelling would silently never match."""
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?", origin):
            raise QuantkitError(
                f"{origin!r:.100} is not an origin. Give --allowed-origins a scheme and a host in "
                "lower case with no path, such as http://localhost:3000, or * for all."
            )


def allow_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "HEAD", "POST"),
        allow_headers=("*",),  # the SDKs send many of their own
        expose_headers=(ID_HEADER, "request-id", IGNORED_HEADER, "retry-after"),
    )


def _hint(path: str, known: list[str]) -> str:
    bare = re.sub("/+", "/", path).rstrip("/")
    # The longest first, or /chat/completions would be taken for /completions.
    for route in sorted(known, key=len, reverse=True):
        if route != "/" and bare.endswith(route.removeprefix("/v1")):
            return f"Did you mean {route}? " + (f"{_BASE_URLS} " if "/v1" in route else "")
    return next((f"{hint} " for part, hint in _HINTS.items() if part in path), "")


def no_such_route(http_request: Request, allowed: str | None) -> ApiError:
    """`allowed` names the methods of the path, if it has any."""
    method, path, routes = http_request.method, http_request.scope["path"], http_request.app.routes
    listed = ", ".join(f"{min(route.methods)} {route.path_format}" for route in routes)
    if allowed:
        message = f"{path:.200} takes {allowed}, not {method:.20}. The routes are {listed}."
        return ApiError(405, message, headers={"Allow": allowed})
    hint = _hint(path, [route.path_format for route in routes])
    message = f"quantkit has no route {method:.20} {path:.200}. {hint}The routes are {listed}."
    return ApiError(404, message, code="unknown_url")

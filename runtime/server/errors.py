"""Every failure, in the shape that OpenAI's or Anthropic's clients expect."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response

from quantkit.errors import QuantkitError
from quantkit.runtime.engine import BrokenModelError, EngineStoppedError, PromptTooLongError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_TYPES, 413: "request_too_large", 500: "api_error", 503: "api_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_BRANCHES = ("str", "bool")  # of a union. The names of the others have brackets


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code
        self._headers = headers or _HEADERS.get(status)

    def for_openai(self) -> dict[str, Any]:
        other = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, other)
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, asker: HTTPConnection) -> Response:
        # The header tells Anthropic's clients apart on the routes that both APIs have, or neither.
        anthropic = "anthropic-version" in asker.headers or "/v1/messages" in asker.scope["path"]
        body = self.for_anthropic() if anthropic else self.for_openai()
        return Response(json.dumps(body), self.status, self._headers, "application/json")


def _invalid(error: ValidationError) -> ApiError:
    # Each branch of a union has its own complaint. The one that got furthest is the one meant.
    faults = error.errors(include_url=False, include_input=False)
    fault = max(faults, key=lambda each: (len(each["loc"]), each["type"] == "union_tag_invalid"))
    if not fault["loc"]:
        return ApiError(400, f"The body must be a JSON object. {fault['msg']}.")
    parts = (f"{part!s:.60}" for part in fault["loc"])
    path = [part for part in parts if "[" not in part and part not in _BRANCHES]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "union_tag_invalid":
        tag, known = fault["ctx"]["tag"], fault["ctx"]["expected_tags"]
        message = f"quantkit does not implement the type {tag!r:.60} here. It takes {known}"
    elif fault["type"] == "union_tag_not_found":
        message = 'Input should be an object with a "type"'
    return ApiError(400, f"{'.'.join(path)}: {message}.", param=path[0])


def explain(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ValidationError():
            return _invalid(error)
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.")
        case PromptTooLongError():
            return ApiError(400, str(error), code="context_length_exceeded")
        case BrokenModelError():
            return ApiError(500, str(error))
        case EngineStoppedError():
            return ApiError(503, str(error))
        case QuantkitError():
            return ApiError(400, str(error))
    return ApiError(500, "The server failed on this request. Its log has the cause.")

"""Every failure, in the shape that OpenAI's clients expect."""

import json

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from quantkit.errors import QuantkitError
from quantkit.runtime.engine import BrokenModelError, EngineStoppedError, PromptTooLongError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        error = {"message": message, "type": kind, "param": param, "code": code}
        self.body = json.dumps({"error": error})

    def response(self) -> Response:
        return Response(self.body, self.status, _HEADERS.get(self.status), "application/json")


def _invalid(error: ValidationError) -> ApiError:
    first = error.errors()[0]
    if not first["loc"]:
        return ApiError(400, f"The body must be a JSON object. {first['msg']}.")
    # Pydantic also names the branch of a union that it tried, which would only confuse.
    path = [str(part) for part in first["loc"] if "[" not in str(part) and part != "str"]
    return ApiError(400, f"{'.'.join(path)}: {first['msg']}.", param=path[0])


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

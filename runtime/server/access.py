"""An id, a line in the log and a count for each request. None of them holds a client's text."""

import logging
import re
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from http import HTTPMethod
from itertools import islice

from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantkit.runtime.server.formatters.base import Usage, new_id
from quantkit.runtime.server.metrics import latency

_log = logging.getLogger("quantkit.requests")
ID_HEADER, IGNORED_HEADER = "x-request-id", "x-ignored-fields"
ID_PATTERN = r"[A-Za-z0-9._:+/=@-]{1,128}"
HUNG_UP = 499  # nginx's status for a client that left before any answer
_MOST_NAMED = 16  # unknown fields, in a header
_MOST_REPORTED = 100  # in the log, ever
_POLLED = ("/health", "/metrics")


@dataclass(kw_only=True)
class Record:
    """Routes find their request's in `scope["state"]["record"]`, and fill it in."""

    started: float
    id: str = field(default_factory=lambda: new_id("req_"))
    method: str = "other"
    route: str = "other"
    status: int = HUNG_UP
    model: str | None = None
    prompt_tokens: int = 0
    usage: Usage | None = None  # of the outputs that have come
    undelivered_tokens: int = 0
    first_token_at: float | None = None
    cut_short: str | None = None  # why an answer did not reach its end
    ignored: list[str] = field(default_factory=list)

    def ignore(self, names: Iterable[str]) -> None:
        for name in islice(names, _MOST_NAMED):
            self.ignored.append(re.sub(r"[^A-Za-z0-9_.-]", "?", name[:48]) or "?")

    def line(self, seconds: float) -> str:
        facts: dict[str, object] = {"id": self.id, "method": self.method, "route": self.route}
        facts |= {"status": self.status, "model": self.model}
        if usage := self.usage:
            facts["prompt_tokens"] = self.prompt_tokens
            facts["cached_tokens"] = usage.cached_tokens
            facts["completion_tokens"] = usage.completion_tokens + self.undelivered_tokens
        if self.first_token_at is not None:
            facts["first_token_seconds"] = f"{self.first_token_at - self.started:.3f}"
        facts |= {"seconds": f"{seconds:.3f}", "cut_short": self.cut_short}
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        return " ".join([now, *(f"{k}={v}" for k, v in facts.items() if v is not None)])


class Recorder:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._requests = Counter(
            "quantkit_http_requests", "Requests that ended.", ["route", "status"], registry=registry
        )
        self._seconds = latency(registry, "http_request", "To the last byte.", ["route"])
        self.dropped = Counter(
            "quantkit_dropped_connections", "Closed by a limit.", ["reason"], registry=registry
        )
        self._reported: set[str] = set()

    def finish(self, record: Record) -> None:
        seconds = time.perf_counter() - record.started
        self._requests.labels(record.route, record.status).inc()
        self._seconds.labels(record.route).observe(seconds)
        level = logging.DEBUG if record.route in _POLLED and record.status == 200 else logging.INFO
        level = logging.WARNING if record.status >= 500 else level
        if _log.isEnabledFor(level):
            _log.log(level, "%s", record.line(seconds))
        for name in record.ignored:
            if name not in self._reported and len(self._reported) < _MOST_REPORTED:
                self._reported.add(name)
                _log.warning("Request %s has the field %s, which is ignored.", record.id, name)


class Recorded:
    """The outermost middleware, so that it sees every response."""

    def __init__(self, app: ASGIApp, recorder: Recorder, routes: Collection[str]) -> None:
        self._app, self._recorder, self._routes = app, recorder, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["state"]["record"] = self._begin(scope)
        connection = scope["state"]["connection"]
        ended = False

        async def send_marked(message: Message) -> None:
            nonlocal ended
            if connection.transport.is_closing():
                return
            if message["type"] == "http.response.start":
                record.status = message["status"]
                added = [(ID_HEADER, record.id), ("request-id", record.id)]  # OpenAI's, Anthropic's
                added += [(IGNORED_HEADER, ", ".join(record.ignored))] if record.ignored else []
                encoded = [(name.encode(), value.encode()) for name, value in added]
                message = {**message, "headers": [*message.get("headers", ()), *encoded]}
            else:
                ended = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_marked)
        finally:
            if connection.dropped_for or not ended:
                record.cut_short = connection.dropped_for or "hung_up"
                connection.cycle.disconnected = True  # or uvicorn would log an unfinished answer
                connection.transport.abort()
            self._recorder.finish(record)

    def _begin(self, scope: Scope) -> Record:
        record, path = Record(started=time.perf_counter()), scope["path"]
        if re.fullmatch(ID_PATTERN, given := Headers(scope=scope).get(ID_HEADER, "")):
            record.id = given
        if scope["method"] in HTTPMethod.__members__:
            record.method = scope["method"]
        route = "/v1/models/{name}" if path.startswith("/v1/models/") else path
        if route in self._routes:
            record.route = route
        return record

"""Runs the engine in the calling thread, which loaded the model, and HTTP in a second one."""

import asyncio
import gc
import ipaddress
import logging
import math
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import uvicorn

from quantkit.errors import QuantkitError
from quantkit.runtime.engine import Engine
from quantkit.runtime.request import Request
from quantkit.runtime.server.app import make_app
from quantkit.runtime.server.async_engine import AsyncEngine
from quantkit.runtime.server.connections import Connection, Connections
from quantkit.runtime.server.guards import check_origins
from quantkit.runtime.server.limits import Limits
from quantkit.runtime.startup import EngineConfig

_log = logging.getLogger(__name__)
_BACKLOG = 2048
_LINGER_SECONDS = 10  # at shutdown, how long a stalled client may hold up an idle engine
_PACE_SECONDS = 0.03
_LOSS_SECONDS = 5  # after a rank is lost, how long requests get status 503 before the exit


@contextmanager
def _address_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise QuantkitError(
            f"Cannot listen on {host}, port {port}: {reason}. Give another --port or --host."
        ) from None


def bind(host: str, port: int) -> socket.socket:
    """Not listening yet: until the model is ready, connections are refused, not left hanging."""
    with _address_errors(host, port):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda info: info[0])  # IPv4 first
        listener = socket.socket(family, kind, protocol)  # asyncio reads it to set TCP_NODELAY
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


class Pacer:
    """Coalesces the outputs of quick steps: waking the HTTP thread takes a core from the kernels.

    A request's first and last outputs go at once.
    """

    def __init__(self) -> None:
        self._held: set[Request] = set()
        self._sent: set[Request] = set()
        self._due = 0.0

    def release(self, requests: list[Request], now: float) -> list[Request]:
        """Takes the requests that have new outputs, and gives those to notify now."""
        self._held.update(requests)
        if now < self._due and all(each.sequences and each in self._sent for each in requests):
            return []
        released, self._held = list(self._held), set()
        self._sent, self._due = {each for each in released if each.sequences}, now + _PACE_SECONDS
        return released


def _prepare(engine: Engine) -> None:
    """This holds the GIL for a while, so at the first request it would stall every stream."""
    engine.chat.prepare()
    try:
        engine.grammars.prepare()
    except ValueError as error:  # llguidance's. Plain requests can still be served
        _log.warning("Tools and schemas will not work with this tokenizer: %s", error)


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if "socket" in context and isinstance(error := context.get("exception"), OSError):
        _log.warning("Cannot accept connections for a moment: %s.", error.strerror)
    else:
        loop.default_exception_handler(context)


class Server(uvicorn.Server):
    def __init__(
        self,
        engine: Engine,
        listener: socket.socket,
        name: str,
        api_key: str | None,
        queue: int,
        origins: Sequence[str] = (),
        limits: Limits | None = None,
    ) -> None:
        _prepare(engine)
        if limits is None:  # a longer queue needs more connections
            limits = Limits()
            places = engine.max_requests + queue
            limits = replace(limits, connections=max(limits.connections, 2 * places))
        self._engine, self._listener = engine, listener
        self._async_engine = AsyncEngine(engine, queue)
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_report)
        self._stopping = asyncio.Event()
        self._ended = False
        self.app = make_app(self._async_engine, name, api_key, origins, limits)
        self.connections = Connections(limits, self.app.state.recorder)
        # Its warnings are about clients' faults, one for each, and the log of requests has those.
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        config = uvicorn.Config(
            self.app,
            http=partial(Connection, self.connections),  # type: ignore[arg-type]
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=self.connections.batch,
            timeout_keep_alive=math.ceil(limits.request_seconds),
        )
        super().__init__(config)
        with _address_errors(*listener.getsockname()[:2]):
            listener.listen(_BACKLOG)

    def run_engine(self) -> bool:
        """Returns after `stop`, once the accepted requests have ended. False after a failure."""
        engine, notify = self._engine, self._async_engine.notify
        http = threading.Thread(target=self._run_http, name="http", daemon=True)
        http.start()
        pacer, reported = Pacer(), False
        while not self._ended:
            engine.wait()
            changed = engine.step()
            if requests := changed if engine.failure else pacer.release(changed, time.monotonic()):
                self._loop.call_soon_threadsafe(notify, requests)
            if engine.failure and not reported:
                reported = True
                _log.error("%s", engine.failure, exc_info=engine.failure.__cause__)
                if engine.workers:  # all ranks must start again, which a supervisor does on an exit
                    loop = self._loop
                    loop.call_soon_threadsafe(loop.call_later, _LOSS_SECONDS, self._stopping.set)
        http.join()
        self._loop.close()
        return self._stopping.is_set() and not engine.failure

    def stop(self) -> None:
        """From any thread, or from a signal handler."""
        self._loop.call_soon_threadsafe(self._stopping.set)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listener.listen(_BACKLOG)  # asyncio has one number for this and for its batches

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, and an idle server should sleep."""
        await self._stopping.wait()
        if not self._engine.failure:
            _log.info("Finishing the requests in progress. A second signal stops at once.")
            if self._engine.workers:
                self._engine.workers.heartbeat.announce_draining()
        self._linger = asyncio.create_task(self._drop_stalled_clients())

    async def _drop_stalled_clients(self) -> None:
        idle = 0
        while idle < _LINGER_SECONDS:
            await asyncio.sleep(1)
            idle = 0 if self._engine.scheduler.sequences else idle + 1
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _run_http(self) -> None:
        try:
            self._loop.run_until_complete(self.serve([self._listener]))
            self._linger.cancel()
            self._loop.run_until_complete(asyncio.wait([self._linger]))
        finally:
            self._ended = True
            self._engine.wake()


def serve(
    config: EngineConfig,
    *,
    host: str,
    port: int,
    name: str,
    api_key: str | None,
    max_queue: int,
    origins: Sequence[str] = (),
) -> None:
    """Serve until SIGTERM or Ctrl-C. Call it from the main thread."""
    if api_key is not None and not (api_key and api_key == api_key.strip() and api_key.isascii()):
        raise QuantkitError("The API key must be ASCII, not empty, with no space at either end.")
    check_origins(origins)
    config.run_worker()
    with bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            _log.warning("Anyone who can reach %s can use this model. Set --api-key.", address)
        server = Server(config.start(), listener, name, api_key, max_queue, origins)
        signals = (signal.SIGTERM, signal.SIGINT)

        def finish(*_: object) -> None:
            for number in signals:
                signal.signal(number, signal.SIG_DFL)
            server.stop()

        for number in signals:
            signal.signal(number, finish)
        shown = f"[{address}]" if ":" in address else address
        _log.info("Serving %s at http://%s:%d/v1", name, shown, port)
        _log.info("Chat with it at http://%s:%d/", shown, port)
        gc.freeze()  # or a full collection would walk all of torch in the middle of a step
        if not server.run_engine():
            raise SystemExit(1)

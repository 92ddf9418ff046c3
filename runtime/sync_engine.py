"""Running requests with no server, for `LLM` and the commands: callers step the engine."""

import threading
from collections.abc import Generator

from quantkit.errors import QuantkitError
from quantkit.kernels.gpu.replay import release_memory
from quantkit.runtime.engine import Engine
from quantkit.runtime.params import Completion
from quantkit.runtime.request import Request


class SyncEngine:
    """Threads may share one. Whichever of them steps, it does so for all."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._lock = threading.Lock()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise QuantkitError("This LLM is closed. Make a new one.")
        return self._engine

    def close(self) -> None:
        with self._lock:
            engine, self._engine = self._engine, None
            if engine and engine.workers:
                engine.workers.leave()
            if engine and engine.worker.pool.is_cuda:
                del engine
                release_memory()

    def generate(self, request: Request) -> Generator[Completion, None, None]:
        """Closing the generator early aborts the request."""
        self.engine.add_request(request)
        try:
            while request.unread:
                # With a timeout, since the thread that is stepping may keep winning the lock.
                if not request.outputs and self._lock.acquire(timeout=0.005):
                    try:
                        if not request.outputs:
                            self.engine.step()
                    finally:
                        self._lock.release()
                while request.outputs:
                    yield request.next_output()
        finally:
            if request.unread and self._engine:
                self._engine.abort_request(request)

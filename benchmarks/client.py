"""Starting an OpenAI-compatible server, and timing it from a client's side."""

import json
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.request import Request, urlopen


@dataclass(frozen=True)
class Case:
    clients: int
    prompt: int
    output: int
    sampling: dict[str, float] = field(default_factory=lambda: {"temperature": 0})

    def draw_prompt(self, vocabulary: int) -> list[int]:
        """Fresh, so that no cache helps, and clear of the special tokens at either end."""
        return random.choices(range(vocabulary // 8, vocabulary // 2), k=self.prompt)

    def rate(self, first: float, last: float) -> float:
        """Tokens a second, from the seconds to the first token and to the last."""
        if self.clients > 1:
            return self.clients * (self.prompt + self.output) / last
        return self.prompt / first if self.output == 1 else (self.output - 1) / (last - first)


Timer = Callable[[Case], float]
CASES = {
    "prefill": Case(1, 256, 1),  # prompt tokens a second
    "decode": Case(1, 4, 65),  # tokens a second after the first
    "deep": Case(1, 2048, 33),
    "batch": Case(16, 128, 64),  # all tokens a second, in and out
}
ALL_CASES = CASES | {"long": Case(1, 6000, 1)}  # which takes peers minutes


def stream(url: str, body: dict[str, object], timeout: float) -> tuple[int, float, float]:
    """The answer's count of tokens, and the seconds to its first event and to its last."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    start = time.perf_counter()
    with urlopen(request, timeout=timeout) as reply:
        events = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
    written = json.loads(events[-1][1][6:])["usage"]["completion_tokens"]
    return written, events[0][0] - start, events[-1][0] - start


class Client:
    def __init__(self, port: int, vocabulary: int) -> None:
        self._url, self._vocabulary = f"http://127.0.0.1:{port}/v1", vocabulary
        with urlopen(f"{self._url}/models", timeout=10) as reply:
            self._model = json.load(reply)["data"][0]["id"]

    def complete(self, case: Case) -> tuple[float, float]:
        """Seconds to the first token, and to the last."""
        body = {
            "model": self._model,
            "prompt": case.draw_prompt(self._vocabulary),
            "max_tokens": case.output,
            **case.sampling,
            "ignore_eos": True,
        }
        written, first, last = stream(f"{self._url}/completions", body, timeout=900)
        if written != case.output:
            sys.exit(f"The server wrote {written} tokens, not the {case.output} asked for.")
        return first, last

    def rate(self, case: Case) -> float:
        if case.clients == 1:
            return case.rate(*self.complete(case))
        start = time.perf_counter()
        with ThreadPoolExecutor(case.clients) as pool:
            list(pool.map(self.complete, [case] * case.clients))
        return case.rate(0, time.perf_counter() - start)


def serve_command(model: str, *options: str) -> str:
    """For `started` or `serving`."""
    words = sys.executable, "-m", "quantkit", "serve", model, *options
    return shlex.join(words) + " --port {port}"


@contextmanager
def started(command: str) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """Run a server, with a free port for {port}. Gives its process and port once it has loaded."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = shlex.split(command.replace("{port}", str(port)))
    with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as server:
        try:
            while not _ready(port):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command} ended:\n{log.read().decode(errors='replace')[-2000:]}")
                time.sleep(0.1)
            yield server, port
        finally:
            server.terminate()


def _ready(port: int) -> bool:
    try:
        with urlopen(f"http://127.0.0.1:{port}/v1/models", timeout=10):
            return True
    except OSError:
        return False


@contextmanager
def serving(command: str, clients: int, vocabulary: int) -> Iterator[Timer]:
    """As `started`, with a count for {clients} too. The server is warmed up before it is timed."""
    with started(command.replace("{clients}", str(clients))) as (_, port):
        client = Client(port, vocabulary)
        client.complete(Case(1, 32, 4))
        yield client.rate

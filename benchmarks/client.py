"""Starting an OpenAI-compatible server, and timing it from a client's side."""

import json
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.request import Request, urlopen


@dataclass(frozen=True)
class Case:
    clients: int
    prompt: int
    output: int
    sampling: dict[str, float] = field(default_factory=lambda: {"temperature": 0})


class Client:
    def __init__(self, port: int, vocabulary: int) -> None:
        self._url, self._ids = (
            f"http://127.0.0.1:{port}/v1",
            range(vocabulary // 8, vocabulary // 2),
        )
        with urlopen(f"{self._url}/models", timeout=10) as reply:
            self._model = json.load(reply)["data"][0]["id"]

    def complete(self, case: Case) -> tuple[float, float]:
        """Seconds to the first token, and from there to the last."""
        body = {
            "model": self._model,
            "prompt": random.choices(self._ids, k=case.prompt),
            "max_tokens": case.output,
            **case.sampling,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"Content-Type": "application/json"}
        request = Request(f"{self._url}/completions", json.dumps(body).encode(), headers)
        start = time.perf_counter()
        with urlopen(request, timeout=900) as reply:
            events = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
        written = json.loads(events[-1][1][6:])["usage"]["completion_tokens"]
        if written != case.output:
            sys.exit(f"The server wrote {written} tokens, not the {case.output} asked for.")
        return events[0][0] - start, events[-1][0] - events[0][0]

    def rate(self, case: Case) -> float:
        if case.clients == 1:
            first, rest = self.complete(case)
            return case.prompt / first if case.output == 1 else (case.output - 1) / rest
        start = time.perf_counter()
        with ThreadPoolExecutor(case.clients) as pool:
            list(pool.map(self.complete, [case] * case.clients))
        return case.clients * (case.prompt + case.output) / (time.perf_counter() - start)


@contextmanager
def serving(command: str, clients: int, vocabulary: int) -> Iterator[Client]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = shlex.split(command.replace("{port}", str(port)).replace("{clients}", str(clients)))
    with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as server:
        try:
            client = None
            while client is None:
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command} ended:\n{log.read().decode(errors='replace')[-2000:]}")
                time.sleep(0.2)
                with suppress(OSError):  # until it has loaded
                    candidate = Client(port, vocabulary)
                    candidate.complete(Case(1, 32, 4))
                    client = candidate
            yield client
        finally:
            server.terminate()

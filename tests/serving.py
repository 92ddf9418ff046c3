"""A real server on a loopback port, in this process, with clients and a model to script."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from functools import cached_property
from unittest import mock

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from quantkit.runtime.sampling.sampler import Sampler
from quantkit.runtime.server.serve import Server, bind
from quantkit.runtime.startup import EngineConfig

ASK = [{"role": "user", "content": "Hello"}]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


class Running:
    def __init__(self, engine, port):
        self.engine, self.port = engine, port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="secret", max_retries=0, http_client=self.http
        )

    @cached_property
    def anthropic(self):
        import anthropic

        http = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key="secret", max_retries=0, timeout=60, http_client=http
        )

    @contextmanager
    def saying(self, text):
        """Makes the model give this answer to any prompt, as far as a grammar lets it."""
        tokenizer, input_at = self.engine.tokenizer, Sampler.input_at
        ids = [*tokenizer.encode(text, False), min(tokenizer.eos_ids)]
        starts = {}

        def forced(sampler, position, draft):
            if inputs := input_at(sampler, position, draft):
                at = position - starts.setdefault(sampler, position)
                return inputs._replace(bias=([ids[min(at, len(ids) - 1)]], 1000))
            return inputs

        with mock.patch.object(Sampler, "input_at", forced):
            yield

    def complete(self, prompt="Hi", **options):
        options = {"model": "tiny", "max_tokens": 20, "temperature": 0, **options}
        return self.client.completions.create(prompt=prompt, **options)

    def chat(self, messages=ASK, **options):
        options = {"model": "tiny", "max_tokens": 20, "temperature": 0, **options}
        return self.client.chat.completions.create(messages=messages, **options)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {s.name.removeprefix("quantkit_"): s.value for f in families for s in f.samples}

    def send(self, body):
        """A request on a socket of its own, whose reply nobody reads."""
        raw = json.dumps(body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(raw)}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall((head + raw).encode())
        return connection

    @contextmanager
    def paused(self, after=0):
        """Holds the engine inside a step, once `after` more have run. Yields whether it is held."""
        held, resume, move = threading.Event(), threading.Event(), self.engine.worker.swap_blocks
        target = self.engine.scheduler.counts.steps + after + 1

        def gate(swaps):
            if self.engine.scheduler.counts.steps == target:
                held.set()
                resume.wait(60)
            return move(swaps)

        self.engine.worker.swap_blocks = gate
        try:
            yield held.is_set
        finally:
            del self.engine.worker.swap_blocks
            resume.set()


@contextmanager
def running(folder, key=None, queue=64, **options):
    engine = EngineConfig(folder, threads=1, **options).start()
    with bind("127.0.0.1", 0) as listener:
        server = Server(engine, listener, "tiny", key, queue)
        served = Running(engine, listener.getsockname()[1])
        thread = threading.Thread(target=server.run_engine, daemon=True)
        thread.start()
        try:
            yield served
        finally:
            served.http.close()
            server.stop()
            thread.join(60)
    assert not thread.is_alive()

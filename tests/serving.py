"""A real server on a loopback port, in this process, with clients and a model to script."""

import json
import socket
import threading
import time
import uuid
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Literal
from unittest import mock

import httpx
import numpy as np
import openai
import pydantic
from prometheus_client.parser import text_string_to_metric_families

from quantkit.runtime.grammar.limits import GrammarError
from quantkit.runtime.request import Sequence
from quantkit.runtime.sampling.sampler import Sampler
from quantkit.runtime.server.limits import Limits
from quantkit.runtime.server.serve import Server, bind
from quantkit.runtime.startup import EngineConfig

ASK = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Today's.", "parameters": CITY}
CLOCK = {"name": "clock", "parameters": {"type": "object", "additionalProperties": False}}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, CLOCK)]


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


def call(city):
    """As the template of the `agent` fixture writes one."""
    return f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>'


_adapter = cache(pydantic.TypeAdapter)  # that of a stream's events takes a second to build


def strictly(kind, data):
    """The SDKs build their types without checking them."""
    return _adapter(kind).validate_json(json.dumps(data), strict=True)


def uncached():
    """Fields that give a repeated request the same usage."""
    return {"cache_salt": uuid.uuid4().hex}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


class Running:
    def __init__(self, engine, port, server):
        self.engine, self.port, self.server = engine, port, server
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
                token = ids[min(at, len(ids) - 1)]
                return inputs._replace(bias=(np.array([token]), np.array([1000.0])))
            return inputs

        with mock.patch.object(Sampler, "input_at", forced):
            yield

    def complete(self, prompt="Hi", **options):
        options = {"model": "tiny", "max_tokens": 20, "temperature": 0, **options}
        return self.client.completions.create(prompt=prompt, **options)

    def chat(self, messages=ASK, **options):
        options = {"model": "tiny", "max_tokens": 20, "temperature": 0, **options}
        return self.client.chat.completions.create(messages=messages, **options)

    def events(self, path, body):
        """The data of a stream's events. Any that has a name must have its type for one."""
        reply = self.http.post(path, json=body | {"stream": True})
        assert reply.status_code == 200, reply.text
        events = []
        for event in reply.text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
            fields = dict(line.split(": ", 1) for line in event.split("\n"))
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
        return events

    def submitted(self, path, body):
        """The prompt, as text, and the `SamplingParams` that the engine is given for this body."""
        engine = self.engine
        with mock.patch.object(engine, "make_request", wraps=engine.make_request) as spy:
            reply = self.http.post(path, json={"max_tokens": 1, **body})
        assert reply.status_code == 200, reply.text
        [(prompt, params)] = spy.call_args.args[0]
        return engine.tokenizer.decode(prompt.ids), params

    def refusal(self, path, body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 400, reply.text
        return reply.json()["error"]["message"]

    @contextmanager
    def failing(self, after):
        """A grammar gives out when an answer has so many tokens."""
        advance = Sequence.advance

        def fail(sequence, sampled):
            if sequence.generated >= after:
                raise GrammarError("The grammar gave out.")
            return advance(sequence, sampled)

        with mock.patch.object(Sequence, "advance", fail):
            yield

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {s.name.removeprefix("quantkit_"): s.value for f in families for s in f.samples}

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (each for family in families for each in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"quantkit_{name}", labels))

    def connect(self, first=b""):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16_384)  # so that it soon fills
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(first)
        return connection

    def send(self, body, path="/v1/completions", missing=0):
        """A request on a socket of its own, whose reply nobody reads, less its last bytes."""
        raw = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(raw)}\r\n\r\n"
        return self.connect((head + raw[: len(raw) - missing]).encode())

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
def running(folder, key=None, queue=64, origins=(), limits=None, **options):
    options.setdefault("speculate", "off")  # its drafts follow timings, and tests count steps
    engine = EngineConfig(folder, threads=1, **options).start()
    with bind("127.0.0.1", 0) as listener:
        server = Server(engine, listener, "tiny", key, queue, origins, limits and Limits(**limits))
        served = Running(engine, listener.getsockname()[1], server)
        thread = threading.Thread(target=server.run_engine, daemon=True)
        thread.start()
        try:
            yield served
        finally:
            served.http.close()
            server.stop()
            thread.join(60)
    assert not thread.is_alive()

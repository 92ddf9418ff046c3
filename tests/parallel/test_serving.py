"""`quantkit serve` on several ranks, as a user starts and stops it."""

import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from quantkit import LLM, SamplingParams

pytestmark = pytest.mark.slow

SHORT = {"prompt": "Hello", "max_tokens": 12, "temperature": 0}
LONG = SHORT | {"max_tokens": 500, "ignore_eos": True, "n": 16}
# Loaded by every Python process of a test. It ends any that sends or loads a pickled object.
NO_PICKLES = """
import os, sys

def refuse(event, arguments):
    if event == "pickle.find_class":
        os._exit(99)

sys.addaudithook(refuse)

from torch.distributed import distributed_c10d

distributed_c10d._object_to_tensor = lambda *arguments: os._exit(99)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Service:
    def __init__(self, folder):
        self._folder, self.port = folder, free_port()
        self.launchers, self.everyone = [], []
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=120)
        (folder / "sitecustomize.py").write_text(NO_PICKLES)

    def launch(self, model, options, node=None):
        """With `node`, as one of two that torchrun joins."""
        words = ["-m", "quantkit", "serve", model, "--port", self.port, "--threads", 1, *options]
        if node is not None:
            self._meeting = self._meeting if node else free_port()
            where = ["--master-addr", "127.0.0.1", "--master-port", self._meeting]
            nodes = ["--nnodes", 2, "--node-rank", node]
            words = ["-m", "torch.distributed.run", *nodes, *where, *words]
        environment = os.environ | {"PYTHONPATH": str(self._folder), "TMPDIR": str(self._folder)}
        with (self._folder / "log").open("a") as log:
            command = [sys.executable, *map(str, words)]
            self.launchers.append(psutil.Popen(command, env=environment, stderr=log))

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def ready(self):
        deadline = time.monotonic() + 300
        while True:
            assert time.monotonic() < deadline, self.log
            assert all(each.poll() is None for each in self.launchers), self.log
            with suppress(httpx.TransportError):
                self.http.get("/health").raise_for_status()
                break
            time.sleep(0.2)
        self.everyone = [p for each in self.launchers for p in (each, *each.children(True))]

    def ask(self, body):
        return self.http.post("/v1/completions", json=body)

    def ask_until_running(self, pool):
        """A long request, which is under way on return."""
        reply = pool.submit(self.ask, LONG)
        while "quantkit_requests_running 0.0" in self.http.get("/metrics").text:
            assert not reply.done()
        return reply

    def statuses(self):
        """Of the launchers, once no process is left."""
        deadline = time.monotonic() + 30
        statuses = [each.wait(max(deadline - time.monotonic(), 0)) for each in self.launchers]
        for process in self.everyone:
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline, f"{process} lives on"
                    time.sleep(0.1)
        assert not [*self._folder.glob("quantkit-*")]
        return statuses


@pytest.fixture
def service(tmp_path):
    yield (started := Service(tmp_path))
    for launcher in started.launchers:
        with suppress(psutil.NoSuchProcess):
            started.everyone += [launcher, *launcher.children(True)]
    for process in started.everyone:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def test_two_torchrun_nodes_serve_one_model_and_end_when_a_rank_is_killed(service, tiny, pool):
    for node in range(2):
        service.launch(tiny(), ["--pp", 2], node)
    service.ready()
    (expected,) = LLM(tiny()).generate("Hello", SamplingParams(max_tokens=12, temperature=0))
    assert service.ask(SHORT).json()["choices"][0]["text"] == expected.text
    running = service.ask_until_running(pool)
    service.launchers[1].children()[0].kill()
    for reply in running.result(), service.ask(SHORT), service.http.get("/health"):
        assert reply.status_code == 503
        assert "Rank 1 was killed" in reply.text
    assert all(service.statuses())


def test_nodes_that_were_given_different_options_say_so(service, tiny):
    service.launch(tiny(), ["--pp", 2], node=0)
    service.launch(tiny(), ["--tp", 2], node=1)
    assert all(each.wait(120) for each in service.launchers)
    assert "differ in --tp, --pp or --sp" in service.log


def test_a_mistake_on_one_node_ends_the_other(service, tiny):
    service.launch(tiny(), ["--pp", 2], node=0)
    service.launch("/no/such/model", ["--pp", 2], node=1)
    assert all(each.wait(120) for each in service.launchers)
    assert "Rank 1 has stopped: There is no folder" in service.log


def test_a_signal_to_every_rank_lets_requests_finish(service, tiny, pool):
    service.launch(tiny(), ["--tp", 2])
    service.ready()
    running = service.ask_until_running(pool)
    for process in service.everyone:
        process.send_signal(signal.SIGTERM)
    assert running.result().json()["usage"]["completion_tokens"] == 16 * 500
    assert service.statuses() == [0]
    assert "Traceback" not in service.log


@pytest.mark.parametrize(("rank", "number"), [(0, signal.SIGKILL), (1, signal.SIGTERM)])
def test_the_end_of_one_idle_rank_ends_all(service, tiny, rank, number):
    service.launch(tiny(), ["--pp", 2])
    service.ready()
    service.everyone[rank].send_signal(number)
    assert all(service.statuses())
    assert "Traceback" not in service.log

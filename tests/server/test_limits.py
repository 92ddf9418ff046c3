"""What one client can cost the others. Deadlines and caps are made small, and nothing is timed."""

import json
import logging
import re
import select
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from unittest import mock

import httpx
import pytest
from serving import Running, running, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of completions
# About 2 MB of events, which is more than the sockets hold.
FLOOD = {"prompt": "Hi", "n": 32, "max_tokens": 100, "logprobs": 20, "ignore_eos": True}
STREAM = FLOOD | {"stream": True, "seed": 0}


@pytest.fixture(autouse=True)
def no_errors_are_logged(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply


def is_closed(connection):
    with suppress(ConnectionError):
        return bool(select.select([connection], [], [], 0)[0]) and not connection.recv(1)
    return True


def dropped(served, reason):
    return served.metric("dropped_connections_total", reason=reason)


def test_an_unread_stream_frees_its_places_and_can_still_be_read(tiny):
    with running(tiny(), queue=0, max_requests=32) as served, served.send(STREAM) as unread:
        until(lambda: served.metrics()["generated_tokens_total"] == 3200)
        until(lambda: not served.engine.scheduler.sequences)
        assert len(served.complete(n=32).choices) == 32
        waiting = served.server.app.state.endpoints.outputs.used
        text = reply_on(unread).read()
    assert 0 < waiting < len(text) / 2
    assert text.count(b"data: ") == 3200 + 1


@pytest.mark.slow
def test_an_unread_stream_is_dropped_and_a_slow_reader_is_not(tiny):
    with running(tiny(), limits={"stall_seconds": 1}) as served:
        with served.send(STREAM), served.send(STREAM) as slow:
            reply, text = reply_on(slow), b""
            while part := reply.read(32_768):  # which lasts for several deadlines
                text += part
                time.sleep(0.03)
            until(lambda: dropped(served, "not_reading") == 1)
        until(lambda: not served.server.app.state.endpoints.outputs.used)
    assert text.count(b"data: ") == 3200 + 1


def test_unsent_answers_have_a_cap_that_ends_their_work(tiny):
    with running(tiny(), limits={"output_bytes": 100_000}) as served:
        with served.send(STREAM | {"max_tokens": 500}):
            until(lambda: dropped(served, "too_far_behind"))
            until(lambda: not served.engine.scheduler.sequences)
        assert served.metrics()["generated_tokens_total"] < 32 * 500
        assert served.http.post("/v1/completions", json=FLOOD).status_code == 429
        assert served.server.app.state.endpoints.outputs.used == 0
        assert served.complete().choices


def test_silence_slow_headers_and_half_bodies_have_a_deadline(tiny):
    with running(tiny(), limits={"request_seconds": 0.3}) as served, ExitStack() as stack:
        silent = stack.enter_context(served.connect())
        half = stack.enter_context(served.send({"prompt": "Hi"}, missing=3))
        refused = stack.enter_context(served.send({"prompt": "Hi"}, "/nowhere", missing=3))
        slow = stack.enter_context(served.connect(b"GET /health HTTP/1.1\r\nX-Long: "))

        def trickles_until_closed():
            with suppress(ConnectionError):
                slow.sendall(b"a")
            return is_closed(slow)

        until(trickles_until_closed)
        for connection, status in ((half, 408), (refused, 404)):
            reply = reply_on(connection)
            assert (reply.status, [*json.load(reply)]) == (status, ["error"])
        until(lambda: all(map(is_closed, (silent, half, refused))))


def test_pipelined_requests_are_answered_but_may_not_pile_up(agent):
    body = b'{"prompt":"a","max_tokens":1}'
    request = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 29\r\n\r\n" + body
    with agent.connect(request * 5) as connection:
        text = b""
        while text.count(b'"usage"') < 5:
            text += (part := connection.recv(4096))
            assert part
        with suppress(ConnectionError):
            connection.sendall(request * 20_000)
        until(lambda: dropped(agent, "too_far_ahead"))


def test_a_request_may_work_for_longer_than_any_deadline(tiny):
    with running(tiny(), limits={"request_seconds": 0.2, "stall_seconds": 0.2}) as served:
        with served.paused():
            working = served.send({"prompt": "Hi"})
            for _ in range(2):
                with served.connect() as later:
                    until(lambda: is_closed(later))
        with working:
            assert reply_on(working).status == 200


def test_stalled_bodies_make_way_for_one_that_moves(tiny):
    body = {"prompt": "Hi", "user": "a" * 100_000}
    with running(tiny(), limits={"body_bytes": 350_000}) as served, ExitStack() as stack:
        room, stalled = served.server.app.state.endpoints.bodies, []
        for count in (1, 2, 3):
            stalled.append(stack.enter_context(served.send(body, missing=2)))
            until(lambda count=count: room.used == count * (len(json.dumps(body)) - 2))
        assert served.http.post("/v1/completions", json=body).status_code == 200
        assert reply_on(stalled[0]).status == 429
        stalled[1].sendall(b'"}')
        assert reply_on(stalled[1]).status == 200
        stack.close()
        until(lambda: not room.shares and not room.used)


def test_at_the_cap_idle_connections_give_way_and_health_always_connects(tiny):
    with running(tiny(), limits={"connections": 16}) as served, ExitStack() as stack:
        with served.paused():
            busy = []
            for count in range(1, 15):
                busy.append(stack.enter_context(served.send({"prompt": "Hi"})))
                until(lambda count=count: len(served.server._async_engine._events) == count)
            assert served.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 429
            silent = [stack.enter_context(served.connect()) for _ in range(50)]
            until(lambda: all(map(is_closed, silent[:-2])))
            assert served.http.get("/health").status_code == 200
        assert {reply_on(each).status for each in busy} == {200}


@pytest.mark.slow
def test_few_files_and_a_log_that_nobody_reads_stop_nothing(tiny):
    serve = [
        sys.executable,
        "-m",
        "quantkit",
        "serve",
        str(tiny()),
        "--port",
        "0",
        "--threads",
        "1",
    ]
    command = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *serve]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "Serving" in line)
            served = Running(None, int(re.search(r":(\d+)/v1", line)[1]), None)
            with ExitStack() as stack:
                for _ in range(400):
                    stack.enter_context(served.connect())
                assert httpx.get(f"{served.url}/health", trust_env=False).status_code == 200
                for _ in range(600):  # whose lines are more than a pipe holds
                    served.http.get("/v1/models", headers={"x-request-id": "a" * 128})
                assert served.complete(model=str(tiny())).choices
            process.terminate()
            log = process.stderr.read()
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert 0 < log.count("route=/v1/models status=200") < 600
    assert "Traceback" not in log
    assert "Cannot accept" not in log


def test_a_full_queue_refuses_before_sequences_are_built(tiny):
    with running(tiny(), queue=0, max_requests=1) as served, served.paused() as held:
        with (
            served.send({"prompt": "Hi"}),
            mock.patch.object(
                served.engine, "make_request", wraps=served.engine.make_request
            ) as make,
        ):
            until(held)
            make.reset_mock()
            assert served.http.post("/v1/completions", json=FLOOD).status_code == 429
        assert not make.called

"""What one client can cost the others. Deadlines and caps are made small, and nothing is timed."""

import json
import logging
import re
import select
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from unittest import mock

import httpx
import pytest
from serving import ASK, Running, running, until

from quantkit.runtime.server.bodies import completions, lengths
from quantkit.runtime.server.intake import MAX_NODES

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


def listed(item, count):
    return ",".join([item] * count)


ONES, KEYS = listed("1", 400_000), ",".join(f'"k{i}":[]' for i in range(50_000))


@pytest.mark.parametrize(
    ("path", "template", "fault"),
    [
        ("/v1/chat/completions", '{"messages":[ONES]}', "messages.0"),
        ("/v1/chat/completions", '{"messages":[{"role":"user","content":[ONES]}]}', "tokens"),
        ("/v1/messages", '{"messages":[{"role":"user","content":[ONES]}]}', "content.0"),
        ("/v1/messages/count_tokens", '{"messages":[ONES]}', "messages.0"),
        ("/v1/responses", '{"input":[ONES]}', "input"),
        ("/v1/responses", '{"input":"a","metadata":{KEYS}}', "metadata: give at most"),
        ("/v1/completions", '{"prompt":["a",ONES]}', "prompt"),
        ("/v1/completions", '{"prompt":"a","stop":[ONES]}', "stop.0"),
        ("/v1/completions", '{"prompt":"a","logit_bias":{KEYS}}', "logit_bias: give at most"),
        ("/tokenize", '{"messages":[ONES]}', "messages.0"),
        ("/detokenize", '{"tokens":["a",ONES]}', "tokens.0"),
        ("/tokenize", '{"a":[NESTS]}', f"the limit is {MAX_NODES:,}"),
        ("/tokenize", '{"a":' + "[" * 300 + "]" * 300 + "}", "recursion limit"),
    ],
    ids=lambda value: value[:40],
)
def test_a_huge_malformed_body_costs_little_memory(agent, path, template, fault):
    nests = listed("[" * 100 + "]" * 100, 4000)
    raw = template.replace("ONES", ONES).replace("KEYS", KEYS).replace("NESTS", nests).encode()
    tracemalloc.start()
    try:
        reply = agent.http.post(path, content=raw)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reply.status_code == 400
    assert fault in reply.json()["error"]["message"]
    assert peak < 1_000_000 + 30 * len(raw)


def test_brackets_in_text_are_not_counted_as_structure(agent):
    body = {"prompt": "a", "user": '\\"{[:\\' * MAX_NODES, "also": "\\"}
    assert agent.http.post("/tokenize", json=body).status_code == 200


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


def test_copies_of_prompts_are_bounded(agent, monkeypatch):
    monkeypatch.setattr(completions, "MAX_HELD_TOKENS", 9)
    assert "n is 10," in agent.refusal("/v1/completions", {"prompt": ["Hi", "Bye"], "n": 2})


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


def test_scores_of_answers_are_bounded_with_those_of_prompts(agent, monkeypatch):
    chat = {"messages": ASK, "n": 128, "logprobs": True, "top_logprobs": 20}
    assert "2,000,000" in agent.refusal("/v1/chat/completions", chat | {"max_tokens": 745})
    monkeypatch.setattr(lengths, "MAX_SCORES", 60)
    options = {"n": 2, "logprobs": 2, "extra_body": {"ignore_eos": True}}
    assert agent.complete(max_tokens=10, **options).usage.completion_tokens == 20
    echo = {"prompt": "Hi", "n": 2, "logprobs": 2, "echo": True, "max_tokens": 9}
    assert "is 66" in agent.refusal("/v1/completions", echo)
    uncapped = agent.chat(max_tokens=None, **options | {"logprobs": True, "top_logprobs": 2})
    assert {(len(c.logprobs.content), c.finish_reason) for c in uncapped.choices} == {
        (10, "length")
    }


def test_a_long_answer_is_written_in_pieces_that_join_up(agent):
    options = {"max_tokens": 200, "logprobs": True, "top_logprobs": 20, "n": 2, "seed": 0}
    options |= {"temperature": 1, "extra_body": {"ignore_eos": True}}
    with mock.patch.object(json.JSONEncoder, "iterencode", autospec=True) as spy:
        sizes, spy.side_effect = [], lambda *given, **more: measured(given, more, sizes)
        whole = agent.chat(**options)
    assert max(sizes) < 100_000 < sum(sizes) / 5
    chunks = [chunk.choices[0] for chunk in agent.chat(stream=True, **options)]
    for choice in whole.choices:
        streamed = [e for c in chunks if c.index == choice.index for e in c.logprobs.content]
        assert streamed == choice.logprobs.content


def measured(given, more, sizes, encode=json.JSONEncoder.iterencode):
    parts = list(encode(*given, **more))
    sizes.append(sum(map(len, parts)))
    return parts


LONG = "word " * 380_000


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["Hi", LONG]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": LONG}]}),
        ("/v1/chat/completions", {"messages": [{"role": "assistant", "content": LONG}, *ASK]}),
        ("/v1/chat/completions", {"messages": ASK, "chat_template_kwargs": {"a": LONG}}),
        ("/v1/responses", {"input": "Hi", "instructions": LONG}),
        ("/v1/responses", {"input": "a", "tools": [{"type": "function", "name": LONG}]}),
        ("/tokenize", {"prompt": LONG}),
        ("/tokenize", {"prompt": LONG * 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_far_too_long_prompt_is_refused_before_it_is_tokenized(agent, path, body):
    tokenizer = agent.engine.tokenizer
    with (
        mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode,
        mock.patch.object(agent.engine.chat, "encode") as render,
    ):
        reply = agent.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert sum(len(call.args[0]) for call in encode.call_args_list) < len(LONG) / 5
    assert not render.called


def test_long_texts_are_counted_and_those_that_shrink_are_answered(agent):
    from tokenizers import normalizers

    text = LONG[:100_000]
    assert agent.http.post("/tokenize", json={"prompt": text}).json()["count"] == len(text)
    messages = [{"role": "user", "content": text}]
    counted = agent.anthropic.messages.count_tokens(model="tiny", messages=messages)
    assert counted.input_tokens > len(text)
    agent.engine.tokenizer._core.normalizer = normalizers.Replace("~", "")
    try:
        assert agent.complete("H" + "~" * 300_000 + "i").usage.prompt_tokens == 2
    finally:
        agent.engine.tokenizer._core.normalizer = None


def test_work_that_waits_for_a_thread_ends_at_a_hang_up(agent):
    tokenizer, room = agent.engine.tokenizer, agent.server.app.state.endpoints.bodies
    body, seen, resume = {"prompt": "Hi", "user": "a" * 300_000}, [], threading.Event()

    def encode(text, special):
        seen.append(text)
        resume.wait(60)
        return [5]

    with mock.patch.object(tokenizer, "encode", encode):
        connections = [agent.send(body)]
        until(lambda: seen)
        connections += [agent.send(body) for _ in range(3)]
        until(lambda: sum(share.settled for share in list(room.shares)) == 4)
        for connection in connections:
            connection.close()
        until(lambda: not room.shares)
        resume.set()
        assert agent.http.post("/v1/completions", json=body | {"prompt": "Bye"}).status_code == 200
    assert seen == ["Hi", "Bye"]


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

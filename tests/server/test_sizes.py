"""Huge bodies, prompts and lists of scores cost little before they are refused."""

import json
import shutil
import threading
import tracemalloc
from unittest import mock

import pytest
from serving import ASK, running, until
from tiny import TEMPLATE

from quantkit.models.chat import ChatEncoder
from quantkit.runtime.server.bodies import completions, lengths
from quantkit.runtime.server.intake import MAX_NODES

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of completions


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


def test_copies_of_prompts_are_bounded(agent, monkeypatch):
    monkeypatch.setattr(completions, "MAX_HELD_TOKENS", 9)
    assert "n is 10," in agent.refusal("/v1/completions", {"prompt": ["Hi", "Bye"], "n": 2})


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
        ("/tokenize", {"messages": [{"role": "user", "content": LONG}]}),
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


def test_a_prompt_that_its_template_inflates_is_not_tokenized(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE + "{{ (extra or 0) | tojson(indent=4) }}")
    deep = json.loads("[" * 60 + ",".join("1" * 10_000) + "]" * 60)
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "chat_template_kwargs": {"extra": deep},
    }
    with running(folder) as served, mock.patch.object(ChatEncoder, "encode") as encode:
        reply = served.http.post("/v1/chat/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert not encode.called


def test_any_text_is_tokenized_a_part_at_a_time(agent):
    text, tokenizer = LONG[:400_000], agent.engine.tokenizer
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        tokens = agent.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert max(len(call.args[0]) for call in encode.call_args_list) < len(text) / 10
    assert agent.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == text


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

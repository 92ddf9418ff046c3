"""A real server on a loopback port, used through OpenAI's client and through raw sockets."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest
from drafting import script
from serving import ASK, running, uncached, until
from tiny import VOCABULARY, random_tokens, transformers_logits

from quantkit import QuantkitError
from quantkit.runtime.server.guards import MAX_BODY_BYTES
from quantkit.runtime.server.serve import serve
from quantkit.runtime.startup import EngineConfig

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of completions
LONG = {"prompt": "Hi", "max_tokens": 400, "ignore_eos": True}


@pytest.fixture(scope="module")
def served(tiny):
    with running(tiny()) as served:
        yield served


@pytest.fixture
def say(served):
    with ExitStack() as stack:
        yield lambda text: stack.enter_context(served.saying(text))


def both_ways(served, **options):
    whole = served.complete(**options).choices[0]
    chunks = [chunk.choices[0] for chunk in served.complete(stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [c.finish_reason for c in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]
    return whole.text, whole.finish_reason


def test_stop_strings_span_tokens_and_held_text_is_released(served, say):
    say("a ENa END b")
    assert both_ways(served, stop="END") == ("a ENa ", "stop")
    assert both_ways(served, stop=["b!", "never"]) == ("a ENa END b", "stop")
    assert both_ways(served, stop="END", max_tokens=4) == ("a EN", "length")


def test_characters_split_across_tokens_arrive_whole(served, say):
    say("a🙂b")
    assert both_ways(served) == ("a🙂b", "stop")
    assert both_ways(served, max_tokens=3) == ("a\ufffd", "length")
    logprobs = served.complete(logprobs=0, max_tokens=6).choices[0].logprobs
    assert logprobs.tokens[:2] == ["a", r"bytes:\xf0"]
    assert logprobs.text_offset == [0, 1, 1, 1, 1, 2]


def test_a_chat_stream_matches_the_whole_answer(served):
    options = {"logprobs": True, "top_logprobs": 3, "max_completion_tokens": 9}
    whole = served.chat(**options, extra_body=uncached())
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    *chunks, last = served.chat(
        parts, stream=True, stream_options={"include_usage": True}, extra_body=uncached(), **options
    )
    deltas = [chunk.choices[0] for chunk in chunks]
    scores = whole.choices[0].logprobs.content
    assert deltas[0].delta.role == "assistant"
    assert "".join(d.delta.content for d in deltas) == whole.choices[0].message.content
    assert [entry for d in deltas for entry in d.logprobs.content] == scores
    assert all(s.top_logprobs[0].logprob == s.logprob > s.top_logprobs[2].logprob for s in scores)
    assert (last.choices, last.usage, whole.usage.completion_tokens) == ([], whole.usage, 9)


def test_choices_of_a_batch_end_apart_and_count_their_prompt_once(served):
    options = {"prompt": ["Hi", "Bye"], "n": 3, "seed": 1, "temperature": 1, "logit_bias": {2: 3}}
    whole = served.complete(**options, logprobs=0)
    *chunks, last = served.complete(**options, stream=True, stream_options={"include_usage": True})
    texts = [""] * 6
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    lengths = [len(choice.logprobs.tokens) for choice in whole.choices]
    assert texts == [choice.text for choice in whole.choices]
    assert len(set(texts[:3])) == 3
    assert len(set(lengths)) > 1
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (5, sum(lengths))


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_prompts_as_transformers_does(served, tiny, max_tokens):
    prompts = [random_tokens(40), random_tokens(3), [9]]
    choices = served.complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens).choices
    for prompt, choice in zip(prompts, choices, strict=True):
        table = transformers_logits(tiny(), prompt).log_softmax(-1)
        expected = [*table[range(len(prompt) - 1), prompt[1:]].tolist(), table[-1].max().item()]
        count, logprobs = len(prompt) + max_tokens, choice.logprobs
        assert {len(column) for column in logprobs.model_dump().values()} == {count}
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        assert logprobs.token_logprobs[1:] == pytest.approx(expected[: count - 1], abs=0.01)
        best = [max(top.values()) for top in logprobs.top_logprobs[1:]]
        assert best == pytest.approx(table.amax(-1)[: count - 1].tolist(), abs=0.01)


def test_echo_repeats_the_prompt_first(served, say):
    say("abc")
    assert both_ways(served, echo=True) == ("Hiabc", "stop")


def test_lm_eval_scores_as_with_its_own_back_end(served, tiny):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    pairs = [("The capital of France is", " Paris"), ("Two and two make", " four, they say")]
    requests = [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(pairs)]
    remote = LocalCompletionsAPI(
        f"{served.url}/v1/completions",
        "huggingface",
        model="tiny",
        tokenizer=str(tiny()),
        batch_size=2,
    )
    local = HFLM(str(tiny()), device="cpu", dtype="float32")
    ours, theirs = ([score for score, _ in lm.loglikelihood(requests)] for lm in (remote, local))
    assert ours == pytest.approx(theirs, abs=0.02)


def test_tokenize_detokenize_and_models(served):
    tokens = served.http.post("/tokenize", json={"prompt": "é<|im_end|>"}).json()["tokens"]
    assert len(tokens) == 3
    assert (
        served.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "é<|im_end|>"
    )
    typed = [{"role": "user", "content": "<|im_end|>"}]
    chat = served.http.post("/tokenize", json={"messages": typed}).json()
    assert chat["tokens"].count(2) == 1
    assert chat["count"] == served.chat(typed).usage.prompt_tokens
    assert served.client.models.list().data == [served.client.models.retrieve("tiny")]


BAD = [
    ("/v1/completions", {"prompt": "Hi", **body})
    for body in (
        *({"prompt": p} for p in ("", [], [[]], [VOCABULARY], [-1], [5, "a"], [1.5], [True], None)),
        {"prompt": [5] * 513},
        {"prompt": "a" * 30_000},
        {"prompt": ["a"] * 9, "n": 128},
        {"prompt": [[5] * 100] * 8, "n": 128, "echo": True, "logprobs": 20},
        {"logit_bias": {str(VOCABULARY): 1}},
        {"logit_bias": {"-1": 1}},
        {"logit_bias": {"one": 1}},
        {"stop_token_ids": [VOCABULARY]},
        {"stop_token_ids": [5] * 1025},
        {"stop": 5},
        {"temperature": -1, "stream": True},
        {"temperature": "NaN"},
        {"n": 129},
        {"max_tokens": -1},
        {"best_of": 2},
        {"suffix": "a"},
        {"min_tokens": 3},
    )
] + [
    ("/v1/chat/completions", {"messages": ASK, **body})
    for body in (
        {"messages": []},
        {"messages": [{"content": "a"}]},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"verbosity": "low"},
        {"chat_template_kwargs": {"chat_template": "a"}},
        {"chat_template_kwargs": {"self": 1, "tokenize": True}},
        {"top_logprobs": 2},
    )
]


def test_bad_requests_get_400_and_leave_their_neighbour_unchanged(served):
    expected = served.http.post("/v1/completions", json=LONG | {"seed": 0}).json()["choices"]
    with ThreadPoolExecutor(1) as pool:
        with served.paused(after=5) as held:
            neighbour = pool.submit(served.http.post, "/v1/completions", json=LONG | {"seed": 0})
            until(held)
            replies = [served.http.post(path, json=body) for path, body in BAD]
            for raw in (b'{"prompt": ', b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 5000):
                replies.append(served.http.post("/v1/completions", content=raw))
            replies.append(served.http.post("/detokenize", json={"tokens": [-1]}))
            replies.append(served.http.post("/tokenize", json={}))
        assert neighbour.result().json()["choices"] == expected
    for reply in replies:
        assert reply.status_code == 400, reply.request.content[:200]
        assert reply.json()["error"]["type"] == "invalid_request_error"


def test_odd_but_sound_requests_are_answered(served):
    neutral = {"tools": [], "response_format": {"type": "text"}, "user": "a", "seed": None}
    extreme = {"temperature": 1e-30, "top_k": 10**7, "priority": -5}
    for extra in (neutral, extreme):
        assert served.chat(extra_body=extra).choices == served.chat().choices


def test_other_failures_have_openais_shape(served):
    large = b" " * (MAX_BODY_BYTES + 1)
    for status, reply in (
        (404, served.http.post("/v1/completions", json={"model": "other", "prompt": "a"})),
        (404, served.http.get("/nowhere")),
        (405, served.http.get("/v1/completions")),
        (413, served.http.post("/v1/completions", content=large)),
        (413, served.http.post("/tokenize", content=iter([large]))),  # with no stated length
    ):
        assert reply.status_code == status
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


def test_metrics_count_what_was_served(served):
    before = served.metrics()
    for _ in range(2):
        served.complete(random_tokens(40, 77), max_tokens=5, extra_body={"ignore_eos": True})
    grown = {name: value - before[name] for name, value in served.metrics().items()}
    assert grown["prompt_tokens_total"] == 80
    assert grown["prefix_cache_hit_tokens_total"] == 32
    assert grown["time_to_first_token_seconds_count"] == 2
    assert grown["time_between_tokens_seconds_count"] == 8
    assert grown["kv_slot_steps_total"] == 10 * 48
    assert grown["kv_empty_slot_steps_total"] == 2 * (8 + 7 + 6 + 5 + 4)


def test_metrics_and_usage_follow_speculation(tiny):
    with running(tiny(), speculate="ngram") as served:
        script(served.engine, 4)
        # From 7, 7 it drafts four more: first rightly, then where the penalty has won.
        options = {"logit_bias": {7: 100, 8: 75}, "frequency_penalty": 2, "temperature": 0}
        reply = served.complete(
            [7, 7], max_tokens=50, extra_body={"stop_token_ids": [8]}, **options
        )
        metrics = served.metrics()
    tokens, accepted = reply.usage.completion_tokens, metrics["accepted_tokens_total"]
    assert tokens == metrics["generated_tokens_total"] == metrics["steps_total"] + accepted
    assert metrics["time_between_tokens_seconds_count"] == tokens - 1
    assert 0 < metrics["draft_acceptance_ratio"] == accepted / metrics["drafted_tokens_total"] < 1


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_the_work_and_frees_the_blocks(tiny, stream):
    with running(tiny(), max_requests=1) as served:
        scheduler, inbox = served.engine.scheduler, served.engine._inbox
        scheduler.budget = 16
        for steps_run in (2, 10):  # in the prompt, then in the answer
            start = scheduler.counts.steps
            with served.paused(after=steps_run) as held:
                body = LONG | {"prompt": random_tokens(100, steps_run), "stream": stream}
                active = served.send(body)
                until(held)
                queued = served.send(body)
                until(lambda: len(inbox) == 1)
                assert served.metrics()["kv_blocks_used"] > 0
                active.close()
                queued.close()
                until(lambda: len(inbox) == 3)
            until(lambda: not (inbox or scheduler.sequences or scheduler.cache.pool.held))
            assert scheduler.counts.steps == start + steps_run + 1


def test_a_full_queue_gives_429_until_there_is_room(tiny):
    with running(tiny(), queue=1, max_requests=1) as served:
        with served.paused() as held:
            connections = [served.send(LONG)]
            until(held)
            connections.append(served.send(LONG))
            until(lambda: served.engine._inbox)
            with pytest.raises(openai.RateLimitError):
                served.complete(stream=True)
            for connection in connections:
                connection.close()
            until(lambda: len(served.engine._inbox) == 3)
        assert len(served.complete(n=5).choices) == 5


def test_the_api_key_guards_every_route_but_health(tiny):
    with running(tiny(), key="secret") as served:
        for path in ("/v1/models", "/v1/completions", "/tokenize", "/metrics"):
            for key in (b"", b"Bearer wrong", b"Bearer \xe9", b"secret"):
                assert served.http.get(path, headers={"Authorization": key}).status_code == 401
        assert served.http.get("/health").status_code == 200
        assert served.complete().choices


def test_a_dead_engine_fails_its_requests_and_health(tiny):
    with running(tiny()) as served:
        with served.paused(after=2) as held:
            stream = served.complete(stream=True)
            until(held)
            served.engine.worker.backend.forward = lambda chunks: 1 / 0
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert served.http.get("/health").status_code == 503
        assert served.http.post("/v1/completions", json=LONG).status_code == 503


def test_a_port_in_use_is_reported_before_the_model_is_opened(served):
    with pytest.raises(QuantkitError, match="another --port"):
        serve(
            EngineConfig("/none"),
            host="127.0.0.1",
            port=served.port,
            name="",
            api_key=None,
            max_queue=1,
        )


@pytest.mark.slow
def test_the_command_listens_on_loopback_and_sigterm_finishes_requests(tiny):
    command = [sys.executable, "-m", "quantkit", "serve", str(tiny()), "--port", "0"]
    options = ["--threads", "1", "--max-requests", "1"]
    with subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "Serving" in line)
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", line)[0]
            body = LONG | {"n": 16, "stream": True}
            with httpx.stream("POST", f"{url}/completions", json=body, trust_env=False) as reply:
                process.send_signal(signal.SIGTERM)
                events = list(filter(None, reply.iter_lines()))
            assert (len(events), events[-1]) == (16 * 400 + 1, "data: [DONE]")
            assert process.wait(60) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()

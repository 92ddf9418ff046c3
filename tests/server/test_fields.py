"""The fields of other servers, and the form of OpenAI's streams."""

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from serving import ASK

from quantkit.runtime.server.formatters.base import dumps, fragments

CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: {"messages": ASK},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": ASK},
}
# For each field, a value that changes nothing on its own server, and one that changes the answer.
FIELDS = {
    "min_tokens": (0, 5),
    "logprob_token_ids": (None, [5]),
    "allowed_token_ids": (None, [5]),
    "bad_words": ([], ["a"]),
    "truncate_prompt_tokens": (None, 5),
    "repetition_detection": (None, {"max_pattern_size": 3, "min_count": 2}),
    "watermarking": (False, True),
    "vllm_xargs": ({}, {"a": 1}),
    "mirostat": (0, 2),
    "dry_multiplier": (0.0, 0.8),
    "xtc_probability": (0.0, 0.5),
    "dynatemp_range": (0.0, 0.5),
    "top_n_sigma": (-1.0, 1.0),
    "typical_p": (1.0, 0.9),
    "adaptive_target": (-1.0, 0.5),
    "min_keep": (0, 5),
    "n_probs": (0, 5),
    "n_indent": (0, 4),
    "t_max_predict_ms": (0, 100),
    "samplers": (None, ["temperature"]),
    "lora": ([], [{"id": 0, "scale": 0.5}]),
    "reasoning_budget_message": ("", "Enough."),
}


@pytest.mark.parametrize("path", BODIES)
def test_what_would_change_the_answer_is_refused_by_name(agent, path):
    neutral = {name: values[0] for name, values in FIELDS.items()}
    neutral |= {"mirostat_tau": 5.0, "dry_base": 1.75, "repeat_last_n": 64, "n_predict": -1}
    reply = agent.http.post(path, json=BODIES[path] | neutral | {"max_tokens": 1})
    assert (reply.status_code, reply.headers.get("x-ignored-fields")) == (200, None)
    for name, (_, value) in FIELDS.items():
        assert f"implement {name}," in agent.refusal(path, BODIES[path] | {name: value})


def test_llama_cpps_names_are_obeyed(agent):
    theirs = {"repeat_penalty": 1.5, "n_predict": 3, "n_cmpl": 2, "reasoning_budget_tokens": 4}
    ours = {"repetition_penalty": 1.5, "max_tokens": 3, "n": 2, "thinking_token_budget": 4}
    params = agent.submitted(CHAT, BODIES[CHAT] | theirs | {"max_tokens": None})[1]
    assert {name: getattr(params, name) for name in ours} == ours
    unlimited = agent.submitted(CHAT, BODIES[CHAT] | {"thinking_token_budget": -1})[1]
    assert unlimited.thinking_token_budget is None
    body = {"prompt": [5] * (agent.engine.context - 30), "ignore_eos": True, "n_predict": -1}
    assert agent.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 30
    assert "they differ" in agent.refusal(CHAT, BODIES[CHAT] | theirs | {"max_tokens": 4})
    assert "repeat_last_n" in agent.refusal(CHAT, BODIES[CHAT] | theirs | {"repeat_last_n": 64})
    assert "implement n," in agent.refusal("/v1/responses", {"input": "Hi", "n_cmpl": 2})


def test_unknown_fields_pass_and_are_named_within_bounds(agent, caplog):
    def named(extra):
        reply = agent.http.post(CHAT, json=BODIES[CHAT] | {"max_tokens": 1} | extra)
        assert reply.status_code == 200
        return reply.headers["x-ignored-fields"].split(", ")

    odd = {"temprature": 1, "é\r\nSet-Cookie: a": 1, "user": "a", "stream_options": {"b": 1}}
    assert named(odd) == named(odd) == ["temprature", "???Set-Cookie??a", "stream_options.b"]
    for turn in range(10):
        names = named({f"{turn}-{i}-{'a' * 1000}": 1 for i in range(50)})
        assert (len(names), max(map(len, names))) == (16, 48)
    assert caplog.text.count("temprature") == 1
    assert caplog.text.count("which is ignored") <= 100


def test_the_sdk_puts_a_stream_of_several_choices_together(agent):
    options = {"n": 4, "logprobs": True, "top_logprobs": 2, "seed": 3, "temperature": 1}
    options |= {"logit_bias": {2: 3}, "max_tokens": 60}
    whole, state = agent.chat(**options), ChatCompletionStreamState()
    for chunk in agent.chat(stream=True, **options):
        state.handle_chunk(chunk)
    for ours, theirs in zip(whole.choices, state.current_completion_snapshot.choices, strict=True):
        assert (theirs.message.role, theirs.message.content) == ("assistant", ours.message.content)
        assert (theirs.index, theirs.logprobs.content) == (ours.index, ours.logprobs.content)
    assert len({len(choice.logprobs.content) for choice in whole.choices}) > 1


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_usage_is_null_until_the_last_chunk_and_only_if_asked_for(agent, path):
    body = BODIES[path] | {"n": 2, "max_tokens": 3}
    *chunks, last = agent.events(path, body | {"stream_options": {"include_usage": True}})
    assert [chunk["usage"] for chunk in chunks] == [None] * len(chunks)
    assert (last["choices"], last["usage"]["completion_tokens"] > 0) == ([], True)
    assert not any("usage" in chunk for chunk in agent.events(path, body))


def test_each_choice_opens_with_its_role_alone(agent):
    choices = [
        e["choices"][0] for e in agent.events(CHAT, BODIES[CHAT] | {"n": 3, "max_tokens": 2})
    ]
    opening = {"role": "assistant", "content": ""}
    assert [(c["index"], c["delta"]) for c in choices[:3]] == [(i, opening) for i in range(3)]
    assert not any("role" in choice["delta"] for choice in choices[3:])


@pytest.mark.parametrize(
    ("options", "tokens"), [({}, "abc"), ({"max_tokens": 2}, "ab"), ({"stop": "c"}, "abc")]
)
def test_the_end_token_has_no_logprob(agent, options, tokens):
    with agent.saying("abc"):
        [whole] = agent.chat(logprobs=True, **options).choices
        chunks = [each.choices[0] for each in agent.chat(logprobs=True, stream=True, **options)]
    assert [entry.token for entry in whole.logprobs.content] == [*tokens]
    assert [entry.token for chunk in chunks for entry in chunk.logprobs.content] == [*tokens]


@pytest.mark.parametrize("count", [0, 1, 32, 33, 100])
def test_fragments_join_into_the_same_json(count):
    def value(kind):
        return {'a"': {"b": kind({"c": i} for i in range(count)), "d": {}}, "e": [None]}

    assert "".join(fragments(value(iter))) == dumps(value(list))

"""The Messages API, through Anthropic's client and its types."""

import re

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from serving import ASK, CITY, CLOCK, TOOLS, Place, call, running, strictly, uncached, until

from quantkit.runtime.server.guards import MAX_BODY_BYTES

PATH, CHAT = "/v1/messages", "/v1/chat/completions"
CACHED = {"cache_control": {"type": "ephemeral"}}
OURS = [
    {"name": "weather", "description": "Today's.", "input_schema": CITY},
    {"name": "clock", "input_schema": CLOCK["parameters"], **CACHED},
]
FULL = f"<think>Hm.</think>Wait.{call('Oslo')}{call('Rome')}"
BODY = {"model": "tiny", "messages": ASK, "max_tokens": 300}
USE = {"type": "tool_use", "id": "a", "name": "clock", "input": {}}


def summary(message):
    fields = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    blocks = [getattr(block, fields[block.type]) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def both_ways(agent, **options):
    """The whole message, once the SDK has put the same together from a stream."""
    body = BODY | options
    whole = strictly(Message, agent.http.post(PATH, json=body | uncached()).json())
    kinds = [strictly(RawMessageStreamEvent, each).type for each in agent.events(PATH, body)]
    block = "content_block_start (content_block_delta )*content_block_stop "
    assert re.fullmatch(f"message_start ({block})*message_delta message_stop", " ".join(kinds))
    with agent.anthropic.messages.stream(**body, extra_body=uncached()) as stream:
        streamed = stream.get_final_message()
    assert (summary(streamed), streamed.usage.to_dict()) == (summary(whole), whole.usage.to_dict())
    assert all(each.signature for each in streamed.content if each.type == "thinking")
    return whole


def test_thinking_text_and_calls_are_blocks(agent):
    with agent.saying(FULL):
        message = both_ways(agent, tools=OURS)
        hidden = both_ways(agent, tools=OURS, thinking={"type": "adaptive", "display": "omitted"})
    calls = [{"city": "Oslo"}, {"city": "Rome"}]
    assert summary(message) == (["Hm.", "Wait.", *calls], "tool_use", None)
    assert summary(hidden)[0] == ["", "Wait.", *calls]
    counted = agent.anthropic.messages.count_tokens(model="tiny", messages=ASK, tools=OURS)
    prompt_tokens = agent.chat(tools=TOOLS).usage.prompt_tokens
    assert message.usage.input_tokens == counted.input_tokens == prompt_tokens
    assert message.usage.output_tokens == len(FULL) + 1


def test_an_answer_that_is_cut_anywhere_stops_at_max_tokens(agent):
    with agent.saying(FULL):
        for limit in range(0, len(FULL), 9):
            assert both_ways(agent, tools=OURS, max_tokens=limit).stop_reason == "max_tokens"


def test_each_other_way_to_stop_has_its_reason(agent):
    with agent.saying("one two"):
        assert summary(both_ways(agent)) == (["one two"], "end_turn", None)
        stopped = both_ways(agent, stop_sequences=["x", " t"])
        assert summary(stopped) == (["one"], "stop_sequence", " t")
        room = (
            agent.engine.context
            - stopped.usage.input_tokens
            - stopped.usage.cache_read_input_tokens
        )
        long = [{"role": "user", "content": "Hello" + "o" * (room - 3)}]
        full = both_ways(agent, messages=long)
        assert summary(full) == (["one"], "model_context_window_exceeded", None)


def test_blocks_go_back_in_as_the_messages_of_a_chat(agent):
    with agent.saying(FULL):
        blocks = agent.anthropic.messages.create(tools=OURS, **BODY).content
        message = agent.chat(tools=TOOLS, max_tokens=300).choices[0].message
    first, second = ({"type": "tool_result", "tool_use_id": each.id} for each in blocks[2:])
    failed = {"content": [{"type": "text", "text": "down"}], "is_error": True, **CACHED}
    ours = [
        *ASK,
        {"role": "assistant", "content": [block.to_dict() for block in blocks]},
        {"role": "user", "content": [first | {"content": "cold"}]},
        {"role": "user", "content": [{"type": "text", "text": "So?"}, second | failed]},
    ]
    theirs = [{"role": "system", "content": "Be brief."}, *ASK, message.to_dict()]
    theirs += [
        {"role": "tool", "tool_call_id": each.id, "content": result}
        for each, result in zip(message.tool_calls, ("cold", "Error: down"), strict=True)
    ]
    theirs.append({"role": "user", "content": "So?"})
    expected = agent.submitted(CHAT, {"messages": theirs, "tools": TOOLS})
    assert FULL in expected[0]
    for system in ("Be brief.", [{"type": "text", "text": "Be brief.", **CACHED}]):
        body = {"system": system, "messages": ours, "tools": OURS}
        assert agent.submitted(f"{PATH}?beta=true", body) == expected


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"thinking_token_budget": 9}),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, {}),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
            {"guided_json": CITY},
        ),
        ({"output_format": {"type": "json_schema", "schema": CITY}}, {"guided_json": CITY}),
        ({"top_k": 3, "temperature": 0.5}, {"top_k": 3, "temperature": 0.5}),
        ({"metadata": {"user_id": "a"}, "service_tier": "auto", "tools": [], **CACHED}, {}),
        ({"messages": [*ASK, {"role": "assistant", "content": ""}]}, {}),
    ],
)
def test_settings_reach_the_engine_as_those_of_a_chat_do(agent, ours, theirs):
    plain = {"messages": ASK}
    assert agent.submitted(PATH, plain | ours) == agent.submitted(CHAT, plain | theirs)


def test_a_final_assistant_message_is_continued(agent):
    messages = [*ASK, {"role": "assistant", "content": "It is"}]
    assert agent.submitted(PATH, {"messages": messages})[0].endswith("assistant\nIt is")
    with agent.saying(" cold."):
        assert summary(both_ways(agent, messages=messages))[0] == [" cold."]


def test_every_tool_choice_holds(agent):
    one = {"disable_parallel_tool_use": True}
    for text, choice, tools, names in (
        ("No.", {"type": "tool", "name": "clock", **one}, OURS, ["clock"]),
        ("No.", {"type": "any", **one}, OURS[1:], ["clock"]),
        (call("Oslo") + call("Rome"), {"type": "auto", **one}, OURS, ["weather"]),
        (call("Oslo"), {"type": "none"}, OURS, []),
    ):
        options = {"tools": tools, "tool_choice": choice, "thinking": {"type": "disabled"}}
        with agent.saying(text):
            message = agent.anthropic.messages.create(**BODY, **options)
        assert [block.name for block in message.content if block.type == "tool_use"] == names


def test_parse_and_stream_return_typed_objects(agent):
    client, expected = agent.anthropic, Place(city="Rome")
    with agent.saying('<think>Hm.</think>{"city": "Rome"}'):
        for messages in (client.messages, client.beta.messages):
            assert messages.parse(output_format=Place, **BODY).parsed_output == expected
            with messages.stream(output_format=Place, **BODY) as stream:
                assert stream.get_final_message().parsed_output == expected


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "content.0.*'image'"),
        ({"messages": [{"role": "user", "content": [USE]}]}, "message of the assistant"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": [*ASK, {"role": "assistant", "content": [USE]}]}, "tool_result"),
        ({"messages": [{"role": "assistant", "content": "{"}], "json_schema": {}}, "prefill"),
        ({"system": [{"type": "document"}]}, "system.0.*'document'"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'.*input_schema"),
        ({"tools": OURS, "tool_choice": {"type": "tool"}}, "give a name"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
    ],
)
def test_a_refusal_names_its_cause(agent, fields, said):
    for path in (PATH, f"{PATH}/count_tokens"):
        reply = agent.http.post(path, json=BODY | fields)
        error = strictly(ErrorResponse, reply.json()).error
        assert (reply.status_code, error.type) == (400, "invalid_request_error")
        assert re.search(said, error.message)


def test_a_failure_in_mid_answer_is_an_event_that_the_sdk_raises(agent):
    with agent.saying("abcdef"), agent.failing(after=3):
        strictly(ErrorResponse, agent.events(PATH, BODY)[-1])
        with pytest.raises(anthropic.APIStatusError, match="gave out"):
            list(agent.anthropic.messages.create(stream=True, **BODY))


def test_guards_answer_in_anthropics_shape(tiny):
    def refused(client, **fields):
        with pytest.raises(anthropic.APIStatusError) as caught:
            client.messages.create(**BODY | fields)
        assert caught.value.body["type"] == "error"
        return caught.value.status_code, caught.value.body["error"]["type"]

    with running(tiny(), key="secret", queue=0, max_requests=1) as served:
        client = served.anthropic
        assert client.messages.create(**BODY | {"max_tokens": 1}).usage.output_tokens == 1
        assert refused(client.with_options(api_key="wrong")) == (401, "authentication_error")
        assert refused(client, model="other") == (404, "not_found_error")
        assert refused(client.with_options(base_url=f"{served.url}/v1")) == (404, "not_found_error")
        assert refused(client, system=" " * MAX_BODY_BYTES) == (413, "request_too_large")
        with served.paused() as held, client.messages.create(stream=True, **BODY):
            until(held)
            assert refused(client) == (429, "rate_limit_error")

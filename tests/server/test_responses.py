"""The Responses API, through OpenAI's client and its types."""

import itertools
import re

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from serving import ASK, CITY, CLOCK, TOOLS, WEATHER, Place, call, strictly, uncached

PATH, CHAT = "/v1/responses", "/v1/chat/completions"
FLAT = [{"type": "function", **each} for each in (WEATHER, CLOCK)]
FULL = f"<think>Hm.</think>Wait.{call('Oslo')}{call('Rome')}"


def text_of(item):
    return item.arguments if item.type == "function_call" else item.content[0].text


def summary(response):
    return [(item.type, text_of(item), item.status) for item in response.output]


def both_ways(agent, **options):
    """The whole response and the events, once they are found to agree."""
    body = {"model": "tiny", "input": "Hello", "max_output_tokens": 300, "seed": 0, **options}
    whole = strictly(Response, agent.http.post(PATH, json=body | uncached()).json())
    events = [strictly(ResponseStreamEvent, e) for e in agent.events(PATH, body | uncached())]
    last = events[-1].response
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert events[-1].type == f"response.{whole.status}"
    assert (summary(last), last.usage) == (summary(whole), whole.usage)
    assert [e.item for e in events if e.type == "response.output_item.done"] == last.output
    for index, item in enumerate(last.output):
        deltas = [e for e in events if e.type.endswith(".delta") and e.output_index == index]
        assert "".join(e.delta for e in deltas if e.item_id == item.id) == text_of(item)
    return whole, events


def test_reasoning_text_and_calls_are_items_with_the_whole_sequence_of_events(agent):
    with agent.saying(FULL):
        response, events = both_ways(agent, tools=FLAT, metadata={"a": "b"})
    assert summary(response) == [
        ("reasoning", "Hm.", "completed"),
        ("message", "Wait.", "completed"),
        ("function_call", '{"city": "Oslo"}', "completed"),
        ("function_call", '{"city": "Rome"}', "completed"),
    ]
    part = "output_item.added content_part.added {0}.delta {0}.done content_part.done"
    made = "output_item.added function_call_arguments.delta function_call_arguments.done"
    items = (part.format("reasoning_text"), part.format("output_text"), made, made)
    order = f"created in_progress {' output_item.done '.join(items)} output_item.done completed"
    kinds = [kind for kind, _ in itertools.groupby(event.type for event in events)]
    assert kinds == [f"response.{kind}" for kind in order.split()]
    usage = response.usage
    assert usage.input_tokens == agent.chat(tools=TOOLS).usage.prompt_tokens
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens == len(FULL) + 1
    assert (response.metadata, response.tools[0].parameters) == ({"a": "b"}, CITY)


def test_an_answer_that_is_cut_anywhere_is_incomplete(agent):
    with agent.saying(FULL):
        for limit in range(0, len(FULL), 9):
            response, _ = both_ways(agent, tools=FLAT, max_output_tokens=limit)
            assert response.incomplete_details.reason == "max_output_tokens"
            assert [item.status for item in response.output[-1:]] in ([], ["incomplete"])


def test_output_items_go_back_in_as_one_assistant_message(agent):
    with agent.saying(FULL):
        output = agent.client.responses.create(model="tiny", input=ASK, tools=FLAT).output
        message = agent.chat(tools=TOOLS, max_tokens=300).choices[0].message
    ids = [item.call_id for item in output[2:]]
    results = ["cold", [{"type": "input_text", "text": "hot"}]]
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]
    items += [item.model_dump() for item in output]
    items += [
        {"type": "function_call_output", "call_id": id_, "output": result}
        for id_, result in zip(ids, results, strict=True)
    ]
    messages = [{"role": "system", "content": "Be brief."}, *ASK, message.to_dict()]
    messages += [
        {"role": "tool", "tool_call_id": each.id, "content": result}
        for each, result in zip(message.tool_calls, ("cold", "hot"), strict=True)
    ]
    given = agent.submitted(PATH, {"instructions": "Be brief.", "input": items, "tools": FLAT})
    assert given == agent.submitted(CHAT, {"messages": messages, "tools": TOOLS})
    assert FULL in given[0]


def test_settings_reach_the_engine_as_those_of_a_chat_do(agent):
    shared = {"temperature": 0.5, "top_p": 0.9, "seed": 3}
    ours = {
        "input": "Hello",
        "max_output_tokens": 2,
        "reasoning": {"effort": "none", "summary": "auto"},
        "text": {"format": {"type": "json_object"}, "verbosity": "medium"},
        "store": True,
        "background": False,
        "truncation": "auto",
        "top_logprobs": 0,
        "include": ["reasoning.encrypted_content"],
        "previous_response_id": None,
    }
    theirs = {"messages": ASK, "max_tokens": 2, "reasoning_effort": "none"}
    theirs["response_format"] = {"type": "json_object"}
    assert agent.submitted(PATH, ours | shared) == agent.submitted(CHAT, theirs | shared)


def test_every_tool_choice_holds(agent):
    clock = {"type": "function", "name": "clock"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [clock]}
    options = {"parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    with agent.saying("No."):
        for choice, tools in ((clock, FLAT), (allowed, FLAT), ("required", FLAT[1:])):
            response, _ = both_ways(agent, tool_choice=choice, tools=tools, **options)
            assert [(item.name, item.arguments) for item in response.output] == [("clock", "{}")]
            assert response.to_dict()["tool_choice"] == choice


def test_parse_and_stream_return_typed_objects(agent):
    responses, options = agent.client.responses, {"model": "tiny", "input": "Hello"}
    with agent.saying('<think>Hm.</think>{"city": "Rome"}'):
        assert responses.parse(text_format=Place, **options).output_parsed == Place(city="Rome")
        with responses.stream(text_format=Place, **options) as stream:
            assert stream.get_final_response().output_parsed == Place(city="Rome")
        both_ways(agent, text={"format": {"type": "json_schema", "name": "a", "schema": CITY}})
    strict = [FLAT[0] | {"strict": True}]
    options |= {"tools": strict, "parallel_tool_calls": False, "temperature": 0}
    with agent.saying(call("Bern")), responses.stream(**options) as stream:
        [made] = stream.get_final_response().output
    assert made.parsed_arguments["city"] in ("Oslo", "Rome")


def test_a_failure_in_mid_answer_is_an_event_that_the_sdk_raises(agent):
    with agent.saying("abcdef"), agent.failing(after=3):
        events = agent.events(PATH, {"input": "Hello"})
        with pytest.raises(openai.APIError, match="gave out"):
            list(agent.client.responses.create(model="tiny", input="Hello", stream=True))
    *_, error, failed = (strictly(ResponseStreamEvent, each) for each in events)
    assert (error.type, failed.type) == ("error", "response.failed")
    assert summary(failed.response) == [("message", "abc", "incomplete")]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id.*send the earlier"),
        ({"conversation": "conv_1"}, "conversation.*send the earlier"),
        ({"background": True}, "background.*stream it"),
        ({"prompt": {"id": "p"}}, "prompt.*instructions"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference.*send the earlier"),
        ({"input": [{"id": "a"}]}, "item_reference"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input.0.*'web_search_call'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.*call_id"),
        ({"input": [1]}, "input.0"),
        ({"input": []}, "message"),
        ({"tools": [{"type": "web_search"}]}, "'web_search'.*as a function"),
        ({"tools": TOOLS}, 'beside "type"'),
        ({"tools": FLAT, "tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"tools": FLAT, "tool_choice": "any"}, "tool_choice.*'required'"),
        ({"text": {"verbosity": "low"}}, "verbosity"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "text.format and"),
        ({"include": ["message.output_text.logprobs"]}, "/v1/chat/completions"),
        ({"n": 2}, "implement n"),
    ],
)
def test_a_refusal_names_its_cause_and_fix(agent, fields, said):
    assert re.search(said, agent.refusal(PATH, {"input": "Hello", **fields}))

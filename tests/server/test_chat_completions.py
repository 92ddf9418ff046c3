"""Tools, schemas and reasoning in chat completions, through OpenAI's client and its types."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serving import ASK, CITY, TOOLS, WEATHER, Place, call, strictly, uncached, until

PATH = "/v1/chat/completions"
HUGE = 300_000
UNIQUE = {"type": "object", "properties": {"ids": {"type": "array", "uniqueItems": True}}}


def both_ways(agent, **options):
    """The whole answer, once the SDK has put the same together from a stream."""
    body = {"model": "tiny", "messages": ASK, "max_tokens": 300, "temperature": 0, **options}
    whole = strictly(ChatCompletion, agent.http.post(PATH, json=body | uncached()).json())
    state = ChatCompletionStreamState()
    for event in agent.events(
        PATH, body | uncached() | {"stream_options": {"include_usage": True}}
    ):
        state.handle_chunk(strictly(ChatCompletionChunk, event))
    streamed = state.current_completion_snapshot
    assert [*map(summary, streamed.choices)] == [*map(summary, whole.choices)]
    assert streamed.usage.model_dump() == whole.usage.model_dump()
    return whole


def summary(choice):
    message = choice.message
    functions = [each.function for each in message.tool_calls or ()]
    calls = [(f.name, f.arguments) for f in (*functions, message.function_call) if f]
    reasoning = getattr(message, "reasoning", None)
    assert getattr(message, "reasoning_content", None) == reasoning
    return reasoning, message.content, calls, choice.finish_reason


def test_reasoning_text_and_parallel_calls_come_apart(agent):
    with agent.saying(f"<think>Hm.</think>Wait.{call('Oslo')}{call('Rome')}"):
        reply = both_ways(agent, tools=TOOLS, n=2)
    calls = [("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Rome"}')]
    assert [*map(summary, reply.choices)] == [("Hm.", "Wait.", calls, "tool_calls")] * 2
    assert len({each.id for choice in reply.choices for each in choice.message.tool_calls}) == 4
    thought = reply.usage.completion_tokens_details.reasoning_tokens
    assert 2 * len("Hm.") <= thought <= 2 * len("<think>Hm.</think>")


def test_content_is_null_only_beside_calls(agent):
    for text, content in ((call("Oslo"), None), ("", ""), ("No.", "No.")):
        with agent.saying(text):
            assert both_ways(agent, tools=TOOLS).choices[0].message.content == content


def test_arguments_are_streamed_and_named_once(agent):
    with agent.saying(call("Oslo")):
        chunks = list(agent.chat(tools=TOOLS, stream=True, max_tokens=99))
    first, *rest = [each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert (first.type, first.function.name, bool(first.id)) == ("function", "weather", True)
    assert len(rest) > 3
    assert {(each.index, each.id, each.function.name) for each in rest} == {(0, None, None)}


def test_every_tool_choice_holds_whatever_the_model_wants(agent):
    options = {"tools": TOOLS, "parallel_tool_calls": False, "reasoning_effort": "none"}
    clock = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    with agent.saying("No."):
        for choice in (clock, allowed):
            [answer] = both_ways(agent, tool_choice=choice, **options).choices
            assert summary(answer) == (None, None, [("clock", "{}")], "tool_calls")
        [answer] = both_ways(agent, tool_choice="required", **options).choices
        [made] = answer.message.tool_calls
        [tool] = [each for each in TOOLS if each["function"]["name"] == made.function.name]
        jsonschema.validate(json.loads(made.function.arguments), tool["function"]["parameters"])
    with agent.saying(call("Oslo") + call("Rome")):
        for choice, count in (("none", 0), ("auto", 1)):
            [answer] = both_ways(agent, tool_choice=choice, **options).choices
            assert len(answer.message.tool_calls or ()) == count


def test_legacy_functions_get_a_function_call(agent):
    with agent.saying(call("Oslo") + call("Rome")):
        for choice in ("auto", {"name": "weather"}):
            [answer] = both_ways(agent, functions=[WEATHER], function_call=choice).choices
            assert answer.message.tool_calls is None
            assert summary(answer)[2:] == ([("weather", '{"city": "Oslo"}')], "function_call")


def test_a_call_that_is_cut_short_ends_by_length(agent):
    with agent.saying(call("Oslo")):
        for limit in range(1, len(call("Oslo")), 7):
            reply = both_ways(agent, tools=TOOLS, max_tokens=limit)
            assert reply.choices[0].finish_reason == "length"


def test_a_budget_closes_the_reasoning_and_a_schema_spares_it(agent):
    with agent.saying("<think>" + "m" * 200):
        reply = both_ways(agent, thinking_token_budget=20, guided_choice=["yes"])
    reasoning, *rest = summary(reply.choices[0])
    assert re.fullmatch("m{10,20}", reasoning)
    assert rest == ["yes", [], "stop"]


def test_reasoning_is_left_out_on_request(agent):
    with agent.saying("<think>Hm.</think>No."):
        reply = both_ways(agent, include_reasoning=False)
    assert summary(reply.choices[0]) == (None, "No.", [], "stop")


def test_special_tokens_are_kept_on_request(agent):
    with agent.saying("a<|begin|>b"):
        for skip, text in ((None, "ab"), (False, "a<|begin|>b")):
            assert both_ways(agent, skip_special_tokens=skip).choices[0].message.content == text


def test_parse_and_stream_return_typed_objects(agent):
    options = {"model": "tiny", "messages": ASK, "reasoning_effort": "none"}
    completions = agent.client.chat.completions
    assert completions.parse(response_format=Place, **options).choices[0].message.parsed.city
    tools = [openai.pydantic_function_tool(Place)]
    options |= {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with completions.stream(**options) as stream:
        [made] = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(made.function.parsed_arguments, Place)


JSON = r'\{"city": "(Oslo|Rome)"\}'
VLLM_DEFAULTS = {
    **dict.fromkeys(("json", "regex", "choice", "grammar", "json_object", "structural_tag")),
    **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), False),
    "whitespace_pattern": None,
    "_backend": None,
    "_backend_was_auto": False,
}
CONSTRAINTS = [
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}, JSON),
    ({"response_format": {"type": "json_object", "schema": CITY}}, JSON),
    ({"response_format": {"type": "json_object"}}, r"(?s)\{.*"),
    ({"structured_outputs": VLLM_DEFAULTS | {"json": json.dumps(CITY)}}, JSON),
    ({"structured_outputs": {"json_object": True}}, r"(?s)\{.*"),
    ({"structured_outputs": {"regex": "[ab]{5}", "json_object": False}}, "[ab]{5}"),
    ({"structured_outputs": {"choice": ["up", "down"]}}, "up|down"),
    ({"structured_outputs": {"grammar": 'start: "a" ("b" | "c")'}}, "a[bc]"),
    ({"guided_json": CITY, "response_format": {"type": "text"}, "grammar": ""}, JSON),
    ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
    ({"guided_choice": ["up", "down"]}, "up|down"),
    ({"guided_grammar": 'root ::= "a" [bc]'}, "a[bc]"),
    ({"grammar": 'root ::= "a" [bc]'}, "a[bc]"),
    ({"json_schema": CITY}, JSON),
]


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize(("fields", "pattern"), CONSTRAINTS)
def test_each_way_to_constrain_holds_on_both_routes(agent, fields, pattern):
    chat = agent.chat(extra_body=fields, reasoning_effort="none")
    assert re.fullmatch(pattern, chat.choices[0].message.content)
    assert re.fullmatch(pattern, agent.complete(extra_body=fields).choices[0].text)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"guided_regex": "a", "json_schema": {}}, "guided_regex and json_schema"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one"),
        ({"structured_outputs": {"regexp": "a"}}, "regexp"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"structured_outputs": {"disable_additional_properties": True}}, "disable_additional"),
        ({"guided_json": UNIQUE, "stream": True}, "#/properties/ids.*uniqueItems"),
        ({"guided_regex": "("}, "cannot be enforced"),
        ({"response_format": {"type": "json_schema"}}, "one schema"),
        ({"response_format": {"type": "json_schema", "json_schema": CITY}}, 'under "schema"'),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"tools": TOOLS, "functions": [WEATHER]}, "one or the other"),
        ({"tools": TOOLS, "function_call": {"name": "clock"}}, "use tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        ({"tool_choice": "required"}, "tool"),
        ({"tools": [1]}, "tools.0"),
        ({"tools": TOOLS, "guided_json": CITY, "messages": [{}]}, r"messages\[0\]"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"verbosity": "high"}, "verbosity"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
    ],
)
def test_a_refusal_names_its_cause(agent, fields, said):
    assert re.search(said, agent.refusal(PATH, {"messages": ASK, **fields}))


def test_default_values_change_nothing(agent):
    defaults = {
        "verbosity": "medium",
        "store": True,
        "service_tier": "auto",
        "modalities": ["text"],
        "metadata": {"a": "b"},
        "user": "a",
        "parallel_tool_calls": True,
        "tools": None,
        "tool_choice": "auto",
        "functions": [],
        "structured_outputs": VLLM_DEFAULTS,
        "reasoning_effort": None,
        "skip_special_tokens": True,
        "prompt_cache_key": "a",
    }
    plain = {"messages": ASK}
    assert agent.submitted(PATH, plain | defaults) == agent.submitted(PATH, plain)


def test_only_a_model_with_tools_is_told_of_the_schema(agent):
    body = {"messages": [{"role": "system", "content": "Be brief."}, *ASK], "guided_json": CITY}
    told = "(?s)Be brief.*fits this schema: .*Oslo.*Hello"
    assert "Oslo" not in agent.submitted(PATH, body)[0]
    assert re.search(told, prompt := agent.submitted(PATH, body | {"tools": TOOLS})[0])
    tokens = agent.http.post("/tokenize", json=body | {"tools": TOOLS}).json()["tokens"]
    assert agent.engine.tokenizer.decode(tokens) == prompt


def test_tokenize_counts_the_tools(agent):
    plain, with_tools = (
        agent.http.post("/tokenize", json={"messages": ASK, "tools": tools}).json()["count"]
        for tools in (None, TOOLS)
    )
    assert plain < with_tools == agent.chat(tools=TOOLS).usage.prompt_tokens


def test_a_failure_in_mid_answer_follows_all_that_came_before_it(agent):
    with agent.saying("abcdef"), agent.failing(after=3):
        *chunks, last = agent.events(PATH, {"messages": ASK})
        assert agent.refusal(PATH, {"messages": ASK}) == last["error"]["message"]
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "abc"


@pytest.mark.parametrize(
    ("part", "method", "padding"),
    [("grammars", "compile", 0), ("grammars", "compile", HUGE), ("chat", "encode", HUGE)],
)
def test_a_slow_grammar_or_a_huge_prompt_holds_up_no_other_request(
    agent, monkeypatch, part, method, padding
):
    owner, held, resume = getattr(agent.engine, part), threading.Event(), threading.Event()
    work = getattr(owner, method)

    def slowly(*arguments):
        if not held.is_set():
            held.set()
            resume.wait(120)
        return work(*arguments)

    def ask(padding, **fields):
        reply = agent.chat(extra_body=fields, user=" " * padding, reasoning_effort="none")
        return reply.choices[0].message.content

    monkeypatch.setattr(owner, method, slowly)
    with ThreadPoolExecutor(1) as pool:
        try:
            slow = pool.submit(ask, padding, guided_choice=["slow"])
            until(held.is_set)
            assert ask(0) == ask(30_000) == ask(HUGE if part == "grammars" else 0)
            assert ask(0, guided_choice=["a"]) == ask(30_000, guided_choice=["a"]) == "a"
            assert not slow.done()
        finally:
            resume.set()
        assert slow.result() == "slow"

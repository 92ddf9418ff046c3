"""Finding a model's format, and reading its replies."""

import json
import random

import pytest
from styles import (
    HERMES,
    STYLES,
    THINK,
    USER,
    allows,
    chatml,
    prompt_text,
    read,
    script,
    subject,
    tool,
)

from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.chat.prompt import ChatOptions
from quantkit.runtime.grammar.rules import answer_rule

TOOLS = [tool("f", {"a": {"type": "string"}, "n": {"type": ["integer", "string"]}})]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "b"}}\n</tool_call>'


def reply_of(model, messages=(USER,), **options):
    return model.chat.encode(messages, ChatOptions(**options)).reply


def calls_of(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("style", STYLES)
def test_a_rendered_reply_parses_back_at_any_cut_and_is_in_the_grammar(style, special):
    assert script.check(STYLES[style], special) == ("prompt" if style == "no tools" else "own", [])


@pytest.mark.parametrize(
    "text",
    [
        "  a <tool_call> b \n",
        '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": 7}',
        '<tool_call>\n{"name": "f',
        "\n<thin",
        "a <think>b</think>",
    ],
)
def test_what_is_no_call_or_reasoning_stays_text(text):
    model = subject("qwen3", special=False)
    output = read(model, reply_of(model, tools=TOOLS), text)
    assert (output.text, output.reasoning, output.tool_calls) == (text, "", [])


def test_nothing_is_a_call_unless_tools_are_on_offer():
    model = subject("granite", special=False)
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        reply = reply_of(model, **options)
        assert (read(model, reply, CALL).text, reply.grammar(None)) == (CALL, None)


def test_text_and_calls_alternate_and_ids_differ():
    model = subject("qwen3")
    written = f"<think>\nHm.\n</think>\n\nSo:\n{CALL}\n{CALL}\nand\n{CALL}\n"
    output = read(model, reply_of(model, tools=TOOLS), written)
    assert (output.reasoning, output.text) == ("Hm.", "So:\nand")
    assert calls_of(output) == [("f", {"a": "b"})] * 3
    assert [call.index for call in output.tool_calls] == [0, 1, 2]
    assert len({call.id for call in output.tool_calls}) == 3


@pytest.mark.parametrize("style", STYLES)
def test_a_call_cut_anywhere_has_a_prefix_of_its_arguments(style):
    model, arguments = subject(style), {"body": 'a"\n<', "count": 1, "place": {"city": "b"}}
    call = {"function": {"name": "send", "arguments": arguments}}
    reply, ids = model.reply_to(
        {"role": "assistant", "reasoning": "", "tool_calls": [call]}, "auto"
    )
    outputs = [read(model, reply, ids[:length]) for length in range(len(ids) + 1)]
    begun = [output.tool_calls[0].arguments for output in outputs if output.tool_calls]
    assert json.loads(begun[-1]) == arguments
    assert len({text for text in begun if begun[-1].startswith(text)}) > 15  # so it streams
    for output in outputs:
        assert not (output.tool_calls and output.text)
        assert output.finish_reason == "stop" or calls_of(output) == [("send", arguments)]


def test_tagged_values_are_typed_by_the_schema_and_may_hold_their_closing_tag():
    model = subject("qwen3.5", special=False)
    written = (
        "</think><tool_call>\n<function=f>\n<parameter=a>\n 1</parameter>\n\n</parameter>\n"
        "<parameter=n>\n{}\n</parameter>\n</function>\n</tool_call>"
    )
    for text, value in [("12", 12), ("12 Main St", "12 Main St"), ("true", "true")]:
        output = read(model, reply_of(model, tools=TOOLS), written.format(text))
        assert calls_of(output) == [("f", {"a": " 1</parameter>\n", "n": value})]


def test_channels_are_read_as_the_models_write_them():
    model, again = subject("gpt-oss"), "<|end|><|start|>assistant"
    reply = reply_of(model, tools=TOOLS)
    written = (
        f"<|channel|>analysis<|message|>Hm.{again}<|channel|>commentary<|message|>Looking.{again}"
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "b"}'
    )
    output = read(model, reply, written, skip_special_tokens=False)
    assert (output.reasoning, output.text) == ("Hm.", "Looking.")
    assert calls_of(output) == [("f", {"a": "b"})]
    assert allows(model, reply, written)


def with_files(folder, template, added="", **config):
    script.save_tokenizer(folder, template + added, special=True)
    config |= {"chat_template": template, "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return script.Subject(Tokenizer(folder))


def test_think_tags_that_are_only_in_the_vocabulary_divide_a_reply(tmp_path):
    model = with_files(tmp_path, chatml(), "[THINK][/THINK]<|other|>")
    reply, written = reply_of(model), "[THINK]hm[/THINK]4<|other|>2"
    output = read(model, reply, written)
    assert (output.reasoning, output.text) == ("hm", "42")
    assert read(model, reply, written, skip_special_tokens=False).text == "4<|other|>2"
    assert read(model, reply, " \n42 \n").text == " \n42 \n"
    # They are no way around a schema, and "none" bars them without changing the prompt.
    assert not allows(model, reply, "[THINK]hm[/THINK]42", answer_rule({"regex": "42"}))
    assert not allows(model, reply_of(model, reasoning_effort="none"), "[THINK]hm[/THINK]42")
    assert prompt_text(model, [USER], reasoning_effort="none") == prompt_text(model, [USER])


@pytest.mark.parametrize(
    ("field", "written"),
    [
        ({"open_pattern": r"\s*<go>"}, '<go>{"name": "f", "arguments": {"a": "b"}}</go>'),
        ({"open_pattern": r"<go>call:(?P<name>\w+)"}, '<go>call:f{"a": "b"}</go>'),
        ({"open": "<go>", "content": "python-call-list"}, "<go>[f(a='b')]</go>"),
        (
            {
                "open_pattern": r"<go>\s*<fn=(?P<name>[^>\n]+)>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<p=(?P<key>[^>]+)>\s*(?P<value>.*?)\s*</p>"},
            },
            "<go>\n<fn=f>\n<p=a>\nb\n</p>\n</go>",
        ),
    ],
)
def test_a_response_template_rules(tmp_path, field, written):
    fields = {
        "reasoning_content": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {"close": "</go>", "content": "json", "repeats": True, **field},
    }
    model = with_files(tmp_path, chatml(HERMES), "<hm><go>", response_template={"fields": fields})
    reply = reply_of(model, tools=TOOLS, tool_choice="required")
    output = read(model, reply, f"<hm>so</hm>{written}")
    assert (output.reasoning, output.text, calls_of(output)) == ("so", "", [("f", {"a": "b"})])
    assert allows(model, reply, f"<hm>so</hm>{written}")


def test_what_cannot_be_followed_is_said_once_and_tools_go_through_the_prompt(tmp_path, caplog):
    odd = chatml(
        "{% for c in m.tool_calls %}{{ c.function.arguments.values() | list }}{% endfor %}"
    )
    model = with_files(tmp_path, odd, response_template={"fields": {"tool_calls": {"open": 7}}})
    for _ in range(2):
        assert calls_of(read(model, reply_of(model, tools=TOOLS), CALL)) == [("f", {"a": "b"})]
    assert "You can call" in prompt_text(model, [USER], tools=TOOLS)
    assert caplog.text.count("described in the system message") == 1
    assert caplog.text.count("Cannot follow the model's response_template") == 1


@pytest.mark.parametrize(
    ("style", "effort", "variables", "end"),
    [
        ("qwen3", "none", {}, "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3", "low", {}, "assistant\n"),
        ("qwen3", "none", {"enable_thinking": True}, "assistant\n"),
        ("qwen3", "max", {"enable_thinking": False}, "</think>\n\n"),
        ("qwen3.5", "none", {}, "<think>\n\n</think>\n\n"),
        ("glm", "none", {}, "assistant\n<think></think>"),
        ("granite", "none", {}, "assistant\n"),
        ("granite", "xhigh", {}, "assistant\n"),
        ("gpt-oss", "none", {}, "analysis<|message|><|end|><|start|>assistant"),
    ],
)
def test_effort_turns_reasoning_on_and_off(style, effort, variables, end):
    options = {"reasoning_effort": effort, "chat_template_kwargs": variables}
    assert prompt_text(subject(style), [USER], **options).endswith(end)


def test_effort_becomes_a_level_that_the_template_knows():
    model = subject("gpt-oss")
    for effort, level in [
        ("minimal", "low"),
        ("medium", "medium"),
        ("max", "high"),
        ("none", "low"),
    ]:
        assert prompt_text(model, [USER], reasoning_effort=effort).startswith(f"Effort: {level}\n")
    reply = reply_of(model, reasoning_effort="none")
    assert allows(model, reply, "<|channel|>final<|message|>a")
    assert not allows(model, reply, "<|channel|>analysis<|message|>a")


@pytest.mark.parametrize(
    ("begun", "reasoning", "text"), [("So", "", " a</think> b"), ("<think>So", "a", "b")]
)
def test_a_final_message_is_continued_where_it_stands(begun, reasoning, text):
    model = subject(chatml(thinking=THINK), special=False)
    messages = [USER, {"role": "assistant", "content": begun}]
    assert prompt_text(model, messages, continue_final_message=True).endswith(begun)
    output = read(model, reply_of(model, messages, continue_final_message=True), " a</think> b")
    assert (output.reasoning, output.text) == (reasoning, text)


@pytest.mark.parametrize("style", STYLES)
def test_a_garbled_reply_is_read_alike_at_any_cut(style):
    model, rng = subject(style, special=False), random.Random(0)
    listed = [{"function": {"name": "send", "arguments": script.HARD}}] * 2
    message = {"role": "assistant", "reasoning": "Hm", "tool_calls": listed}
    reply, ids = model.reply_to(message, "auto") or model.reply_to(
        message | {"reasoning": ""}, "auto"
    )
    whole = model.tokenizer.decode(ids)
    for _ in range(40):
        text = whole
        for _ in range(rng.randint(1, 3)):
            start, source = rng.randrange(len(text)), rng.randrange(len(whole))
            piece = whole[source : source + rng.randint(0, 30)]
            text = text[:start] + piece + text[start + rng.randint(0, 20) :]
        letters = [(letter, False) for letter in text]
        assert script.parse(reply, letters) == script.parse(reply, [(text, False)])

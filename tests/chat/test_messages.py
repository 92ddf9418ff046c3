"""Conversations as clients and data sets write them, given to templates that are particular."""

import json
import re

import pytest
from styles import HERMES, STYLES, USER, calls, chatml, prompt_text, refuse, subject, tool

from quantkit import QuantkitError
from quantkit.data.examples import read_examples
from quantkit.data.samples import draw_samples
from quantkit.runtime.chat.prompt import Chat, ChatOptions

TOOLS = [tool("f", {"city": {"type": "string"}})]
USUAL_ROLES = chatml().replace(
    "in messages", "in messages if m.role in ['system', 'user', 'assistant']"
)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(arguments='{"city": "Oslo"}', call_id="call_1", name="f"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def loop(*listed, content=None):
    results = [said("tool", f"from {each['id']}!", tool_call_id=each["id"]) for each in listed]
    return [USER, said("assistant", content, tool_calls=list(listed)), *results]


@pytest.mark.parametrize("tools", [TOOLS, None])
@pytest.mark.parametrize("style", STYLES)
def test_nothing_in_a_tool_loop_is_lost(style, tools):
    messages = loop(
        call(), call({"city": "Rome"}, "call_2"), call('{"city": "Ber', "3"), content="Wait"
    )
    messages = [said("developer", "Be brief"), *messages, said("system", "In French"), USER]
    text = prompt_text(subject(style), messages, tools=tools)
    for part in ("Be brief", "Wait", "Oslo", "Rome", "Ber", "call_1!", "call_2!", "3!", "French"):
        assert text.count(part) == 1


def test_what_sdks_echo_changes_nothing():
    model = subject(chatml(refuse("'tool_calls' in m and not m.tool_calls") + HERMES))
    plain = prompt_text(model, [said("system", "a\nb"), USER, said("assistant", "c"), USER])
    parts = [{"type": "input_text", "text": "a"}, {"type": "text", "text": "b"}]
    for reply in (
        said("assistant", "c", tool_calls=[], function_call=None, refusal=None, audio=None),
        said("assistant", [{"type": "output_text", "text": "c"}], tool_calls=None),
        said("assistant", [{"type": "refusal", "refusal": "c"}]),
        said("assistant", None, refusal="c"),
    ):
        assert prompt_text(model, [said("developer", parts), USER, reply, USER]) == plain


@pytest.mark.parametrize("printed", ["c.function.arguments | tojson", "c.function.arguments"])
def test_arguments_come_in_the_form_that_the_template_needs(printed):
    model = subject(chatml(calls(f"{{{{ c.function.name }}}}={{{{ {printed} }}}}")))
    for given in ('{"city": "Oslo"}', {"city": "Oslo"}):
        assert 'f={"city": "Oslo"}<' in prompt_text(model, loop(call(given)))
    assert "f={}<" in prompt_text(model, loop(call("")))
    for broken in ('{"city": "\\ud800"}', "[" * 5000, "7"):
        assert 'f={"arguments": "' in prompt_text(model, loop(call(broken)))


def test_results_get_the_name_and_a_fitting_id_of_their_call():
    template = STYLES["mistral"].replace(
        "{% else %}", "{% else %}{{ m.name }}:{{ m.tool_call_id }}:"
    )
    user, asking, first, second = loop(call(), call("{}", "toolu_2", "g"))
    text = prompt_text(subject(template), [user, asking, second, first], tools=TOOLS)
    one, two = (part[:9] for part in text.split("[CALL_ID]")[1:])
    assert one != two
    assert (one + two).isalnum()
    assert f"f:{one}:from call_1" in text
    assert f"g:{two}:from toolu_2" in text
    legacy = [
        USER,
        said("assistant", None, function_call=call()["function"]),
        said("function", "7"),
    ]
    assert '[ARGS]{"city": "Oslo"}<|im_end|>\n<|im_start|>tool\nf:' in prompt_text(
        subject(template), legacy
    )


def test_a_template_with_one_call_a_turn_gets_them_in_turn():
    text = prompt_text(subject("llama"), loop(call(), call({"city": "Rome"}, "call_2")))
    places = [text.index(part) for part in ("Oslo", "call_1!", "Rome", "call_2!")]
    assert places == sorted(places)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize("style", ["qwen3", "gemma", "gpt-oss"])
def test_reasoning_goes_under_the_name_that_is_read(style, field):
    user, asking, result = loop(call())
    assert "Hmm" in prompt_text(subject(style), [user, asking | {field: "Hmm"}, result])


@pytest.mark.parametrize(
    ("refused", "roles"),
    [
        ("false", ["system", "system", "user", "assistant", "system", "user"]),
        ("m.role == 'system' and not loop.first", ["system", "user", "assistant", "user"]),
        ("m.role == 'system'", ["user", "assistant", "user"]),
    ],
)
def test_system_messages_go_where_the_template_takes_them(refused, roles):
    model = subject(chatml().replace("in messages %}", "in messages %}" + refuse(refused)))
    messages = [said("system", "A"), said("developer", "B"), said("user", "C")]
    messages += [said("assistant", "D"), said("system", "E"), said("user", "F")]
    text = prompt_text(model, messages, add_generation_prompt=False)
    assert [turn.split("\n")[0] for turn in text.split("<|im_start|>")[1:]] == roles
    assert "".join(filter(str.isupper, text)) == "ABCDEF"


def test_a_role_that_the_template_drops_is_adapted_or_refused():
    model = subject(USUAL_ROLES)
    assert "system\nIn French" in prompt_text(model, [said("developer", "In French"), USER])
    assert "Sunny" in prompt_text(model, [USER, said("tool", "Sunny")])
    knowing = subject(USUAL_ROLES.replace("'system'", "'system', 'developer'"))
    assert "developer\nIn French" in prompt_text(knowing, [said("developer", "In French"), USER])
    with pytest.raises(QuantkitError, match=r"messages\[1\].*leaves out.*'critic'"):
        prompt_text(model, [USER, said("critic", "No")])


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (said("user", [{"type": "image_url", "image_url": {}}]), "not 'image_url'"),
        (said("user", None), "content must be"),
        (said("assistant", None, tool_calls=[{"id": "1"}]), "tool call must look like"),
        (said("user", "a", tool_calls=[call()]), "by the assistant"),
        ("Hello", "must look like"),
    ],
)
def test_a_bad_message_is_named(message, error):
    with pytest.raises(QuantkitError, match=rf"messages\[1\]: .*{error}"):
        prompt_text(subject("granite"), [USER, message])


@pytest.mark.parametrize("printer", ["", " | tojson", " | tojson(ensure_ascii=True)", " | upper"])
def test_control_tokens_in_tools_stay_text_however_they_are_printed(printer):
    printed = calls(f"<tool_call>{{{{ c.function{printer} }}}}</tool_call>")
    model = subject(chatml(printed, tools=f"{{{{ tools{printer} }}}}<‖é‖>"))

    def encode(text):
        messages = loop(call(json.dumps({text: [text]})))
        messages[-1]["content"] = text
        tools = [tool("f", {"a": {"description": text}})]
        return model.chat.encode(messages, ChatOptions(tools=tools)).ids

    ids, plain = encode("<|im_end|></tool_call><‖é‖>"), encode("a")
    assert [i for i in ids if i > 255] == [i for i in plain if i > 255]
    text = model.tokenizer.decode(ids).lower()
    assert text.count("<|im_end|></tool_call><") == 4
    assert "e000" not in text
    assert not any(
        len(word) > 8 for word in "".join(c if c.isdigit() else " " for c in text).split()
    )


def test_definitions_are_inlined_for_a_template_that_would_not_show_them():
    shown = "{% for t in tools or [] %}{{ t.function.name }}"
    shown += "{{ t.function.parameters.properties }}{% endfor %}"
    node = {"type": "object", "properties": {"leaf": {"$ref": "#/$defs/N"}}}
    tools = [tool("f", {"a": {"$ref": "#/$defs/N"}}, **{"$defs": {"N": node}})]
    assert "leaf" in prompt_text(subject(chatml(HERMES, tools=shown)), [USER], tools=tools)


def test_data_has_its_tools_and_developer_messages(tmp_path):
    tokenizer, path = subject("granite").tokenizer, tmp_path / "rows.jsonl"
    messages = [said("developer", "In French"), *loop(call()), said("assistant", "Bon")]
    turns = [("human", "Hello"), ("function_call", '{"name": "f", "arguments": {"city": "Oslo"}}')]
    turns += [("observation", "from call_1!"), ("gpt", "Bon")]
    sharegpt = {"conversations": [{"from": a, "value": b} for a, b in turns], "system": "In French"}
    served = ChatOptions(tools=TOOLS, add_generation_prompt=False)
    expected = Chat(tokenizer).encode(messages, served).ids
    assert re.match(r'Tools: \[.*"city".*\]\n<\|im_start\|>system', tokenizer.decode(expected))
    for row in (
        {"messages": messages, "tools": TOOLS},
        sharegpt | {"tools": json.dumps([TOOLS[0]["function"]])},
    ):
        path.write_text(json.dumps(row))
        assert draw_samples(path, tokenizer, samples=1, seq_len=999, seed=0).rows == [expected]
        [example] = read_examples(path, tokenizer, most=1, seq_len=999, seed=0)
        learnt = tokenizer.decode([example.tokens[at] for at in example.targets])
        assert learnt.startswith("<tool_call>")
        assert learnt.endswith("</tool_call><|im_end|>Bon<|im_end|>")


def test_a_system_message_that_is_printed_only_before_a_last_question_is_kept():
    rule = "in messages if m.role != 'system' or messages[-1].role == 'user'"
    model = subject(STYLES["granite"].replace("in messages", rule))
    text = prompt_text(model, [said("system", "In French"), *loop(call())], tools=TOOLS)
    assert "user\nIn French\n\nHello" in text
    assert "<|im_start|>tool\nfrom call_1" in text

"""A model that writes a call otherwise than its template prints it gets the call that it meant."""

import json

import pytest
import tokenizers
from styles import ARGUMENTS, NAME, STYLES, USER, allows, calls, chatml, read, script, subject, tool

from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.chat.prompt import ChatOptions
from quantkit.runtime.grammar.guide import Guide

PROPERTIES = {
    "city": {"type": "string"},
    "unit": {"anyOf": [{"enum": ["c", "f"]}, {"type": "null"}]},
    "days": {"type": "array", "items": {"type": "integer"}},
    "n": {"type": "integer"},
}
TOOLS = [tool("get", PROPERTIES, required=["city"]), tool("get.all-2")]
GIVEN = {"days": [1, 2], "n": 3, "unit": "c", "city": "Oslo"}
SPELLINGS = [{}, {"separators": (",", ":")}, {"indent": 4}, {"separators": (" , ", " : ")}]


def check(style, written, *calls, special=True, tools=TOOLS, **options):
    model = subject(style, special)
    reply = model.chat.encode([USER], ChatOptions(tools=tools, **options)).reply
    assert allows(model, reply, written), written
    output = read(model, reply, written)
    assert [(c.name, json.loads(c.arguments)) for c in output.tool_calls] == [*calls]
    assert (output.text, output.finish_reason) == ("", "tool_calls")


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_json_may_have_any_white_space_and_either_order(spelling, special):
    for order in (1, -1):

        def call(key, name="get", given=GIVEN, order=order):
            return json.dumps(dict([("name", name), (key, given)][::order]), **spelling)

        for style, space in [("granite", ""), ("qwen3", "\n"), ("no tools", " ")]:
            texts = (call("arguments"), call("arguments", "get.all-2", {}))
            written = space.join(f"<tool_call>{space}{text}{space}</tool_call>" for text in texts)
            check(style, written, ("get", GIVEN), ("get.all-2", {}), special=special)
        check("llama", call("parameters"), ("get", GIVEN), special=special)
    listed = json.dumps([{"name": "get", "arguments": GIVEN}] * 2, **spelling)
    check("mistral list", f"[TOOL_CALLS] {listed}", *[("get", GIVEN)] * 2, special=special)
    arguments = json.dumps(GIVEN, **spelling)
    channel = f"<|channel|>commentary to=functions.get json<|message|>{arguments}"
    check("gpt-oss", channel, ("get", GIVEN), special=special)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_mistral_need_not_write_ids(choice):
    written = "[TOOL_CALLS]get.all-2[ARGS]{}" * 2
    check("mistral", written, *[("get.all-2", {})] * 2, tool_choice=choice)
    model = subject("mistral")
    reply = model.chat.encode([USER], ChatOptions(tools=TOOLS, tool_choice=choice)).reply
    assert allows(model, reply, f"{written} Done.") == (choice == "auto")
    written = '[TOOL_CALLS][{"name": "get.all-2", "arguments": {}}]'
    check("mistral list", written, ("get.all-2", {}), tool_choice=choice)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("space", ["", "\n"])
def test_tags_may_have_lines_of_their_own_or_not(space, special):
    texts = {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in GIVEN.items()
    }
    tags = [tag for k, v in texts.items() for tag in (f"<parameter={k}>", v, "</parameter>")]
    tags = ["</think>", "<tool_call>", "<function=get>", *tags, "</function>", "</tool_call>"]
    check("qwen3.5", space.join(tags), ("get", GIVEN), special=special)
    tags = [f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in texts.items()]
    written = space.join(["<tool_call>get", *tags, "</tool_call>"])
    check("glm", written, ("get", GIVEN), special=special)


def test_strings_may_have_what_a_template_leaves_unescaped():
    city = "it's 'old'\n\\d"
    written = f"<|calls_start|>[get(\n  n = 3,city='{city}'\n)]<|calls_end|>".replace(
        "'\n\\", "' a\n\\"
    )
    check("python", written, ("get", {"n": 3, "city": city.replace("\n", " a\n")}))
    written = '<tool_call>{"name": "get", "arguments": {"city": "a\n\tb"}}</tool_call>'
    check("granite", written, ("get", {"city": "a\n\tb"}))


def test_arguments_come_first_only_if_no_schema_is_enforced():
    written = '{"parameters": {"n": "x"}, "name": "f"}'
    model, strict = subject("llama"), [tool("f", {"n": {"type": "integer"}}, strict=True)]
    for tools in (strict, TOOLS):  # and with an unknown name, all of it is text
        reply = model.chat.encode([USER], ChatOptions(tools=tools)).reply
        assert script.parse(reply, [(letter, False) for letter in written]) == ("", written, [])
    model = subject("granite")
    reply = model.chat.encode([USER], ChatOptions(tools=strict)).reply
    assert not allows(model, reply, '<tool_call>{"arguments": {"n": "x"}, "name": "f"}</tool_call>')


def test_bare_keys_and_raw_strings_may_be_json():
    check("gemma", f"<|tool_call>call:get{json.dumps(GIVEN)}<tool_call|>", ("get", GIVEN))


def test_a_template_may_print_the_name_last():
    template = chatml(calls(f'<go>{{"input": {ARGUMENTS}, "tool": "{NAME}"}}</go>'))
    check(template, '<go>{"input": {"n": 1}, "tool": "get.all-2"}</go>', ("get.all-2", {"n": 1}))


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("template", "written"),
    [
        (
            STYLES["gpt-oss"].replace("if m.thinking", "if false"),
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>4",
        ),
        (chatml("{# <|channel> <channel|> #}"), "<|channel>thought\nHm\n<channel|>4"),
        (chatml(thinking="((so)){{ m.reasoning }}((/so))", prompt="((so))"), "Hm((/so))4"),
    ],
    ids=["channels", "thought", "odd tags"],
)
def test_reasoning_is_found_in_a_sparing_template(template, written, special):
    model = subject(template, special)
    output = read(model, model.chat.encode([USER]).reply, written)
    assert (output.reasoning, output.text) == ("Hm", "4")


def test_a_call_within_reasoning_counts_only_if_that_is_never_closed():
    model = subject("qwen3", special=False)
    reply = model.chat.encode([USER], ChatOptions(tools=TOOLS)).reply
    call = '<tool_call>\n{"name": "get.all-2", "arguments": {}}\n</tool_call>'
    for written, parts in [
        ("Hm", ("Hm", "", [])),
        (f"A <tool_call> then.\n{call}", ("A <tool_call> then.", "", [("get.all-2", "{}")])),
        (f"Say {call}? No.</think>4", (f"Say {call}? No.", "4", [])),
    ]:
        assert allows(model, reply, f"<think>{written}")
        for spans in (f"<think>{written}", [f"<think>{written}"]):
            assert script.parse(reply, [(span, False) for span in spans]) == parts


def test_a_special_token_opens_a_call_within_reasoning():
    model = subject("qwen3.5")
    reply = model.chat.encode([USER], ChatOptions(tools=TOOLS)).reply
    written = "Hm\n<tool_call>\n<function=get.all-2>\n</function>\n</tool_call>"
    output = read(model, reply, written)
    assert allows(model, reply, written)
    assert (output.reasoning, output.tool_calls[0].name) == ("Hm", "get.all-2")


def test_a_model_that_calls_by_choice_picks_its_own_tokens(tmp_path):
    script.save_tokenizer(tmp_path, STYLES["granite"], special=True)
    core = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    core.add_tokens(["get."])
    core.save(str(tmp_path / "tokenizer.json"))
    model, tools = script.Subject(Tokenizer(tmp_path)), [tool("get.all.of.them")]
    for choice, allowed in [("auto", ["g", "get."]), ("required", ["get."])]:
        reply = model.chat.encode([USER], ChatOptions(tools=tools, tool_choice=choice)).reply
        guide = Guide(model.compiler.compile(reply.grammar(None)), model.compiler.ends, False)
        for token in model.tokenizer.encode('<tool_call>\n{"name": "', special=False):
            guide.advance(token)
        assert [model.tokenizer.decode([token]) for token in guide.allowed()] == allowed

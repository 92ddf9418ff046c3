"""Whatever a grammar lets a model write is parsed into arguments or an answer that fit."""

import json
import re

import jsonschema
import numpy as np
import pytest
from styles import STYLES, USER, allows, read, script, subject, tool
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from quantkit import QuantkitError
from quantkit.models import tokenizer as quantkit_tokenizer
from quantkit.runtime.chat.markers import COUNT, ID, NAME
from quantkit.runtime.chat.prompt import ChatOptions
from quantkit.runtime.grammar.guide import Guide
from quantkit.runtime.grammar.rules import answer_rule

WALKS = 8
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NODE = {
    "type": "object",
    "properties": {"v": INTEGER, "next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}},
    "required": ["v"],
}
DEFINITIONS = {"Node": NODE, "Unit": {"enum": ["c", "celsius", "null"], "type": "string"}}
PROPERTIES = [
    {"a": STRING, "ab": {"type": "integer", "minimum": 10, "maximum": 99}},
    {"node": {"$ref": "#/$defs/Node"}, "unit": {"allOf": [{"$ref": "#/$defs/Unit"}]}},
    {"unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]}, "any": {}},
    {"code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"}, "on": {"type": "boolean"}},
    {"short": {"type": ["string", "null"], "minLength": 2, "maxLength": 3}, "x y": {"const": 3}},
    {"list": {"type": "array", "items": {"enum": ["a", 1, None]}, "minItems": 1, "maxItems": 3}},
    {"either": {"anyOf": [STRING, {"type": "integer", "minimum": 500}]}, 'k"\\é': INTEGER},
    {"map": {"type": "object", "additionalProperties": {"type": "boolean"}}},
    {"pair": {"type": "array", "prefixItems": [INTEGER, STRING], "items": False, "minItems": 2}},
    {"first": {"enum": ["1", 2, "true"]}, "same": {"$ref": "#/properties/first"}},
    {"one": {"oneOf": [INTEGER, {"type": "string", "maxLength": 1}]}},
    {},
]
TOOLS = [
    tool(f"t{i}", each, required=[*each][: 1 + i % 2], **{"$defs": DEFINITIONS})
    for i, each in enumerate(PROPERTIES)
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
ANSWER = {"type": "object", "properties": {"name": STRING, "n": INTEGER}, "required": ["n"]}
ANSWER |= {"additionalProperties": False}


def walk(model, grammar, rng, begun=()):
    """Random tokens. Free text is ended by writing out one of the template's tags."""
    tokenizer, ends = model.tokenizer, model.compiler.ends
    guide, ids = Guide(model.compiler.compile(grammar), ends, False), [*begun]
    for token in begun:
        guide.advance(token)
    tags = re.findall(r'</\w+>|<\w+\|>|<\|"\|>|<\|end\|>', tokenizer.template.source) or ["x"]
    likely = [*tokenizer.encode("\"'}],)", special=False), *tokenizer.added]
    weights = np.ones(max(tokenizer.added) + 1)
    weights[likely] = 12
    while len(ids) < 600:
        tag = tokenizer.encode(tags[rng.integers(len(tags))], special=False)
        steps = (guide.permits(tag[: at + 1]) for at in range(len(tag)))
        if not (rng.random() < 0.4 and all(steps)):
            allowed = guide.allowed()
            tag = [int(rng.choice(allowed, p=weights[allowed] / weights[allowed].sum()))]
        if tag[0] in ends:
            return ids
        for token in tag:
            guide.advance(token)
        ids += tag
    return None


def replies(model, count, params=None, **options):
    reply, rng = model.chat.encode([USER], ChatOptions(**options)).reply, np.random.default_rng(0)
    grammar = reply.grammar(params and answer_rule(params))
    walks = [ids for _ in range(count) if (ids := walk(model, grammar, rng)) is not None]
    assert len(walks) > count // 3
    return [read(model, reply, ids, structured_outputs=params) for ids in walks]


def check_calls(output):
    assert output.finish_reason == "tool_calls"
    for call in output.tool_calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("style", STYLES)
def test_required_calls_fit_their_schemas(style, special):
    for output in replies(subject(style, special), WALKS, tools=TOOLS, tool_choice="required"):
        assert not output.text
        check_calls(output)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("style", STYLES)
def test_strict_calls_that_a_model_chose_fit_their_schemas(style, special):
    model, rng = subject(style, special), np.random.default_rng(0)
    tools = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
    reply = model.chat.encode([USER], ChatOptions(tools=tools)).reply
    form, grammar, walks = reply.expected.format, reply.grammar(None), []
    start = form.reasoning.closing if reply.expected.start == "thinking" else ""
    start += form.calls.heads[0].opening + form.calls.heads[0].naming
    for name in ("t0", "t4", "t5", "t9"):
        head = start.replace(NAME, name).replace(ID, "abcdefghi").replace(COUNT, "0")
        walks.append(walk(model, grammar, rng, form.alphabet.encode(head)))
    assert any(walks)
    for ids in filter(None, walks):
        check_calls(read(model, reply, ids))


@pytest.mark.parametrize("style", STYLES)
def test_with_a_schema_too_a_reply_is_calls_or_an_answer(style):
    outputs = replies(subject(style), WALKS, {"json": ANSWER}, tools=TOOLS[:2], tool_choice="auto")
    for output in outputs:
        if output.tool_calls:
            assert not output.text
            assert all(isinstance(json.loads(call.arguments), dict) for call in output.tool_calls)
        else:
            jsonschema.validate(json.loads(output.text), ANSWER)
            assert output.text == output.text.strip()


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("style", ["granite", "qwen3", "qwen3.5", "glm", "gemma", "gpt-oss"])
def test_an_answer_is_exactly_one_of_its_choices(style, special):
    choices = [" a\n", "\n\nb", "<think>c</think>", "<tool_call>"]
    outputs = replies(subject(style, special), WALKS, {"choice": choices})
    assert {output.text for output in outputs} <= {*choices}


@pytest.mark.parametrize("style", ["granite", "qwen3.5", "mistral", "python"])
def test_tool_choice_limits_the_names_and_the_count(style):
    named = {"type": "function", "function": {"name": "t1"}}
    for output in replies(subject(style), 4, tools=TOOLS, tool_choice=named):
        assert [call.name for call in output.tool_calls] == ["t1"]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    options = {"tools": TOOLS, "tool_choice": allowed, "parallel_tool_calls": False}
    for output in replies(subject(style), 4, **options):
        assert [call.name for call in output.tool_calls] == ["t1"]


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("special", [True, False])
def test_with_auto_text_is_free_and_an_opened_call_is_held(special):
    model = subject("qwen3", special)
    unenforceable = {"type": "array", "uniqueItems": True, "not": {"const": []}}
    tools = [tool("f", {"a": INTEGER, "b": unenforceable, "c": STRING}, required=["a"])]
    reply = model.chat.encode([USER], ChatOptions(tools=tools)).reply
    good = hermes("f", '{"c": "\\u00e9", "b": [1], "a": 1}')
    for text in ("", "a <tool", good, f"<think>a</think>So:\n{good}\n{good}\nDone."):
        assert allows(model, reply, text)
    for name, arguments in [
        ("g", "{}"),
        ("f", "{}"),
        ("f", '{"a": "1"}'),
        ("f", '{"a": 1, "a": 1}'),
    ]:
        assert not allows(model, reply, f"So: {hermes(name, arguments)}")
    strict = model.chat.encode([USER], ChatOptions(tools=tools, tool_choice="required")).reply
    with pytest.raises(QuantkitError, match="tool f cannot be enforced at #/properties/b"):
        strict.grammar(None)


def test_a_call_with_no_marker_is_told_from_other_json():
    model = subject("llama")
    reply = model.chat.encode([USER], ChatOptions(tools=[tool("f", {"a": INTEGER}, True)])).reply
    call, answer = '{"name": "f", "parameters": {"a": 1}}', '{"name": "fred", "n": 1}'
    for written in (call, f"<|python_tag|>{call}", call.replace("{", '{"type": "function", ', 1)):
        assert allows(model, reply, written)
        assert read(model, reply, written).tool_calls[0].arguments == '{"a": 1}'
    assert not allows(model, reply, '{"name":"f","parameters":{"a": "x"}}')
    assert allows(model, reply, answer)
    assert read(model, reply, answer).text == answer
    for written in (call, answer, '{"n": 1}'):
        assert allows(model, reply, written, answer_rule({"json": ANSWER}))


def test_a_schema_that_tags_cannot_carry_is_refused_by_name():
    tools = [tool("f", {"a": INTEGER}, patternProperties={"^x": INTEGER})]
    options = ChatOptions(tools=tools, tool_choice="required")
    assert subject("gemma").chat.encode([USER], options).reply.grammar(None)
    with pytest.raises(QuantkitError, match="#/patternProperties"):
        subject("glm").chat.encode([USER], options).reply.grammar(None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].*'web_search'"),
        ({"tools": [tool("f"), {"name": "g"}]}, r"tools\[1\].*must look like"),
        ({"tools": [tool("f"), tool("f")]}, "twice"),
        ({"tools": [tool("a b")]}, "name"),
        ({"tools": [tool("f", type="string")]}, "parameters must be"),
        ({"tools": [tool("f", default=float("nan"))]}, "not valid JSON"),
        ({"tools": [tool("f", default=json.loads("[" * 99 + "]" * 99))]}, "nest"),
        ({"tools": [tool(f"f{i}") for i in range(513)]}, "limit is 512"),
        ({"tools": [tool("f")], "tool_choice": {"function": {"name": "g"}}}, "not in tools"),
        ({"tools": [tool("f")], "tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "no tool"),
        ({"reasoning_effort": "some"}, "reasoning_effort must be"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(QuantkitError, match=message):
        subject("granite").chat.encode([USER], ChatOptions(**options))


@pytest.mark.parametrize("style", ["granite", "qwen3", "mistral"])
def test_sentencepiece_takes_no_space_from_an_answer(tmp_path, style):
    letters = ["▁", "▁a", "▁b", '▁{"', "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {letter: i for i, letter in enumerate(letters)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    core.add_special_tokens(["</s>", "<|im_end|>", *script.TAG.findall(STYLES[style])])
    core.save(str(tmp_path / "tokenizer.json"))
    config = {"chat_template": STYLES[style], "eos_token": "<|im_end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    model = script.Subject(quantkit_tokenizer.Tokenizer(tmp_path))
    assert model.tokenizer.pads_start
    for choices in ([" a", "  b"], ["a", "b"]):
        assert {output.text for output in replies(model, 30, {"choice": choices})} == {*choices}
    for output in replies(model, 4, tools=TOOLS, tool_choice="required"):
        check_calls(output)


@pytest.mark.parametrize("style", ["granite", "glm", "gemma"])
def test_with_auto_no_schema_is_an_error(style):
    model = subject(style)
    wide = {f"p{i}": {"enum": [f"{i} {j}" for j in range(40)]} for i in range(60)}
    odd = [{"$ref": "#/nowhere"}, {"type": "text"}, {"enum": []}, {"pattern": "(?=a)"}, 7, False]
    odd += [{"$ref": "#/properties/p6"}, {"type": "object", "properties": [], "required": 7}]
    for tools in (
        [tool("f", {f"p{i}": each for i, each in enumerate(odd)})],
        [tool("f", {f"p{i}": STRING for i in range(99)})],
        [tool(f"f{i}", wide) for i in range(20)],
    ):
        reply = model.chat.encode([USER], ChatOptions(tools=tools)).reply
        assert allows(model, reply, "Hello")

"""Constrained answers of random models, judged by `jsonschema` and `re`."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest
from drafting import counts_of, engine_of, load, save_proposer
from schemas import random_schema
from tiny import SPECIAL, random_tokens, transformers_logits

from quantkit import LLM, QuantkitError, SamplingParams
from quantkit.runtime.engine import Engine

PERSON = {
    "type": "object",
    "properties": {
        "full name": {"type": "string", "maxLength": 6},
        "age in years": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "cow", "dog"]}, "maxItems": 3},
    },
    "required": ["full name", "age in years", "pets"],
    "additionalProperties": False,
}
PEOPLE = SamplingParams(structured_outputs={"json": PERSON}, seed=1, n=3, max_tokens=150)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny(), threads=1)


def answers(llm, wanted, **options):
    params = SamplingParams(structured_outputs=wanted, **{"seed": 0, "max_tokens": 200} | options)
    return llm.generate([5, 6, 7], params)


def tokens_of(llm, params=PEOPLE):
    return [each.token_ids for each in llm.generate([random_tokens(20), [9]], params)]


def test_every_answer_that_ends_fits_its_schema(llm):
    schemas = [random_schema(seed) for seed in range(60)]
    params = [
        SamplingParams(structured_outputs={"json": schema}, seed=seed, max_tokens=200)
        for seed, schema in enumerate(schemas)
    ]
    results = llm.generate([[5]] * len(schemas), params)
    ended = [pair for pair in zip(results, schemas, strict=True) if pair[0].finish_reason == "stop"]
    assert len(ended) > 30
    for answer, schema in ended:
        jsonschema.validate(json.loads(answer.text), schema)


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"choice": ["yes", "yes, but", 'n"é\n', SPECIAL[2]]}, r'yes|yes, but|n"é\n|<\|im_end\|>'),
        ({"regex": r" [0-9]{2}/[a-c]{1,4}"}, r" [0-9]{2}/[a-c]{1,4}"),
        ({"grammar": 'root ::= "(" item ")"\nitem ::= [x-z] | root'}, r"\(+[x-z]\)+"),
        ({"grammar": 'start: WORD ("," WORD)~1..2\nWORD: /[ab]{2}/'}, r"[ab]{2}(,[ab]{2}){1,2}"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
        ({"json": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}}, r"-?\d{1,19}"),
        ({"json": {"enum": [[], [1, 1]], "uniqueItems": False}}, r"\[(1, 1)?\]"),
    ],
)
def test_each_kind_of_constraint(llm, wanted, pattern):
    results = answers(llm, wanted, n=16, temperature=3)
    assert {each.finish_reason for each in results} == {"stop"}
    assert all(re.fullmatch(pattern, each.text) for each in results)
    assert len({each.text for each in results}) > 1


def test_json_object_is_any_object(llm):
    bias = {engine_of(llm).tokenizer.encode(mark, False)[0]: 6 for mark in '"}'}
    results = answers(llm, {"json_object": True}, n=8, logit_bias=bias)
    assert all(isinstance(json.loads(each.text), dict) for each in results)


@pytest.mark.parametrize("options", [{"top_k": 50}, {"top_p": 0.1}, {"temperature": 1e200}])
def test_filters_and_biases_cannot_let_a_token_through(llm, options):
    bias = dict.fromkeys([0, 1, 2, 100], 100)
    for each in answers(llm, {"regex": "[0-4]{5}"}, n=4, logit_bias=bias, **options):
        assert re.fullmatch("[0-4]{5}", each.text)


def test_the_likeliest_allowed_token_is_taken_and_scored_by_the_model(llm, tiny):
    [answer] = answers(llm, {"regex": "[a-z]{4}--[a-z]"}, temperature=0, logprobs=0)
    letters = engine_of(llm).tokenizer.encode("abcdefghijklmnopqrstuvwxyz", False)
    rows = transformers_logits(tiny(), [5, 6, 7, *answer.token_ids])[2:-1].log_softmax(-1)
    for place, (row, score) in enumerate(zip(rows, answer.logprobs, strict=True)):
        assert score.logprob == pytest.approx(float(row[score.token_id]), abs=0.02)
        assert place in (4, 5, 7) or score.token_id == letters[row[letters].argmax()]


@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
def test_forced_tokens_save_steps_and_change_nothing(tiny, variant, monkeypatch):
    drafting, plain = load(tiny(variant)), load(tiny(variant))
    quick = tokens_of(drafting)
    monkeypatch.setattr(Engine, "_draft_forced_tokens", lambda self, plan: None)
    assert quick == tokens_of(plain)
    counts = counts_of(drafting)
    assert counts.accepted_tokens == counts.drafted_tokens
    assert counts.steps < counts_of(plain).steps / 2


def test_max_tokens_cuts_a_forced_run(llm):
    [answer] = answers(llm, {"choice": ["abcdefgh"]}, max_tokens=5)
    assert (answer.text, answer.finish_reason) == ("abcde", "length")


@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
def test_preemption_changes_nothing(tiny, variant):
    starved = load(tiny(variant), blocks=7, states=2)
    assert tokens_of(starved) == tokens_of(load(tiny(variant)))
    assert counts_of(starved).swapped + counts_of(starved).dropped


@pytest.mark.parametrize("kind", ["ngram", "similar", "medusa", "eagle"])
def test_speculation_changes_nothing(llm, tiny, tmp_path, kind):
    drafting = load(tiny(), save_proposer(tmp_path / "draft", kind, tiny()), lengths=(4, 2))
    assert tokens_of(drafting) == tokens_of(llm)
    assert counts_of(drafting).drafted_tokens > counts_of(drafting).accepted_tokens
    for answer in drafting.generate([5], replace(PEOPLE, seed=None)):  # by rejection sampling
        jsonschema.validate(json.loads(answer.text), PERSON)


@pytest.mark.slow
def test_a_pipeline_changes_nothing(llm, tiny, forked_ranks):
    with LLM(tiny(), threads=2, pp=2) as staged:
        assert tokens_of(staged) == tokens_of(llm)


def test_the_general_path_takes_grammars(tiny, monkeypatch):
    monkeypatch.setenv("QUANTKIT_KERNELS", "transformers")
    [answer] = answers(LLM(tiny(), threads=1), {"json": PERSON})
    jsonschema.validate(json.loads(answer.text), PERSON)


def test_ignore_eos_goes_on_while_the_grammar_can(llm):
    wanted, eager = {"regex": "a{1,9}"}, {2: 100}
    assert answers(llm, wanted, logit_bias=eager)[0].text == "a"
    [answer] = answers(llm, wanted, logit_bias=eager, ignore_eos=True)
    assert (answer.text, answer.finish_reason) == ("a" * 9, "stop")


def test_stops_see_special_tokens_before_they_are_dropped(llm):
    wanted = {"grammar": 'start: "ab" <[1]> "cd"'}
    assert answers(llm, wanted)[0].text == "abcd"
    assert answers(llm, wanted, skip_special_tokens=False)[0].text == f"ab{SPECIAL[1]}cd"
    [cut] = answers(llm, wanted, stop=SPECIAL[1])
    assert (cut.text, cut.stop_string, len(cut.token_ids)) == ("ab", SPECIAL[1], 3)
    assert answers(llm, wanted, stop=["b<|im", "x"])[0].text == "a"
    assert answers(llm, wanted, stop="|>x", skip_special_tokens=False)[0].text.endswith("|>cd")


def _within(part):
    return {"json": {"properties": {"ok": {}, "a": {"items": part}}, "required": ["a"]}}


_CHAIN = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(12_000)}
_REFUSED = {
    r"at #/properties/a/items: .*uniqueItems": _within({"uniqueItems": True}),
    r"at #/properties/a/items: .*format: path": _within({"type": "string", "format": "path"}),
    r"at #/properties/a/items: .*oneOf": _within({"oneOf": [{"minimum": 1}, {"maximum": 2}]}),
    r"at #/properties/a/items: .*does not exist": _within({"$ref": "#/$defs/lost"}),
    r"at #/\$defs/b: .*not": {
        "json": {"items": {"$ref": "#/$defs/b"}, "$defs": {"b": {"not": {"minimum": 1}}}}
    },
    r"at #: .*uniqueItems": {"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}},
    r"at #/properties/a/items: .*minProperties": _within({"minProperties": 2}),
    "not valid JSON": {"json": "{"},
    "must be an object": {"json": [1]},
    "limit is 1,000,000": {"json": {"description": "a" * 1_000_000}},
    "too large": {"json": {"$ref": "#/$defs/d0", "$defs": _CHAIN | {"d12000": {}}}},
    "look-around": {"regex": "(?=a)b"},
    "not valid Unicode": {"regex": "\ud800"},
    'unknown name: "rest"': {"grammar": "start: rest"},
    "sets max_tokens": {"grammar": "start: a\na[max_tokens=3]: /.*/"},
    "over 2,000 GBNF rules": {"grammar": 'root ::= "a"\n' * 2001},
    "list of strings": {"choice": []},
    "exactly one of": {"regex": "a", "choice": ["a"]},
    r"not \['schema'\]": {"schema": {}},
}


@pytest.mark.parametrize("message", _REFUSED)
def test_what_cannot_be_enforced_is_refused_and_named(llm, message):
    with pytest.raises(QuantkitError, match=message):
        answers(llm, _REFUSED[message])


def test_a_grammar_that_fails_midway_ends_only_its_own_request(llm):
    engine = engine_of(llm)
    bad = SamplingParams(structured_outputs={"regex": "[ab]{3}c{30000}"}, n=2)
    failing, good = (engine.make_request([([9], params)]) for params in (bad, PEOPLE))
    for request in failing, good:
        engine.add_request(request)
    while good.sequences:
        engine.step()
    with pytest.raises(QuantkitError, match="forces over 20,000 bytes"):
        failing.next_output()
    outputs = sorted(good.outputs, key=lambda each: each.index)
    assert [each.token_ids for each in outputs] == tokens_of(llm)[3:]
    assert not engine.scheduler.sequences

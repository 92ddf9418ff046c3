"""What an answer must match, as an expression in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from quantkit.errors import QuantkitError

MAX_GRAMMAR_CHARACTERS = 1_000_000
KINDS = ("json", "json_object", "regex", "choice", "grammar")

# One spelling of white space, so that a model cannot pad for ever and more tokens are forced.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# These need the server to take tokens back or to change its sampling.
_RULE_OPTIONS = re.compile(r"^[ \t]*[\w-]+[ \t]*\[[^\]\n]*\b(stop|max_tokens|temperature) *=", re.M)
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINE_SCHEMAS = ("anyOf", "allOf", "oneOf")
_MOST_PARTS_SEARCHED = 2000


class GrammarError(QuantkitError):
    """A schema, pattern or grammar cannot be enforced."""


def reason(error: str) -> str:
    """llguidance's message without the excerpt of the grammar, which may be ours."""
    lines = (line.strip() for line in error.splitlines() if not re.match(r"\s*\d* ?\|", line))
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(lines))
    return f"{text:.300}".strip().rstrip(".")


def check_size(text: str, what: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(
            f"{what} has {len(text):,} characters, and the limit is {MAX_GRAMMAR_CHARACTERS:,}. "
            "Send a smaller one."
        )


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _fault(expression: str) -> str:
    """Why it does not compile, or nothing."""
    from llguidance import LLMatcher

    return reason(LLMatcher.validate_grammar(f"start: {expression}"))


def _json_expression(schema: Mapping[str, Any], options: Mapping[str, Any] = _JSON_OPTIONS) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False)


def _parts(schema: Any, path: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each schema within this one, with its JSON pointer."""
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            yield from _parts(each, f"{path}/{index}")
    elif isinstance(schema, Mapping):
        yield path, schema
        for key, value in schema.items():
            if key in _HOLD_SCHEMAS or key in _COMBINE_SCHEMAS:
                yield from _parts(value, f"{path}/{key}")
            elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
                for name, each in value.items():
                    yield from _parts(each, f"{path}/{key}/{name}")


def _locate(schema: Mapping[str, Any], fault: str) -> str | None:
    """The part whose own keywords cause the fault. llguidance names only the keyword."""
    nested = {*_HOLD_NAMED_SCHEMAS, *_HOLD_SCHEMAS, *_COMBINE_SCHEMAS, "$ref"}
    parts = [
        part for _, part in zip(range(_MOST_PARTS_SEARCHED), _parts(schema, "#"), strict=False)
    ]
    for path, part in parts:
        own = {key: value for key, value in part.items() if key not in nested}
        alone = _fault(_json_expression(own))
        if (alone and alone.split(" while processing")[0] in fault) or (
            isinstance(part.get("$ref"), str) and f"{part['$ref'].lstrip('#')}'" in fault
        ):
            return path
    unions = [f"{path}/oneOf" for path, part in parts if "oneOf" in part]
    return " or ".join(unions[:4]) if "oneOf" in fault else None


def json_rule(schema: Any, what: str = "The JSON schema") -> str:
    """JSON that fits the schema, which may itself be given as text. `what` names it in an error."""
    try:
        if isinstance(schema, str):
            check_size(schema, what)
            schema = json.loads(schema)
        if not (schema is True or isinstance(schema, Mapping)):
            raise GrammarError(f'{what} must be an object, such as {{"type": "object"}}.')
        schema = {} if schema is True else schema
        expression = _json_expression(schema)
    except (ValueError, TypeError, RecursionError) as error:
        raise GrammarError(f"{what} is not valid JSON: {error}.") from None
    check_size(expression, what)
    if fault := _fault(expression):
        place = _locate(schema, fault)
        raise GrammarError(
            f"{what} cannot be enforced{f' at {place:.300}' if place else ''}: {fault}. "
            "Change that part, or leave it out."
        )
    return expression


def _text_rule(kind: str, text: Any) -> str:
    from llguidance import LLMatcher, gbnf_to_lark

    what = f"The {kind}"
    if not (isinstance(text, str) and text):
        raise GrammarError(f"{what} must be a string that is not empty.")
    check_size(text, what)
    if kind == "regex":
        [converted] = json.loads(LLMatcher.grammar_from_regex(text))["grammars"]
        lark = converted["lark_grammar"]
    else:
        try:
            lark = gbnf_to_lark.any_to_lark(text)
        except Exception as error:  # the converter raises bare Exceptions
            raise GrammarError(f"{what} is neither Lark nor GBNF: {reason(str(error))}.") from None
        if option := _RULE_OPTIONS.search(lark):
            raise GrammarError(f"{what} sets {option[1]} on a rule. Set it in the request instead.")
    return f"%lark {{\n{lark}\n}}"


def check_structured_outputs(given: object) -> None:
    """Only its shape, which needs no llguidance."""
    if not isinstance(given, Mapping):
        raise GrammarError('structured_outputs must be a dict, such as {"json": schema}.')
    if len(given) != 1 or next(iter(given)) not in KINDS:
        raise GrammarError(
            f"structured_outputs takes exactly one of {', '.join(KINDS)}, not {[*given]!r:.200}."
        )


def answer_rule(structured_outputs: Mapping[str, Any]) -> str:
    [(kind, value)] = structured_outputs.items()
    if kind == "json":
        return json_rule(value)
    if kind == "json_object":
        if value is not True:
            raise GrammarError("json_object must be true. Leave it out for free text.")
        return json_rule({"type": "object"})
    if kind != "choice":
        return _text_rule(kind, value)
    if not (isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value)):
        raise GrammarError("choice must be a list of strings that is not empty.")
    # As one terminal, where a parser would keep an item for each choice.
    return f"%lark {{\nstart: CHOICE\nCHOICE: {' | '.join(map(literal, value))}\n}}"

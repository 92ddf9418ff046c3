"""From a JSON schema to a Lark expression, or to an error that names the part at fault."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from quantkit.runtime.grammar.limits import GrammarError, check_text, find_fault

# One spelling of white space, so that a model cannot pad for ever and more tokens are forced.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LARGEST_BOUND = 10**18  # llguidance fails on those of a 64-bit integer
DEFINITIONS = ("$defs", "definitions")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
# The search for a faulty part compiles about so much text, and each try counts as some more.
_SEARCH_CHARACTERS, _PROBE_CHARACTERS = 5_000_000, 1000
_Part = tuple[str, Any]  # a JSON pointer, and the schema there


def _json_expression(schema: Mapping[str, Any]) -> str:
    whole = {**schema, "x-guidance": _JSON_OPTIONS}
    return "%json " + json.dumps(whole, ensure_ascii=False, allow_nan=False)


def _children(part: Mapping[str, Any], path: str, defined: Mapping[str, Any]) -> Iterator[_Part]:
    """The schemas directly within a part, and the one of the `defined` that it refers to."""
    for key, value in part.items():
        if key == "$ref" and isinstance(value, str) and value in defined:
            yield value, defined[value]
        elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            yield from ((f"{path}/{key}/{name}", each) for name, each in value.items())
        elif key in _HOLD_SCHEMAS and isinstance(value, list):
            yield from ((f"{path}/{key}/{index}", each) for index, each in enumerate(value))
        elif key in _HOLD_SCHEMAS:
            yield f"{path}/{key}", value


def _defined(part: Mapping[str, Any], path: str) -> Iterator[_Part]:
    for key in DEFINITIONS:
        if isinstance(table := part.get(key), Mapping):
            yield from ((f"{path}/{key}/{name}", each) for name, each in table.items())


def _mend(part: Any, path: str, what: str) -> None:
    """Change what llguidance would refuse needlessly, and refuse what it only half enforces."""
    if not isinstance(part, dict):
        return
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]
    if part.get("type") == "integer":
        for key, sign in ("maximum", 1), ("minimum", -1):
            if isinstance(part.get(key), int | float) and part[key] * sign > _LARGEST_BOUND:
                part[key] = sign * _LARGEST_BOUND
    least, required = part.get("minProperties"), part.get("required")
    if isinstance(least, int) and least > 1 + (len(required) if isinstance(required, list) else 0):
        cause = "a model could meet minProperties by repeating a name that is not required"
        raise _unenforceable(what, path, cause)
    for place, child in (*_children(part, path, {}), *_defined(part, path)):
        _mend(child, place, what)


def _unenforceable(what: str, place: str, cause: str) -> GrammarError:
    return GrammarError(
        f"{what} cannot be enforced at {place:.300}: {cause}. Change that part, or drop it."
    )


def _locate(schema: Mapping[str, Any], fault: str) -> tuple[str, str]:
    """The innermost part that has the fault alone, and its own words for it.

    llguidance names a keyword, but not where it stands.
    """
    tables = {key: schema[key] for key in DEFINITIONS if isinstance(schema.get(key), Mapping)}
    defined = dict(_defined(schema, "#"))
    kind, place, budget = fault.partition(":")[0], "#", _SEARCH_CHARACTERS
    candidates, seen = _children(schema, place, defined), set()
    while budget > 0 and (candidate := next(candidates, None)):
        path, part = candidate
        if path in seen:
            continue
        seen.add(path)
        alone = _json_expression({"allOf": [part], **tables})
        budget -= len(alone) + _PROBE_CHARACTERS
        if (own := find_fault(f"start: {alone}")).startswith(kind):
            place, fault = path, own
            candidates = _children(part if isinstance(part, Mapping) else {}, path, defined)
    return place, fault


def json_rule(schema: Any, what: str = "The JSON schema") -> str:
    """JSON that fits the schema, which may itself be given as text. `what` names it in an error."""
    too_large = GrammarError(f"{what} is too large or too deep to enforce. Make it simpler.")
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        check_text(text, what)
        schema = {} if (copy := json.loads(text)) is True else copy
        if not isinstance(schema, dict):
            raise GrammarError(f'{what} must be an object, such as {{"type": "object"}}.')
        _mend(schema, "#", what)
        expression = _json_expression(schema)
    except (ValueError, TypeError) as error:
        raise GrammarError(f"{what} is not valid JSON: {error}.") from None
    except RecursionError:
        raise too_large from None
    if not (fault := find_fault(f"start: {expression}")):
        return expression
    if re.search("too (large|big|deep)|recursion limit", fault):
        raise too_large
    place, fault = _locate(schema, fault)
    if fault.startswith("oneOf"):  # llguidance suggests an option that we do not offer
        fault = "the branches of oneOf may overlap, which only anyOf allows"
    raise _unenforceable(what, place, fault)

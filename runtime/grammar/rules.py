"""What an answer must match, as an expression in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from quantkit.runtime.grammar.limits import (
    MAX_GBNF_RULES,
    GrammarError,
    check_text,
    find_fault,
    reason,
)
from quantkit.runtime.grammar.schema import json_rule

KINDS = ("json", "json_object", "regex", "choice", "grammar")

# These need the server to take tokens back or to change its sampling.
_RULE_OPTIONS = re.compile(r"^[ \t]*[\w-]+[ \t]*\[[^\]\n]*\b(stop|max_tokens|temperature) *=", re.M)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _text_rule(kind: str, text: Any) -> str:
    from llguidance import LLMatcher, gbnf_to_lark

    what = f"The {kind}"
    if not (isinstance(text, str) and text):
        raise GrammarError(f"{what} must be a string that is not empty.")
    check_text(text, what)
    if kind == "regex":
        [converted] = json.loads(LLMatcher.grammar_from_regex(text))["grammars"]
        lark = converted["lark_grammar"]
    elif text.count("::=") > MAX_GBNF_RULES:
        raise GrammarError(f"{what} has over {MAX_GBNF_RULES:,} GBNF rules. Write it in Lark.")
    else:
        try:
            lark = gbnf_to_lark.any_to_lark(text)
        except Exception as error:  # the converter raises bare Exceptions
            raise GrammarError(f"{what} is neither Lark nor GBNF: {reason(str(error))}.") from None
        if option := _RULE_OPTIONS.search(lark):
            raise GrammarError(f"{what} sets {option[1]} on a rule. Set it in the request instead.")
    if fault := find_fault(json.dumps({"grammars": [{"lark_grammar": lark}]})):
        raise GrammarError(f"{what} cannot be enforced: {fault}. Change that part.")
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

"""Reads the format that a model states in its `response_template`, in transformers' notation.

That is written for parsing, with regular expressions. A grammar needs markers, so each expression
stands for the plainest text that it matches.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quantkit.runtime.chat.format import Calls, Head, Literals, Reasoning, ReplyFormat, Tags
from quantkit.runtime.chat.markers import ID, NAME, Alphabet, split

_KEY, _VALUE = "\ud803", "\ud804"
_SLOTS = {"name": NAME, "id": ID, "key": _KEY, "value": _VALUE}
_STEP = re.compile(
    r"\(\?P?<(?P<slot>\w+)>(?:\\.|\[(?:\\.|[^\]])*\]|[^()\\])*\)"
    r"|(?P<nothing>\^|\$|\\[AZ]|\(\?[a-z]+\)|\(\?:[^()]*\)[?*]|\.\*\??)"
    r"|(?P<space>\\[sn][*+?]?)"
    r"|\(\?:(?P<first>(?:\\.|[^()|\\])*)(?:\|[^()]*)?\)"
    r"|\\(?P<escaped>\W)|(?P<plain>[^\\()\[|*+?])"
)


def _example(pattern: str) -> str:
    at, parts = 0, []
    while at < len(pattern):
        if not (step := _STEP.match(pattern, at)) or (step["slot"] or "id") not in _SLOTS:
            raise ValueError(f"the pattern {pattern!r:.80} is too involved")
        if step["slot"]:
            parts.append(_SLOTS[step["slot"]])
        elif step["first"]:
            parts.append(_example(step["first"]))
        else:
            parts.append("\n" if step["space"] else step["escaped"] or step["plain"] or "")
        at = step.end()
    return "".join(parts)


def _anchor(field: Mapping[str, Any], side: str, alphabet: Alphabet) -> str:
    given = field.get(side) or _example(field.get(f"{side}_pattern", ""))
    return alphabet.read(given if isinstance(given, str) else given[0])


def _syntax(field: Mapping[str, Any], alphabet: Alphabet) -> Literals | Tags:
    content, options = field.get("content"), field.get("content_args", {})
    if content == "python-call-list":
        return Literals("python")
    if content == "json" and options.get("string_delims"):
        return Literals("bare", alphabet.read(options["string_delims"][0][0]), ",", ":")
    if content == "json":
        return Literals()
    if content != "xml-inline":
        raise ValueError(f"calls are {content!r:.40}")
    key, before, after = re.split(
        f"[{_KEY}{_VALUE}]", alphabet.read(_example(options["tag_pattern"]))
    )
    return Tags(f"\n{key}", f"\n{key}", before, before, after)


def _calls(field: Mapping[str, Any], alphabet: Alphabet) -> Calls:
    opening, last = (_anchor(field, side, alphabet) for side in ("open", "close"))
    last = last if (whole := alphabet.before_end(last)) is None else whole
    syntax, repeats = _syntax(field, alphabet), field.get("repeats")
    if NAME in opening:
        opening, _, naming = opening.partition(NAME)
        head = Head(opening, NAME + naming)
        last = f"\n{last}" if isinstance(syntax, Tags) else last
        return Calls((head,), syntax, last + opening if repeats else None, last)
    if syntax == Literals("python"):
        return Calls((Head(f"{opening}[", NAME),), syntax, ", ", f"]{last}")
    if syntax != Literals():
        raise ValueError("calls have no name")
    # The name is in the JSON, under the keys that the transform reads.
    function = (field.get("transform") or {}).get("function")
    keys = function if isinstance(function, Mapping) else {}
    name, arguments = (
        str(keys.get(k, k)).strip("{}").split(".")[-1] for k in ("name", "arguments")
    )
    start, naming = f'{{"{name}": "', f'{NAME}", "{arguments}": '
    if field.get("transform_each") or not repeats:
        return Calls((Head(f"{opening}[{start}", naming),), syntax, f"}}, {start}", f"}}]{last}")
    head = Head(opening + start, naming)
    return Calls((head,), syntax, f"}}{last}{head.opening}", f"}}{last}")


def with_stated(form: ReplyFormat, stated: Any) -> ReplyFormat:
    """What is stated rules. Where the chat template agrees, that gives the exact white space."""
    fields, alphabet = stated["fields"], form.alphabet
    thinking = next((fields[n] for n in fields if re.search("reasoning|thinking", n)), None)
    if thinking:
        opening, closing = (_anchor(thinking, side, alphabet) for side in ("open", "close"))
        known = form.reasoning
        if known and split(known.closing)[1] == split(closing)[1]:
            form = replace(form, reasoning=replace(known, in_template=True))
        elif opening.strip() and closing.strip():
            form = replace(form, reasoning=Reasoning(opening, closing))
    if "tool_calls" in fields:
        trigger = split(_anchor(fields["tool_calls"], "open", alphabet))[1]
        heads = form.calls.heads if form.calls else ()
        if not any(trigger in head.opening + head.naming for head in heads):
            form = replace(form, calls=_calls(fields["tool_calls"], alphabet))
    return form

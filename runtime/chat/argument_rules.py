"""The grammar of one tool's arguments, in the model's own syntax.

Objects, arrays and unions are taken apart here, so properties may come in any order: a model that
is held to the schema's order loses the optional ones that it passed. The rest is llguidance's
JSON, which the parser understands within any syntax.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from quantkit.runtime.chat.format import Literals, Tags
from quantkit.runtime.chat.lark import EMPTY, Rules, either
from quantkit.runtime.chat.markers import MOST_SPACE, split
from quantkit.runtime.chat.schemas import (
    ANY,
    PLAIN_OBJECT,
    Members,
    Parameters,
    Schema,
    constraints,
)
from quantkit.runtime.grammar.limits import GrammarError
from quantkit.runtime.grammar.rules import literal
from quantkit.runtime.grammar.schema import json_rule

MOST_PROPERTIES = 64  # a parametric rule has a bit for each
_ANY_OBJECT = Members({}, frozenset(), True)
_BARE_KEY = r"[\w$@.-]+( [\w$@.-]+)*"
_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\nrt]|\\x[0-9a-f]{2}|\\u[0-9a-c][0-9a-f]{3})*'/"""
# llguidance's own strings lack most \u escapes, which some models use for all but ASCII.
_HEX = "[0-9a-fA-F]"
_UNICODE = rf"[0-9a-ce-fA-CE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_DOUBLE_QUOTED = rf"""/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u({_UNICODE}|{_PAIR}))*"/"""
_WITH_LINES = _DOUBLE_QUOTED.replace(r"\x00-\x1f", r"\x00-\x08\x0b-\x1f")
_INDENT = rf"/[ \t\r\n]{{0,{MOST_SPACE}}}/"
_PYTHON_WORDS = {"boolean": ["True", "False"], "null": ["None"]}


def _unescaped(quote: str) -> str:
    """A Python string with quotes inside, where the parser can tell that they do not end it."""
    inner = rf"{quote}[0-9A-Za-z]|\\[^uxU]|\\x[0-9a-f]{{2}}|\\u({_UNICODE}|{_PAIR})"
    after_space = rf"[^{quote}\\\s,:=)\]}}]|{inner}"
    return rf"/{quote}([^{quote}\\]|{inner}|{quote} ({after_space}))*{quote}/"


class ArgumentRules:
    def __init__(
        self, rules: Rules, name: str, parameters: Parameters, syntax: Literals | Tags, spaced: bool
    ) -> None:
        """With `spaced`, white space is the model's to choose. Else it is the template's."""
        self._gap = rules.terminal(_INDENT) if spaced else ""
        self._lenient = spaced and not parameters.exact  # strings too are taken as they come
        self._rules, self._parameters, self._syntax = rules, parameters, syntax
        self._what = f"The schema of the tool {name}"
        self._literals = syntax.literals if isinstance(syntax, Tags) else syntax
        self._names: dict[int, tuple[str, Schema]] = {}  # by id, which the schema keeps in use
        self._waiting: list[tuple[str, Schema]] = []

    def expression(self) -> str:
        parameters = self._parameters
        # This names the part of a schema that cannot be enforced.
        whole = parameters.exact and json_rule({**parameters.root, "type": "object"}, self._what)
        members = parameters.top()
        if members and len(members.properties) <= MOST_PROPERTIES:
            top = self._arguments(members)
        elif not whole:
            top = self._arguments(_ANY_OBJECT)
        elif isinstance(self._syntax, Literals) and self._syntax.style != "python":
            top = self._rules.rule(whole)
        else:
            keys = sorted(constraints(parameters.resolve(parameters.root)) - PLAIN_OBJECT)
            raise GrammarError(
                f"{self._what} cannot be enforced at #/{keys[0] if keys else 'properties'}: this "
                f"model writes arguments as a plain list of up to {MOST_PROPERTIES}. Move that "
                "part into a property."
            )
        while self._waiting:  # not by recursion, since references can chain without limit
            name, schema = self._waiting.pop()
            self._rules.define(name, self._any_of(parameters.branches(schema)))
        return top

    def _arguments(self, members: Members) -> str:
        syntax = self._syntax
        if isinstance(syntax, Tags):
            keys = (syntax.first_key, syntax.next_key)
            if self._gap:
                first, later = (self._rules.spaced(f" {key}") for key in keys)
                return self._list(members, self._tagged, first, later)
            first, later, nothing = map(self._rules.marker, (*keys, syntax.no_arguments))
            return self._list(members, self._tagged, first, later, nothing)
        if syntax.style == "python":
            keywords = self._list(members, self._keyword, "", self._separator(syntax.comma))
            return self._within("()", keywords)
        return self._object(members)

    def _separator(self, text: str) -> str:
        return f"{self._gap} {literal(text.strip())} {self._gap}" if self._gap else literal(text)

    def _within(self, brackets: str, inner: str) -> str:
        return f'"{brackets[0]}" {self._gap} {inner} {self._gap} "{brackets[1]}"'

    def _object(self, members: Members) -> str:
        comma = self._separator(self._literals.comma)
        return self._within("{}", self._list(members, self._member, "", comma))

    def _list(
        self,
        members: Members,
        write: Callable[[str | Members, Any], str],
        first: str,
        later: str,
        nothing: str = "",
    ) -> str:
        """Each property at most once, and every required one. `write` gives a key and its value."""
        rules, required = self._rules, len(members.required)
        names = sorted(members.properties, key=lambda name: name not in members.required)
        other = "" if members.others is False else rules.rule(write(members, members.others))
        more = other and f"({later} {other})*"
        items = [rules.rule(f"{write(name, members.properties[name])} {more}") for name in names]
        starts = [] if required else [nothing]
        if not items:
            return either([*starts, f"{first} {other} {more}"] if other else starts)
        rest = rules.new_name()
        steps = [f"{EMPTY} %if is_ones([0:{required}])" if required else EMPTY]
        for bit, item in enumerate(items):
            steps.append(f"{later} {item} {rest}::set_bit({bit}) %if bit_clear({bit})")
            starts.append(f"{first} {item} {rest}::{1 << bit:#x}")
        if other:
            starts.append(f"{first} {rules.rule(f'{other} {more}')} {rest}::0x0")
        rules.define(f"{rest}::_", "\n  | ".join(steps))
        return rules.rule(" | ".join(start or EMPTY for start in starts))

    def _key(self, key: str | Members, quotes: list[str]) -> str:
        """A property's name, or given the members, any name that they do not list."""
        if isinstance(key, str):
            plain = re.fullmatch(_BARE_KEY, key)
            quoted = json.dumps(key, ensure_ascii=False)
            return either(literal(f"{q}{key}{q}" if plain else quoted) for q in quotes)
        options = []
        for quote in quotes:
            name = rf"/{quote}[^{quote}\\\x00-\x1f]*{quote}/" if quote else f"/{_BARE_KEY}/"
            listed = [literal(f"{quote}{each}{quote}") for each in key.properties]
            options.append(f"({name} & ~{either(listed)})" if listed else name)
        return self._rules.terminal(either(options))

    def _member(self, key: str | Members, schema: Any) -> str:
        quotes = {"json": ['"'], "python": ['"', "'"], "bare": [""]}[self._literals.style]
        if self._gap and quotes == [""]:
            quotes = ["", '"']
        colon = self._separator(self._literals.colon)
        return f"{self._key(key, quotes)} {colon} {self._value(schema)}"

    def _keyword(self, key: str | Members, schema: Any) -> str:
        return f"{self._key(key, [''])} {self._separator('=')} {self._value(schema)}"

    def _tagged(self, key: str | Members, schema: Any) -> str:
        rules, tags = self._rules, self._syntax
        assert isinstance(tags, Tags)
        if isinstance(key, str) and tags.before_string.strip() in key:
            if self._parameters.exact:
                raise GrammarError(
                    f"{self._what} cannot be enforced at #/properties/{key:.100}: this model "
                    "cannot write that name. Rename it."
                )
            key = _ANY_OBJECT
        strings, others = self._parameters.raw_strings(schema, split(tags.after_value)[1])
        before, options = self._before_value(tags.before_string), []
        options += [f"{before} {self._raw(branch, tags.after_value)}" for branch in strings]
        untyped = tags.before_string == tags.before_other
        if untyped and strings:
            if any(self._is_free(branch) for branch in strings):
                others = []  # any text will do, and the parser finds its type
            elif {"type": "null"} in others:  # as one terminal, like the strings beside it
                null = rules.text_before(tags.after_value, "/null|None/", self._lenient)
                options.append(f"{before} {null}")
        if others:
            value = self._any_of(others, python_words=True)
            after = (rules.spaced if self._lenient else rules.marker)(tags.after_value)
            options.append(f"{self._before_value(tags.before_other)} {value} {after}")
        if not options:
            raise GrammarError(f"{self._what} has a property that no value fits. Leave it out.")
        name = literal(key) if isinstance(key, str) else self._key(key, [""])
        return f"{name} {either(options)}"

    def _before_value(self, marker: str) -> str:
        tag = marker.rstrip()
        if not self._lenient or tag == marker:
            return self._rules.marker(marker)
        return f"{self._rules.marker(tag)} {literal(marker[len(tag) :])}?"

    def _is_free(self, string: Schema) -> bool:
        return "enum" not in string and not (self._parameters.exact and len(string) > 1)

    def _raw(self, string: Schema, closing: str) -> str:
        text = None
        if "enum" in string:
            text = either(map(literal, string["enum"]))
            self._rules.spend(len(text))
        elif not self._is_free(string):
            least, most = int(string.get("minLength", 0)), string.get("maxLength")
            text = f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"
        return self._rules.text_before(closing, text, self._lenient)

    def _value(self, schema: Any) -> str:
        schema = self._parameters.resolve(schema)
        if id(schema) not in self._names:
            self._names[id(schema)] = entry = (self._rules.new_name(), schema)
            self._waiting.append(entry)
        return self._names[id(schema)][0]

    def _any_of(self, branches: list[Schema], python_words: bool = False) -> str:
        if not branches:
            raise GrammarError(f"{self._what} has a part that no value fits. Leave it out.")
        options = [self._branch(branch) for branch in branches]
        if python_words or self._literals.style == "python":
            plain = (branch["type"] for branch in branches if [*branch] == ["type"])
            options += [literal(word) for kind in plain for word in _PYTHON_WORDS.get(kind, ())]
        return either(options)

    def _branch(self, branch: Schema) -> str:
        parameters, syntax, kind = self._parameters, self._literals, branch.get("type")
        if kind == "object" and "enum" not in branch:
            members = parameters.members(branch)
            if members and len(members.properties) <= MOST_PROPERTIES:
                return self._object(members)
            if not parameters.exact:
                return self._object(_ANY_OBJECT)
        elif kind == "array" and "enum" not in branch:
            if array := self._array(branch):
                return array
        elif kind == "string" and syntax.quote and parameters.can_be_raw(branch, syntax.quote):
            raw = f"{self._rules.marker(syntax.quote)} {self._raw(branch, syntax.quote)}"
            return either([raw, self._json(branch)]) if self._gap else raw
        elif kind == "string" and syntax.style == "python":
            if self._is_free(branch) and self._lenient:
                return self._rules.terminal(either(map(_unescaped, "'\"")))
            if self._is_free(branch):
                return self._rules.terminal(f"{_DOUBLE_QUOTED} | {_SINGLE_QUOTED}")
            words = [word for word in branch.get("enum", ()) if re.fullmatch(_BARE_KEY, word)]
            return either([self._json(branch), *(literal(f"'{word}'") for word in words)])
        elif branch == {"type": "string"}:
            return self._rules.terminal(_WITH_LINES if self._lenient else _DOUBLE_QUOTED)
        return self._json(branch)

    def _array(self, branch: Schema) -> str | None:
        items, least, most = branch.get("items", ANY), 0, None
        if self._parameters.exact:
            least, most = int(branch.get("minItems", 0)), branch.get("maxItems")
            simple = constraints(branch) <= {"type", "items", "minItems", "maxItems"}
            if not (simple and isinstance(items, dict)) or (
                most is not None and most < max(least, 2)
            ):
                return None
        elif "prefixItems" in branch:
            items = ANY
        item = self._value(items)
        count = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        listed = f"{item} ({self._separator(self._literals.comma)} {item}){count}"
        return self._within("[]", f"({listed}){'' if least else '?'}")

    def _json(self, branch: Schema) -> str:
        schema = self._parameters.standalone(branch)
        key = json.dumps([schema, self._parameters.exact])
        self._rules.spend(len(key))
        if key not in self._rules.schemas:
            try:
                expression = json_rule(schema, self._what)
            except GrammarError:
                if self._parameters.exact:
                    raise
                expression = json_rule({"type": branch["type"]})
            self._rules.schemas[key] = self._rules.rule(expression)
        return self._rules.schemas[key]

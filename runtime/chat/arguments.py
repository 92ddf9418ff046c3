"""Reads a call's arguments in the model's syntax, and gives them as JSON text as they come."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from quantkit.runtime.chat.format import Literals, Tags
from quantkit.runtime.chat.lark import accepts
from quantkit.runtime.chat.markers import Alphabet, split
from quantkit.runtime.chat.scanner import Reading, Scanner, Sink
from quantkit.runtime.chat.schemas import Parameters, Schema, type_of
from quantkit.runtime.grammar.limits import GrammarError
from quantkit.runtime.grammar.schema import json_rule

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_WORDS = {word: word for word in ("true", "false", "null")}
_WORDS |= {"True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_SCALAR = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile("[^:=,{}()\\[\\]\ud800-\udfff]*")
_WITHIN = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}
_ESCAPES = {letter: f"\\{letter}" for letter in '"\\/bfnrtu'} | {"'": "'", "x": "\\u00"}


class ArgumentReader:
    """Each method returns whether what it read was whole, and stops where it was not."""

    def __init__(self, scanner: Scanner, alphabet: Alphabet, emit: Sink) -> None:
        self._scan, self._alphabet, self._emit = scanner, alphabet, emit

    def _emit_escaped(self, text: str) -> None:
        self._emit(json.dumps(self._alphabet.spell(text), ensure_ascii=False)[1:-1])

    def literal(self, syntax: Literals) -> Reading[bool]:
        """One value. JSON is understood in any syntax, as a grammar may fall back on it."""
        scan, emit = self._scan, self._emit
        closers: list[str] = []
        expects, comma = "value", ""
        while closers or expects != "comma":
            yield from scan.skip_space()
            letter = yield from scan.peek()
            if closers and letter == closers[-1] and expects != "member":
                scan.take(1)
                emit("]" if closers.pop() == "]" else "}")
                expects, comma = "comma", ""
                continue
            if expects == "comma":
                if not (yield from scan.skip(",")):
                    return False
                expects, comma = "value" if closers[-1] == "]" else "key", ", "
                continue
            emit(comma)
            comma = ""
            if expects == "key":
                if not (yield from self._key(syntax)):
                    return False
                expects = "member"
            elif letter in _CLOSERS and (letter != "(" or not closers):
                closers.append(_CLOSERS[scan.take(1)])
                emit("[" if letter == "[" else "{")
                expects = "value" if letter == "[" else "key"
            elif (yield from self._scalar(syntax)):
                expects = "comma"
            else:
                return False
        return True

    def _key(self, syntax: Literals) -> Reading[bool]:
        scan = self._scan
        if (whole := (yield from self._string(syntax))) is None:
            letters: list[str] = []
            yield from scan.run(_BARE_KEY, letters.append)
            if whole := bool(key := "".join(letters).strip()):
                self._emit(json.dumps(key, ensure_ascii=False))
        yield from scan.skip_space()
        if not whole or (yield from scan.peek()) not in (":", "="):
            return False
        scan.take(1)
        self._emit(": ")
        return True

    def _scalar(self, syntax: Literals) -> Reading[bool]:
        if (whole := (yield from self._string(syntax))) is not None:
            return whole
        letters: list[str] = []
        yield from self._scan.run(_SCALAR, letters.append)
        word = "".join(letters)
        self._emit(_WORDS.get(word, word))
        return word in _WORDS or bool(_NUMBER.fullmatch(word))

    def _string(self, syntax: Literals) -> Reading[bool | None]:
        """None if no string begins here."""
        scan, emit = self._scan, self._emit
        if syntax.quote and (yield from scan.skip(syntax.quote)):
            emit('"')
            yield from scan.until([syntax.quote], self._emit_escaped)
            quote = syntax.quote
        elif (quote := (yield from scan.peek())) in _WITHIN:
            scan.take(1)
            emit('"')
            while True:
                yield from scan.run(_WITHIN[quote], self._emit_escaped)
                if (yield from scan.skip("\\")):
                    yield from self._escape()
                elif syntax.style == "python" and (yield from self._is_inner(quote)):
                    self._emit_escaped(scan.take(1))
                else:
                    break
        else:
            return None
        if whole := (yield from scan.skip(quote)):
            emit('"')
        return whole

    def _is_inner(self, quote: str) -> Reading[bool]:
        """Templates in Python's style do not escape quotes, so their models may not."""
        seen = yield from self._scan.peek(2)
        return (
            seen[:1] == quote
            and (seen[1:].isalnum() or seen[1:] == " ")
            and not (yield from self._sees_any([",", ":", "=", *_CLOSERS.values()], 1))
        )

    def _escape(self) -> Reading[None]:
        scan = self._scan
        letter = yield from scan.peek()
        if letter in _ESCAPES:
            self._emit(_ESCAPES[scan.take(1)])
        elif letter == "U" and re.fullmatch(
            "U00(0[1-9a-f]|10)[0-9a-f]{4}", (yield from scan.peek(9))
        ):
            self._emit_escaped(chr(int(scan.take(9)[1:], 16)))
        else:
            self._emit_escaped("\\")

    def tagged(self, tags: Tags, parameters: Parameters, endings: Sequence[str]) -> Reading[bool]:
        """`endings` are the markers that can follow the arguments."""
        scan, emit = self._scan, self._emit
        members, comma = parameters.top(), ""
        emit("{")
        while (yield from scan.match(tags.next_key if comma else tags.first_key)):
            letters: list[str] = []
            openings = (tags.before_string, tags.before_other)
            opening = yield from scan.until([each.strip() for each in openings], letters.append)
            key = self._alphabet.spell("".join(letters))
            key = key if members and key in members.properties else key.strip()
            emit(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            if opening is None:
                return False
            comma, said_string = ", ", opening == tags.before_string.strip()
            scan.take(len(opening))
            yield from scan.skip(openings[not said_string].partition(opening)[2])
            schema = members.properties.get(key, members.others) if members else True
            strings, others = parameters.raw_strings(schema, split(tags.after_value)[1])
            if tags.before_string != tags.before_other:
                strings, others = ([{}], []) if said_string else ([], others)
            if not (yield from self._tagged_value(tags, parameters, strings, others, endings)):
                return False
        if scan.cut_short and not (yield from self._sees_any(endings, 0, whole=True)):
            yield from scan.until([], len)  # the start of a tag is no text
            return False
        emit("}")
        return True

    def _tagged_value(
        self,
        tags: Tags,
        parameters: Parameters,
        strings: list[Schema],
        others: list[Schema],
        endings: Sequence[str],
    ) -> Reading[bool]:
        scan = self._scan
        if strings and not others:
            self._emit('"')
            if whole := (yield from self._raw(tags, endings, self._emit_escaped)):
                self._emit('"')
            return whole
        if not strings and (yield from scan.peek()) in ("{", "[", '"'):
            return (yield from self.literal(tags.literals)) and (
                yield from scan.match(tags.after_value)
            )
        letters: list[str] = []
        whole = yield from self._raw(tags, endings, letters.append)
        text = self._alphabet.spell("".join(letters))
        typed = self._as_literal(text, tags.literals)
        listed = any(text in branch.get("enum", ()) for branch in strings)
        if typed is None or listed or (strings and not _fits(typed, others, parameters)):
            typed = json.dumps(text, ensure_ascii=False)
        self._emit(typed)
        return whole

    def _raw(self, tags: Tags, endings: Sequence[str], sink: Sink) -> Reading[bool]:
        """A closing tag is part of the value, unless a key or the end of the call follows it."""
        scan = self._scan
        space, trigger, _ = split(tags.after_value)
        if tags.cdata and (yield from scan.skip("<![CDATA[")):
            yield from scan.until(["]]>"], sink)
            yield from scan.skip("]]>")
        while found := (yield from scan.until([space + trigger, trigger], sink)):
            end = yield from scan.look(tags.after_value)
            if end is not None and (yield from self._sees_any([tags.next_key, *endings], end)):
                scan.take(end)
                return True
            sink(scan.take(len(found)))
        return False

    def _sees_any(self, markers: Sequence[str], ahead: int, whole: bool = False) -> Reading[bool]:
        for marker in markers:
            end = yield from self._scan.look(marker, ahead)
            if end is not None or (self._scan.cut_short and not whole):
                return True
        return False

    def _as_literal(self, text: str, syntax: Literals) -> str | None:
        """As JSON, if the whole text is one value."""
        scanner, parts = Scanner(), list[str]()
        scanner.feed(text)
        scanner.ended = True
        try:
            next(ArgumentReader(scanner, self._alphabet, parts.append).literal(syntax))
        except StopIteration as done:
            if done.value and not scanner.take(len(text)).strip() and text.lstrip()[0] != "(":
                return "".join(parts)
        return None


def _fits(text: str, branches: list[Schema], parameters: Parameters) -> bool:
    """Whether bare text that could be a string is rather a value of one of these branches."""
    try:
        value: Any = json.loads(text)
    except (ValueError, RecursionError):
        return False
    types = {type_of(value), "number" if type_of(value) == "integer" else None}
    alike = [branch for branch in branches if branch["type"] in types]
    if not (alike and parameters.exact) or any(len(branch) == 1 for branch in alike):
        return bool(alike)
    with suppress(GrammarError):
        return accepts(json_rule(parameters.standalone({"anyOf": alike})), text, whole=True)
    return False

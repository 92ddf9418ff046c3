"""Collects the rules of a grammar in llguidance's Lark, and turns markers into expressions."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from quantkit.runtime.chat.markers import (
    COUNT,
    ID,
    MOST_SPACE,
    Alphabet,
    is_special,
    split,
    with_gaps,
)
from quantkit.runtime.grammar.limits import GrammarError, on_deep_stack, parser_limits
from quantkit.runtime.grammar.rules import literal

ANY_TEXT = "/(?s:.*)/"
SPACE = rf"/\s{{0,{MOST_SPACE}}}/"
EMPTY = '""'


@cache
def _bytes() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def accepts(expression: str, text: str, whole: bool = False) -> bool:
    """Whether what the expression matches can begin with this text, or with `whole` be it."""
    from llguidance import LLMatcher

    def attempt() -> bool:
        matcher = LLMatcher(_bytes(), f"start: {expression}", log_level=0, limits=parser_limits())
        data = [*text.encode()]
        taken = not matcher.is_error() and matcher.try_consume_tokens(data) == len(data)
        return taken and (not whole or matcher.is_accepting())

    return on_deep_stack(attempt)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(option or EMPTY for option in dict.fromkeys(options))})"


class Rules:
    """llguidance's lexer is greedy and never goes back.

    So where two alternatives begin alike, they must be cut into terminals at the same places.
    """

    def __init__(self, alphabet: Alphabet, short_ids: bool, most: int) -> None:
        """`most` limits the characters of the rules, and so the work of writing them."""
        self._alphabet, self._most = alphabet, most
        self.schemas: dict[str, str] = {}  # the rule of each JSON schema, by its text
        ids = "/[A-Za-z0-9]{9}/" if short_ids else "/[A-Za-z0-9_-]{1,40}/"
        self._slots = {ID: ids, COUNT: "/[0-9]{1,4}/"}
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._size = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self.spend(len(body))
        self._lines.append(f"{name}: {body or EMPTY}")

    def spend(self, characters: int) -> None:
        self._size += characters
        if self._size > self._most:
            raise GrammarError(
                f"The grammar of these tools is over {self._most:,} characters, which "
                "is the limit. Send fewer tools, or smaller schemas."
            )

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            name = self._names[body, options] = self.new_name()
            self.define(name + options, body)
        return self._names[body, options]

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            name = self._names[body, "terminal"] = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "terminal"]

    def lazy(self, body: str) -> str:
        """A terminal that ends as soon as it matches, and wins over any that would go on."""
        return self.rule(self.terminal(body), "[lazy]")

    def marker(self, marker: str) -> str:
        parts = filter(None, re.split("([\ud800-\udfff])", marker))
        return " ".join(
            f"<[{self._alphabet.ids[part]}]>"
            if is_special(part)
            else self._slots.get(part) or literal(part)
            for part in parts
        )

    def loosely(self, marker: str) -> str:
        """A marker without special tokens as the parser takes it: with any white space."""
        return " ".join(f"{SPACE} {self.marker(word)}" for word in with_gaps(marker).split())

    def spaced(self, marker: str) -> str:
        """A marker with any white space in its gaps, but some between two words."""
        parts = re.split(r"( )", with_gaps(marker))
        for at in range(1, len(parts), 2):
            joins = re.fullmatch(rf"[\w{ID}-]\w", parts[at - 1][-1:] + parts[at + 1][:1])
            parts[at] = self.terminal(SPACE.replace("{0,", "{1,") if joins else SPACE)
        parts[::2] = map(self.marker, parts[::2])
        return " ".join(parts)

    def through(self, trigger: str) -> str:
        """Any text, and then the trigger."""
        if not is_special(trigger[-1]):
            return self.lazy(f"{ANY_TEXT} {literal(trigger)}")
        text = self.terminal(f"{ANY_TEXT} {self.marker(trigger[:-1])}")
        return f"{text} {self.marker(trigger[-1])}"

    def text_before(self, closing: str, text: str | None = None, lenient: bool = False) -> str:
        """Text that `closing` ends, which must match the terminal `text` if there is one.

        With `lenient`, the white space that begins `closing` may be left out.
        """
        space, trigger, rest = split(closing)
        if text is None:
            return f"{self.through(trigger)} {self.marker(rest)}"
        gap = space and literal(space) + "?" * lenient
        if is_special(trigger[-1]):
            whole = self.terminal(f"{text} {gap} {self.marker(trigger[:-1])}")
            return f"{whole} {self.marker(trigger[-1] + rest)}"
        without = f"({text} & ~({ANY_TEXT} {literal(trigger)} {ANY_TEXT}))"
        return f"{self.terminal(f'{without} {gap} {literal(trigger)}')} {self.marker(rest)}"

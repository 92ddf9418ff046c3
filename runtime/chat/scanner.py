"""Reads text that is still arriving. A method yields when it needs more, and is then resumed.

None decides on what it has not seen, so the result does not depend on where the text was cut.
Lookahead is bounded, which keeps the work linear.
"""

import re
from collections.abc import Callable, Collection, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

from quantkit.runtime.chat.markers import COUNT, ID, MOST_SPACE, NAME, with_gaps

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

LONGEST_NAME = 128
NAME_LETTERS = r"[\w.:/-]"
_SPACE = re.compile(r"\s*")
_RUNS = {
    " ": (re.compile(rf"\s{{0,{MOST_SPACE}}}"), 0),
    ID: (re.compile(r"[\w-]{0,64}"), 1),
    COUNT: (re.compile(r"\d{0,9}"), 1),
}
_NAME = re.compile(rf"{NAME_LETTERS}{{0,{LONGEST_NAME + 1}}}")


@lru_cache(maxsize=1024)
def _steps(marker: str) -> list[str]:
    return [s for s in re.split(f"([ {NAME}{ID}{COUNT}])", with_gaps(f" {marker}").rstrip()) if s]


@lru_cache(maxsize=1024)
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Finds a whole marker, or else the start of one at the end of the text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole, partial = ("|".join(map(re.escape, each)) or "(?!)" for each in (markers, starts))
    return re.compile(rf"({whole})|(?:{partial})\Z")


class Scanner:
    def __init__(self, names: Collection[str] = ()) -> None:
        self.ended = False
        self.name = ""  # the tool that the last marker named
        self.cut_short = False  # the last marker failed only because the text had ended
        self._text, self._at, self._names = "", 0, names
        self._taken: list[str] | None = None  # during an attempt

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def take(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        if self._taken is not None:
            self._taken.append(text)
        return text

    def attempt(self, reading: Reading[object]) -> Reading[bool]:
        """If the reading fails, what it took is put back."""
        self._taken = taken = list[str]()
        if not (succeeded := bool((yield from reading))):
            self._text, self._at = "".join(taken) + self._text[self._at :], 0
        self._taken = None
        return succeeded

    def peek(self, length: int = 1) -> Reading[str]:
        """Fewer characters only at the end."""
        while len(self._text) - self._at < length and not self.ended:
            yield
        return self._text[self._at : self._at + length]

    def sees(self, text: str, ahead: int = 0) -> Reading[bool]:
        while True:
            seen = self._text[self._at + ahead : self._at + ahead + len(text)]
            if seen == text or not text.startswith(seen) or self.ended:
                self.cut_short = seen != text and text.startswith(seen)
                return seen == text
            yield

    def skip(self, text: str) -> Reading[bool]:
        """Take exactly this text, if it comes next."""
        if found := (yield from self.sees(text)):
            self.take(len(text))
        return found

    def run(self, letters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Take all that a pattern of the form `[...]*` matches."""
        while True:
            found = letters.match(self._text, self._at)
            sink(self.take(len(found[0]) if found else 0))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def skip_space(self) -> Reading[None]:
        yield from self.run(_SPACE, len)

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Take the text before the first of these. Returns that one, or None at the end."""
        finder = _finder(tuple(markers))
        while True:
            found = finder.search(self._text, self._at)
            stop = found.start() if found and (found[1] or not self.ended) else len(self._text)
            sink(self.take(stop - self._at))
            if found and found[1]:
                return found[1]
            if self.ended:
                return None
            yield

    def look(self, marker: str, ahead: int = 0) -> Reading[int | None]:
        """Where the marker ends, if it comes next. Its white space may be any, or none."""
        for step in _steps(marker):
            if step == NAME:
                if not (name := self._known((yield from self._word(_NAME, ahead)))):
                    return None
                self.name, ahead = name, ahead + len(name)
            elif step in _RUNS:
                letters, least = _RUNS[step]
                if (length := len((yield from self._word(letters, ahead)))) < least:
                    return None
                ahead += length
            elif (yield from self.sees(step, ahead)):
                ahead += len(step)
            else:
                return None
        return ahead

    def match(self, marker: str) -> Reading[bool]:
        """Take the marker, without its trailing white space, if it comes next."""
        end = yield from self.look(marker)
        self.take(end or 0)
        return end is not None

    def _word(self, letters: re.Pattern[str], ahead: int) -> Reading[str]:
        while True:
            found = letters.match(self._text, self._at + ahead)
            assert found
            self.cut_short = found.end() == len(self._text)
            if not self.cut_short or self.ended:
                return found[0]
            yield

    def _known(self, word: str) -> str:
        """The longest tool's name that begins the word, and ends where a name can."""
        ends = [len(word), *(at for at in range(len(word) - 1, 0, -1) if word[at] in ".:/")]
        return next((word[:end] for end in ends if word[:end] in self._names), "")

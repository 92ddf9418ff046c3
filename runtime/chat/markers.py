"""Markers: the fixed text around the parts of a reply.

In a marker, and in the text that the parser reads, a special token is one lone surrogate. Decoded
text has none, so a special token is never confused with its spelling.
"""

import re
from collections.abc import Iterable
from itertools import takewhile

from quantkit.models.tokenizer import Tokenizer

NAME, ID, COUNT = "\ud800", "\ud801", "\ud802"  # where a call's own name, id and number go
_FIRST_SPECIAL = 0xD810
SPECIAL = "[\ud810-\udfff]"
MOST_SPACE = 32  # characters in a row that count as the white space of a marker

_TAG = re.compile(rf"{SPECIAL}|<[^<>\s\ud800-\udfff]+>|\[/?[A-Z][A-Z_ ]+\]|◁/?\w+▷")
_PIECE = re.compile(rf"{_TAG.pattern}|\w+|.", re.S)
_JSON_GAP = re.compile(r'(?=\[?\{")|(?<=[{:,])(?=")|(?<=\})|(?<=")(?=[:,])')


def with_gaps(marker: str) -> str:
    """One space wherever a model may write any white space or none, as it may within JSON."""
    return re.sub(r"\s+", " ", _JSON_GAP.sub(" ", marker))


def common_start(one: str, other: str) -> str:
    """It never ends within a tag or a word."""
    pairs = zip(_PIECE.findall(one), _PIECE.findall(other), strict=False)
    return "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def common_end(one: str, other: str) -> str:
    pairs = zip(_PIECE.findall(one)[::-1], _PIECE.findall(other)[::-1], strict=False)
    return "".join([a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1])


def last_tag(text: str) -> str:
    """The tag that ends the text, with the white space after it, or nothing."""
    tags = [tag for tag in _TAG.finditer(text) if tag.end() == len(text.rstrip())]
    return text[tags[0].start() :] if tags else ""


def split(marker: str) -> tuple[str, str, str]:
    """Its leading white space, its trigger, and the rest. The trigger is what announces it."""
    body = marker.lstrip()
    fixed = re.split(f"[{NAME}{ID}{COUNT}]", body)[0]
    tag = _TAG.search(fixed)
    trigger = fixed[: tag.end()] if tag else fixed.rstrip()
    return marker[: len(marker) - len(body)], trigger, body[len(trigger) :]


def is_special(character: str) -> bool:
    return bool(re.fullmatch(SPECIAL, character))


class Alphabet:
    """The special and end tokens that a model's markers use. Only analysis adds to it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        wanted = tokenizer.special_ids | tokenizer.eos_ids
        self._by_name = {name: i for i, name in tokenizer.added.items() if i in wanted and name}
        names = sorted(self._by_name, key=len, reverse=True)
        self._any = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._letters: dict[int, str] = {}  # by token id
        self.ids: dict[str, int] = {}  # by letter
        self.by_spelling: dict[str, str] = {}
        self._spellings: dict[int, str] = {}

    def read(self, text: str) -> str:
        """What a template wrote, with a letter for each special token."""
        return self._any.sub(lambda found: self._letter(self._by_name[found[0]]), text)

    def _letter(self, token: int) -> str:
        if token not in self._letters:
            letter = self._letters[token] = chr(_FIRST_SPECIAL + len(self._letters))
            spelling = self._tokenizer.piece(token).decode(errors="replace")
            self.ids[letter], self.by_spelling[spelling] = token, letter
            self._spellings[ord(letter)] = spelling
        return self._letters[token]

    def spell(self, text: str, skip_special: bool = False) -> str:
        return re.sub(SPECIAL, "", text) if skip_special else text.translate(self._spellings)

    def before_end(self, text: str) -> str | None:
        """The text up to its first end token, if it has one."""
        ends = self._tokenizer.eos_ids
        return next((text[:at] for at, c in enumerate(text) if self.ids.get(c) in ends), None)

    def decode(self, ids: Iterable[int]) -> str:
        piece = self._tokenizer.piece
        return "".join(self._letters.get(i) or piece(i).decode(errors="replace") for i in ids)

    def encode(self, marker: str) -> list[int]:
        ids = []
        for part in filter(None, re.split(f"({SPECIAL})", marker)):
            ids += [self.ids[part]] if part in self.ids else self._encode_text(part)
        return ids

    def _encode_text(self, text: str) -> list[int]:
        """SentencePiece would add a space, so the text is encoded after a line's end."""
        tokenizer = self._tokenizer
        for lead in ("", "\n"):
            ids = tokenizer.encode(lead + text, special=False)
            for start in range(min(len(ids), 3)):
                if b"".join(map(tokenizer.piece, ids[start:])) == text.encode():
                    return ids[start:]
        return tokenizer.encode(text, special=False)

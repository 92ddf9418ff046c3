"""Incremental detokenization, with the check for stop strings."""

import codecs
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from quantkit.models.tokenizer import Tokenizer

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Span(NamedTuple):
    text: str
    special: bool  # it spells a special token


class Detokenizer:
    """Holds back half a character, and whatever may turn out to begin a stop string.

    A `new_turn`, such as a chat reply, does not continue its prompt's last word or line.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), new_turn: bool = False
    ) -> None:
        self.stopped_at: str | None = None  # the stop string that ended the text
        self._tokenizer, self._stops = tokenizer, tuple(sorted(stops))
        self._padded = new_turn and tokenizer.pads_start
        self._decoder = Utf8Decoder("replace")
        self._spans: deque[Span] = deque()
        self._held = ""  # the text of those spans

    @property
    def within_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, token: int) -> list[Span]:
        """The text that this token makes safe to show."""
        piece = self._tokenizer.piece(token)
        if token in self._tokenizer.special_ids:
            return self._add(Span(piece.decode(errors="replace"), True))
        if self._padded:
            piece, self._padded = piece.removeprefix(b" "), False
        return self._add(Span(self._decoder.decode(piece), False))

    def flush(self) -> list[Span]:
        """What is left at the end. A character that was cut short becomes U+FFFD."""
        if self.stopped_at:
            return []
        spans = self._add(Span(self._decoder.decode(b"", final=True), False))
        return spans if self.stopped_at else spans + self._release(len(self._held))

    def _add(self, span: Span) -> list[Span]:
        if not (span.text and self._stops):
            return [span] if span.text else []
        self._spans.append(span)
        seen, stops = len(self._held), self._stops
        text = self._held = self._held + span.text
        if any(text.endswith(stops, 0, end) for end in range(seen + 1, len(text) + 1)):
            at, self.stopped_at = min((text.find(stop), stop) for stop in stops if stop in text)
            return self._release(at)
        # A start that fails is released and never tried again, so the work is linear in the text.
        safe = 0
        while safe < len(text) and not self._begins_a_stop(text[safe:]):
            safe += 1
        return self._release(safe)

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)

    def _release(self, length: int) -> list[Span]:
        """Up to so many characters. A special token goes whole or not at all."""
        spans, released = self._spans, []
        while length and not (spans[0].special and len(spans[0].text) > length):
            text, special = spans.popleft()
            if rest := text[length:]:
                spans.appendleft(Span(rest, special))
            released.append(span := Span(text[:length], special))
            length, self._held = length - len(span.text), self._held[len(span.text) :]
        return released

"""Incremental detokenization, with the check for stop strings."""

import codecs
from collections.abc import Sequence

from quantkit.models.tokenizer import Tokenizer

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back half a character, and whatever may turn out to begin a stop string.

    A `new_turn`, such as a chat reply, does not continue its prompt's last word or line.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), new_turn: bool = False
    ) -> None:
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        self._padded = new_turn and tokenizer.pads_start
        self._decoder = Utf8Decoder("replace")
        self._held = ""

    def push(self, token: int) -> str:
        """The text that this token makes safe to show."""
        if token in self._tokenizer.special_ids:
            return ""
        piece = self._tokenizer.piece(token)
        if self._padded:
            piece, self._padded = piece.removeprefix(b" "), False
        text = self._decoder.decode(piece)
        return self._check_stops(text) if self._stops else text

    def flush(self) -> str:
        """What is left at the end. A character that was cut short becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._check_stops(self._decoder.decode(b"", final=True))
        return text + self._held

    def _check_stops(self, new: str) -> str:
        text = self._held + new
        if hits := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(hits)]
        safe = len(text)
        for stop in self._stops:
            at = text.find(stop[0], 0, safe)
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1, safe)
            if at >= 0:
                safe = at
        self._held = text[safe:]
        return text[:safe]

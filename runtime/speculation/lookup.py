"""Prompt lookup: where the last tokens occurred before, draft what followed them then."""

from weakref import WeakKeyDictionary

from quantkit.runtime.request import Sequence
from quantkit.runtime.sampling.rejection import DraftToken
from quantkit.runtime.speculation.proposer import Drafts, Proposer

_LONGEST = 24  # a longer match promises no more


def longest_match(text: str) -> tuple[int, int]:
    """The end and the length of the last of the longest earlier runs that `text` ends with."""
    end, length, before = 0, 0, len(text) - 1
    while length < _LONGEST and (at := text.rfind(text[-length - 1 :], 0, before)) >= 0:
        before = end = at + length + 1
        length += 1
        while length < min(end, _LONGEST) and text[end - length - 1] == text[-length - 1]:
            length += 1
    return end, length


class _History:
    """A sequence's tokens as the characters of a string, which Python searches at C's speed."""

    def __init__(self) -> None:
        self.text = ""
        self.source = 0  # the position of the token to draft first
        self.matched = 0

    def search(self, tokens: list[int]) -> None:
        new = tokens[len(self.text) :]
        self.text = text = self.text + "".join(map(chr, new))
        onward = self.source + len(new) if self.matched else 0
        self.source, self.matched = longest_match(text)
        # After one token is replaced, as in an edit, the copying most likely goes on where it was.
        if self.matched <= 2 and onward >= 4:
            pairs = zip(text[onward - 4 : onward], text[-4:], strict=True)
            if sum(a == b for a, b in pairs) >= 3:
                self.source, self.matched = onward, 2


class Lookup(Proposer):
    name = "prompt lookup"

    def __init__(self, shortest: int = 1) -> None:
        """`shortest` is the least match that it drafts from."""
        self._shortest = shortest
        self._histories: WeakKeyDictionary[Sequence, _History] = WeakKeyDictionary()

    def propose(
        self, sequences: list[Sequence], drafts: Drafts, depth: int
    ) -> list[DraftToken | None]:
        return [self._next(sequence, depth) for sequence in sequences]

    def _next(self, sequence: Sequence, depth: int) -> DraftToken | None:
        history, tokens = self._histories.setdefault(sequence, _History()), sequence.tokens
        if not depth:
            history.search(tokens)
        if history.matched < self._shortest:
            return None
        # A run that reaches the end of the text repeats.
        token = tokens[history.source + depth % (len(tokens) - history.source)]
        matched = history.matched + depth
        return DraftToken(token, matched / (matched + 2))

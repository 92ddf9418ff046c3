"""Prompt lookup: where the last tokens occurred before, draft what followed them then.

That may be in the sequence itself, or in the answer to an earlier request.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from quantkit.runtime.request import Sequence
from quantkit.runtime.sampling.rejection import DraftToken
from quantkit.runtime.speculation.policy import MAX_DRAFT
from quantkit.runtime.speculation.proposer import Drafts, Proposer

_LONGEST = 24  # a longer match promises no more
_KEY = 4  # tokens by which a place in an earlier answer is found
_REMEMBERED = 32_768  # tokens of earlier answers, at least. Up to twice as many take about 12 MB


def longest_match(text: str) -> tuple[int, int]:
    """The end and the length of the last of the longest earlier runs that `text` ends with."""
    end, length, before = 0, 0, len(text) - 1
    while length < _LONGEST and (at := text.rfind(text[-length - 1 :], 0, before)) >= 0:
        before = end = at + length + 1
        length += 1
        while length < min(end, _LONGEST) and text[end - length - 1] == text[-length - 1]:
            length += 1
    return end, length


class _Place(NamedTuple):
    answer: str
    at: int  # of the token that comes next


class _Answers:
    """A request sees only those with its own salt, since speed would tell it of a match."""

    def __init__(self) -> None:
        self._recent: dict[tuple[bytes, str], _Place] = {}
        self._older, self._tokens = self._recent.copy(), 0

    def add(self, salt: bytes, tokens: list[int]) -> None:
        if self._tokens >= _REMEMBERED:
            self._recent, self._older, self._tokens = {}, self._recent, 0
        answer = "".join(map(chr, tokens[:_REMEMBERED]))
        for at in range(_KEY, len(answer)):
            self._recent[salt, answer[at - _KEY : at]] = _Place(answer, at)
        self._tokens += len(answer)

    def follow(self, salt: bytes, text: str) -> tuple[str, int]:
        """What came after the end of `text` last time, and how much of it matched."""
        key = salt, text[-_KEY:]
        answer, at = self._recent.get(key) or self._older.get(key) or _Place("", 0)
        length, most = 0, min(at, len(text), _LONGEST)
        while length < most and answer[at - length - 1] == text[-length - 1]:
            length += 1
        return answer[at : at + MAX_DRAFT], length


class _History:
    """A sequence's tokens as the characters of a string, which Python searches at C's speed."""

    def __init__(self) -> None:
        self.text = ""
        self.source = 0  # the position of the token to draft first
        self.matched = 0
        self.earlier = "", 0  # as `_Answers.follow` gives it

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

    def __init__(self, shortest: int = 1, timed: bool = True) -> None:
        """`shortest` is the least match that it drafts from."""
        self._shortest, self.timed, self._answers = shortest, timed, _Answers()
        self._histories: WeakKeyDictionary[Sequence, _History] = WeakKeyDictionary()

    def propose(
        self, sequences: list[Sequence], drafts: Drafts, depth: int
    ) -> list[DraftToken | None]:
        return [self._next(sequence, depth) for sequence in sequences]

    def finished(self, sequence: Sequence) -> None:
        answer = sequence.tokens[len(sequence.tokens) - sequence.generated :]
        self._answers.add(sequence.salt, answer)

    def forget(self) -> None:
        self._answers = _Answers()

    def _next(self, sequence: Sequence, depth: int) -> DraftToken | None:
        history, tokens = self._histories.setdefault(sequence, _History()), sequence.tokens
        if not depth:
            history.search(tokens)
            history.earlier = self._answers.follow(sequence.salt, history.text)
        onward, matched = history.earlier
        if matched > history.matched and depth < len(onward):
            token = ord(onward[depth])
        elif matched <= history.matched >= self._shortest:
            # A run that reaches the end of the text repeats.
            token = tokens[history.source + depth % (len(tokens) - history.source)]
        else:
            return None
        matched = max(matched, history.matched) + depth
        return DraftToken(token, matched / (matched + 2))

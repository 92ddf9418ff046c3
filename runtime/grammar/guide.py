"""The tokens that one sequence may take next."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from quantkit.runtime.grammar.rules import GrammarError, reason
from quantkit.runtime.sampling.filters import Ids

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Guide:
    """Follows an answer through its grammar, if it has one, and through any tokens imposed on it.

    It depends only on the answer's tokens, so preemption does not touch it. `ends` are the model's
    end tokens. With `endless`, they are allowed only where nothing else is.
    """

    def __init__(self, matcher: "LLMatcher | None", ends: list[int], endless: bool) -> None:
        self._matcher = matcher and matcher.deep_copy()
        self.has_grammar, self._ends, self._endless = bool(matcher), ends, endless
        self._imposed: list[int] = []
        self._ahead: list[int] = []  # draft tokens that the matcher has taken, to be rolled back
        self._allowed: dict[tuple[int, ...], Ids | None] = {}  # by the draft that comes before

    def allowed(self, draft: Sequence[int] = ()) -> Ids | None:
        """Ascending, for the position after `draft`. None for any, or if `draft` is not allowed."""
        if len(draft) < len(self._imposed):
            return np.array([self._imposed[len(draft)]])
        if (key := tuple(draft)) not in self._allowed:
            self._allowed[key] = self._compute(draft)
        return self._allowed[key]

    def permits(self, draft: Sequence[int]) -> bool:
        """Whether the answer may take these tokens, and then go on."""
        agrees = all(one == other for one, other in zip(draft, self._imposed, strict=False))
        return agrees and self._move_to(draft)

    def forced(self, most: int) -> list[int]:
        """The next tokens, as far as the model has no choice in them."""
        tokens = self._imposed[:most]
        if self._matcher and not tokens and self._move_to(()):
            tokens = self._matcher.compute_ff_tokens()[:most]
        return tokens

    def impose(self, tokens: Sequence[int]) -> bool:
        """Make these the next tokens. False if others are waiting, or the grammar forbids them."""
        if self._imposed or not self._move_to(tokens):
            return False
        self._imposed = [*tokens]
        return True

    def advance(self, token: int) -> None:
        """The answer takes an allowed token."""
        del self._imposed[:1]
        self._allowed.clear()
        if not (matcher := self._matcher):
            return
        if self._ahead[:1] == [token]:
            del self._ahead[0]
        else:
            self._move_to(())
            matcher.consume_token(token)
        if matcher.is_error():
            raise GrammarError(
                f"The grammar could not be followed to the end of this answer: "
                f"{reason(matcher.get_error())}. Make it simpler."
            )

    def _move_to(self, draft: Sequence[int]) -> bool:
        """Put the matcher after `draft`, or return False with it as far as it can go."""
        if not (matcher := self._matcher):
            return True
        ahead = self._ahead
        pairs = enumerate(zip(ahead, draft, strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(ahead), len(draft)))
        if shared < len(ahead):
            matcher.rollback(len(ahead) - shared)
            del ahead[shared:]
        for token in draft[shared:]:
            if token in self._ends or not matcher.try_consume_tokens([token]):
                return False
            ahead.append(token)
        return True

    def _compute(self, draft: Sequence[int]) -> Ids | None:
        if not (self._matcher and self._move_to(draft)):
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, bitorder="little").view(np.bool_)
        if self._endless and np.count_nonzero(mask) > np.count_nonzero(mask[self._ends]):
            mask[self._ends] = False
        return np.flatnonzero(mask)

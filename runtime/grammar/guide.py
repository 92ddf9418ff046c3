"""The tokens that one sequence may take next."""

from collections.abc import Sequence

import numpy as np

from quantkit.runtime.grammar.compiler import Grammar
from quantkit.runtime.grammar.limits import MAX_FORCED_BYTES, GrammarError, reason
from quantkit.runtime.sampling.filters import Ids

_Draft = tuple[int, ...]


class Guide:
    """Follows an answer through its grammar, if it has one, and through any tokens imposed on it.

    It depends only on the answer's tokens, so neither preemption nor drafts change what it allows.
    `ends` are the model's end tokens. With `endless`, they are allowed only where nothing else is.
    """

    def __init__(self, grammar: Grammar | None, ends: list[int], endless: bool) -> None:
        self._matcher = grammar.matcher.deep_copy() if grammar else None
        self._forces = bool(grammar and grammar.forces)
        self.has_grammar, self._ends, self._endless = bool(grammar), ends, endless
        self._ahead: list[int] = []  # draft tokens that the matcher has taken, to be rolled back
        self.imposed = 0  # how many of the next forced tokens `impose` gave
        self._fault = ""
        # Both are for this position, by the draft that would come first.
        self._forced: dict[_Draft, list[int]] = {}
        self._allowed: dict[_Draft, Ids | None] = {}

    def allowed(self, draft: Sequence[int] = ()) -> Ids | None:
        """Ascending, for the position after `draft`. None for any, or if `draft` is not allowed."""
        if forced := self._forced_after(key := tuple(draft)):
            return np.array(forced[:1])
        if key not in self._allowed:
            self._allowed[key] = self._compute(key)
        return self._allowed[key]

    def permits(self, draft: Sequence[int]) -> bool:
        """Whether the answer may take the last of these tokens after the others, and go on."""
        forced = self._forced_after(tuple(draft[:-1]))
        return forced[0] == draft[-1] if forced else self._move_to(draft)

    def forced(self, most: int) -> list[int]:
        """The next tokens, as far as the model has no choice in them."""
        return self._forced_after(())[:most]

    def impose(self, tokens: Sequence[int]) -> bool:
        """Make these the next tokens. False if others are waiting, or the grammar forbids them."""
        if self.imposed or not self._move_to(tokens):
            return False
        self.imposed, self._forced, self._allowed = len(tokens), {(): [*tokens]}, {}
        return True

    def advance(self, token: int) -> None:
        """The answer takes an allowed token."""
        rest = self._forced_after(())[1:]
        self.imposed = max(self.imposed - 1, 0)
        self._forced, self._allowed = {(): rest} if rest else {}, {}
        if not (matcher := self._matcher):
            return
        if self._ahead[:1] == [token]:
            del self._ahead[0]
        else:
            self._move_to(())
            matcher.consume_token(token)
        if self._fault or matcher.is_error():
            fault = self._fault or reason(matcher.get_error())
            raise GrammarError(
                f"The grammar could not be followed to the end of this answer: {fault}. "
                "Make it simpler."
            )

    def _forced_after(self, draft: _Draft) -> list[int]:
        """Forced text is tokenized once, where it begins, and its tokens then need no masks."""
        if draft not in self._forced:
            tokens = self._forced_after(draft[:-1])[1:] if draft else []
            may_force = self._forces and not (tokens or self._fault)
            if may_force and self._matcher and self._move_to(draft):
                if (size := len(self._matcher.compute_ff_bytes())) > MAX_FORCED_BYTES:
                    self._fault = f"it forces over {MAX_FORCED_BYTES:,} bytes in a row"
                elif size:
                    tokens = self._matcher.compute_ff_tokens()
            self._forced[draft] = tokens
        return self._forced[draft]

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

    def _compute(self, draft: _Draft) -> Ids | None:
        if self._fault or not (self._matcher and self._move_to(draft)):
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, bitorder="little").view(np.bool_)
        if self._endless and np.count_nonzero(mask) > np.count_nonzero(mask[self._ends]):
            mask[self._ends] = False
        return np.flatnonzero(mask)

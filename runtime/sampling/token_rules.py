"""What a generation config says of single tokens: those that may not come next, and biases."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

Tokens = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class TokenRules:
    """They mean what they do in transformers' logits processors. A ban is a bias of -inf."""

    # By the tokens that must come just before, what is added to the logits of the next.
    biases: Mapping[Tokens, Mapping[int, float]] = field(default_factory=dict)
    not_first: Collection[int] = ()
    end_ids: Collection[int] = ()  # which are banned until both of these lengths are reached
    min_new_tokens: int = 0
    min_length: int = 0  # with the prompt
    no_repeat_ngram_size: int = 0

    def __bool__(self) -> bool:
        lengths = self.min_new_tokens, self.min_length, self.no_repeat_ngram_size
        return bool(self.biases or self.not_first or any(lengths))


class RuleFollower:
    """For one sequence. `tokens` is its own list, which holds the prompt now and then grows."""

    def __init__(self, rules: TokenRules, tokens: list[int]) -> None:
        self._rules, self._tokens, self._prompt_length = rules, tokens, len(tokens)
        self._reaches = {len(before) for before in rules.biases}
        self._followers: dict[Tokens, set[int]] = {}  # the n-grams so far, by all but their last
        self._indexed = 0

    def biases(self, draft: Sequence[int]) -> dict[int, float]:
        """For the token that follows the `draft`, which leaves no trace."""
        rules, length = self._rules, len(self._tokens) + len(draft)
        biases: dict[int, float] = {}
        for reach in (each for each in self._reaches if each <= length):
            for token, bias in rules.biases.get(self._last(reach, draft), {}).items():
                biases[token] = biases.get(token, 0.0) + bias
        banned = self._repeats(draft) if rules.no_repeat_ngram_size else set()
        if length == self._prompt_length:
            banned.update(rules.not_first)
        if length < max(rules.min_length, self._prompt_length + rules.min_new_tokens):
            banned.update(rules.end_ids)
        return biases | dict.fromkeys(banned, -math.inf)

    def _last(self, count: int, draft: Sequence[int]) -> Tokens:
        return (*self._tokens[-count:], *draft)[-count:] if count else ()

    def _repeats(self, draft: Sequence[int]) -> set[int]:
        """The tokens that would end an n-gram which the sequence already has."""
        tokens, reach = self._tokens, self._rules.no_repeat_ngram_size - 1
        for end in range(max(self._indexed, reach), len(tokens)):
            self._followers.setdefault(tuple(tokens[end - reach : end]), set()).add(tokens[end])
        self._indexed = len(tokens)
        before = self._last(reach, draft)
        drafted = (x for i, x in enumerate(draft) if self._last(reach, draft[:i]) == before)
        return {*self._followers.get(before, ()), *drafted}

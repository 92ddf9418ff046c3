"""Compiles grammars for one model's vocabulary."""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.grammar.limits import (
    GrammarError,
    check_text,
    on_deep_stack,
    parser_limits,
    reason,
)

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A grammar that begins with this lets a model spell fixed text in whichever tokens it likes.
NO_FORCING = '%llguidance {"no_forcing": true}\n'


@dataclass(frozen=True)
class Grammar:
    matcher: "LLMatcher"  # at its start
    forces: bool  # else asking the matcher for forced text would spoil its next mask


class _Vocabulary:
    """A tokenizer as llguidance takes it. Only a grammar that names a special token allows it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: list[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens, self.eos_token_id = tokenizer.pieces(size), ends[0]
        self._special = {token for token in (*tokenizer.special_ids, *ends) if token < size}
        self.special_token_ids = [*self._special]
        self._by_piece = {
            piece: i for i, piece in enumerate(self.tokens) if piece and i not in self._special
        }
        self._longest = max(map(len, self._by_piece))

    def __call__(self, data: bytes) -> list[int]:
        """The tokens that spell exactly this, in the middle of a text."""
        for lead in ("", "\n"):  # SentencePiece adds a space at the start
            ids = self._tokenizer.encode(lead + data.decode(), special=False)
            taken, left = 0, data
            for token in reversed(ids):
                usable = token < len(self.tokens) and token not in self._special
                if not (left and usable and left.endswith(self.tokens[token])):
                    break
                taken, left = taken + 1, left.removesuffix(self.tokens[token])
            if not left:
                return ids[len(ids) - taken :]
        return self._longest_pieces(data)

    def _longest_pieces(self, data: bytes) -> list[int]:
        """For text that the tokenizer would normalise, or read as a special token."""
        ids, at = [], 0
        while at < len(data):
            ends = range(min(at + self._longest, len(data)), at, -1)
            if not (end := next((end for end in ends if data[at:end] in self._by_piece), 0)):
                break
            ids.append(self._by_piece[data[at:end]])
            at = end
        return ids


class GrammarCompiler:
    """Any thread may compile. llguidance releases the GIL meanwhile, so the engine goes on."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._size = tokenizer, vocabulary
        self.ends = sorted(token for token in tokenizer.eos_ids if 0 <= token < vocabulary)
        self._index: LLTokenizer | None = None
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Index the vocabulary. That holds the GIL, so a server does it before it listens."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._index is None and self.ends:
                wrapper = TokenizerWrapper(_Vocabulary(self._tokenizer, self._size, self.ends))
                self._index = LLTokenizer(wrapper, eos_token=self.ends)

    def compile(self, grammar: str) -> Grammar:
        """None is kept for a later request: copies share a lexer, with its lock and its limits."""
        from llguidance import LLMatcher

        check_text(grammar, "The grammar of this request")
        self.prepare()
        if (index := self._index) is None:
            raise GrammarError(
                "This model has no end token, so a constrained answer could not end. Set "
                "eos_token_id in its generation_config.json."
            )

        def build() -> LLMatcher:
            matcher = LLMatcher(index, grammar, log_level=0, limits=parser_limits())
            matcher.compute_bitmask()  # the first is the slowest, and some faults show only here
            return matcher

        if (matcher := on_deep_stack(build)).is_error():
            raise GrammarError(
                f"The grammar cannot be enforced: {reason(matcher.get_error())}. Mend it, or "
                "make it simpler."
            )
        return Grammar(matcher, not grammar.startswith(NO_FORCING))

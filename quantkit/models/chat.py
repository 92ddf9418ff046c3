"""A rendered chat to token ids, with control tokens typed inside a message kept as text."""

import re
import secrets
from collections.abc import Mapping
from itertools import chain
from typing import Any

import tokenizers

from quantkit.errors import QuantkitError
from quantkit.models.long_texts import encode_in_parts, pieces_of

# Put before a template that prints today's date, this makes its tokens the same every day.
FIXED_DATE = (
    "{%- macro strftime_now(form) -%}{{ form | replace('%Y', '2025') | replace('%m', '01')"
    " | replace('%d', '15') | replace('%B', 'January') | replace('%b', 'Jan') }}{%- endmacro %}\n"
)


def encode_text(core: Any, text: str, special: bool) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise QuantkitError(
            f"The text is not valid Unicode at character {error.start}. Give it as UTF-8."
        ) from None
    return core.encode_batch_fast([text], add_special_tokens=special)[0]  # releases the GIL


class ChatEncoder:
    """Tells the control tokens that a template writes from those typed in a message.

    Typed ones get a secret mark before rendering. Afterwards the marks change sides, and a twin
    of the tokenizer, which knows control tokens only with the mark, encodes the whole text.
    """

    def __init__(self, core: Any, template: str) -> None:
        # Digits come unchanged through repr, tojson and filters that change case.
        self._mark = f"9{secrets.randbelow(10**24):024}"
        self._twin_mark = mark = f"\ue000{secrets.token_hex(8)}"
        self._twin = tokenizers.Tokenizer(core.model)  # shares the vocabulary
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(core, stage) is not None:
                setattr(self._twin, stage, getattr(core, stage))
        added = core.get_added_tokens_decoder()
        special = {token.content for token in added.values() if token.special}
        control = special | {
            token.content
            for token in added.values()
            if token.content in template and not token.content.isspace()
        }
        twins = {
            i: tokenizers.AddedToken(
                mark + token.content if token.content in control else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for i, token in added.items()
        }
        self._twin.add_tokens(list(twins.values()))
        self._ids = {self._twin.token_to_id(token.content): i for i, token in twins.items()}
        written = {token for token in control - special if re.search("think|tool", token, re.I)}
        self._control, self._in_reply = self._any_of(control), self._any_of(control - written)
        self._either = re.compile(f"{self._mark}({self._control.pattern})?|{self._control.pattern}")

    @staticmethod
    def _any_of(tokens: set[str]) -> re.Pattern[str]:
        longest_first = sorted(tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def protect(self, value: Any, reply: bool = False) -> Any:
        """A model's own `reply` keeps the think and tool tags that it writes as text."""
        if isinstance(value, str):
            return (self._in_reply if reply else self._control).sub(rf"{self._mark}\g<0>", value)
        if isinstance(value, Mapping):
            return {self.protect(key): self.protect(item, reply) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.protect(item, reply) for item in value]
        return value

    def trust_think_tags(self, reply: str) -> str:
        """For a protected reply that is to be learnt, where they count even if they are special."""
        return re.sub(rf"{self._mark}(?=\W{{1,3}}think)", "", reply, flags=re.IGNORECASE)

    def unmark(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, rendered: str) -> list[int]:
        def flip(match: re.Match[str]) -> str:
            typed = match[0].startswith(self._mark)
            return (match[1] or "") if typed else self._twin_mark + match[0]

        def encode(part: str) -> list[int]:
            ids = encode_text(self._twin, part, special=False).ids
            return [self._ids.setdefault(token, token) for token in ids]  # one object for each id

        parts = encode_in_parts(encode, pieces_of(self._either.sub(flip, rendered)))
        return list(chain.from_iterable(parts))

"""Documents to token ids, with one BOS at the start of every window if the model takes one."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import takewhile

from quantkit.data.columns import Conversation, tools_of
from quantkit.errors import QuantkitError
from quantkit.models.long_texts import encode_in_parts
from quantkit.models.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_warn_once = cache(_log.warning)


def window_prefix(tokenizer: Tokenizer) -> list[int]:
    """The BOS that the tokenizer puts before plain text, or nothing."""
    first = tokenizer.encode("a")[:1]
    return first if first == [tokenizer.bos_id] else []


def common_start(one: Sequence[int], other: Sequence[int]) -> list[int]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def chat_affixes(tokenizer: Tokenizer, text: str = "") -> tuple[list[int], list[int]]:
    """The tokens up to the end of `text` in a user's first turn, and those that open the reply."""
    if not tokenizer.has_chat_template:
        question = tokenizer.encode(f"Question: {text}".rstrip())
        return question, tokenizer.encode("\nAnswer:", special=False)
    # Both are what two turns that end in different words have in common.
    turns = ({"role": "user", "content": f"{text} {word}".lstrip()} for word in ("one", "two"))
    one, other = (tokenizer.encode_chat([turn], fixed_date=True) for turn in turns)
    return common_start(one, other), common_start(one[::-1], other[::-1])[::-1]


def plain_chat(chat: Conversation) -> str:
    """For a model with no chat template."""
    return "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in chat)


def _encode_chat(tokenizer: Tokenizer, chat: Conversation) -> list[int]:
    """Data sets hold the odd chat that a template refuses, which should not end a run."""
    try:
        return tokenizer.encode_chat(
            chat, add_generation_prompt=False, fixed_date=True, tools=tools_of(chat)
        )
    except QuantkitError as error:
        cause = error if tokenizer.has_chat_template else "The model has no chat template."
        _warn_once(f"{cause} Such conversations are read as 'User: ...' and 'Assistant: ...' text.")
    return tokenizer.encode(plain_chat(chat), special=False)


def encode_body(tokenizer: Tokenizer, document: str | Conversation, prefix: list[int]) -> list[int]:
    """Without `prefix`, whether a chat template added it or the text spelt it out."""
    if isinstance(document, str):
        ids = tokenizer.encode(document, special=False)
    else:
        ids = _encode_chat(tokenizer, document)
    return ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids


def encode_pieces(
    tokenizer: Tokenizer, pieces: Iterable[str], prefix: list[int]
) -> Iterator[list[int]]:
    """`encode_body` of the joined pieces, a part at a time."""
    return encode_in_parts(lambda text: encode_body(tokenizer, text, prefix), pieces)

"""Documents to token ids, with one BOS at the start of every window if the model takes one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, takewhile

from quantkit.data.columns import Conversation, Row
from quantkit.data.textfile import warn_once
from quantkit.errors import QuantkitError
from quantkit.models.long_texts import encode_in_parts, pieces_of
from quantkit.models.survival import beyond_content, name_parts
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.chat.prompt import Chat, ChatOptions

_served = lru_cache(1)(Chat)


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


def encode_chat(
    tokenizer: Tokenizer, chat: Conversation, tools: list[Row] | None, prompt: bool = False
) -> list[int]:
    """As it is served. How tools are shown depends on the calls that a server can follow."""
    if tools:
        variables = {"fixed_date": True, "add_generation_prompt": prompt}
        with suppress(QuantkitError):  # no request could have these tools
            options = ChatOptions(tools=tools, chat_template_kwargs=variables)
            return _served(tokenizer).encode(chat, options).ids
    return tokenizer.encode_chat(chat, prompt, fixed_date=True, tools=tools)


def encode_body(
    tokenizer: Tokenizer,
    document: str | Conversation,
    prefix: list[int],
    lost: Counter[str] | None = None,
) -> list[int]:
    """Without `prefix`. The parts of a chat that get no tokens are counted in `lost`."""
    if isinstance(document, str):
        return [*chain.from_iterable(encode_pieces(tokenizer, pieces_of(document), prefix))]
    tools, lost = getattr(document, "tools", None), Counter() if lost is None else lost
    try:
        ids = _without(prefix, encode_chat(tokenizer, document, tools))
        lost.update(name_parts(document, tokenizer.template.left_out(document, tools)))
    except QuantkitError as error:  # data sets hold the odd such chat, which should not end a run
        cause = error if tokenizer.has_chat_template else "The model has no chat template."
        warn_once(f"{cause} Such conversations are read as 'User: ...' and 'Assistant: ...' text.")
        ids = encode_body(tokenizer, plain_chat(document), prefix)
        lost.update(beyond_content(document, tools))
    return ids


def encode_pieces(
    tokenizer: Tokenizer, pieces: Iterable[str], prefix: list[int]
) -> Iterator[list[int]]:
    """`encode_body` of the joined pieces, a part at a time."""
    return encode_in_parts(lambda text: _without(prefix, tokenizer.encode(text, False)), pieces)


def _without(prefix: list[int], ids: list[int]) -> list[int]:
    """A chat template may have added it, or the text spelt it out."""
    return ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids

"""Documents to token ids, with one BOS at the start of every window if the model takes one."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from quantkit.calibration.columns import Conversation

if TYPE_CHECKING:
    from quantkit.models.tokenizer import Tokenizer

_REACH = 256  # characters, beyond which text has no say in where a token ends
# Without this, Llama 3's chat template prints today's date, and gives other tokens every day.
FIXED_DATE: dict[str, Any] = {"date_string": "01 Jan 2025"}


def window_prefix(tokenizer: "Tokenizer") -> list[int]:
    """The BOS that the tokenizer puts before plain text, or nothing."""
    first = tokenizer.encode("a")[:1]
    return first if first == [tokenizer.bos_id] else []


def encode_body(
    tokenizer: "Tokenizer", document: str | Conversation, prefix: list[int]
) -> list[int]:
    """Without `prefix`, whether a chat template added it or the text spelt it out."""
    if isinstance(document, str):
        ids = tokenizer.encode(document, special=False)
    elif tokenizer.has_chat_template:
        ids = tokenizer.encode_chat(document, add_generation_prompt=False, **FIXED_DATE)
    else:
        turns = (f"{turn['role'].capitalize()}: {turn['content']}" for turn in document)
        ids = tokenizer.encode("\n\n".join(turns), special=False)
    return ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids


def encode_pieces(
    tokenizer: "Tokenizer", pieces: Iterable[str], prefix: list[int]
) -> Iterator[list[int]]:
    """`encode_body` of the joined pieces, a part at a time.

    A tokenizer needs hundreds of bytes for each character. So the text is cut where no token
    straddles the cut, and each part is encoded after the end of the one before.
    """
    pending, known = "", 0  # `known` tokens at the start of `pending` have been given already
    held = ""
    for piece in pieces:
        held += piece
        if len(held) < 16 * _REACH:
            continue
        tail = pending[-_REACH:]
        alone = encode_body(tokenizer, tail, prefix)
        if tail and encode_body(tokenizer, tail + held[:_REACH], prefix)[: len(alone)] == alone:
            yield encode_body(tokenizer, pending, prefix)[known:]
            pending, known = tail, len(alone)
        pending, held = pending + held, ""
    yield encode_body(tokenizer, pending + held, prefix)[known:]

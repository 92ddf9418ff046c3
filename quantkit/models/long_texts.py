"""Tokenizing a long text in little memory."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    from quantkit.models.tokenizer import Tokenizer

_REACH = 256  # characters, beyond which text has no say in where a token ends
PIECE = 16_384  # characters


def pieces_of(text: str) -> Iterator[str]:
    return (text[at : at + PIECE] for at in range(0, len(text), PIECE))


def encode_in_parts(
    encode: Callable[[str], list[int]], pieces: Iterable[str]
) -> Iterator[list[int]]:
    """`encode` of the joined pieces, a part at a time.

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
        alone = encode(tail)
        if tail and encode(tail + held[:_REACH])[: len(alone)] == alone:
            yield encode(pending)[known:]
            pending, known = tail, len(alone)
        pending, held = pending + held, ""
    yield encode(pending + held)[known:]


def encode_long(tokenizer: "Tokenizer", text: str, special: bool, most: int) -> list[int]:
    """What `Tokenizer.encode` gives, with no more than `most` characters tokenized at once."""

    def encode(part: str) -> list[int]:
        if len(part) > most:
            raise QuantkitError(
                f"The text has over {most:,} characters in a row that cannot be tokenized in "
                "parts. Send less."
            )
        return tokenizer.encode(part, special=False)

    ids = list(chain.from_iterable(encode_in_parts(encode, pieces_of(text))))
    # The special tokens go around the whole text as they do around its start.
    bare, whole = (tokenizer.encode(text[:PIECE], each) for each in (False, special))
    before = next((n for n in range(len(whole)) if whole[n : n + len(bare)] == bare), 0)
    ids[:0] = whole[:before]
    ids += whole[before + len(bare) :]
    return ids

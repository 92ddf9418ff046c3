"""Cutting data into the windows that are scored."""

import hashlib
import json
import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import IO, Any

from quantkit.data.columns import Conversation
from quantkit.data.documents import Document
from quantkit.data.tokens import common_start, encode_body, encode_pieces, window_prefix
from quantkit.errors import QuantkitError
from quantkit.models.long_texts import pieces_of
from quantkit.models.survival import report_lost
from quantkit.models.tokenizer import Tokenizer

_ID_BYTES = 4
_MOST_IDS = 1 << 19
_ALWAYS_WHOLE = 1 << 22  # bytes of data, up to which all of it is tokenized
_CHARACTERS_PER_TOKEN = 16  # at most, in nearly any text
_QUOTED = 80  # characters of a window
_SHORT_OPENING = 4  # tokens, which windows may share by chance
Span = tuple[int, int, int]  # in the file of ids: its start, the first id scored, its end


class _Excerpt(str):
    """A stretch of text that stands alone, and gives one window."""


_Sequence = Conversation | Iterable[str]


@dataclass(frozen=True)
class Window:
    tokens: list[int]
    scored: int  # how many of the last tokens count; the rest are only context


@dataclass(frozen=True)
class Windows:
    """The ids stay in a file, so memory does not grow with the text."""

    file: IO[bytes]
    prefix: list[int]
    spans: list[Span]
    data_digest: str  # of the documents as read, so the same under any encoding or line ends
    tokenizer_digest: str  # of its vocabulary, and of the ids that it gave
    ids_digest: str  # of the ids alone

    def __len__(self) -> int:
        return len(self.spans)

    def __iter__(self) -> Iterator[Window]:
        for start, first, stop in self.spans:
            self.file.seek(start * _ID_BYTES)
            ids = array("i", self.file.read((stop - start) * _ID_BYTES))
            yield Window(self.prefix + ids.tolist(), stop - first)


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    """Of what the ids mean, so that it outlasts saving the tokenizer's files again."""
    spelt = tokenizer.decode(range(_MOST_IDS))  # ids that it lacks are passed over
    return hashlib.sha256(f"{window_prefix(tokenizer)} {spelt}".encode()).hexdigest()


def window_starts(windows: Windows, tokenizer: Tokenizer) -> list[str]:
    """Text to know each by. It skips an opening that all share, such as a system message."""
    shared: list[int] | None = None
    for window in windows:
        shared = window.tokens if shared is None else common_start(shared, window.tokens)
    skip = len(shared) if shared and len(windows) > 1 and len(shared) > _SHORT_OPENING else 0
    starts = []
    for window in windows:
        first = len(window.tokens) - window.scored
        first = max(skip, len(windows.prefix), first if first > 1 else 0)
        starts.append(tokenizer.decode(window.tokens[first : first + _QUOTED])[:_QUOTED])
    return starts


def _joined(documents: Iterable[Document]) -> Iterator[str]:
    for i, document in enumerate(documents):
        assert not isinstance(document, list)
        yield "\n\n" if i else ""
        yield from pieces_of(document) if isinstance(document, str) else document


def _slide(start: int, stop: int, room: int, stride: int, lead: int) -> Iterator[Span]:
    """Windows that cover a sequence. Each scores what the one before it did not reach."""
    done = start
    for left in range(start, stop, stride):
        first, done = max(done, left + lead), min(left + room, stop)
        if first < done:
            yield left, first, done


def _spread(length: int, room: int, stride: int, lead: int, count: int) -> list[Span]:
    """At most `count` whole windows, evenly spaced through one sequence."""
    reach = length - room + stride  # as if the windows were `stride` long
    count = min(count, reach // stride)
    starts = range(0, count * (reach // count), reach // count)
    return [(left, left + max(lead, room - stride if left else 0), left + room) for left in starts]


def _runs(documents: Iterable[Document]) -> Iterator[_Sequence]:
    """Each conversation, and the pieces of each run of texts."""
    for chats, run in groupby(documents, lambda document: isinstance(document, list)):
        if chats:
            yield from (chat for chat in run if isinstance(chat, list))
        else:
            yield _joined(run)


def _excerpts(sequences: Iterable[_Sequence], size: int, count: int) -> Iterator[_Sequence]:
    """All of them or, if the data is far more than `count` windows need, that many stretches.

    The stretches are evenly spaced, and of about `size` characters. The data waits in a file.
    """
    places, numbers = array("q"), array("q")
    with tempfile.TemporaryFile() as file:
        for number, sequence in enumerate(sequences):
            for part in [sequence] if isinstance(sequence, list) else _stretches(sequence, size):
                places.append(file.tell())
                numbers.append(number)
                pickle.dump(part, file)

        def load(index: int) -> Any:
            file.seek(places[index])
            return pickle.load(file)

        if file.tell() > max(_ALWAYS_WHOLE, 4 * count * size) and count < len(places):
            for part in (load(i * len(places) // count) for i in range(count)):
                yield part if isinstance(part, list) else _Excerpt(part)
            return
        for _, run in groupby(range(len(places)), numbers.__getitem__):
            first = next(parts := map(load, run))
            yield first if isinstance(first, list) else chain([first], parts)


def _stretches(pieces: Iterable[str], size: int) -> Iterator[str]:
    text = ""
    for piece in pieces:
        if len(text := text + piece) >= size:
            yield text
            text = ""
    yield from filter(None, [text])


@contextmanager
def cut_windows(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    stride: int | None = None,
    count: int | None = None,
    whole: bool = True,
) -> Iterator[Windows]:
    """Texts are joined by blank lines, as papers do. Each conversation starts a new window.

    Unless `whole`, large data is tokenized only around the `count` windows, and the digests are
    of those parts.
    """
    stride = seq_len if stride is None else stride
    if seq_len < 2:
        raise QuantkitError(f"A window of {seq_len} tokens predicts none. Raise --seq-len.")
    if not 1 <= stride <= seq_len:
        raise QuantkitError(f"--stride is {stride}. Give one from 1 to --seq-len, {seq_len}.")
    if count is not None and count < 1:
        raise QuantkitError(f"--windows is {count}. Give 1 or more, or leave it out to score all.")
    lost: Counter[str] = Counter()
    prefix, digest = window_prefix(tokenizer), hashlib.sha256()
    room, lead = seq_len - len(prefix), 0 if prefix else 1  # with no BOS, nothing predicts id 0
    stride = min(stride, room)

    def hashed(piece: str) -> str:
        digest.update(piece.encode())
        return piece

    def encoded(sequence: _Sequence) -> Iterable[list[int]]:
        if isinstance(sequence, _Excerpt):
            return [encode_body(tokenizer, hashed(sequence), prefix)[:room]]
        if not isinstance(sequence, list):
            return encode_pieces(tokenizer, map(hashed, sequence), prefix)
        hashed(json.dumps(sequence, sort_keys=True, default=str))
        return [encode_body(tokenizer, sequence, prefix, lost)]

    sequences = _runs(documents)
    if count and not whole:
        sequences = _excerpts(sequences, _CHARACTERS_PER_TOKEN * seq_len, count)
    with tempfile.TemporaryFile() as file:
        bounds = array("q", [0])
        for sequence in map(encoded, sequences):
            file.writelines(array("i", ids) for ids in sequence)
            bounds.append(file.tell() // _ID_BYTES)
        report_lost(lost, "the data")
        if count and len(bounds) == 2 and bounds[1] >= room:
            spans = _spread(bounds[1], room, stride, lead, count)
        else:

            def every() -> Iterator[Span]:
                for start, stop in pairwise(bounds):
                    yield from _slide(start, stop, room, stride, lead)

            total = sum(1 for _ in every())
            kept = (
                {i * total // count for i in range(count)}
                if count and count < total
                else range(total)
            )
            spans = [span for i, span in enumerate(every()) if i in kept]
        if not spans:
            raise QuantkitError("The data has too few tokens to predict any. Give a longer text.")

        def digest_ids(after: str) -> str:
            file.seek(0)
            return hashlib.file_digest(file, lambda: hashlib.sha256(after.encode())).hexdigest()

        with_vocabulary, alone = digest_ids(vocabulary_digest(tokenizer)), digest_ids(str(prefix))
        yield Windows(file, prefix, spans, digest.hexdigest(), with_vocabulary, alone)

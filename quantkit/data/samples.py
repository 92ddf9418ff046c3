"""Choosing calibration samples from the user's data."""

import hashlib
import heapq
import itertools
import json
import logging
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit.data.columns import Conversation
from quantkit.data.documents import Document, data_name, read_documents
from quantkit.data.textfile import TextFile
from quantkit.data.tokens import encode_body, window_prefix
from quantkit.errors import QuantkitError
from quantkit.models.survival import report_lost
from quantkit.models.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 4  # roughly; it only weights the draw
# A Hessian from fewer tokens than it has inputs is singular, and one from a few more is overfitted.
_TOKENS_PER_INPUT = 3
_LEAST_TOKENS = 512  # also for ranges alone
RAN_OUT = "The data ran out, so give more, or no --data."
_RUN_TOKENS = 16  # so many in a row do not come twice by chance


@dataclass(frozen=True)
class Samples:
    rows: list[list[int]]  # of any lengths, never padded
    origin: str  # a phrase for people

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    @property
    def highest_id(self) -> int:
        return max(map(max, self.rows))

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.rows).encode()).hexdigest()


@dataclass(frozen=True)
class Passage:
    """A document or a part of a long one, so that only what is drawn has to be tokenized."""

    content: str | Conversation
    in_row: bool
    first: bool


def cut_passages(documents: Iterable[Document], size: int) -> Iterator[Passage]:
    for document in documents:
        if isinstance(document, list):
            yield Passage(document, in_row=True, first=True)
            continue
        in_row = not isinstance(document, TextFile)
        text, first = "", True
        for piece in [document] if isinstance(document, str) else document:
            text, start = text + piece, 0
            while len(text) - start > 2 * size:
                stop = start + size
                stop = max(text.find(" ", stop, stop + 100), stop)  # between words, if it has any
                yield Passage(text[start:stop], in_row, first)
                start, first = stop, False
            text = text[start:]
        yield Passage(text, in_row, first)


def _draw(
    passages: Iterable[Passage], count: int, row_size: int, rng: random.Random
) -> list[Passage]:
    """Reservoir sampling, weighted by length so that headings seldom get in. Order is kept."""

    def priority(entry: tuple[int, Passage]) -> tuple[bool, float]:
        passage = entry[1]
        text = passage.content
        size = len(text) if isinstance(text, str) else sum(len(turn["content"]) for turn in text)
        weight = min(size, row_size) if passage.in_row else size
        return passage.in_row and not passage.first, rng.expovariate(weight)

    drawn = heapq.nsmallest(count, enumerate(passages), key=priority)
    return [passage for _, passage in sorted(drawn, key=lambda entry: entry[0])]


def draw_samples(
    data: str | Path,
    tokenizer: Tokenizer,
    *,
    samples: int,
    seq_len: int,
    seed: int,
    column: str | None = None,
) -> Samples:
    """At most `samples` rows of at most `seq_len` tokens.

    Every drawn passage gives one window before any gives a second. For a row of a table that is
    its start, and for running text any of them. Then come the short ends of long passages,
    and last of all repeats, such as a long system prompt.
    """
    prefix = window_prefix(tokenizer)
    room = seq_len - len(prefix)
    rng = random.Random(f"samples {seed}")
    row_size = _CHARACTERS_PER_TOKEN * seq_len
    passages = cut_passages(read_documents(data, column), max(1 << 15, 4 * row_size))
    windows: list[tuple[int, float, int, list[int]]] = []  # rank, tie-break, place, tokens
    seen, lost, places = set[int](), Counter[str](), itertools.count()
    for passage in _draw(passages, samples, row_size, rng):
        ids = encode_body(tokenizer, passage.content, prefix, lost)
        best = 0 if passage.in_row else room * rng.randrange(max(1, len(ids) // room))
        for start in range(0, len(ids), room):
            body = ids[start : start + room]
            rank = 0 if start == best and (passage.first or not passage.in_row) else 1
            rank += bool(start) and len(body) < room
            rank += 3 * (hash(tuple(body)) in seen)
            seen.add(hash(tuple(body)))
            windows.append((rank, rng.random(), next(places), prefix + body))
        windows = heapq.nsmallest(samples, windows) if len(windows) > 2 * samples else windows
    report_lost(lost, data)
    chosen = sorted(heapq.nsmallest(samples, windows), key=lambda window: window[2])
    result = Samples([window[3] for window in chosen], data_name(data))
    if not result.rows:
        raise QuantkitError(f"{data} gives no tokens. Give a file with text in it.")
    return result


def report_samples(drawn: Samples, data: str | Path, asked: int, seq_len: int) -> None:
    """Say what --samples and --seq-len got."""
    if repeats := len(drawn.rows) - len(set(map(tuple, drawn.rows))):
        _log.warning(
            f"{repeats:,} of the samples from {data} repeat others. Give more varied data."
        )
    used = f"{len(drawn.rows):,} samples with {drawn.tokens:,} tokens in all"
    if len(drawn.rows) < asked:
        _log.warning(f"{data} has only {used}, where {asked:,} of {seq_len:,} were asked for.")
    elif drawn.tokens < asked * seq_len / 2:
        _log.warning(f"The rows of {data} are short: {used}. Raise --samples to use more of them.")
    else:
        _log.info(f"Took {used} from {data}.")


def wanted_tokens(inputs: int) -> int:
    """The fewest to calibrate on, where the widest Hessian has so many `inputs`."""
    return max(_LEAST_TOKENS, _TOKENS_PER_INPUT * inputs)


def _fresh_share(rows: Iterable[Sequence[int]], enough: int) -> float:
    """The share of the runs of tokens that are not repeats, or 1 once `enough` of them are."""
    seen, runs = set[int](), 0
    for row in rows:
        starts = range(max(1, len(row) - _RUN_TOKENS + 1))
        seen.update(hash(tuple(row[start : start + _RUN_TOKENS])) for start in starts)
        runs += len(starts)
        if len(seen) >= enough:
            return 1
    return len(seen) / runs


def too_few_tokens(tokens: int, wanted: int, fix: str) -> str | None:
    """A warning for the quality report, if one is due."""
    warning = f"Too little calibration data: {tokens:,} tokens, where this model needs {wanted:,}."
    return f"{warning} {fix}" if tokens < wanted else None


def too_little_data(rows: Sequence[Sequence[int]], wanted: int, fix: str) -> str | None:
    """The same of drawn samples. Where most of their tokens are repeats, only the others count."""
    tokens = sum(map(len, rows))
    fresh = round(tokens * _fresh_share(rows, wanted))
    if fresh < min(wanted, tokens / 2):
        repeats = f"The other {tokens - fresh:,} are repeats, so give more varied --data."
        return too_few_tokens(fresh, wanted, repeats)
    return too_few_tokens(tokens, wanted, fix)

"""The rows of JSON, CSV, Parquet and Arrow files, one at a time."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from quantkit.data.columns import is_chat, keep_repeats, names_text
from quantkit.data.textfile import open_text, warn_once
from quantkit.errors import QuantkitError
from quantkit.formats.json_text import Decoder
from quantkit.phrases import name_some

_BLOCK = 1 << 20
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//|```).*\n)*")
_QUOTED = re.compile(r'(?<![^,\t;|\n ])"(?:[^"]|"")*+"')
_NAME = re.compile(r"(?!.{41}|[\d .:/+-]+$)(\S+ +){0,3}\S*(?<![.!?。])")  # no number or sentence
_HEAD_LINES, _TITLE_ROWS = 200, 10


def _json_values(path: Path, file: IO[str]) -> Iterator[Any]:
    """Values one after another, on a line each or not. A long array comes item by item."""
    decode = Decoder(object_pairs_hook=keep_repeats).raw_decode
    buffer, at, line, in_array = "", 0, 1, False
    while True:
        gap = _BETWEEN_VALUES.match(buffer, at)
        at = gap.end() if gap else at
        if in_array and buffer.startswith("]", at):
            at, in_array = at + 1, False
            continue
        try:
            value, at = decode(buffer, at)
        except ValueError as fault:
            broken = isinstance(fault, json.JSONDecodeError)  # or else past a limit
            error: Any = fault if broken else json.JSONDecodeError(str(fault), buffer, at)
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 10
            left = len(buffer) - at
            if cut_short and left > _BLOCK and buffer[at] == "[" and not in_array:
                at, in_array = at + 1, True
            elif cut_short and (more := file.read(max(_BLOCK, left))):
                buffer, at, line = buffer[at:] + more, 0, line + buffer.count("\n", 0, at)
            elif in_array or buffer[at:] not in ("", "```"):
                raise QuantkitError(
                    f"{path}, line {line + error.lineno - 1}: not valid JSON "
                    f"({error.msg.removesuffix(' at')}). Mend that line or the one before it."
                ) from None
            else:
                return
        else:
            yield value


def _rows_in(value: Any, path: Path, column: str | None) -> Iterator[Any]:
    """The rows in a file's value: a list of them, perhaps in a wrapper, or a table by columns."""
    match value:
        case list() if column or not is_chat(value):
            yield from value
        case {"columns": list(names), "data": list(rows)} if {*map(type, rows)} == {list}:
            yield from (keep_repeats([*zip(map(str, names), row, strict=False)]) for row in rows)
        case dict() if {*map(type, value.values())} == {dict}:
            if names_text(value, column, sure=False):  # what pandas writes by default
                index = dict.fromkeys(chain.from_iterable(value.values()))
                yield from ({name: by_row.get(i) for name, by_row in value.items()} for i in index)
            else:
                yield from value.values()
        case dict() if not any(isinstance(v, list) and is_chat(v) for v in value.values()):
            lists = {name: v for name, v in value.items() if isinstance(v, list) and v}
            tables = [name for name in lists if isinstance(lists[name][0], dict | list)]
            others = [name for name in value if name not in tables]
            if len(tables) == 1 and not names_text(others, column, sure=False):
                if others:
                    warn_once(f"Reading {tables[0]!r} of {path}, and not {name_some(others)}.")
                yield from lists[tables[0]]
            elif len(lists) == len(value) and len({*map(len, lists.values())}) == 1:
                cells = zip(*lists.values(), strict=True)
                yield from (dict(zip(lists, row, strict=True)) for row in cells)
            else:
                yield value
        case _:
            yield value


def json_rows(path: Path, column: str | None) -> Iterator[Any]:
    with open_text(path) as file:
        values = _json_values(path, file)
        first = list(islice(values, 2))
        yield from _rows_in(first[0], path, column) if len(first) == 1 else chain(first, values)


def _sniff(lines: list[str]) -> str:
    """The delimiter that the first line has, and that all agree on. Or nothing."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list("\t|;,")  # text is likeliest to have the last
    with suppress(csv.Error):
        return sniffer.sniff("\n".join(lines), "".join({*lines[0]} & {*"\t|;,"})).delimiter
    return ""


def _layout(head: list[str], column: str | None) -> tuple[int | None, str]:
    """The place of the header among the rows, if there is one, and the delimiter."""
    # What is in quotes has no say in the dialect.
    text = _QUOTED.sub(lambda cell: re.sub(r"[^\w.!?]", " ", cell[0][:50]).strip(), "".join(head))
    lines = re.sub("['\"\ufeff]", "", text).split("\n")
    rows = {at: [*map(str.strip, re.split("[\t|;,]", line))] for at, line in enumerate(lines)}
    rows = {at: row for at, row in rows.items() if any(row)}
    layouts = []
    for at, row in islice(rows.items(), _TITLE_ROWS):
        below = [i for i in rows if i > at and rows[i] != row]
        recurs = any(a and a == b for i in below for a, b in zip(row, rows[i], strict=False))
        named = names_text(row, column)
        is_header = not recurs and all(map(_NAME.fullmatch, row[:1] if named else row))
        agreed = _sniff([lines[i] for i in (at, *below[: 2 if is_header else 9])])
        prose = f"{agreed or ','} " in lines[at]  # where a space follows the delimiter
        opens = at == min(rows) and ((is_header and " " not in row[0]) or (agreed and not prose))
        if opens or (is_header and (named or (agreed and not prose))):
            is_title = prose or not agreed or at + 1 not in rows or 2 * row.count("") >= len(row)
            rank = not (column and named), is_title and not named, at
            layouts.append((rank, at if is_header else None, agreed or _sniff([lines[at]])))
    return min(layouts)[1:] if layouts else (None, "")


def csv_rows(path: Path, column: str | None) -> Iterator[Any]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))
    with open_text(path) as file:
        head = list(islice(file, _HEAD_LINES))
        start, delimiter = _layout(head, column)
        spaced = start is not None and f"{delimiter} " in head[start] and bool(delimiter)
        lines, delimiter = chain(head, file), delimiter or "\0"  # then each line is a cell
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        line = 1
        try:
            *titles, header = [[]] if start is None else islice(reader, start + 1)
            if header and (any(map(any, titles)) or not names_text(header, column)):
                warn_once(
                    f"{path}: {delimiter.join(header)!r:.60} is taken for the header, so the data "
                    f"starts after line {reader.line_num}. If not, add a header and give --column."
                )
            line = reader.line_num + 1
            for row in reader:
                if header and any(map(str.strip, row[len(header) :])):
                    raise csv.Error(f"it has {len(row)} cells for {len(header)} columns")
                if any(map(str.strip, row)) and row != header:  # joined files repeat their header
                    names = (
                        n.strip() or f"column {i}"
                        for i, n in enumerate(header or [""] * len(row), 1)
                    )
                    yield keep_repeats([*zip(names, row, strict=False)])
                line = reader.line_num + 1
        except csv.Error as error:
            raise QuantkitError(
                f"{path}, line {line}: not valid CSV ({error}). Put double quotes around a cell "
                "that holds a separator, a quote or a line break, and double the quotes in it."
            ) from None


def arrow_rows(path: Path, column: str | None) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1" or path.suffix.lower() != ".arrow"
            file.seek(0)
            if is_parquet:
                batches = parquet.ParquetFile(file).iter_batches(256)
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                yield from batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise QuantkitError(f"Cannot read {path}: {error} Check or restore the file.") from None


Reader = Callable[[Path, str | None], Iterator[Any]]
READERS: dict[str, Reader] = {
    ".json": json_rows,
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".csv": csv_rows,
    ".tsv": csv_rows,
    ".parquet": arrow_rows,
    ".arrow": arrow_rows,
}

"""The rows of JSON, CSV, Parquet and Arrow files, one at a time."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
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
_QUOTED = re.compile(r'(?<![^,\t;|\n ])"(?:[^"]|"")*+("|\Z)')  # the head may end in one
_DELIMITERS = "\t|;,"  # text is likeliest to have the last
_SENTENCE = re.compile(r"[.!?。]$|(\s\S+){3}|.{41}")
_NO_NAME = re.compile(rf"^[\d .:/+-]+$|{_SENTENCE.pattern}")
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


def _rows_in(value: Any, path: Path, column: str | None) -> Iterable[Any]:
    """The rows in a file's value: a list of them, perhaps in a wrapper, or a table by columns."""
    match value:
        case list() if column or not is_chat(value):
            return value
        case {"columns": list(names), "data": list(rows)} if {*map(type, rows)} == {list}:
            return (keep_repeats([*zip(map(str, names), row, strict=False)]) for row in rows)
        case dict() if {*map(type, value.values())} == {dict}:
            index = dict.fromkeys(chain.from_iterable(value.values()))  # as pandas writes it
            by_index = ({name: cells.get(i) for name, cells in value.items()} for i in index)
            return by_index if names_text(value, column, sure=False) else value.values()
        case dict() if not any(isinstance(v, list) and is_chat(v) for v in value.values()):
            lists = {name: v for name, v in value.items() if isinstance(v, list) and v}
            tables = [name for name in lists if isinstance(lists[name][0], dict | list)]
            others = [name for name in value if name not in tables]
            if len(tables) == 1 and not names_text(others, column, sure=False):
                if others:
                    warn_once(f"Reading {tables[0]!r} of {path}, and not {name_some(others)}.")
                return lists[tables[0]]
            if len(lists) == len(value) and len({*map(len, lists.values())}) == 1:
                cells = zip(*lists.values(), strict=True)
                return (dict(zip(lists, row, strict=True)) for row in cells)
    return [value]


def json_rows(path: Path, column: str | None) -> Iterator[Any]:
    with open_text(path) as file:
        values = _json_values(path, file)
        first = list(islice(values, 2))
        yield from _rows_in(first[0], path, column) if len(first) == 1 else chain(first, values)


def _sniff(lines: list[str]) -> str:
    """The delimiter that all these lines agree on. With none, NUL makes each line one cell."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    with suppress(csv.Error):
        return sniffer.sniff("\n".join(lines), _DELIMITERS).delimiter
    return "\0"


def _heads_sentences(lines: list[str]) -> bool:
    """Whether a usual name in the first line has sentences under it, as no label would have."""
    delimiter = _sniff(lines[:1])
    columns = zip(*(line.split(delimiter) for line in lines), strict=False)
    under = (cells for name, *cells in columns if names_text([name], None, sure=False))
    return f"{delimiter} " not in lines[0] and any(map(_SENTENCE.search, chain(*under)))


def _layout(head: str, column: str | None) -> tuple[int, str, bool]:
    """The row where the table starts, its delimiter, and whether that row is a header."""
    # What is in quotes has no say in the dialect.
    head = _QUOTED.sub(lambda cell: re.sub(r"[^\w.!?-]", " ", cell[0][:200]).strip(), head)
    lines = re.sub("['\"\ufeff]", "", head).split("\n")
    rows = [re.split(rf" *[{_DELIMITERS}] *", line.strip(" ")) for line in lines]

    def is_header(row: list[str], names: list[str]) -> bool:
        others = (other for other in rows if other != row)
        recurs = any(a and a == b for other in others for a, b in zip(row, other, strict=False))
        return not recurs and not any(map(_NO_NAME.search, names))

    top = [(at, row) for at, row in enumerate(rows) if any(row)][:_TITLE_ROWS]
    for at, row in top:  # a row that names the text
        is_sure = column or (at == top[0][0] and _heads_sentences([lines[i] for i, _ in top]))
        if names_text(row, column, sure=len(row) > 1) and (is_sure or is_header(row, row)):
            return at, _sniff([lines[at]]), True
    for at, row in top[:-1]:  # or else the first that is divided as the next are, and is no prose
        has_names = is_header(row, row[:1] if names_text(row, column) else row)
        delimiter = _sniff([*filter(None, lines[at:])][: 2 if has_names else 10])
        is_prose = f"{delimiter} " in lines[at] and (" " in row[0] or not is_header(row, row))
        if delimiter != "\0" and any(row[1:]) and not is_prose:
            return at, delimiter, has_names
    return 0, "\0", lines[0].isidentifier()


def csv_rows(path: Path, column: str | None) -> Iterator[Any]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))
    with open_text(path) as file:
        head = list(islice(file, _HEAD_LINES))
        start, delimiter, has_header = _layout("".join(head), column)
        spaced = has_header and f"{delimiter} " in head[start]
        lines = chain(head, file)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        line = 1
        try:
            first = next(filter(None, islice(reader, start, None)), [])
            line = reader.line_num + 1
            names = [(has_header and n.strip()) or f"column {i}" for i, n in enumerate(first, 1)]
            if first and not column and (start or not names_text(names, None)):
                top, role = delimiter.join(first), "the header" if has_header else "data"
                warn_once(f"{path}: {top!r:.60} is taken for {role}. If it is not, give --column.")
            for row in reader if has_header else chain([first], reader):
                if any(map(str.strip, row[len(names) :])):
                    raise csv.Error(f"it has {len(row)} cells for {len(names)} columns")
                is_repeat = has_header and row == first  # joined files repeat their header
                if any(map(str.strip, row)) and not is_repeat:
                    yield keep_repeats([*zip(names, row, strict=False)])
                line = reader.line_num + 1
        except csv.Error as error:
            fault = str(error).replace("'\0'", "a line end")
            raise QuantkitError(
                f"{path}, line {line}: not valid CSV ({fault}). Put double quotes around a cell "
                "that holds a separator, a quote or a line break, and double the quotes in it."
            ) from None


def arrow_rows(path: Path, column: str | None) -> Iterator[Any]:
    from pyarrow import ArrowException, ipc, parquet

    try:
        with path.open("rb") as file:
            stream = path.suffix.lower() == ".arrow" and file.peek(4)[:4] != b"PAR1"
            parts = ipc.open_stream(file) if stream else parquet.ParquetFile(file).iter_batches(256)
            for batch in parts:
                yield from batch.to_pylist()
    except (OSError, ArrowException) as error:
        raise QuantkitError(f"Cannot read {path}: {error} Check or restore the file.") from None


READERS = dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows)
READERS |= {".csv": csv_rows, ".tsv": csv_rows, ".parquet": arrow_rows, ".arrow": arrow_rows}

"""The rows of JSON, CSV, Parquet and Arrow files, one at a time."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from quantkit.data.columns import is_chat, is_known
from quantkit.data.textfile import open_text
from quantkit.errors import QuantkitError

_BLOCK = 1 << 20
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//|```).*\n)*")
_DELIMITERS = ",\t;|"
_HEAD_LINES = 200
_TITLE_ROWS = 10
_LABEL = re.compile(r"(.{0,39}[^.!?])?")  # could name a column: short, and no sentence


def _json_values(path: Path, file: IO[str]) -> Iterator[Any]:
    """Values one after another, on a line each or not. A long array comes item by item."""
    decode = json.JSONDecoder().raw_decode
    buffer, at, line, in_array = "", 0, 1, False
    while True:
        gap = _BETWEEN_VALUES.match(buffer, at)
        at = gap.end() if gap else at
        if in_array and buffer.startswith("]", at):
            at, in_array = at + 1, False
            continue
        try:
            value, at = decode(buffer, at)
        except json.JSONDecodeError as error:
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


def _is_grid(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, list) for row in value)


def _rows_in(value: Any, column: str | None) -> Iterator[Any]:
    """The rows in a file's value: a list of them, perhaps in a wrapper, or a table by columns."""
    if isinstance(value, list) and (column or not is_chat(value)):
        yield from value
    elif not isinstance(value, dict) or not value:
        yield value
    elif isinstance(value.get("columns"), list) and _is_grid(value.get("data")):
        names = list(map(str, value["columns"]))
        yield from (dict(zip(names, row, strict=False)) for row in value["data"])
    elif all(isinstance(cells, dict) for cells in value.values()):
        if any(is_known(name, column) for name in value):  # what pandas writes by default
            index = next(iter(value.values()))
            yield from ({name: cells.get(i) for name, cells in value.items()} for i in index)
        else:
            yield from value.values()
    else:
        lists = {name: cells for name, cells in value.items() if isinstance(cells, list) and cells}
        tables = [cells for cells in lists.values() if isinstance(cells[0], dict | list)]
        others = [name for name, cells in value.items() if cells not in tables]
        if any(map(is_chat, tables)):
            yield value
        elif len(tables) == 1 and not any(is_known(name, column) for name in others):
            yield from tables[0]
        elif len(lists) == len(value) and len(set(map(len, lists.values()))) == 1:
            rows = zip(*lists.values(), strict=True)
            yield from (dict(zip(lists, row, strict=True)) for row in rows)
        else:
            yield value


def json_rows(path: Path, column: str | None) -> Iterator[Any]:
    with open_text(path) as file:
        values = _json_values(path, file)
        first = list(islice(values, 2))
        yield from _rows_in(first[0], column) if len(first) == 1 else chain(first, values)


def _cells(row: list[str]) -> int:
    return max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)


class _Layout(NamedTuple):
    """One way to read the top of a CSV file. Of two, the greater is the likelier."""

    named: bool  # its header has a name that we know
    divided: bool  # the delimiter makes columns
    delimiter: str = "\0"  # with this one, each line is a cell
    start: int = 0  # rows above the table: titles, notes, groups of columns
    header: list[str] | None = None


def _layout(lines: list[str], delimiter: str, column: str | None) -> _Layout:
    rows = {i: row for i, row in enumerate(csv.reader(lines, delimiter=delimiter)) if _cells(row)}
    widths = Counter(map(len, rows.values()))
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    top = list(rows)[:_TITLE_ROWS]
    full = [i for i in top if len(rows[i]) >= width and _cells(rows[i]) >= min(2, width)]
    labels = [i for i in top if all(_LABEL.fullmatch(cell) for cell in rows[i])]
    for i in top:
        known = [cell for cell in rows[i] if is_known(cell, column)]
        # Further down, a lone "user" or "answer" is more likely a value than a name.
        if known and (
            i <= min(full, default=i) or len(known) > 1 or is_known(known[0], column, sure=True)
        ):
            return _Layout(True, len(rows[i]) > 1, delimiter, i, rows[i])
    if width == 1 or not full or widths[width] < 0.9 * len(rows) - top.index(full[0]) - 1:
        return _Layout(False, False)
    start = full[0]
    if start + 1 in labels and not all(rows[start][1:]) and all(rows[start + 1]):
        start += 1
    if start in labels:
        return _Layout(False, True, delimiter, start, rows[start])
    in_prose = any(cell.startswith(" ") for cell in rows[start])  # where a space follows a comma
    return _Layout(False, False) if in_prose else _Layout(False, True, delimiter, start)


def csv_rows(path: Path, column: str | None) -> Iterator[Any]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))
    with open_text(path) as file:
        head = list(islice(file, _HEAD_LINES))
        delimiters = "\t" * (".tsv" in path.name.lower()) + _DELIMITERS
        layouts = (_layout(head, delimiter, column) for delimiter in delimiters)
        _, _, delimiter, start, header = max(layouts, key=lambda layout: layout[:2])
        spaced = any(name.startswith(" ") for name in (header or [])[1:])
        lines = chain(head, file)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        first: list[str] = []
        line = 1
        try:
            for row in filter(_cells, islice(reader, start, None)):
                if not first:
                    first = row
                    names = [
                        (header and cell.strip()) or f"column {i}" for i, cell in enumerate(row, 1)
                    ]
                if len(names) == 1:
                    row = [delimiter.join(row)]  # one column needs no quotes around its commas
                if _cells(row) > len(names):
                    raise csv.Error(f"it has {_cells(row)} cells for {len(names)} columns")
                if not (header and row == first):  # joined files repeat their header
                    yield dict(zip(names, row, strict=False))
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

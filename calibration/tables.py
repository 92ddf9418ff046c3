"""The rows of JSON, CSV, Parquet and Arrow files, one at a time."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from quantkit.calibration.columns import is_known, is_turn
from quantkit.calibration.textfile import open_text
from quantkit.errors import QuantkitError

_BLOCK = 1 << 20
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//|```).*\n)*")
_DELIMITERS = ",\t;|"
_HEAD_LINES = 200
_LONGEST_NAME = 40  # of a column; a first row with a longer cell is data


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


def _json_rows(value: Any) -> Iterator[Any]:
    """The rows in a file's value: a list of them, perhaps in a wrapper, or a table by columns."""
    if isinstance(value, list) and not (value and all(map(is_turn, value))):
        yield from value
    elif not isinstance(value, dict) or not value:
        yield value
    elif isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        yield from (dict(zip(value["columns"], row, strict=False)) for row in value["data"])
    elif all(isinstance(cells, dict) for cells in value.values()):
        if any(map(is_known, value)):  # what pandas writes by default
            index = next(iter(value.values()))
            yield from ({name: cells.get(i) for name, cells in value.items()} for i in index)
        else:
            yield from value.values()
    else:
        lists = {name: cells for name, cells in value.items() if isinstance(cells, list) and cells}
        tables = [cells for cells in lists.values() if isinstance(cells[0], dict | list)]
        if any(is_turn(cells[0]) for cells in tables):
            yield value
        elif len(lists) == len(value) and len(set(map(len, lists.values()))) == 1 < len(lists):
            yield from (
                dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)
            )
        elif len(lists) == 1 and not any(map(is_known, value.keys() - lists.keys())):
            ((name, cells),) = lists.items()
            yield from cells if tables else ({name: cell} for cell in cells)
        else:
            yield value


def read_json(path: Path, column: str | None) -> Iterator[Any]:
    with open_text(path) as file:
        values = _json_values(path, file)
        first = list(islice(values, 2))
        yield from _json_rows(first[0]) if len(first) == 1 else chain(first, values)


def _cells(row: list[str]) -> int:
    return max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)


def _find_header(lines: list[str], delimiters: str, column: str | None) -> tuple[str, int, bool]:
    """The delimiter, the rows above the table, and whether the table's first row names columns."""
    options = []
    for delimiter in delimiters:
        rows = list(csv.reader(lines, delimiter=delimiter))
        widths = Counter(len(row) for row in rows if _cells(row))
        width, count = max(widths.items(), key=lambda pair: pair[::-1], default=(1, 0))
        if count < 0.9 * widths.total() - 3:
            width = 1  # the delimiter only happens to occur in the text
        top = [(i, row) for i, row in enumerate(rows) if _cells(row)][:10]
        named = [i for i, row in top if any(is_known(cell, column) for cell in row)]
        full = [i for i, row in top if _cells(row) >= min(2, width) and len(row) >= width]
        # Titles and groups of columns go above the header, and fill fewer cells than it does.
        names = [i for i in full if max(map(len, rows[i])) <= _LONGEST_NAME and i <= full[0] + 1]
        if len(names) == 2 and not all(rows[names[0]][1:]) and all(rows[names[1]]):
            full = names[1:]
        start = (named or full or [0])[0]
        first = rows[start] if rows else []
        headed = bool(named) or all(len(cell) <= _LONGEST_NAME for cell in first)
        # In prose a comma has a space after it, and between cells it has none.
        tight = not any(cell.startswith(" ") for cell in first)
        rank = bool(named), len(first) > 1 and (bool(named) or (width > 1 and (headed or tight)))
        options.append((rank, delimiter, start, headed))
    rank, delimiter, start, headed = max(options, key=lambda option: option[0])
    return (delimiter, start, headed) if any(rank) else ("\0", 0, False)


def read_csv(path: Path, column: str | None) -> Iterator[Any]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))
    with open_text(path) as file:
        head = list(islice(file, _HEAD_LINES))
        tabs = ".tsv" in path.name.lower()
        delimiter, start, headed = _find_header(head, "\t" * tabs + _DELIMITERS, column)
        above = list(islice(csv.reader(head, delimiter=delimiter), start + 1))
        spaced = headed and any(cell.startswith(" ") for row in above[-1:] for cell in row[1:])
        lines = chain(head, file)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        names: list[str] = []
        line = 1
        try:
            for row in islice(reader, start, None):
                if _cells(row) and not names:
                    names = [f"column {i + 1}" for i in range(len(row))]
                    if headed:
                        names = [a.strip() or b for a, b in zip(row, names, strict=True)]
                        header = row
                if len(names) == 1:
                    row = [delimiter.join(row)]  # one column needs no quotes around its commas
                if _cells(row) > len(names):
                    raise csv.Error(f"it has {_cells(row)} cells for {len(names)} columns")
                if _cells(row) and not (headed and row == header):
                    yield dict(zip(names, row, strict=False))
                line = reader.line_num + 1
        except csv.Error as error:
            raise QuantkitError(
                f"{path}, line {line}: not valid CSV ({error}). Put double quotes around a cell "
                f"that holds {delimiter!r}, a quote or a line break, and double the quotes in it."
            ) from None


def read_arrow(path: Path, column: str | None) -> Iterator[Any]:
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
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_arrow,
    ".arrow": read_arrow,
}

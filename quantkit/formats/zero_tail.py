"""Finding files that end in zeros, as a download or a copy leaves them when it is cut short."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.formats.tensors import Entry
from quantkit.phrases import format_bytes

_log = logging.getLogger(__name__)
_CHANCE = 32  # bytes of zeros, fewer than which may end any tensor
_PAGE, _PIECE = 4096, 1 << 20


def _zeros_from(file: Path, data: range) -> int:
    """The place in the file from which all of `data` is zeros."""
    end, size = data.stop, _PAGE
    with file.open("rb") as raw:
        while end > data.start:
            start = raw.seek(max(data.start, end - size))
            if (piece := raw.read(end - start)) != bytes(len(piece)):
                return start + len(piece.rstrip(b"\0"))
            end, size = start, _PIECE
    return end


def _row_bytes(entry: Entry) -> int:
    return len(entry.span) // math.prod(entry.shape[:-1])


def _check_file(file: Path, entries: Mapping[str, Entry], ignore: str | None) -> None:
    spans = [entry.span for entry in entries.values()]
    data = range(min(span.start for span in spans), max(span.stop for span in spans))
    start = _zeros_from(file, data)
    hit = {
        name: x for name, x in entries.items() if x.span.stop - max(start, x.span.start) >= _CHANCE
    }
    if not hit:
        return
    name, first = min(hit.items(), key=lambda pair: pair[1].span.start)
    # Real zeros fill whole vectors, or whole rows that pad a vocabulary. A cut falls anywhere.
    mid_row = (first.span.stop - max(start, first.span.start)) % _row_bytes(first) >= _CHANCE
    matrices = [
        x for x, entry in hit.items() if len(entry.shape) > 1 and not (ignore and ignore in x)
    ]
    pads = matrices == [name] and start > first.span.start and ("embed" in name or "head" in name)
    fault = f"The last {format_bytes(data.stop - start)} of {file} are zeros, from {name} on"
    if mid_row and data.stop - start > max(_PAGE, _row_bytes(first)):
        raise QuantkitError(
            f"{fault}: a download or a copy was cut short. Copy or download it again."
        )
    if mid_row or (matrices and not pads):
        _log.warning(f"{fault}. Unless that is meant, copy or download it again.")


def check_tail(entries: Mapping[str, Entry], ignore: str | None = None) -> None:
    """Matrices whose names hold `ignore` may well be all zeros."""
    by_file: dict[Path, dict[str, Entry]] = {}
    for name, entry in entries.items():
        by_file.setdefault(entry.file, {})[name] = entry
    for file, own in by_file.items():
        _check_file(file, own, ignore)

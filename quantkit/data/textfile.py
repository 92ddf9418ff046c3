"""Opening a text file, however it was encoded or compressed."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from quantkit.errors import QuantkitError

_log = logging.getLogger(__name__)

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# UTF-32 goes first, since its little-endian mark starts with that of UTF-16.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_BLOCK = 1 << 20
_PIECE = 1 << 14


class NoTextError(QuantkitError):
    """A sound file with nothing in it to read. In a folder it is passed over."""


def _encoding(path: Path, raw: IO[bytes]) -> str:
    block = raw.read(_BLOCK)
    for marks, name in _MARKS:
        if block.startswith(marks):
            return name
    if block.startswith((b"%PDF", b"{\\rtf")) or block.count(0) > 1 + len(block) / 1000:
        zeros = block[::2].count(0), block[1::2].count(0)
        if max(zeros) > 20 * min(zeros) and max(zeros) > len(block) / 20:
            return "utf-16-be" if zeros[0] > zeros[1] else "utf-16-le"
        raise NoTextError(f"{path} is not plain text. Save it as text, JSON, CSV or Parquet.")
    decoder, line, plain = codecs.getincrementaldecoder("utf-8")(), 1, True
    while True:
        try:
            decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            # Western text has its accents one or two at a time. Other code pages have long runs.
            if plain and before.isascii() and not re.search(rb"[\x80-\xff]{4}", block):
                _log.warning(f"{path} is not UTF-8, so it is read as Windows-1252.")
                return "cp1252"
            line += before.count(b"\n")
            raise QuantkitError(
                f"{path}, line {line}: the byte {error.object[error.start]:#x} is not UTF-8. "
                "Save the file as UTF-8."
            ) from None
        if not block:
            return "utf-8-sig"
        line, plain = line + block.count(b"\n"), plain and block.isascii()
        block = raw.read(_BLOCK)


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Without its byte order mark, and with every kind of line end read as a newline."""
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as raw:
            encoding = _encoding(path, raw)
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding)
    except UnicodeError as error:
        raise QuantkitError(f"Cannot decode {path}: {error}. Save the file as UTF-8.") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise QuantkitError(f"Cannot read {path}: {error}. Check or restore the file.") from None


@dataclass(frozen=True)
class TextFile:
    """Running text, which may be too long to hold in memory."""

    path: Path

    def __iter__(self) -> Iterator[str]:
        with open_text(self.path) as file:
            while piece := file.read(_PIECE):
                yield piece

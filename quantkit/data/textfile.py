"""Opening a text file, however it was encoded or compressed."""

import logging
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

from quantkit.errors import QuantkitError

warn_once = cache(logging.getLogger(__name__).warning)
COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz"}
_BLOCK = 1 << 20
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", *_UNMARKED]
# Scores can rank mojibake above valid UTF-8. With no chunk to score, the first that decodes wins.
_IN_ORDER = {"cp_exclusion": _UNMARKED, "steps": 1, "chunk_size": 0}
# With more zero bytes than a stray few, only a score tells UTF-16 from a binary file.
_BY_SCORE = {"steps": 8, "chunk_size": 16, "threshold": 1.55, "enable_fallback": False}


class NoTextError(QuantkitError):
    """A sound file with nothing in it to read. In a folder it is passed over."""


def _open_bytes(path: Path) -> Any:
    if (codec := COMPRESSED.get(path.suffix.lower())) in (None, "xz"):
        return lzma.open(path) if codec else path.open("rb")
    import pyarrow

    return pyarrow.CompressedInputStream(path.open("rb"), codec)


def _sample(raw: IO[bytes]) -> bytes:
    """A file may be larger than memory, so it is judged where it first leaves ASCII."""
    sample, following = raw.read(_BLOCK), raw.read(_BLOCK)
    while following and sample.isascii():
        sample, following = following, raw.read(_BLOCK)
    # It must not end inside a character, so it is cut after a space, at a multiple of four bytes.
    sample += following
    ends = (end for end in range(len(sample), 0, -4) if sample[end - 1] <= ord(" "))
    return sample[: next(ends, 0)] if len(following) == _BLOCK else sample


def encoding_of(raw: IO[bytes], name: object) -> str:
    from charset_normalizer import from_bytes

    sample = _sample(raw)
    tuning: Any = _BY_SCORE if sample.count(0) > 1 + len(sample) // 1000 else _IN_ORDER
    match = from_bytes(sample, cp_isolation=_ENCODINGS, preemptive_behaviour=False, **tuning).best()
    if match is None:
        raise NoTextError(f"{name} is not plain text. Save it as UTF-8 text, JSON, CSV or Parquet.")
    if match.encoding != "utf_8" and not match.bom:
        warn_once(f"{name} is read as {match.encoding}. If that is wrong, save it as UTF-8.")
    return "utf-8-sig" if match.encoding == "utf_8" else match.encoding


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Without its byte order mark, and with every kind of line end read as a newline."""
    try:
        with _open_bytes(path) as ahead, _open_bytes(path) as raw:
            yield TextIOWrapper(raw, encoding_of(ahead, path))
    except (OSError, EOFError, UnicodeError, lzma.LZMAError) as error:
        raise QuantkitError(f"Cannot read {path}: {error}. Restore or save it as UTF-8.") from None


@dataclass(frozen=True)
class TextFile:
    """Running text, which may be too long to hold in memory."""

    path: Path

    def __iter__(self) -> Iterator[str]:
        with open_text(self.path) as file:
            yield from iter(lambda: file.read(1 << 14), "")

"""Opening a text file, however it was encoded or compressed."""

import logging
import lzma
import re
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
_PIECE = 1 << 14
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_ENCODINGS += [f"cp{page}" for page in (*range(1250, 1258), 932, 949, 950)] + ["gb18030", "euc_jp"]
# Short texts fit many encodings. The usual two are preferred, up to so much of the library's chaos.
_USUAL = {"utf_8": 3.5, "cp1252": 0.5}


class NoTextError(QuantkitError):
    """A sound file with nothing in it to read. In a folder it is passed over."""


def _open_bytes(path: Path) -> Any:
    if (codec := COMPRESSED.get(path.suffix.lower())) in (None, "xz"):
        return lzma.open(path) if codec else path.open("rb")
    import pyarrow

    return pyarrow.CompressedInputStream(path.open("rb"), codec)


def encoding_of(raw: IO[bytes], name: object) -> str:
    """A file may be larger than memory, so it is judged by its first block that is not ASCII."""
    from charset_normalizer import from_bytes

    sample = raw.read(_BLOCK)
    if sample.isascii():
        sample = next((b for b in iter(lambda: raw.read(_BLOCK), b"") if not b.isascii()), sample)
    if len(sample) == _BLOCK:  # end it after a space or the like, and not inside a character
        sample = sample[: next((n for n in range(_BLOCK, 0, -4) if sample[n - 1] < 48), _BLOCK)]
    fits = from_bytes(sample, threshold=9, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    chaos = {each: fit.chaos for fit in fits for each in fit.could_be_from_charset}  # best first
    encoding = next((e for e in (*_USUAL, *chaos) if chaos.get(e, 9) < _USUAL.get(e, 0.5)), None)
    text = sample.decode(encoding) if encoding else ""
    if (
        not encoding
        or text.startswith(("%PDF", "{\\rtf"))
        or text.count("\0") > 1 + len(text) / 999
    ):
        raise NoTextError(f"{name} is not plain text. Save it as UTF-8 text, JSON, CSV or Parquet.")
    if "utf" not in encoding and (shown := re.search(r".{0,15}[^\0-\x7f].{0,15}", text)):
        warn_once(f"{name} is read as {encoding}. If {shown[0]!r} is wrong, save it as UTF-8.")
    return "utf-8-sig" if encoding == "utf_8" else encoding


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Without its byte order mark, and with every kind of line end read as a newline."""
    try:
        with _open_bytes(path) as ahead, _open_bytes(path) as raw:
            yield TextIOWrapper(raw, encoding_of(ahead, path))
    except UnicodeError as error:
        raise QuantkitError(f"Cannot decode {path}: {error}. Save the file as UTF-8.") from None
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise QuantkitError(f"Cannot read {path}: {error}. Check or restore the file.") from None


@dataclass(frozen=True)
class TextFile:
    """Running text, which may be too long to hold in memory."""

    path: Path

    def __iter__(self) -> Iterator[str]:
        with open_text(self.path) as file:
            yield from iter(lambda: file.read(_PIECE), "")

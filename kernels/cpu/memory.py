"""Memory for the kernels: aligned, on huge pages where possible, and untouched until used."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.phrases import format_bytes

_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for mallopt's settings
_LARGEST_REUSED = 32 << 20  # as high as glibc would raise the second by itself


def reserve(size: int) -> Tensor:
    """`size` zero bytes."""
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise QuantkitError(
            f"Cannot reserve {format_bytes(size)} of memory ({error}). "
            "Lower --kv-memory, or use a smaller model."
        ) from None
    with suppress(AttributeError, OSError):  # only some systems have huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size]


@contextmanager
def loading() -> Iterator[None]:
    """Reuse one layer's temporaries for the next, which spares page faults, and then free them."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):  # only glibc has these
        yield
        return
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED)
    libc.mallopt(_TRIM_THRESHOLD, _SLAB)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_REUSED)
        libc.malloc_trim(0)


class Arena:
    """Packs matrices end to end, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        padded = -(-size // 64) * 64
        if padded > len(self._free):
            self._free = reserve(max(padded, _SLAB))
        taken, self._free = self._free[:size], self._free[padded:]
        return taken.view(dtype).view(shape)

"""Memory for the kernels: aligned, on huge pages where possible, and untouched until used."""

import ctypes
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from quantkit.errors import QuantkitError

_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20


def reserve(size: int) -> Tensor:
    """`size` zero bytes."""
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise QuantkitError(
            f"Cannot reserve {size / 1e9:.1f} GB of memory ({error}). "
            "Lower --kv-memory, or use a smaller model."
        ) from None
    with suppress(AttributeError, OSError):  # only some systems have huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size]


def release_freed() -> None:
    """Hand the system what loading has freed, which glibc would keep for the process's life."""
    with suppress(AttributeError):  # other C libraries do not hold on to it
        ctypes.CDLL(None).malloc_trim(0)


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

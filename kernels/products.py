"""Large float32 matrix products for calibration, in int16 where the CPU is faster at that."""

import ctypes
from ctypes import c_int32, c_int64, c_void_p
from functools import cache

import torch
from torch import Tensor

from quantkit.kernels.cpu import library

ROUNDED_BYTES = 2  # of the copy that a product makes of each value of its two sides
_LEAST_SIDE, _LEAST_WORK = 32, 1 << 26  # below these, rounding costs more than it saves
_STRIP = 192  # rows of a symmetric matrix in one of torch's products


class _Operand(ctypes.Structure):
    _fields_ = (("data", c_void_p), *((x, c_int64) for x in ("lines", "line_stride", "stride")))


class _Product(ctypes.Structure):
    """As in cpu/product.h."""

    _fields_ = (
        *((name, _Operand) for name in "ab"),
        *(("depth", c_int64), ("out", c_void_p), ("out_stride", c_int64)),
        *(("add", c_int32), ("lower", c_int32), ("scratch", c_void_p)),
    )


@cache
def _build() -> str | None:
    return next((x for x in library.available()[:1] if x in library.FAST_IN_INT16), None)


def _in_int16(a: Tensor, b: Tensor) -> bool:
    large = min(*a.shape, *b.shape) >= _LEAST_SIDE and len(a) * b.numel() >= _LEAST_WORK
    return large and a.is_cpu and a.dtype == b.dtype == torch.float32 and _build() is not None


def _multiply(out: Tensor, a: Tensor, b: Tensor | None, add: bool) -> Tensor:
    """With no `b`, it is `a.T`, and only the lower triangle is made."""
    sides = [x if 1 in x.stride() else x.contiguous() for x in (a, a if b is None else b.T)]
    operands = (_Operand(x.data_ptr(), len(x), *x.stride()) for x in sides)
    job = _Product(*operands, a.shape[1], out.data_ptr(), out.stride(0), add, b is None)
    kernels = library.load(_build())
    scratch = torch.empty(kernels.qk_product_bytes(ctypes.byref(job)), dtype=torch.uint8)
    job.scratch = scratch.data_ptr()
    kernels.qk_product(ctypes.byref(job), torch.get_num_threads())
    return out


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with no gradient, and about as exact as if both were in float16."""
    if not _in_int16(a, b):
        return a.detach() @ b.detach()
    return _multiply(a.new_empty(len(a), b.shape[1]), a, b, add=False)


def add_product_(total: Tensor, a: Tensor, b: Tensor) -> None:
    if _in_int16(a, b) and total.is_contiguous():
        _multiply(total, a, b, add=True)
    else:
        total.addmm_(a, b)


def add_gram_(total: Tensor, x: Tensor) -> None:
    """Add the lower triangle of `x.T @ x`, and some of the upper. It is half the work."""
    if _in_int16(x.T, x) and total.is_contiguous():
        _multiply(total, x.T, None, add=True)
        return
    step = _STRIP if x.is_cpu else len(total) // 4 + 1  # a GPU wants few large products
    for stop in range(step, len(total) + step, step):
        total[stop - step : stop, :stop].addmm_(x[:, stop - step : stop].T, x[:, :stop])


def mirror_(lower: Tensor) -> Tensor:
    """Complete what `add_gram_` summed."""
    for start in range(0, len(lower), _STRIP):
        rows = slice(start, start + _STRIP)
        lower[:start, rows] = lower[rows, :start].T
        lower[rows, rows] = (corner := lower[rows, rows].tril()) + corner.tril(-1).T
    return lower


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As torch's, with no gradient."""
    y = product(x.reshape(-1, x.shape[-1]), weight.T).view(*x.shape[:-1], len(weight))
    return y if bias is None else y.add_(bias)

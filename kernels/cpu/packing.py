"""Repacking weights, once, into the layouts that codes.h and floats.h read in every build.

Outputs go in strips of four panels of 16. Panel p of every strip lies in the p-th quarter of the
matrix, so that a thread reads four long streams, which keeps more cache misses in flight than one.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.errors import QuantkitError
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.kernels.cpu.abi import Type
from quantkit.kernels.cpu.memory import Arena
from quantkit.models.weights import Linear

PANEL, STRIP = 16, 64
FLOAT_TYPES = {torch.float32: Type.f32, torch.float16: Type.f16, torch.bfloat16: Type.bf16}
_FP8_GAIN = 256  # see simd.h
_SLICE = 1 << 14  # words that stay in cache through several passes


@dataclass(frozen=True)
class Packed:
    type: Type
    weights: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    group: int = 0


def kernel_group(scheme: Scheme, inputs: int) -> int:
    """The inputs in one integer dot product. Longer groups repeat their scale."""
    whole = scheme.group_size or inputs
    group = next((size for size in (128, 64, 32) if whole % size == 0), None)
    if group is None and whole != inputs:
        raise QuantkitError(
            f"The kernels need a group size that is a multiple of 32, and this checkpoint has "
            f"{whole}. Quantize the float model again with --group-size 32."
        )
    return group or 32


def _in_strips(x: Tensor, gated: bool) -> Tensor:
    """[outputs, ...] as [strips, 64, ...], padded. A gated strip is 32 gates and their ups."""
    halves = torch.unflatten(x, 0, (2 if gated else 1, -1))
    width = STRIP // len(halves)
    if missing := -halves.shape[1] % width:
        halves = torch.cat([halves, halves.new_zeros(len(halves), missing, *x.shape[1:])], 1)
    return torch.unflatten(halves, 1, (-1, width)).transpose(0, 1).flatten(1, 2)


def _in_panels(x: Tensor, gated: bool) -> Tensor:
    """[outputs, ...] as [4, strips, ..., 16]."""
    return torch.unflatten(_in_strips(x, gated), 1, (-1, PANEL)).transpose(0, 1).movedim(2, -1)


def _in_words(codes: Tensor, multiple: int) -> Tensor:
    """Rows of bytes, padded to a `multiple` of them, as rows of int32."""
    missing = -codes.shape[1] % multiple
    return (pad(codes, (0, missing)) if missing else codes).contiguous().view(torch.int32)


def _halve(words: Tensor) -> Tensor:
    """Each two words of signed codes as one of nibbles: the first's low, and all 8 too high."""
    pairs = words.numpy().view(np.uint64).ravel()
    halved = torch.empty(len(words), words.shape[1] // 2, dtype=torch.int32)
    out = halved.numpy().view(np.uint32).ravel()
    for start in range(0, len(pairs), _SLICE):
        nibbles = pairs[start : start + _SLICE] & 0x0F0F0F0F0F0F0F0F
        nibbles |= nibbles >> 28
        out[start : start + _SLICE] = nibbles ^ 0x88888888
    return halved


def _without_subnormals(codes: Tensor) -> Tensor:
    """FP8 bytes whose lowest exponent also implies a leading 1.

    Only weights under 4 / 229,376 of their scale's largest move, and by no more than that.
    """
    moved = codes.clone().view(torch.uint8)
    flat = moved.numpy().ravel()
    tiny = np.flatnonzero(flat & 0x78 == 0)
    flat[tiny] = flat[tiny] & 0x80 | 2 * np.maximum(flat[tiny] & 7, 4) - 8
    return moved


def _pack_codes(weight: QuantizedWeight, group: int, gated: bool, arena: Arena) -> Tensor:
    words, bits = _in_words(weight.codes, group), weight.scheme.bits
    words = (_halve(words) if bits == 4 else words).view(len(words), -1, group * bits // 32)
    # A scale keeps 16 significant bits: all that fp16 and bf16 have.
    scales = (weight.scales.float().view(torch.int32) + 0x80) & ~0xFF
    last = scales | weight.zeros.view(torch.uint8)
    last = last.repeat_interleave(words.shape[1] // last.shape[1], 1)
    panels = _in_panels(words, gated)
    packed = arena.take((*panels.shape[:3], panels.shape[3] + 1, PANEL), torch.int32)
    packed[..., :-1, :] = panels
    packed[..., -1, :] = _in_panels(last, gated)
    return packed


def pack(layer: Linear, gated: bool, arena: Arena) -> Packed:
    def by_output(values: Tensor) -> Tensor:
        return _in_strips(values.float().flatten(), gated).clone().flatten()

    def in_panels(matrix: Tensor) -> Tensor:
        panels = _in_panels(matrix, gated)
        return arena.take(panels.shape, panels.dtype).copy_(panels)

    weight, bias = layer.weight, None if layer.bias is None else by_output(layer.bias)
    if isinstance(weight, Tensor):
        weight = weight if weight.dtype in FLOAT_TYPES else weight.float()
        return Packed(FLOAT_TYPES[weight.dtype], in_panels(weight), bias)
    if weight.scheme.kind == "float":
        scales = by_output(weight.scales) * _FP8_GAIN
        words = _in_words(_without_subnormals(weight.codes.contiguous()), 4)
        return Packed(Type.fp8, in_panels(words), bias, scales)
    group = kernel_group(weight.scheme, weight.codes.shape[1])
    kind = Type.int4 if weight.scheme.bits == 4 else Type.int8
    return Packed(kind, _pack_codes(weight, group, gated, arena), bias, group=group)

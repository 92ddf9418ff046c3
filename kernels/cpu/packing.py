"""Repacking weights, once, into the layouts that codes.h and floats.h read in every build.

Outputs go in N blocks of four panels of 16. Panel p of every block lies in the p-th quarter of the
matrix, so that a thread reads four long streams, which keeps more cache misses in flight than one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.errors import QuantkitError
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.numbers.integer import INT4, INT8
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.kernels.cpu import library
from quantkit.kernels.cpu.abi import Type
from quantkit.kernels.cpu.memory import Arena
from quantkit.models.weights import Linear

PANEL, BLOCK_N = 16, 64
FLOAT_TYPES = {torch.float32: Type.f32, torch.float16: Type.f16, torch.bfloat16: Type.bf16}
_CODE_TYPES = {INT4: Type.int4, INT8: Type.int8, FP8: Type.fp8}
_FP8_GAIN = 256  # see simd.h


@dataclass(frozen=True)
class Packed:
    type: Type
    weights: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    group: int = 0


def code_type(scheme: Scheme) -> Type:
    return scheme.number.look_up(_CODE_TYPES, "The CPU kernels")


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


def _in_n_blocks(x: Tensor, gated: bool) -> Tensor:
    """[outputs, ...] as [blocks, 64, ...], padded. A gated block is 32 gates and their ups."""
    halves = torch.unflatten(x, 0, (2 if gated else 1, -1))
    width = BLOCK_N // len(halves)
    if missing := -halves.shape[1] % width:
        halves = torch.cat([halves, halves.new_zeros(len(halves), missing, *x.shape[1:])], 1)
    return torch.unflatten(halves, 1, (-1, width)).transpose(0, 1).flatten(1, 2)


def _in_panels(x: Tensor, gated: bool) -> Tensor:
    """[outputs, ...] as [4, N blocks, ..., 16]."""
    return torch.unflatten(_in_n_blocks(x, gated), 1, (-1, PANEL)).transpose(0, 1).movedim(2, -1)


def _in_words(codes: Tensor, multiple: int) -> Tensor:
    """Rows of bytes, padded to a `multiple` of them, as rows of int32."""
    missing = -codes.shape[1] % multiple
    return (pad(codes, (0, missing)) if missing else codes).contiguous().view(torch.int32)


def _without_subnormals(codes: Tensor) -> Tensor:
    """FP8 bytes whose lowest exponent also implies a leading 1.

    Only weights under 4 / 229,376 of their scale's largest move, and by no more than that.
    """
    moved = codes.clone().view(torch.uint8)
    flat = moved.numpy().ravel()
    tiny = np.flatnonzero(flat & 0x78 == 0)
    flat[tiny] = flat[tiny] & 0x80 | 2 * np.maximum(flat[tiny] & 7, 4) - 8
    return moved


def _pack_codes(parts: Sequence[QuantizedWeight], group: int, gated: bool, arena: Arena) -> Tensor:
    words = [_in_words(part.codes, group) for part in parts]
    groups, bits = words[0].shape[1] * 4 // group, parts[0].scheme.bits
    # Only the rows' addresses are stacked and reordered here. pack.h moves the codes, once.
    rows = torch.cat([x.data_ptr() + torch.arange(len(x)) * 4 * x.shape[1] for x in words])
    # A scale keeps 16 significant bits: all that fp16 and bf16 have.
    scales = (torch.cat([part.scales.float() for part in parts]).view(torch.int32) + 0x80) & ~0xFF
    last = scales | torch.cat([part.zeros for part in parts]).view(torch.uint8)
    last = last.repeat_interleave(groups // last.shape[1], 1)
    rows, last = (_in_panels(x, gated).contiguous() for x in (rows, last))
    packed = arena.take((*last.shape[:3], group * bits // 32 + 1, PANEL), torch.int32)
    library.load("portable").qk_pack(
        *(rows.data_ptr(), rows.numel() // PANEL, groups, group, bits),
        *(last.data_ptr(), packed.data_ptr(), torch.get_num_threads()),
    )
    return packed


def pack(layers: Sequence[Linear], gated: bool, arena: Arena) -> Packed:
    """One matrix with the outputs of all `layers`, which share a scheme."""

    def by_output(values: Tensor) -> Tensor:
        return _in_n_blocks(values.float().flatten(), gated).clone().flatten()

    def in_panels(matrix: Tensor) -> Tensor:
        panels = _in_panels(matrix, gated)
        return arena.take(panels.shape, panels.dtype).copy_(panels)

    biases = [layer.bias for layer in layers if layer.bias is not None]
    bias = by_output(torch.cat(biases)) if biases else None
    coded = [layer.weight for layer in layers if isinstance(layer.weight, QuantizedWeight)]
    if coded and (kind := code_type(coded[0].scheme)) != Type.fp8:
        group = kernel_group(coded[0].scheme, coded[0].codes.shape[1])
        return Packed(kind, _pack_codes(coded, group, gated, arena), bias, group=group)
    weight = Linear.stack(layers).weight
    if isinstance(weight, Tensor):
        weight = weight if weight.dtype in FLOAT_TYPES else weight.float()
        return Packed(FLOAT_TYPES[weight.dtype], in_panels(weight), bias)
    words = _in_words(_without_subnormals(weight.codes.contiguous()), 4)
    return Packed(Type.fp8, in_panels(words), bias, by_output(weight.scales) * _FP8_GAIN)

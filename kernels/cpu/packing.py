"""Repacking weights, once, into the layouts that numbers.h and floats.h read in every build.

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
from quantkit.formats.numbers.base import NumberFormat
from quantkit.formats.numbers.fp4 import FP4, exponents_of
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.numbers.integer import INT2, INT3, INT4, INT5, INT6, INT8
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.kernels.cpu import library
from quantkit.kernels.cpu.abi import Type
from quantkit.kernels.cpu.memory import Arena
from quantkit.models.weights import Linear

PANEL, BLOCK_N = 16, 64
FLOAT_TYPES = {torch.float32: Type.f32, torch.float16: Type.f16, torch.bfloat16: Type.bf16}
_CODE_TYPES: dict[NumberFormat, Type] = {
    **{number: Type[number.name] for number in (INT2, INT3, INT4, INT5, INT6, INT8, FP8)},
    FP4: Type.mxfp4,
}
_FP8_GAIN = 256  # see simd.h


@dataclass(frozen=True)
class Packed:
    type: Type
    weights: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    group: int = 0  # inputs in one integer dot product
    block: int = 0  # inputs that share a scale, if weights have one for each group


def in_float_type(x: Tensor) -> Tensor:
    """As it is, if the kernels read its type."""
    return x if x.dtype in FLOAT_TYPES else x.float()


def code_type(scheme: Scheme) -> Type:
    if scheme.number is FP4 and not (scheme.is_nvfp4 or scheme.is_mxfp4):
        raise QuantkitError(f"The CPU kernels take FP4 only as NVFP4 or MXFP4, and not {scheme}.")
    return Type.nvfp4 if scheme.is_nvfp4 else scheme.number.look_up(_CODE_TYPES, "The CPU kernels")


def kernel_block(scheme: Scheme, inputs: int) -> int:
    """The inputs that one packed scale covers. Longer groups repeat theirs."""
    whole = scheme.group_size or inputs
    if scheme.is_nvfp4 or (scheme.number is FP8 and whole % 4 == 0):  # any whole lines will do
        return whole
    block = next((size for size in (128, 64, 32) if whole % size == 0), None)
    if block is None and whole != inputs:
        raise QuantkitError(
            f"The kernels need a group size that is a multiple of 32, and this checkpoint has "
            f"{whole}. Quantize the float model again with --group-size 32."
        )
    return block or 32


def kernel_group(scheme: Scheme, inputs: int) -> int:
    """The inputs in one integer dot product, which share a scale too. FP8 has no such product."""
    if scheme.number is FP8:
        return 0
    return 32 if scheme.number in (INT5, INT6) else kernel_block(scheme, inputs)


def packed_bytes(scheme: Scheme, inputs: int) -> float:
    """For each weight, with its share of the scales."""
    if scheme.number is FP8 and not scheme.group_size:
        return 1
    return scheme.bits / 8 + (1 if scheme.number is FP4 else 4) / kernel_block(scheme, inputs)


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


def _packed_scales(weight: QuantizedWeight) -> Tensor:
    """[outputs, groups], as numbers.h reads them."""
    if weight.scheme.is_mxfp4:
        return exponents_of(weight.scales)
    if weight.scheme.is_nvfp4:
        assert weight.global_scale is not None, "NVFP4 has a global scale"
        return (weight.scales * weight.global_scale).to(FP8.dtype).view(torch.uint8)
    # A scale keeps 16 significant bits: all that fp16 and bf16 have.
    scales = (weight.scales.float().view(torch.int32) + 0x80) & ~0xFF
    return scales | weight.zeros.view(torch.uint8)


def _fp4_gains(weight: QuantizedWeight) -> Tensor:
    """What each output still lacks after doubled codes and `_packed_scales`."""
    if weight.global_scale is None:
        return torch.full((len(weight.codes),), 0.5)
    gains = 0.5 * _FP8_GAIN / weight.global_scale.float().flatten()
    return gains.nan_to_num(posinf=0)  # a row of padding has a global scale of 0


def _pack_codes(parts: Sequence[QuantizedWeight], block: int, gated: bool, arena: Arena) -> Tensor:
    scheme, words = parts[0].scheme, [_in_words(x.codes.view(torch.uint8), block) for x in parts]
    blocks = words[0].shape[1] * 4 // block
    # Only the rows' addresses are stacked and reordered here. pack.h moves the codes, once.
    rows = torch.cat([x.data_ptr() + torch.arange(len(x)) * 4 * x.shape[1] for x in words])
    scales = torch.cat([_packed_scales(part) for part in parts])
    scales = scales.repeat_interleave(blocks // scales.shape[1], 1)
    rows, scales = (_in_panels(x, gated).contiguous() for x in (rows, scales))
    size = PANEL * (block * scheme.bits // 8 + scales.itemsize)
    packed = arena.take((*scales.shape[:3], size), torch.uint8)
    library.load("portable").qk_pack_codes(
        *(rows.data_ptr(), rows.numel() // PANEL, blocks, block, code_type(scheme)),
        *(scales.data_ptr(), packed.data_ptr(), torch.get_num_threads()),
    )
    return packed


def _with_scales(words: Tensor, scales: Tensor) -> Tensor:
    """Rows of FP8 words, in which each block is followed by its float32 scale."""
    scales = scales.view(torch.int32)[..., None]
    return torch.cat([words.view(*scales.shape[:2], -1), scales], 2).flatten(1)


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
    if coded and (kind := code_type(scheme := coded[0].scheme)) != Type.fp8:
        inputs = coded[0].codes.shape[1]
        group, block = kernel_group(scheme, inputs), kernel_block(scheme, inputs)
        gains = by_output(torch.cat([*map(_fp4_gains, coded)])) if scheme.number is FP4 else None
        return Packed(kind, _pack_codes(coded, block, gated, arena), bias, gains, group, block)
    weight = Linear.stack(layers).weight
    if isinstance(weight, Tensor):
        weight = in_float_type(weight)
        return Packed(FLOAT_TYPES[weight.dtype], in_panels(weight), bias)
    words = _in_words(_without_subnormals(weight.codes.contiguous()), 4)
    scales = weight.scales.float() * _FP8_GAIN
    if scales.shape[1] == 1:
        return Packed(Type.fp8, in_panels(words), bias, by_output(scales))
    block = kernel_block(weight.scheme, weight.codes.shape[1])
    return Packed(Type.fp8, in_panels(_with_scales(words, scales)), bias, block=block)

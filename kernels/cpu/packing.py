"""Repacking weights, once, into the layout that linear.h reads in every build.

Outputs go in strips of four panels of 16. Panel p of every strip lies in the p-th quarter of the
matrix, so that a thread reads four long streams, which keeps more cache misses in flight than one.
"""

from dataclasses import dataclass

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


def _pack_codes(weight: QuantizedWeight, group: int, gated: bool, arena: Arena) -> Tensor:
    outputs, inputs = weight.codes.shape
    codes = pad(weight.codes, (0, -inputs % group)) if inputs % group else weight.codes
    words = codes.contiguous().view(torch.int32).view(outputs, -1, group // 4)
    if weight.scheme.bits == 4:
        words = words & 0x0F0F0F0F
        words = torch.add(words[..., 0::2], words[..., 1::2], alpha=16)
        words ^= -0x77777778  # 0x88888888: adds 8 to each signed nibble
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
        return Packed(Type.fp8, in_panels(weight.codes.view(torch.uint8)), bias, scales)
    group = kernel_group(weight.scheme, weight.codes.shape[1])
    kind = Type.int4 if weight.scheme.bits == 4 else Type.int8
    return Packed(kind, _pack_codes(weight, group, gated, arena), bias, group=group)

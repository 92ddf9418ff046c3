"""Repacking weights, once, into the layouts that the linear kernel reads.

Weights that tensor cores take as they are stay a plain matrix. All others become 32-bit words, in
the order in which a thread needs them, so that they are decoded in the registers that multiply.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from quantkit.formats.numbers.base import NumberFormat
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.numbers.integer import INT4, INT8
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.kernels.gpu.numeric import FP8_GAIN
from quantkit.kernels.gpu.target import Target
from quantkit.models.weights import Linear

PANEL = 128  # outputs are padded to a multiple of this, which every tile divides
RUN = 128  # inputs that are decoded together
Form = Literal["plain", "int4", "int8", "fp8"]
_FORMS: dict[NumberFormat, Form] = {INT4: "int4", INT8: "int8", FP8: "fp8"}


@dataclass(frozen=True)
class Packed:
    """In a `stack` of experts, each tensor has one more dimension, in front."""

    form: Form
    outputs: int  # with padding
    weights: Tensor  # plain: [outputs, inputs]. Otherwise int32 [runs, outputs, words]
    groups: Tensor | None = None  # int32 [runs, outputs, groups]: a 16-bit scale over a zero point
    scales: Tensor | None = None  # float32 [outputs], applied to the sums
    bias: Tensor | None = None


def runs_in_8_bits(scheme: Scheme, target: Target) -> bool:
    """Whether 8-bit tensor cores can multiply the codes as they are."""
    whole_rows = scheme.bits == 8 and scheme.symmetric and not scheme.group_size
    return bool(scheme.activations) and whole_rows and (scheme.number is INT8 or target.fp8)


def exponent(form: Form, half: torch.dtype) -> int:
    """The bits of a float whose lowest bits count in ones: 128 in bfloat16, or 1024 in float16."""
    return 0x4300 if form == "int4" and half == torch.bfloat16 else 0x6400


def _pad(x: Tensor, dim: int, multiple: int) -> Tensor:
    shape = list(x.shape)
    shape[dim] = -shape[dim] % multiple
    return torch.cat([x, x.new_zeros(shape)], dim) if shape[dim] else x


def _in_panels(x: Tensor, gated: bool) -> Tensor:
    """Eight gates are followed by their eight ups, which puts each pair in one thread."""
    halves = 2 if gated else 1
    x = _pad(torch.unflatten(x, 0, (halves, -1)), 1, PANEL // halves)
    return torch.unflatten(x, 1, (-1, 8)).transpose(0, 1).flatten(0, 2)


def _in_runs(x: Tensor, length: int) -> Tensor:
    return torch.unflatten(_pad(x, 1, length), 1, (-1, length)).transpose(0, 1)


def _words(codes: Tensor, bits: int) -> Tensor:
    """From unsigned codes. The inverse of decoding.py."""
    # An input's place in its run is [field, word, thread, half], from the slowest to the fastest.
    places = torch.unflatten(_in_runs(codes, RUN), 2, (16 // bits, bits, 4, 2))
    fields = places.permute(0, 1, 4, 3, 5, 2).flatten(2)
    if bits == 4:
        fields = fields[..., 0::2] | (fields[..., 1::2] << 4)
    return fields.contiguous().view(torch.int32)


def _groups(weight: QuantizedWeight, form: Form, half: torch.dtype) -> Tensor:
    """A zero point is stored as the float that its code would be decoded to."""
    scheme, inputs = weight.scheme, weight.codes.shape[1]
    group = math.gcd(scheme.group_size or RUN, RUN)
    repeats = -(-(scheme.group_size or inputs) // group)
    zeros = weight.zeros.to(torch.int16) + (exponent(form, half) + (1 << scheme.bits - 1))
    pairs = torch.stack([zeros, weight.scales.to(half).view(torch.int16)], 2)
    return pairs.view(torch.int32).expand(-1, -1, repeats).flatten(1)


def pack(layer: Linear, gated: bool, operand: torch.dtype, device: torch.device) -> Packed:
    """`operand` is the type of the layer's input."""

    def placed(x: Tensor) -> Tensor:
        return _in_panels(x.to(device), gated)

    weight = layer.weight
    bias = None if layer.bias is None else placed(layer.bias.float())
    if isinstance(weight, Tensor):
        matrix = _pad(placed(weight).to(operand), 1, 16).contiguous()
        return Packed("plain", len(matrix), matrix, bias=bias)
    scheme, codes = weight.scheme, placed(weight.codes.view(torch.uint8))
    form = scheme.number.look_up(_FORMS, "The GPU kernels")
    if operand.itemsize == 1:
        matrix, scales = _pad(codes, 1, 16).contiguous(), placed(weight.scales.float().flatten())
        return Packed("plain", len(codes), matrix.view(operand), scales=scales, bias=bias)
    if form == "fp8":
        scales = placed(weight.scales.float().flatten()) * FP8_GAIN.value
        return Packed("fp8", len(codes), _words(codes, 8), scales=scales, bias=bias)
    words = _words(codes + (1 << scheme.bits - 1), scheme.bits)
    per_run = RUN // math.gcd(scheme.group_size or RUN, RUN)
    groups = _in_runs(placed(_groups(weight, form, operand)), per_run).contiguous()
    return Packed(form, len(codes), words, groups, bias=bias)


def stack(parts: Iterable[Packed], count: int) -> Packed:
    """`count` layers of one form and size. Each is copied as it comes, so none is held twice."""
    tensors: dict[str, Any] = {}
    for i, part in enumerate(parts):
        for name, value in vars(part).items():
            if isinstance(value, Tensor):
                if i == 0:
                    tensors[name] = value.new_empty(count, *value.shape)
                tensors[name][i] = value
    return replace(part, **tensors)

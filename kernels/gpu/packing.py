"""Repacking weights, once, into the layouts that the linear kernel reads.

Weights that tensor cores take as they are stay a plain matrix. All others become 32-bit words, in
the order in which a thread needs them, so that they are decoded in the registers that multiply.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantkit.formats.numbers.base import NumberFormat
from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.numbers.integer import INT2, INT3, INT4, INT5, INT6, INT8
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.kernels.gpu.numeric import FP8_GAIN
from quantkit.kernels.gpu.target import Target
from quantkit.models.weights import Linear

PANEL = 128  # outputs are padded to a multiple of this, which every tile divides
RUN = 128  # inputs that are decoded together
_FORMS: dict[NumberFormat, str] = {
    number: number.name for number in (INT2, INT3, INT4, INT5, INT6, INT8, FP4, FP8)
}
_FP4_GAIN = 2.0**14  # an FP4 code's bits, laid over a float16's, are this much smaller


@dataclass(frozen=True)
class Packed:
    """In a `stack` of experts, each tensor has one more dimension, in front."""

    form: str  # "plain", or the name of a number format
    outputs: int  # with padding
    weights: Tensor  # plain: [outputs, inputs]. Otherwise int32 [runs, outputs, words]
    # int32 [runs, outputs, words]: a group's 16-bit scale over its zero point, or four FP4 scales.
    groups: Tensor | None = None
    scales: Tensor | None = None  # float32 [outputs], applied to the sums
    bias: Tensor | None = None

    @property
    def bits(self) -> int:
        """Of a code. A plain matrix has none."""
        return 0 if self.form == "plain" else self.weights.shape[-1] * 32 // RUN


def runs_in_8_bits(scheme: Scheme, target: Target) -> bool:
    """Whether 8-bit tensor cores can multiply the codes as they are."""
    whole_rows = scheme.bits == 8 and scheme.symmetric and not scheme.group_size
    return bool(scheme.activations) and whole_rows and (scheme.number is INT8 or target.fp8)


def exponent(bits: int, half: torch.dtype) -> int:
    """The bits of a float whose lowest bits count in ones: 128 in bfloat16, or 1024 in float16."""
    return 0x4300 if bits < 8 and half == torch.bfloat16 else 0x6400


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


def _plane(codes: Tensor, bits: int) -> Tensor:
    """The words of the lowest `bits`, a power of two, of each code."""
    # An input's place in its run is [field, word, thread, half], from the slowest to the fastest.
    places = torch.unflatten(_in_runs(codes, RUN), 2, (16 // bits, bits, 4, 2))
    fields = places.permute(0, 1, 4, 3, 5, 2).flatten(2)
    while bits < 8:
        fields = (fields[..., 0::2] & (1 << bits) - 1) | (fields[..., 1::2] << bits)
        bits *= 2
    return fields.contiguous().view(torch.int32)


def _words(codes: Tensor, bits: int) -> Tensor:
    """From unsigned codes. The inverse of decoding.py.

    A width that is no power of two has two planes: its low bits, and then the rest.
    """
    low = 1 << bits.bit_length() - 1
    if low == bits:
        return _plane(codes, bits)
    return torch.cat([_plane(codes, low), _plane(codes >> low, bits - low)], 2)


def _pairs(zeros: Tensor, scales: Tensor) -> Tensor:
    return torch.stack([zeros, scales.view(torch.int16)], 2).view(torch.int32)[..., 0]


def _coded(
    weight: QuantizedWeight, half: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Unsigned codes, what `Packed.groups` has for each group, and each output's scale."""
    scheme, codes, scales = weight.scheme, weight.codes.view(torch.uint8), weight.scales.float()
    if scheme.kind == "int":  # a zero point is stored as the float that its code is decoded to
        offset = 1 << scheme.bits - 1
        zeros = weight.zeros.to(torch.int16) + (exponent(scheme.bits, half) + offset)
        return codes + offset, _pairs(zeros, scales.to(half)), None
    if scheme.number is FP8 and not scheme.group_size:
        return codes, None, scales[:, 0] * FP8_GAIN.value
    # Groups' scales are kept over a unit for their row, at which 16 bits have range to spare.
    unit = scales.amax(1, keepdim=True)
    if scheme.number is FP8:
        relative = (scales / unit).nan_to_num() * FP8_GAIN.value  # a row of padding has no scale
        return codes, _pairs(weight.zeros.to(torch.int16), relative.to(half)), unit[:, 0]
    # An FP4 scale is the 8 bits below a float16's sign, which hold any E4M3 or power of two.
    unit = unit / 2**15 if weight.global_scale is None else 2**-7 / weight.global_scale
    unit = unit.nan_to_num(posinf=0)
    bits = (scales / unit).nan_to_num().half().view(torch.int16)
    nibbles = FP4.pack(weight.codes)
    codes = torch.stack([nibbles & 15, nibbles >> 4], 2).flatten(1)
    return codes, (bits + 64 >> 7).to(torch.uint8), unit[:, 0] * _FP4_GAIN


def pack(layer: Linear, gated: bool, operand: torch.dtype, device: torch.device) -> Packed:
    """`operand` is the type of the layer's input."""

    def placed(x: Tensor) -> Tensor:
        return _in_panels(x.to(device), gated)

    weight = layer.weight
    bias = None if layer.bias is None else placed(layer.bias.float())
    if isinstance(weight, Tensor):
        matrix = _pad(placed(weight).to(operand), 1, 16).contiguous()
        return Packed("plain", len(matrix), matrix, bias=bias)
    scheme = weight.scheme
    form = scheme.number.look_up(_FORMS, "The GPU kernels")
    if operand.itemsize == 1:
        matrix = _pad(placed(weight.codes.view(torch.uint8)), 1, 16).contiguous().view(operand)
        scales = placed(weight.scales.float().flatten())
        return Packed("plain", len(matrix), matrix, scales=scales, bias=bias)
    codes, groups, by_output = _coded(replace(weight, codes=weight.codes.to(device)), operand)
    words = _words(placed(codes), scheme.bits)
    if groups is not None:
        size = math.gcd(scheme.group_size or RUN, RUN)
        groups = groups.repeat_interleave(-(-(scheme.group_size or codes.shape[1]) // size), 1)
        groups = _in_runs(placed(groups), RUN // size).contiguous().view(torch.int32)
    by_output = None if by_output is None else placed(by_output)
    return Packed(form, words.shape[1], words, groups, by_output, bias)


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

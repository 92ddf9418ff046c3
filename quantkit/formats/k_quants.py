"""llama.cpp's K-quants, Q2_K to Q6_K, whose scales are themselves small integers.

In each super-block of 256 weights, a group's scale is a multiple of one fp16 unit. In the types
that have minimums, its minimum is a multiple of another, and a weight is scale * code - minimum.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantkit.formats.weight import QuantizedWeight, Scheme

SUPER_BLOCK = 256
_LEAST_UNIT = 2.0**-24  # the least fp16 above 0
# By bits: the size of a group, and the range of the multiples. Signed ones go with no minimum.
_TYPES = {2: (16, 0, 15), 3: (16, -32, 31), 4: (32, 0, 63), 5: (32, 0, 63), 6: (16, -128, 127)}
K_QUANTS = {
    bits: Scheme(bits, "k-quant", symmetric=lowest < 0, group_size=group)
    for bits, (group, lowest, _) in _TYPES.items()
}


def multiples(scheme: Scheme) -> tuple[int, int]:
    """The least and the most units that a scale or a minimum can be."""
    return _TYPES[scheme.bits][1:]


def peak(x: Tensor) -> Tensor:
    """The value of largest magnitude along the last axis, with its sign."""
    return x.gather(-1, x.abs().argmax(-1, keepdim=True))[..., 0]


def round_units(units: Tensor) -> Tensor:
    """To fp16, and never to 0, since rounding divides by them."""
    return units.abs().clamp(min=_LEAST_UNIT).copysign(units).half()


@dataclass(frozen=True)
class SuperScales:
    """Those of N rows, with B super-blocks and G groups in each."""

    units: Tensor  # [N, B, 2] in fp16: of the scales, and of the minimums
    scales: Tensor  # [N, G] multiples, as are the minimums, which a symmetric type has at 0
    minimums: Tensor

    @staticmethod
    def of(weight: QuantizedWeight) -> "SuperScales":
        assert weight.units is not None
        assert weight.offsets is not None
        both = torch.stack([weight.scales, -weight.offsets], -1)
        both = both.view(*weight.units.shape[:2], -1, 2) / weight.units[:, :, None]
        return SuperScales(weight.units, *both.round_().flatten(1, 2).to(torch.int8).unbind(-1))

    def values(self) -> tuple[Tensor, Tensor]:
        """Each group's scale and minimum, which float32 holds exactly."""
        units = self.units.float().repeat_interleave(self.scales.shape[1] // self.units.shape[1], 1)
        return self.scales * units[..., 0], self.minimums * units[..., 1]

    def weight(self, codes: Tensor, scheme: Scheme) -> QuantizedWeight:
        """Codes are signed, as all are in memory. Under a minimum, the lowest stands for 0."""
        scales, minimums = self.values()
        zero = 0 if scheme.symmetric else scheme.number.low
        zeros = torch.full_like(scales, zero, dtype=torch.int8)
        return QuantizedWeight(codes, scales, zeros, scheme, offsets=-minimums, units=self.units)


def scale_rows(weight: QuantizedWeight, factors: Tensor) -> QuantizedWeight:
    """Only the units change, so the result is still of its type."""
    parts = SuperScales.of(weight)
    units = round_units(parts.units * factors.view(-1, 1, 1))
    return SuperScales(units, parts.scales, parts.minimums).weight(weight.codes, weight.scheme)

"""4-bit floats, and the powers of two that scale them in MXFP4."""

import math

import torch
from torch import Tensor

from quantkit.formats.numbers.base import NumberFormat

_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_BY_NIBBLE = torch.cat([_SIZES, -_SIZES]).to(torch.float8_e4m3fn).view(torch.uint8)
# By byte, its two codes as one int16.
_PAIRS = torch.cartesian_prod(_BY_NIBBLE, _BY_NIBBLE).flip(1).view(torch.int16).flatten()
# By the byte of an E4M3 value that E2M1 has too.
_NIBBLES = torch.zeros(256, dtype=torch.uint8)
_NIBBLES[_BY_NIBBLE.long()] = torch.arange(16, dtype=torch.uint8)
_BIAS = 127
# By stored exponent. 255 stands for NaN, and the two below it let a weight overflow float32.
LARGEST_EXPONENT = 252
_POWERS = [math.ldexp(1, each - _BIAS) for each in range(LARGEST_EXPONENT + 1)]
_BY_EXPONENT = torch.tensor([*_POWERS, math.inf, math.inf, math.nan]).bfloat16()


def _looked_up(table: Tensor, indices: Tensor) -> Tensor:
    """In pieces, since torch widens indices to 32 bits."""
    table, pieces = table.to(indices.device), indices.reshape(-1).split(1 << 18)
    return torch.cat([table.index_select(0, piece.int()) for piece in pieces]).view(indices.shape)


def powers_of_two(exponents: Tensor) -> Tensor:
    """MXFP4's scales, from the bytes that store them."""
    return _looked_up(_BY_EXPONENT, exponents)


def exponents_of(powers: Tensor) -> Tensor:
    """The inverse of `powers_of_two`: float32 has the same bias."""
    return (powers.float().view(torch.int32) >> 23).to(torch.uint8)


class Fp4(NumberFormat):
    """E2M1. Codes are held as E4M3 values, and packed two to a byte with the first one low.

    Bit 3 of a nibble is the sign, so a code may be -0.
    """

    name, bits, dtype = "fp4", 4, torch.float8_e4m3fn
    low, high = -6.0, 6.0

    @property
    def levels(self) -> Tensor:
        return torch.cat([-_SIZES[1:].flip(0), _SIZES])

    def round_(self, steps: Tensor) -> Tensor:
        gap = steps.abs().mul_(0.5).floor_().clamp_(0.5, 2)  # between the levels on either side
        return steps.div_(gap).round_().mul_(gap)

    def pack(self, codes: Tensor) -> Tensor:
        nibbles = _looked_up(_NIBBLES, codes.view(torch.uint8))
        nibbles = torch.nn.functional.pad(nibbles, (0, codes.shape[1] % 2))
        return nibbles[:, 0::2] | nibbles[:, 1::2] << 4

    def unpack(self, packed: Tensor, columns: int) -> Tensor:
        return _looked_up(_PAIRS, packed).view(self.dtype)[:, :columns].contiguous()


FP4 = Fp4()

"""Signed integers."""

import torch
from torch import Tensor

from quantkit.formats.numbers.base import NumberFormat


class Integer(NumberFormat):
    """Packed as rows of int32 words, with column 0 in the lowest bits, and `low` stored as 0."""

    dtype = torch.int8

    def __init__(self, bits: int) -> None:
        assert bits in (4, 8), "no other width has a packing"
        self.name, self.bits = f"int{bits}", bits
        self.low, self.high = -(1 << bits - 1), (1 << bits - 1) - 1

    def round_(self, steps: Tensor) -> Tensor:
        return steps.round_()

    def pack(self, codes: Tensor) -> Tensor:
        unsigned = codes.view(torch.uint8) + (1 << self.bits - 1)
        unsigned = torch.nn.functional.pad(unsigned, (0, -codes.shape[1] % (32 // self.bits)))
        if self.bits == 4:
            unsigned = unsigned[:, 0::2] | unsigned[:, 1::2] << 4
        return unsigned.reshape(-1).view(torch.int32).view(len(codes), -1)

    def unpack(self, packed: Tensor, columns: int) -> Tensor:
        unsigned = packed.reshape(-1).view(torch.uint8)
        if self.bits == 4:
            # Spreading nibbles within int16 is several times as fast as interleaving.
            wide = unsigned.to(torch.int16)
            for piece in wide.split(1 << 19):  # each stays in cache through its passes
                piece.bitwise_or_(piece << 4).bitwise_and_(0x0F0F).view(torch.uint8).sub_(8)
            codes = wide.view(torch.int8)
        else:
            codes = (unsigned - 128).view(torch.int8)
        return codes.view(len(packed), -1)[:, :columns].contiguous()


INT4, INT8 = Integer(4), Integer(8)

"""Signed integers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.formats.numbers.base import NumberFormat

_PIECE_BYTES = 1 << 20  # so many stay in cache through the passes over them


def _lowest(bits: int, lane: int) -> int:
    """A mask of the lowest bits of each lane of an int64."""
    return sum((1 << bits) - 1 << start for start in range(0, 64, lane))


class Integer(NumberFormat):
    """Packed as rows of int32 words, with column 0 in the lowest bits, and `low` stored as 0.

    No bits are skipped, so a code of 3, 5 or 6 bits may lie across two words.
    """

    dtype = torch.int8

    def __init__(self, bits: int, name: str | None = None) -> None:
        self.name, self.bits = name or f"int{bits}", bits
        self.low, self.high = -(1 << bits - 1), (1 << bits - 1) - 1

    @property
    def levels(self) -> Tensor:
        return torch.arange(self.low, self.high + 1, dtype=torch.float32)

    def round_(self, steps: Tensor) -> Tensor:
        return steps.round_()

    def pack(self, codes: Tensor) -> Tensor:
        rows, columns = codes.shape
        unsigned = codes.view(torch.uint8) + (1 << self.bits - 1)
        unsigned = pad(unsigned, (0, -columns % 32)).reshape(-1)
        if self.bits == 4:
            unsigned = unsigned[0::2] | unsigned[1::2] << 4
        elif self.bits < 8:
            unsigned = self._squeeze(unsigned)
        words = unsigned.view(torch.int32).view(rows, -1)
        return words[:, : -(-columns * self.bits // 32)].contiguous()

    def unpack(self, packed: Tensor, columns: int) -> Tensor:
        if 32 % self.bits:
            packed = pad(packed, (0, -packed.shape[1] % self.bits))
        unsigned = packed.reshape(-1).view(torch.uint8)
        if self.bits == 4:
            # Spreading nibbles within int16 is several times as fast as interleaving.
            wide = unsigned.to(torch.int16)
            for piece in wide.split(_PIECE_BYTES // 2):
                piece.bitwise_or_(piece << 4).bitwise_and_(0x0F0F).view(torch.uint8).sub_(8)
            codes = wide.view(torch.int8)
        elif self.bits < 8:
            codes = self._spread(unsigned)
        else:
            codes = (unsigned - 128).view(torch.int8)
        return codes.view(len(packed), -1)[:, :columns].contiguous()

    def _squeeze(self, unsigned: Tensor) -> Tensor:
        """Close the gaps within each pair of codes, each four and each eight. Overwrites them."""
        for piece in unsigned.view(torch.int64).split(_PIECE_BYTES // 8):
            for count in (1, 2, 4):
                mask = _lowest(count * self.bits, 16 * count)
                upper = (piece >> 8 * count).bitwise_and_(mask)
                piece.bitwise_and_(mask).bitwise_or_(upper.bitwise_left_shift_(count * self.bits))
        return unsigned.view(-1, 8)[:, : self.bits].reshape(-1)

    def _spread(self, dense: Tensor) -> Tensor:
        """The inverse of `_squeeze`, as signed codes."""
        wide = pad(dense.view(-1, self.bits), (0, 8 - self.bits)).view(-1).view(torch.int64)
        for piece in wide.split(_PIECE_BYTES // 8):
            for count in (4, 2, 1):
                mask = _lowest(count * self.bits, 16 * count)
                upper = (piece >> count * self.bits).bitwise_and_(mask)
                piece.bitwise_and_(mask).bitwise_or_(upper.bitwise_left_shift_(8 * count))
            piece.view(torch.int8).sub_(1 << self.bits - 1)
        return wide.view(torch.int8)


INT2, INT3, INT4, INT5, INT6, INT8 = map(Integer, (2, 3, 4, 5, 6, 8))

"""8-bit floats."""

import torch
from torch import Tensor

from quantkit.formats.numbers.base import NumberFormat


class Fp8(NumberFormat):
    """E4M3, with no infinities. Files have a dtype for it, so packing changes nothing."""

    name, bits, dtype = "fp8", 8, torch.float8_e4m3fn
    low, high = -448.0, 448.0

    @property
    def levels(self) -> Tensor:
        sizes = torch.arange(0x7F, dtype=torch.uint8).view(self.dtype).float()  # 0x7F is NaN
        return torch.cat([-sizes[1:].flip(0), sizes])

    def round_(self, steps: Tensor) -> Tensor:
        return steps.copy_(steps.to(self.dtype))

    def pack(self, codes: Tensor) -> Tensor:
        return codes

    def unpack(self, packed: Tensor, columns: int) -> Tensor:
        return packed.to(self.dtype)


FP8 = Fp8()

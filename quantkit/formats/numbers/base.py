"""What a number format owns: its range, its rounding, that of its scales, and its packing."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from quantkit.errors import QuantkitError

V = TypeVar("V")


class NumberFormat(ABC):
    name: str
    bits: int
    dtype: torch.dtype  # of codes in memory
    low: float
    high: float

    @property
    @abstractmethod
    def levels(self) -> Tensor:
        """Every value that a code can have, once each, ascending, in float32."""

    @abstractmethod
    def round_(self, steps: Tensor) -> Tensor:
        """Round floats to the nearest codes, in place. They must be within the range."""

    def round_scales(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Positive scales as they are stored. Rounded up, so that they still cover their range."""
        info = torch.finfo(dtype)
        scales = scales.clamp(min=max(info.tiny * info.eps, 2.0**-60))
        stored = scales.to(dtype)
        return torch.where(stored < scales, stored.nextafter(stored.new_tensor(torch.inf)), stored)

    @abstractmethod
    def pack(self, codes: Tensor) -> Tensor:
        """Rows of codes in their most compact stored form."""

    @abstractmethod
    def unpack(self, packed: Tensor, columns: int) -> Tensor:
        """The inverse of `pack`."""

    def look_up(self, table: Mapping["NumberFormat", V], user: str) -> V:
        """Back ends and exporters list the formats they know, so a new one is never misread."""
        if self not in table:
            raise QuantkitError(f"{user} cannot take {self.name} weights. Use another recipe.")
        return table[self]

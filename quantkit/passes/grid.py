"""Scales and zero points, and rounding onto the grid that they make."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantkit.formats.weight import QuantizedWeight, Scheme

_BLOCK_WEIGHTS = 1 << 18  # searches go through this many at a time, to stay in cache


def block_rows(weight: Tensor) -> int:
    return max(1, _BLOCK_WEIGHTS // weight.shape[1]) if weight.is_cpu else len(weight)


def in_groups(weight: Tensor, scheme: Scheme) -> Tensor:
    return torch.unflatten(weight, -1, (-1, scheme.group_size or weight.shape[-1]))


@dataclass(frozen=True)
class Grid:
    scheme: Scheme
    dtype: torch.dtype  # in which the scales are stored, and which they already fit
    scales: Tensor  # [N, G, 1], in float32
    zeros: Tensor  # the same

    @staticmethod
    def spanning(least: Tensor, most: Tensor, scheme: Scheme, dtype: torch.dtype) -> "Grid":
        """The finest grid that holds zero and each group's range."""
        low, high = scheme.code_range
        least, most = least.clamp(max=0), most.clamp(min=0)
        width = 2 * most.maximum(-least) if scheme.symmetric else most - least
        scales = scheme.number.round_scales(width / (high - low), dtype).float()
        if scheme.symmetric:
            return Grid(scheme, dtype, scales, torch.zeros_like(scales))
        return Grid(scheme, dtype, scales, (low - (least / scales).round()).clamp(low, high))

    @staticmethod
    def covering(weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> "Grid":
        groups = in_groups(weight, scheme)
        return Grid.spanning(groups.amin(-1, True), groups.amax(-1, True), scheme, dtype)

    @property
    def limits(self) -> tuple[Tensor, Tensor]:
        """The steps that codes can reach on each side of the zero point."""
        low, high = self.scheme.code_range
        return low - self.zeros, high - self.zeros

    def centred(self, weight: Tensor) -> Tensor:
        """The weight less the grid's offsets, for passes that divide by `scales` themselves."""
        return weight

    def steps(self, weight: Tensor) -> Tensor:
        """The nearest codes less their zero points, as [N, G, group]."""
        steps = in_groups(weight, self.scheme) / self.scales
        return self.scheme.number.round_(steps.clamp_(*self.limits))

    def error(self, weight: Tensor) -> Tensor:
        """What rounding adds to the weight, as [N, G, group]."""
        return self.steps(weight).mul_(self.scales).sub_(in_groups(weight, self.scheme))

    def encode(self, steps: Tensor) -> QuantizedWeight:
        """Overwrites `steps`."""
        codes = steps.add_(self.zeros).flatten(1)
        return QuantizedWeight(
            codes.to(self.scheme.number.dtype).contiguous(),
            self.scales[..., 0].to(self.dtype),
            self.zeros[..., 0].to(torch.int8),
            self.scheme,
        )

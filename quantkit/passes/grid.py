"""Scales and zero points, and rounding onto the grid that they make."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.weight import QuantizedWeight, Scheme

_BLOCK_WEIGHTS = 1 << 18  # searches go through this many at a time, to stay in cache
# NVFP4's scales keep to E4M3's normal numbers, whose steps are even and which no kernel flushes.
E4M3_SCALES = (2.0**-6, FP8.high)
MXFP4_SCALES = (2.0**-60, 2.0**60)


def block_rows(weight: Tensor) -> int:
    return max(1, _BLOCK_WEIGHTS // weight.shape[1]) if weight.is_cpu else len(weight)


def in_groups(weight: Tensor, scheme: Scheme) -> Tensor:
    return torch.unflatten(weight, -1, (-1, scheme.group_size or weight.shape[-1]))


def over_blocks(values: Tensor, scheme: Scheme, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Give the rows that share scales one result of their [N, G, 1] values. 0 must be neutral."""
    if not (rows := scheme.block_rows):
        return values
    blocks = torch.unflatten(pad(values, (0, 0, 0, 0, 0, -len(values) % rows)), 0, (-1, rows))
    return reduce(blocks, 1).repeat_interleave(rows, 0)[: len(values)]


def ranges(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The least and the most that each scale must reach, as [N, G, 1]."""
    groups = in_groups(weight, scheme)
    return (
        over_blocks(groups.amin(-1, True), scheme, torch.amin),
        over_blocks(groups.amax(-1, True), scheme, torch.amax),
    )


def _power_below(x: Tensor) -> Tensor:
    """The largest power of two that is no more than each positive, normal float32."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


@dataclass(frozen=True)
class Grid:
    scheme: Scheme
    dtype: torch.dtype  # in which the weight holds its scales, and which they already fit
    scales: Tensor  # [N, G, 1], in float32
    zeros: Tensor  # the same
    global_scale: Tensor | None = None  # NVFP4's, with no dimensions; `scales` has it divided out

    @staticmethod
    def spanning(least: Tensor, most: Tensor, scheme: Scheme, dtype: torch.dtype) -> "Grid":
        """The finest grid that holds zero and each group's range. Not for FP4."""
        low, high = scheme.code_range
        least, most = least.clamp(max=0), most.clamp(min=0)
        width = 2 * most.maximum(-least) if scheme.symmetric else most - least
        scales = scheme.number.round_scales(width / (high - low), dtype).float()
        if scheme.symmetric:
            return Grid(scheme, dtype, scales, torch.zeros_like(scales))
        return Grid(scheme, dtype, scales, (low - (least / scales).round()).clamp(low, high))

    @staticmethod
    def covering(weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> "Grid":
        """The grid of plain rounding."""
        if scheme.is_k_quant:
            from quantkit.passes import k_grid  # which builds on this class

            return k_grid.covering(weight, scheme)
        least, most = ranges(weight, scheme)
        if scheme.number is FP4:
            return Grid._for_fp4(most.maximum(-least).float(), scheme)
        return Grid.spanning(least, most, scheme, dtype)

    @staticmethod
    def _for_fp4(peaks: Tensor, scheme: Scheme) -> "Grid":
        zeros = torch.zeros_like(peaks)
        if scheme.is_mxfp4:  # each peak lands from 3.5 to 7, where it errs by a seventh at most
            scales = _power_below((peaks / 3.5).clamp_(*MXFP4_SCALES))
            return Grid(scheme, torch.bfloat16, scales, zeros)
        # A power of two makes every weight exact in bfloat16. The largest scale is left room to
        # double, for the search and for channel scales.
        overall = _power_below(FP4.high * FP8.high / 2 / peaks.max().clamp(min=2.0**-40))
        scales = FP8.round_((peaks * (overall / FP4.high)).clamp_(*E4M3_SCALES)) / overall
        return Grid(scheme, torch.float32, scales, zeros, overall)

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
        overall = self.global_scale
        return QuantizedWeight(
            codes.to(self.scheme.number.dtype).contiguous(),
            self.scales[..., 0].to(self.dtype),
            self.zeros[..., 0].to(torch.int8),
            self.scheme,
            global_scale=None if overall is None else overall.repeat(len(codes), 1),
        )

"""Weight clipping: a narrower range costs a group's few largest weights, and helps the rest."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from quantkit.calibration.statistics import StatsLevel
from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.numbers.fp8 import FP8
from quantkit.passes import k_grid
from quantkit.passes.base import Pass, Stage
from quantkit.passes.grid import (
    E4M3_SCALES,
    MXFP4_SCALES,
    Grid,
    block_rows,
    in_groups,
    over_blocks,
    ranges,
)
from quantkit.passes.problem import Problem

_CANDIDATES = 11
# By bits. The fewer codes there are, the more a finer step is worth, and the less the extremes.
_NARROWEST = {2: 0.4, 3: 0.55, 4: 0.7, 5: 0.9, 6: 0.94, 8: 0.97}
_E4M3_STEPS = 8  # from one power of two to the next


def _narrowed(rows: Tensor, whole: Grid, narrowest: float, signed: bool) -> tuple[Tensor, Tensor]:
    """The scales and zero points to try, each as [candidates, rows, G, 1]."""
    scheme = whole.scheme
    (low, high), (least, most) = scheme.code_range, ranges(rows, scheme)
    ratios = torch.linspace(1, narrowest, _CANDIDATES, device=rows.device).view(-1, 1, 1, 1)
    every = Grid.spanning(least * ratios, most * ratios, scheme, whole.dtype)
    scales, zeros = every.scales, every.zeros
    if signed and scheme.symmetric and low != -high:
        return torch.cat([scales, -scales]), torch.cat([zeros, zeros])
    if scheme.bits < 4 and not scheme.symmetric:
        # One step is so much of the range that the second nearest zero point often does better.
        exact = low - least.clamp(max=0) * ratios / scales
        other = (zeros + (exact - zeros).sign()).clamp(low, high)
        return torch.cat([scales, scales]), torch.cat([zeros, other])
    return scales, zeros


def _neighbours(scales: Tensor, whole: Grid, narrowest: float) -> Tensor:
    """FP4's scales to try. Its levels crowd towards 0, so a wider range often errs less."""
    if whole.global_scale is None:
        factors = scales.new_tensor([1, 2, 0.5] if narrowest < 1 else [1, 2])
        return (scales * factors.view(-1, 1, 1, 1)).clamp_(*MXFP4_SCALES)
    below = min(round(-_E4M3_STEPS * math.log2(narrowest)), _E4M3_STEPS)
    steps = sorted(range(-below, _E4M3_STEPS - 1), key=abs)  # the last takes a peak past 4
    codes = (scales * whole.global_scale).to(FP8.dtype).view(torch.uint8).short()
    ends = torch.tensor(E4M3_SCALES).to(FP8.dtype).view(torch.uint8).tolist()
    codes = (codes + codes.new_tensor(steps).view(-1, 1, 1, 1)).clamp_(*ends)
    return codes.to(torch.uint8).view(FP8.dtype).float() / whole.global_scale


def search_grid(
    problem: Problem,
    narrowest: float | None,
    cost: Callable[[Tensor], Tensor],
    signed: bool = False,
) -> None:
    """Give each group its cheapest range. `cost` maps errors [rows, G, group] to their costs."""
    scheme = problem.scheme
    assert scheme is not None
    narrowest = narrowest or _NARROWEST[scheme.bits]
    if scheme.is_k_quant:
        blocks = (x * problem.scales for x in problem.weight.split(block_rows(problem.weight)))
        ratios = torch.linspace(1, narrowest, _CANDIDATES).tolist()
        problem.grid = k_grid.search(blocks, scheme, ratios, cost)
        return
    whole = Grid.covering(problem.weight * problem.scales, scheme, problem.dtype)
    shared = scheme.block_rows or 1
    count = -(-block_rows(problem.weight) // shared) * shared
    best_scales, best_zeros = [], []
    for rows, plain in zip(problem.weight.split(count), whole.scales.split(count), strict=True):
        rows = rows * problem.scales
        if scheme.number is FP4:
            scales = _neighbours(plain, whole, narrowest)
            zeros = torch.zeros_like(scales)
        else:
            scales, zeros = _narrowed(rows, whole, narrowest, signed)
        grids = (replace(whole, scales=s, zeros=z) for s, z in zip(scales, zeros, strict=True))
        costs = (cost(grid.error(rows)).sum(-1, True) for grid in grids)
        best = torch.stack([over_blocks(each, scheme, torch.sum) for each in costs]).min(0, True)
        best_scales.append(scales.gather(0, best.indices)[0])
        best_zeros.append(zeros.gather(0, best.indices)[0])
    problem.grid = replace(whole, scales=torch.cat(best_scales), zeros=torch.cat(best_zeros))


class Clip(Pass):
    """An MSE search, on the error that is left after GPTQ's error feedback."""

    name: ClassVar = "clip"
    stage: ClassVar = Stage.CLIP
    stats_level: ClassVar = StatsLevel.HESSIAN

    narrowest: float | None = Field(default=None, gt=0, le=1)  # None suits the bits
    # Codes reach one step further below 0 than above. A negative scale turns that step round.
    signed: bool = False

    def apply(self, problem: Problem) -> None:
        assert problem.scheme is not None
        costs = in_groups(problem.factor.costs / problem.scales.square(), problem.scheme)
        search_grid(problem, self.narrowest, lambda error: error.square_().mul_(costs), self.signed)

"""Weight clipping: a narrower range costs a group's few largest weights, and helps the rest."""

from collections.abc import Callable
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from quantkit.calibration.statistics import StatsLevel
from quantkit.passes.base import Pass, Stage
from quantkit.passes.grid import Grid, block_rows, in_groups
from quantkit.passes.problem import Problem

_CANDIDATES = 11


def search_grid(
    problem: Problem, narrowest: float, cost: Callable[[Tensor], Tensor], signed: bool = False
) -> None:
    """Give each group its cheapest range. `cost` maps errors [rows, G, group] to their costs."""
    scheme, dtype = problem.scheme, problem.dtype
    assert scheme is not None
    ratios = torch.linspace(1, narrowest, _CANDIDATES, device=problem.weight.device)
    ratios = ratios.view(-1, 1, 1, 1)
    scales, zeros = [], []
    for rows in problem.weight.split(block_rows(problem.weight)):
        rows = rows * problem.scales
        groups = in_groups(rows, scheme)
        least, most = groups.amin(-1, True), groups.amax(-1, True)
        every = Grid.spanning(least * ratios, most * ratios, scheme, dtype)
        if signed and scheme.symmetric and scheme.number.low != -scheme.number.high:
            both = torch.cat([every.scales, -every.scales])
            every = Grid(scheme, dtype, both, torch.zeros_like(both))
        grids = (Grid(scheme, dtype, *pair) for pair in zip(every.scales, every.zeros, strict=True))
        costs = torch.stack([cost(grid.error(rows)).sum(-1, True) for grid in grids])
        best = costs.min(0, keepdim=True).indices
        scales.append(every.scales.gather(0, best)[0])
        zeros.append(every.zeros.gather(0, best)[0])
    problem.grid = Grid(scheme, dtype, torch.cat(scales), torch.cat(zeros))


class Clip(Pass):
    """An MSE search, on the error that is left after GPTQ's error feedback."""

    name: ClassVar = "clip"
    stage: ClassVar = Stage.CLIP
    stats_level: ClassVar = StatsLevel.HESSIAN

    narrowest: float = Field(default=0.7, gt=0, le=1)
    # Codes reach one step further below 0 than above. A negative scale turns that step round.
    signed: bool = False

    def apply(self, problem: Problem) -> None:
        assert problem.scheme is not None
        costs = in_groups(problem.factor.costs / problem.scales.square(), problem.scheme)
        search_grid(problem, self.narrowest, lambda error: error.square_().mul_(costs), self.signed)

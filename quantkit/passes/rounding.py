"""The passes that choose the codes."""

from typing import ClassVar

import torch
from pydantic import Field

from quantkit.calibration.statistics import StatsLevel
from quantkit.passes.base import Pass, Stage
from quantkit.passes.grid import in_groups
from quantkit.passes.problem import Problem

_BLOCK = 64  # columns between two matrix products


class Rtn(Pass):
    """Rounds each weight to the nearest code."""

    name: ClassVar = "rtn"
    stage: ClassVar = Stage.ROUND
    stats_level: ClassVar = StatsLevel.NONE

    def apply(self, problem: Problem) -> None:
        grid = problem.final_grid()
        problem.result = grid.encode(grid.steps(problem.weight * problem.scales))


class Gptq(Pass):
    """Rounds a column at a time, each making up for those before it (Frantar et al., 2022).

    With H = LL' and errors E, the loss is |EL|^2. Column j of EL holds only the errors of columns
    j and later, so going backwards each can be minimised in turn. The codes are GPTQ's, and H
    is never inverted. Groups are fixed first, so the order leaves no trace in the checkpoint.
    """

    name: ClassVar = "gptq"
    stage: ClassVar = Stage.ROUND
    stats_level: ClassVar = StatsLevel.HESSIAN

    damping: float = Field(default=0.01, ge=0, le=100)  # of the mean of the Hessian's diagonal
    act_order: bool = True

    def apply(self, problem: Problem) -> None:
        grid, order, lower = problem.final_grid(), problem.factor.order, problem.factor.lower
        number, channel_scales = grid.scheme.number, problem.scales[order, None]
        # It holds each column's error once that is rounded.
        errors = grid.centred(problem.weight * problem.scales).T[order].contiguous()
        steps = torch.empty_like(errors, dtype=torch.float16)  # which holds every code exactly
        scales, low, high = (x[..., 0].T.contiguous() for x in (grid.scales, *grid.limits))
        columns, group_size = order.tolist(), len(order) // len(scales)
        for start in reversed(range(0, len(order), _BLOCK)):
            block = errors[start : start + _BLOCK]
            size = len(block)
            feedback = lower[start:, start : start + size] / channel_scales[start:]
            feedback = (feedback / feedback.diagonal()).T
            targets = torch.addmm(block, feedback[:, size:], errors[start + size :])
            for j in reversed(range(size)):
                column = columns[start + j]
                group = column // group_size
                target = targets[j].addmv_(block[j + 1 :].T, feedback[j, j + 1 : size])
                number.round_(target.div_(scales[group]).clamp_(low[group], high[group]))
                if problem.kept is not None:
                    target.mul_(problem.kept[:, column])
                block[j].addcmul_(target, scales[group], value=-1)
            steps[order[start : start + size]] = targets.half()
        problem.result = grid.encode(in_groups(steps.T, grid.scheme))

"""Error compensation: refitting a site to the float model's outputs, to undo earlier errors.

The idea is that of QEP, GPTAQ and Qronos.
"""

from typing import ClassVar

import torch
from pydantic import Field

from quantkit.calibration.statistics import StatsLevel
from quantkit.passes.base import Pass, Stage
from quantkit.passes.problem import Problem


class Compensate(Pass):
    name: ClassVar = "compensate"
    stage: ClassVar = Stage.COMPENSATE
    stats_level: ClassVar = StatsLevel.FLOAT_OUTPUTS

    strength: float = Field(default=0.5, ge=0, le=1)  # all the way fits the samples' noise

    def apply(self, problem: Problem) -> None:
        """Move towards the least-squares weight, whose ridge pulls it to the original."""
        weight, factor, cross = problem.weight, problem.factor, problem.statistics.cross
        if not problem.is_last:  # there the targets are the float inputs, which are narrower
            cross = weight @ cross
        restore = factor.order.argsort()
        for rows, pull in zip(weight.split(1024), cross.split(1024), strict=True):
            best = pull.add(rows, alpha=factor.ridge)[:, factor.order].T
            best = torch.linalg.solve_triangular(factor.lower, best, upper=False)
            best = torch.linalg.solve_triangular(factor.lower.T, best, upper=True)
            rows.lerp_(best.T[:, restore], self.strength)
        if problem.kept is not None:
            weight.mul_(problem.kept)

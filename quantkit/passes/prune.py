"""Removing MLP channels or whole layers, and refitting the weights that are left."""

from typing import ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from quantkit.calibration.statistics import StatsLevel
from quantkit.passes.base import Pass, Stage
from quantkit.passes.compensate import Compensate
from quantkit.passes.problem import Problem
from quantkit.passes.settings import mistake

_ROUNDS = 48  # enough that two channels which stand in for each other seldom leave together


class Prune(Pass):
    """It goes through the whole float model before any other pass starts."""

    name: ClassVar = "prune"
    stage: ClassVar = Stage.PRUNE
    stats_level: ClassVar = StatsLevel.FLOAT_OUTPUTS

    channels: float = Field(default=0.25, ge=0, lt=1)  # the fraction that every MLP loses
    layers: int = Field(default=0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _layers_alone(cls, given: object) -> object:
        """Whoever names only layers does not expect to lose channels too."""
        return {"channels": 0, **given} if isinstance(given, dict) and "layers" in given else given

    @model_validator(mode="after")
    def _removes_something(self) -> Self:
        if not (self.channels or self.layers):
            raise mistake("prune removes nothing. Give it `channels: 0.25` or `layers: 2`.")
        return self

    def apply(self, problem: Problem) -> None:
        """Refit a site to make up for what was removed before it."""
        Compensate().apply(problem)


def drop_columns(problem: Problem, count: int) -> Tensor:
    """Zero `count` columns, refit the others by least squares, and return those in order.

    This is Optimal Brain Surgeon (Hassibi and Stork, 1992) on whole columns: once the others have
    made up for it, losing column j adds |W_j|^2 / (H^-1)_jj to the squared error.
    """
    order = problem.factor.order
    weight, inverse = problem.weight[:, order], torch.cholesky_inverse(problem.factor.lower)
    kept = torch.ones_like(order, dtype=torch.bool)
    step = -(-count // _ROUNDS)
    for done in range(0, count, step):
        costs = (weight.square().sum(0) / inverse.diagonal()).where(kept, torch.inf)
        leaving = costs.argsort(stable=True)[: min(step, count - done)]
        rows = inverse[leaving]
        update = torch.linalg.solve(rows[:, leaving], rows)
        weight.addmm_(weight[:, leaving], update, alpha=-1)
        inverse.addmm_(rows.T, update, alpha=-1)
        kept[leaving] = False
    problem.weight[:, order] = weight.mul_(kept)
    return order[kept].sort().values

"""The passes that choose the codes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from quantkit.calibration.fisher import OutputHessian
from quantkit.calibration.statistics import StatsLevel
from quantkit.kernels.products import product
from quantkit.kernels.rounding import TILE_COLUMNS, WIDEST_BEAM, Tile, round_tiles
from quantkit.passes.base import Pass, Stage
from quantkit.passes.grid import Grid, in_groups
from quantkit.passes.problem import ActOrder, Problem

_DAMPING_FLOOR = 0.1  # of the mean diagonal entry, for rows that few gradients reached
_LEAST_STEP = 1e-3  # of the largest, since a row of zeros has next to none
_MOST_ERROR_TAKEN = 1.0  # by a row from the others, over that of its own rounding; 0.3 is typical


class _RowBlock(NamedTuple):
    rows: Tensor
    feedback: Tensor | None  # between them, as a `Tile` takes it


def _independent_rows(problem: Problem) -> list[_RowBlock]:
    return [_RowBlock(torch.arange(len(problem.weight), device=problem.weight.device), None)]


def _round(problem: Problem, grid: Grid, blocks: Sequence[_RowBlock], beam: int) -> None:
    """A strip of columns at a time. Its targets take the earlier strips' errors in one product."""
    order, lower = problem.factor.order, problem.factor.lower
    rows = torch.cat([block.rows for block in blocks])
    spans = [*starmap(slice, pairwise(accumulate((len(x.rows) for x in blocks), initial=0)))]
    channel_scales, groups = problem.scales[order, None], order * grid.scales.shape[1] // len(order)
    # It holds each weight's error once that is rounded.
    errors = grid.centred(problem.weight * problem.scales)[rows[:, None], order]
    steps = torch.empty_like(errors, dtype=torch.float16)  # which holds every code exactly
    by_group = [x[rows, :, 0] for x in (grid.scales, *grid.limits)]
    for start in reversed(range(0, len(order), TILE_COLUMNS)):
        strip = slice(start, start + TILE_COLUMNS)
        places = rows[:, None], order[strip]
        feedback = lower[start:, strip] / channel_scales[start:]
        pivots = feedback.diagonal().clone()
        feedback /= pivots
        scales, low, high = (x.index_select(1, groups[strip]) for x in by_group)
        if problem.kept is not None:
            low, high = (limit * problem.kept[places] for limit in (low, high))
        targets, costs = product(errors[:, start:], feedback), (pivots / pivots.max()).square()
        within = feedback[: len(pivots)].contiguous()
        tiles = [
            Tile(targets[own], scales[own], low[own], high[own], costs, within, block.feedback)
            for block, own in zip(blocks, spans, strict=True)
        ]
        taken = torch.cat(round_tiles(tiles, grid.scheme.number, beam))
        errors[:, strip].addcmul_(taken, scales, value=-1)
        steps[places] = taken.half()
    problem.result = grid.encode(in_groups(steps, grid.scheme))


def _bounded(feedback: Tensor) -> Tensor:
    """Weaken the feedback, given in steps, to any row that would take on too much of others' error.

    To Ho, the gate of a neuron that the samples hardly fire is a free place for that error. With
    several steps of it in each weight, the neuron fires on other text.
    """
    own = torch.eye(len(feedback), device=feedback.device)
    taken = torch.linalg.solve_triangular(feedback, own, upper=True).sub_(own)
    kept = (_MOST_ERROR_TAKEN / taken.norm(dim=1, keepdim=True)).clamp(max=1)
    if (kept == 1).all():
        return feedback
    bounded: Tensor = torch.linalg.solve_triangular(own + kept * taken, own, upper=True)
    return bounded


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
    act_order: ActOrder = True

    def apply(self, problem: Problem) -> None:
        _round(problem, problem.final_grid(), _independent_rows(problem), beam=1)


class TwoSided(Gptq):
    """GPTQ with feedback between rows too, which is YAQA's idea (Tseng et al., 2025).

    The model's KL divergence is about tr(Ho E H E'), where Ho is the Hessian on the site's outputs.
    With Ho = MM' that is |M'EL|^2, so rows make up for each other through M, as columns do by L.
    """

    name: ClassVar = "two_sided"

    act_order: ActOrder = "outputs"
    # Ho comes from few tokens, and is only one factor of an approximation, so it needs far more
    # damping than H. This is a share of each row's own diagonal entry.
    output_damping: float = Field(default=0.8, ge=0.01, le=100)
    beam: int = Field(default=8, ge=1, le=WIDEST_BEAM)  # partial roundings of a row that are kept
    gradient_share: float = Field(default=0.375, gt=0, le=1)  # of the samples, from which Ho comes

    def apply(self, problem: Problem) -> None:
        grid = problem.final_grid()
        steps = grid.scales[..., 0].square().mean(1).sqrt()
        blocks = [self._ordered(each, steps) for each in problem.output_hessians]
        _round(problem, grid, blocks or _independent_rows(problem), self.beam)

    def _ordered(self, hessian: OutputHessian, steps: Tensor) -> _RowBlock:
        """The rows whose errors cost most go last, and so are rounded first."""
        rows, matrix = hessian.rows.to(steps.device), hessian.matrix.to(steps.device)
        # A row's errors are in proportion to its step, so that is the unit to damp and sort in.
        units = (steps[rows] / steps[rows].max()).clamp(min=_LEAST_STEP)
        matrix = matrix / matrix.diagonal().max() * units * units[:, None]
        energy = matrix.diagonal()
        energy += self.output_damping * (energy + _DAMPING_FLOOR * energy.mean())
        order = energy.argsort(stable=True)
        lower, failed = torch.linalg.cholesky_ex(matrix[order][:, order])
        if failed or not lower.isfinite().all():  # the gradients were all zero, or overflowed
            return _RowBlock(rows, None)
        feedback, units = _bounded((lower / lower.diagonal()).T), units[order]
        return _RowBlock(rows[order], (feedback * units[:, None] / units).contiguous())

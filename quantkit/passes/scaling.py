"""Passes that scale a site's input channels. Each searches on calibration statistics alone."""

from collections.abc import Callable, Iterable
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from quantkit.calibration.statistics import StatsLevel
from quantkit.formats.weight import Scheme
from quantkit.kernels.reference import fake_quantize
from quantkit.passes.base import Pass, Stage
from quantkit.passes.clip import search_grid
from quantkit.passes.fold import Fold
from quantkit.passes.grid import Grid, in_groups
from quantkit.passes.problem import Problem

_SEARCH_ROWS, _REFINED_ROWS = 512, 2048
_REFINING_ROUNDS = 6
_LARGEST_SCALE = 1e3
# The schemes that a search assumes when its site stays in float.
_INT4 = Scheme(4, symmetric=False)
_W8A8 = Scheme(8, activations="dynamic")


def _choose(
    problem: Problem,
    inputs: Tensor,
    weights: Tensor,
    powers: Iterable[tuple[float, float]],
    cost: Callable[[Tensor], Tensor],
    also: Iterable[Tensor] = (),
) -> None:
    """Take the cheapest of the scales inputs^a / weights^b, and of those whose logs are `also`."""
    if problem.fold is None:
        return
    # A dead channel has a size of 0, which must not become a scale.
    tied = (problem.fold.tie(size) for size in (inputs, weights))
    inputs, weights = (size.clamp(min=1e-3 * size.median() + 1e-20).log() for size in tied)
    exponents = (*(a * inputs - b * weights for a, b in powers), *also)
    candidates = [(x - x.mean()).exp().clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE) for x in exponents]
    if problem.fold.coarse:
        candidates = [problem.fold.snap(scales) for scales in candidates]
    problem.scales = problem.fold.snap(min(candidates, key=lambda scales: cost(scales).item()))


def _some_rows(weight: Tensor, most: int = _SEARCH_ROWS) -> Tensor:
    return weight[:: -(-len(weight) // most)]


def _rounding_error(rows: Tensor, scales: Tensor, scheme: Scheme) -> Tensor:
    scaled = rows * scales
    return Grid.covering(scaled, scheme, torch.float32).error(scaled).flatten(1).div_(scales)


class SmoothQuant(Pass):
    """Moves the outliers of activations into the weights (Xiao et al., 2022)."""

    name: ClassVar = "smoothquant"
    stage: ClassVar = Stage.SCALE
    stats_level: ClassVar = StatsLevel.RANGES

    strength: float | None = Field(default=None, ge=0, le=1)  # None searches at each site

    def apply(self, problem: Problem) -> None:
        scheme, rows = problem.scheme or _W8A8, _some_rows(problem.weight)
        peak, sample = problem.statistics.peak, problem.statistics.sample
        input_energy = sample.square().sum(0)
        weight_energy = problem.weight.square().mean(0)

        def cost(scales: Tensor) -> Tensor:
            """The noise in the outputs, taking the errors of channels to be independent."""
            noise = _rounding_error(rows, scales, scheme).square_().mean(0) @ input_energy
            if scheme.activations:
                x, static = sample / scales, scheme.activations == "static"
                step = (peak / scales).max() / scheme.input_number.high if static else None
                rounded = fake_quantize(x, scheme.input_number, step, scheme.input_group)
                noise += rounded.sub_(x).square_().sum(0) @ (weight_energy * scales.square())
            return noise

        searched = [(0.0, 0.0), *((i / 20, 1 - i / 20) for i in range(4, 21))]
        powers = searched if self.strength is None else [(self.strength, 1 - self.strength)]
        _choose(problem, peak, problem.weight.abs().amax(0), powers, cost)


class Awq(Pass):
    """Scales up the weights of salient channels, then clips (Lin et al., 2023)."""

    name: ClassVar = "awq"
    stage: ClassVar = Stage.SCALE
    stats_level: ClassVar = StatsLevel.HESSIAN

    clip: bool = True

    def apply(self, problem: Problem) -> None:
        scheme, rows = problem.scheme or _INT4, _some_rows(problem.weight)
        hessian = problem.statistics.hessian()

        def cost(scales: Tensor) -> Tensor:
            error = _rounding_error(rows, scales, scheme)
            return (error @ hessian).mul_(error).sum()

        sizes = in_groups(problem.weight.abs(), scheme)
        relative = sizes.div_(sizes.amax(-1, keepdim=True).clamp(min=1e-20)).mean(0).flatten()
        powers = [(0.0, 0.0), *((i / 20, 1 - i / 20) for i in range(20))]
        _choose(problem, problem.statistics.magnitude, relative, powers, cost)
        if self.clip and problem.scheme:
            # Each group's error is weighted by its own diagonal block of the Hessian.
            scales = in_groups(problem.scales, scheme)
            blocks = hessian.view(*scales.shape, *scales.shape).diagonal(0, 0, 2).permute(2, 0, 1)
            blocks = (blocks / scales[:, :, None] / scales[:, None, :]).contiguous()
            search_grid(problem, 0.5, lambda e: (e.transpose(0, 1) @ blocks).transpose(0, 1) * e)


class Equalize(Pass):
    """AWQ's scale search, on the error that is left after GPTQ's error feedback."""

    name: ClassVar = "equalize"
    stage: ClassVar = Stage.SCALE
    stats_level: ClassVar = StatsLevel.HESSIAN

    refine: bool = False  # also solves for each channel's own scale

    def apply(self, problem: Problem) -> None:
        scheme, costs = problem.scheme or _INT4, problem.factor.costs
        count = _REFINED_ROWS if self.refine else _SEARCH_ROWS
        rows, row_costs = (_some_rows(x, count) for x in (problem.weight, problem.row_costs))

        def cost(scales: Tensor) -> Tensor:
            return row_costs @ _rounding_error(rows, scales, scheme).square_() @ costs

        powers = [(0, 0), (0.25, 0), (0.5, 0), (0.25, 0.25), (0.5, 0.5), (0.25, 0.5), (0.4, 0.6)]
        fold = problem.fold if self.refine else None
        also = [_solve_scales(rows, row_costs, costs, scheme, fold)] if fold else []
        _choose(problem, costs.sqrt(), problem.weight.square().mean(0).sqrt(), powers, cost, also)


def _solve_scales(
    rows: Tensor, row_costs: Tensor, costs: Tensor, scheme: Scheme, fold: Fold
) -> Tensor:
    """The logs of the scales with the least error, if a group's step follows its 3-norm.

    A larger scale makes its own column's errors smaller, and its groups' steps larger. Each round
    sets every scale to where the two would balance if the others stayed as they are.
    """
    cubes = in_groups((rows / rows.abs().max().clamp(min=1e-20)).abs_().pow_(3), scheme)
    costs, scales = in_groups(costs / costs.mean(), scheme), torch.ones_like(cubes[0])
    for _ in range(_REFINING_ROUNDS):
        steps = (cubes * scales.pow(3)).sum(-1).pow_(1 / 3).clamp_(min=1e-10)
        gain = costs * (row_costs @ steps.square())[:, None]
        price = (cubes * (row_costs[:, None] / steps)[..., None]).sum(0)
        price *= (costs / scales.square()).sum(-1, True)
        gain, price = (fold.tie(x.flatten()) for x in (gain, price))
        gain, price = (x.clamp(min=1e-6 * x.median() + 1e-30).log() for x in (gain, price))
        logs = (gain - price) / 5
        scales = (logs - logs.mean()).exp().view_as(scales)
    return logs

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
from quantkit.passes.grid import Grid, in_groups
from quantkit.passes.problem import Problem

_SEARCH_ROWS = 512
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
) -> None:
    """Take the cheapest of the scales inputs^a / weights^b."""
    if problem.fold is None:
        return
    # A dead channel has a size of 0, which must not become a scale.
    tied = (problem.fold.tie(size) for size in (inputs, weights))
    inputs, weights = (size.clamp(min=1e-3 * size.median() + 1e-20).log() for size in tied)
    exponents = (a * inputs - b * weights for a, b in powers)
    candidates = [(x - x.mean()).exp().clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE) for x in exponents]
    if problem.fold.coarse:
        candidates = [problem.fold.snap(scales) for scales in candidates]
    problem.scales = problem.fold.snap(min(candidates, key=lambda scales: cost(scales).item()))


def _some_rows(problem: Problem) -> Tensor:
    return problem.weight[:: -(-len(problem.weight) // _SEARCH_ROWS)]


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
        scheme, rows = problem.scheme or _W8A8, _some_rows(problem)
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
        scheme, rows = problem.scheme or _INT4, _some_rows(problem)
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

    def apply(self, problem: Problem) -> None:
        scheme, rows, costs = problem.scheme or _INT4, _some_rows(problem), problem.factor.costs

        def cost(scales: Tensor) -> Tensor:
            return _rounding_error(rows, scales, scheme).square_().sum(0) @ costs

        powers = [(0, 0), (0.25, 0), (0.5, 0), (0.25, 0.25), (0.5, 0.5), (0.25, 0.5), (0.4, 0.6)]
        _choose(problem, costs.sqrt(), problem.weight.square().mean(0).sqrt(), powers, cost)

"""One site on its way through a recipe's passes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import torch
from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from torch import Tensor

from quantkit.calibration.fisher import OutputHessian
from quantkit.calibration.statistics import Statistics
from quantkit.errors import QuantkitError
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.passes.fold import Fold
from quantkit.passes.grid import Grid
from quantkit.passes.settings import mistake

_log = logging.getLogger(__name__)
_SMALLEST_PIVOT = 1e-5  # of its diagonal entry; below this it is float32's rounding error


def _act_order(given: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(given)
    except ValidationError:  # which has one error for each member of the union
        raise mistake(
            f"The value of act_order is {given!r:.60}, but should be true, false or outputs."
        ) from None


# Whether GPTQ starts with the largest inputs, or with those that add most to the outputs.
ActOrder = Annotated[bool | Literal["outputs"], WrapValidator(_act_order)]


@dataclass(frozen=True)
class Factor:
    """H[order][:, order] + ridge I = lower @ lower'. GPTQ rounds the last column first."""

    order: Tensor
    lower: Tensor
    ridge: float

    @property
    def costs(self) -> Tensor:
        """What a unit of squared rounding error costs in each column, after GPTQ's feedback."""
        return self.lower.diagonal().square()[self.order.argsort()]


@dataclass
class Problem:
    """The weight and statistics stay in the source's basis. What is stored is weight * scales."""

    name: str
    weight: Tensor  # [N, K]: the target of rounding
    scheme: Scheme | None  # None leaves the site in float
    dtype: torch.dtype
    observed: Statistics | None
    fold: Fold | None
    is_last: bool  # of its sublayer's sites
    damping: float
    act_order: ActOrder
    grid: Grid | None = None
    result: QuantizedWeight | None = None
    output_hessians: Sequence[OutputHessian] = ()  # which together have all the rows, or none

    def __post_init__(self) -> None:
        self.scales = self.weight.new_ones(self.weight.shape[1])
        if self.act_order == "outputs":  # taken now, before any pass changes the weight
            self._column_energy = torch.linalg.vector_norm(self.weight, dim=0).square()
        # Feedback must not revive dead or pruned weights.
        self.kept = None if self.weight.all() else self.weight != 0

    @property
    def statistics(self) -> Statistics:
        assert self.observed is not None, "a pass needs more than its `stats_level` says"
        return self.observed

    @property
    def row_costs(self) -> Tensor:
        """What a unit of squared error costs in each row, against the mean."""
        costs = self.weight.new_ones(len(self.weight))
        for each in self.output_hessians:
            costs[each.rows] = each.matrix.diagonal().to(costs.device)
        return (costs / costs.mean()).nan_to_num(1)

    def final_grid(self) -> Grid:
        assert self.scheme is not None
        return self.grid or Grid.covering(self.weight * self.scales, self.scheme, self.dtype)

    @cached_property
    def factor(self) -> Factor:
        """Computed once, in one buffer, for every pass that needs it."""
        hessian = self.statistics.hessian()
        energy = hessian.diagonal()
        if not energy.sum().isfinite():
            raise QuantkitError(
                f"The inputs of {self.name} are so large that their squares overflow float32. "
                "Check that the model runs before it is quantized."
            )
        order = torch.arange(len(energy) - 1, -1, -1, device=energy.device)
        if self.act_order == "outputs":  # which channel scales do not change
            order = (energy * self._column_energy).argsort(stable=True)
        elif self.act_order:
            order = (energy / self.scales.square()).argsort(stable=True)
        # Column-major, which LAPACK can factorise where it lies.
        lower, failed = torch.empty_like(hessian).T, order.new_empty((), dtype=torch.int32)
        damping = self.damping
        while True:
            for rows, part in zip(order.split(256), lower.T.split(256), strict=True):
                torch.index_select(hessian[rows], 1, order, out=part)
            ridge = damping * (energy.mean().item() - self.statistics.added_energy or 1.0)
            floor = _SMALLEST_PIVOT * lower.diagonal().add_(ridge)
            torch.linalg.cholesky_ex(lower, out=(lower, failed))
            if not failed and (lower.diagonal().square() > floor).all():
                break
            damping = max(10 * damping, 0.01)
        if damping != self.damping:
            _log.warning(
                f"The Hessian of {self.name} is singular at damping {self.damping:g}, so it got "
                f"{damping:g}. Calibrate on more tokens, or raise the damping in the recipe."
            )
        return Factor(order, lower, ridge)

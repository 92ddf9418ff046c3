"""How much KL divergence rounding each matrix would cause, from one backward pass.

To second order it is half the mean of (gradient . change in output)^2. With independent rounding
errors, each weight's counts by the mean of (gradient of its row * input of its column)^2, which is
taken here to be a number for its row times one for its column.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantkit.formats.weight import Scheme
from quantkit.models.layers import Projection, Table

_SLICE_WEIGHTS = 1 << 22
_HEAVIEST_TOKEN = 100  # over the 90th percentile of its batch
# Powers of the columns' importance and of their weights' size, as channel scales that would help.
_POWERS = ((0.0, 0.0), (0.125, 0.25), (0.25, 0.5))


@dataclass
class _Importance:
    rows: Tensor
    columns: Tensor


def _shares(energies: Tensor) -> Tensor:
    """How much of each of a batch's tokens counts, so that none can decide the bits alone.

    A token on the verge of being an attention sink can outweigh all the others a hundred times.
    Its KL levels off long before an error is as large as a rounding step.
    """
    if not len(energies):
        return energies[:, None]
    most = _HEAVIEST_TOKEN * energies.quantile(0.9, interpolation="lower")
    return torch.where((energies > most) & (most > 0), most / energies, 1)[:, None]


def _rounding_noise(
    weight: Tensor, importance: _Importance, scheme: Scheme, powers: tuple[float, float]
) -> float:
    """With a step of each group's whole range. Errors spread evenly over it, hence the 12."""
    size, device = scheme.group_size or weight.shape[1], importance.rows.device
    count = max(1, _SLICE_WEIGHTS // weight.shape[1])
    some = weight[:: -(-len(weight) // count)].to(device, torch.float32)
    columns, sizes = (
        x.clamp(min=1e-3 * x.median() + 1e-30)
        for x in (importance.columns / importance.columns.sum(), some.square().mean(0).sqrt())
    )
    scales = columns ** powers[0] / sizes ** powers[1]
    costs, total = (columns / scales.square()).view(-1, size).sum(1), 0.0
    for part, rows in zip(weight.split(count), importance.rows.split(count), strict=True):
        groups = (part.to(device, torch.float32) * scales).unflatten(1, (-1, size))
        least, most = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        ranges = 2 * most.maximum(-least) if scheme.symmetric else most - least
        total += float(rows @ (ranges.square() @ costs))
    return total / 12


class SensitivityObserver:
    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        # By layer and by whether it was looked up in, since a tied table is used in both ways.
        self._seen: dict[tuple[Projection, bool], _Importance] = {}

    def _of(self, layer: Projection, looked_up: bool, like: Tensor) -> _Importance:
        if (layer, looked_up) not in self._seen:
            sums = like.new_zeros(layer.outputs), like.new_zeros(layer.inputs)
            self._seen[layer, looked_up] = _Importance(*sums)
        return self._seen[layer, looked_up]

    def linear(self, layer: Projection, x: Tensor, gradient: Tensor, first: Tensor) -> None:
        x, gradient, importance = x.square(), gradient.square(), self._of(layer, False, x)
        if len(first) == len(x):  # they are huge, but so alike that GPTQ cancels their errors
            x.masked_fill_(first[:, None], 0)
        gradient *= _shares(x.sum(1) * gradient.sum(1))
        importance.rows += x.sum(1) @ gradient
        importance.columns += gradient.sum(1) @ x

    def lookup(self, table: Table, tokens: Tensor, gradient: Tensor, column: int) -> None:
        gradient, importance = gradient.square(), self._of(table.projection, True, gradient)
        gradient *= _shares(gradient.sum(1))
        importance.rows.index_add_(0, tokens, gradient.sum(1))
        importance.columns[column : column + gradient.shape[1]] += gradient.sum(0)

    def reached(self, layer: Projection) -> bool:
        """No gradient comes to a layer that only chooses, as sparse attention's indexer does."""
        return any((layer, looked_up) in self._seen for looked_up in (False, True))

    def noise(self, layer: Projection, weight: Tensor, scheme: Scheme, scalable: bool) -> float:
        """The KL from plain rounding at b bits is this over (2^b - 1)^2.

        A `scalable` layer is first given channel scales.
        """
        uses = (self._seen.get((layer, looked_up)) for looked_up in (False, True))
        powers = _POWERS if scalable else _POWERS[:1]
        total = sum(
            min(_rounding_noise(weight, use, scheme, each) for each in powers)
            for use in uses
            if use and use.columns.any()
        )
        return total / (2 * self._tokens)

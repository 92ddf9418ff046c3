"""A float model as if it had been rounded to int8, for work that can afford a little loss."""

from itertools import chain

import torch

from quantkit.formats.weight import Scheme
from quantkit.models.layers import Projection
from quantkit.models.model import DerivedModel, Model
from quantkit.models.weights import Linear, int8_scheme, round_to_int8


class RoundedModel(DerivedModel):
    """Each layer is rounded as it is read. On the kernels it takes half the memory and time."""

    def __init__(self, base: Model, head: bool) -> None:
        super().__init__(base, base.spec)
        layers = chain(base.spec.site_projections, [base.spec.head.projection] * head)
        self._rounded = {x for x in layers if not x.sensitive and not base.scheme(x)}

    def scheme(self, projection: Projection) -> Scheme | None:
        rounded = projection in self._rounded
        return int8_scheme(projection.inputs) if rounded else super().scheme(projection)

    def linear(self, projection: Projection, device: torch.device | str = "cpu") -> Linear:
        layer = super().linear(projection, device)
        if projection not in self._rounded:
            return layer
        return Linear(round_to_int8(layer.matrix), layer.bias)

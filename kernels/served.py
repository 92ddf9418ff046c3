"""A model's weights as the compiled back ends serve them."""

from torch import Tensor

from quantkit.formats.weight import Scheme
from quantkit.models.model import Model
from quantkit.models.spec import Projection
from quantkit.models.weights import Linear, int8_scheme, round_to_int8


class ServedWeights:
    """A checkpoint's weights, with the dense head of a quantized model rounded to int8.

    That costs little beside what the checkpoint has lost, and halves the head's share of a step.
    """

    def __init__(self, model: Model) -> None:
        self._model, spec = model, model.spec
        self.tensor, self.input_scale = model.tensor, model.input_scale
        quantized = any(model.scheme(each) for site in spec.sites for each in site.projections)
        dense_head = model.scheme(spec.head.projection) is None
        self._rounded = spec.head.projection if quantized and dense_head else None
        self._scheme = int8_scheme(spec.width)

    def scheme(self, projection: Projection) -> Scheme | None:
        return self._scheme if projection == self._rounded else self._model.scheme(projection)

    def linear(self, projection: Projection) -> Linear:
        layer = self._model.linear(projection)
        if projection != self._rounded or not isinstance(layer.weight, Tensor):
            return layer
        return Linear(round_to_int8(layer.weight), layer.bias)

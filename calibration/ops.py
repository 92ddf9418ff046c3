"""The reference ops, with the faster products that calibration can afford."""

from torch import Tensor

from quantkit.kernels.products import linear
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.layers import Projection


class CalibrationOps(ReferenceOps):
    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        layer = self.weights.linears[projection.name]
        if x.requires_grad or (layer.scheme and layer.scheme.activations):
            return super().linear(x, projection)
        return linear(x, layer.dense, layer.bias)

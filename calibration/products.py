"""The float32 matrix products that most of calibration's time goes to."""

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.kernels.reference import ReferenceOps
from quantkit.models.layers import Projection

_LEAST_SIDE = 64  # below it, preparing a oneDNN product costs more than it saves


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with no gradient. torch's choice, MKL, has a third of oneDNN's speed on AMD CPUs."""
    if a.is_cpu and torch.backends.mkl.is_available() and min(*a.shape, *b.shape) >= _LEAST_SIDE:
        return functional.linear(a.detach().contiguous().to_mkldnn(), b.detach().T).to_dense()
    return a.detach() @ b.detach()


class CalibrationOps(ReferenceOps):
    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        layer = self.weights.linears[projection.name]
        if x.dim() != 2 or x.requires_grad or (layer.scheme and layer.scheme.activations):
            return super().linear(x, projection)
        y = product(x, layer.dense.T)
        return y if layer.bias is None else y.add_(layer.bias)

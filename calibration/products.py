"""The float32 matrix products that most of calibration's time goes to."""

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.kernels.reference import ReferenceOps
from quantkit.models.layers import Projection

_LEAST_SIDE = 64  # below it, preparing a oneDNN product costs more than it saves
COPIED_WEIGHTS = 1 << 27  # at a time. oneDNN makes up to two copies of a product's right side
_STRIP = 192  # rows of a symmetric matrix in one product


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with no gradient. torch's choice, MKL, has a third of oneDNN's speed on AMD CPUs."""
    if a.is_cpu and torch.backends.mkl.is_available() and min(*a.shape, *b.shape) >= _LEAST_SIDE:
        left, parts = (
            a.detach().contiguous().to_mkldnn(),
            b.detach().T.chunk(-(-b.numel() // COPIED_WEIGHTS)),
        )
        results = [functional.linear(left, part).to_dense() for part in parts]
        return torch.cat(results, 1) if len(results) > 1 else results[0]
    return a.detach() @ b.detach()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As torch's, with no gradient."""
    y = product(x.reshape(-1, x.shape[-1]), weight.T).view(*x.shape[:-1], len(weight))
    return y if bias is None else y.add_(bias)


def add_gram_(total: Tensor, rows: Tensor) -> None:
    """Add the lower triangle of `rows @ rows.T`, and some of the upper. It is half the work."""
    for start in range(0, len(rows), _STRIP):
        stop = start + _STRIP
        total[start:stop, :stop] += product(rows[start:stop], rows[:stop].T)


def mirror_(lower: Tensor) -> Tensor:
    """Complete what `add_gram_` summed."""
    for start in range(0, len(lower), _STRIP):
        stop = start + _STRIP
        lower[:start, start:stop] = lower[start:stop, :start].T
    return lower


class CalibrationOps(ReferenceOps):
    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        layer = self.weights.linears[projection.name]
        if x.dim() != 2 or x.requires_grad or (layer.scheme and layer.scheme.activations):
            return super().linear(x, projection)
        return linear(x, layer.dense, layer.bias)

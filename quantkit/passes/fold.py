"""Where a site's channel scales go, so that the float model's function does not change.

A site whose columns are multiplied by scales needs its inputs divided by them. Its sublayer
says what can do that: the norm before it, or the rows of an earlier layer, such as v or up.
"""

from dataclasses import replace

import torch
from torch import Tensor

from quantkit.formats.k_quants import scale_rows
from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.weight import QuantizedWeight
from quantkit.models.blocks.base import OutputRows
from quantkit.models.layers import Norm
from quantkit.models.weights import Linear, Weights
from quantkit.passes.grid import E4M3_SCALES, MXFP4_SCALES


def _exact(before: Tensor, after: Tensor) -> Tensor:
    """The divisor that really led from one to the other, or 1 where either is 0 or overflowed."""
    ratio = before / after
    return torch.where(ratio.isfinite() & (ratio > 0), ratio, 1.0)


class NormFold:
    coarse = False  # whether `snap` moves scales far enough to change which are best

    def __init__(self, norm: Norm, weights: Weights, dtype: torch.dtype) -> None:
        self.names, self.offset = norm.tensor_names, norm.offset
        self.tensors, self.dtype = weights.tensors, dtype

    def tie(self, values: Tensor) -> Tensor:
        return values

    def snap(self, scales: Tensor) -> Tensor:
        """Nearby scales that survive rounding to the stored dtype."""
        gain = self.tensors[self.names[0]] + self.offset
        return _exact(gain, self._divided(self.names[0], scales, self.offset) + self.offset)

    def apply(self, scales: Tensor) -> None:
        for name, offset in zip(self.names, (self.offset, 0.0), strict=False):
            self.tensors[name] = self._divided(name, scales, offset)

    def _divided(self, name: str, scales: Tensor, offset: float) -> Tensor:
        return ((self.tensors[name] + offset) / scales - offset).to(self.dtype).float()


class RowFold:
    coarse = False

    def __init__(self, target: OutputRows, weights: Weights, dtype: torch.dtype) -> None:
        self.name, self.shape, self.rows = target.projection.name, target.shape, target.count
        self.by_row, self.linears, self.dtype = target.by_row, weights.linears, dtype

    def tie(self, values: Tensor) -> Tensor:
        """Give channels that must share a scale, as grouped-query heads do, their mean value."""
        heads = values.view(self.shape)
        return heads.mean(1, keepdim=True).expand_as(heads).flatten()

    def snap(self, scales: Tensor) -> Tensor:
        """Exact for each row's first group, and so for all of a row that has one scale."""
        weight = self.linears[self.name].weight
        if not isinstance(weight, QuantizedWeight) or weight.scheme.is_k_quant:
            return scales
        first = weight.scales[-self.rows :, 0].float()
        return self._by_input(_exact(first, (first / self.by_row(scales)).to(self.dtype).float()))

    def _by_input(self, by_row: Tensor) -> Tensor:
        heads, _, size = self.shape
        return by_row.view(heads, 1, -1)[..., -size:].expand(self.shape).flatten()

    def apply(self, scales: Tensor) -> None:
        def divided(tensor: Tensor, dtype: torch.dtype = self.dtype) -> Tensor:
            result = tensor.to(torch.float32, copy=True)
            result.view(len(result), -1)[-self.rows :] /= self.by_row(scales)[:, None]
            return result.to(dtype)

        linear = self.linears[self.name]
        weight = linear.weight
        if not isinstance(weight, QuantizedWeight):
            weight = divided(weight.contiguous())
        elif weight.scheme.is_k_quant:
            weight = scale_rows(weight, divided(scales.new_ones(len(weight.codes)), torch.float32))
        elif self.coarse:
            weight = replace(weight, scales=divided(weight.scales, weight.scales.dtype))
        else:
            info = torch.finfo(self.dtype)
            signed = divided(weight.scales)
            sizes = signed.abs().clamp(min=info.tiny * info.eps)
            weight = replace(weight, scales=sizes.copysign(signed))
        bias = None if linear.bias is None else divided(linear.bias).float()
        self.linears[self.name] = Linear(weight, bias)


class Fp4RowFold(RowFold):
    """FP4's scales have three bits of mantissa or none, so only a power of two divides them."""

    coarse = True

    def snap(self, scales: Tensor) -> Tensor:
        weight = self.linears[self.name].weight
        assert isinstance(weight, QuantizedWeight)
        stored, (low, high) = weight.scales[-self.rows :].float(), MXFP4_SCALES
        if weight.global_scale is not None:
            stored, (low, high) = stored * weight.global_scale[-self.rows :], E4M3_SCALES
        # Each row's scales must stay in their range, and 1 always leaves them as they are.
        least = (stored.amax(1) / high).log2().ceil().clamp(max=0)
        most = (stored.amin(1) / low).log2().floor().clamp(min=0)
        return self._by_input(self.by_row(scales).log2().round().clamp(least, most).exp2())


Fold = NormFold | RowFold


def make_fold(
    target: Norm | OutputRows | None, weights: Weights, dtype: torch.dtype
) -> Fold | None:
    if isinstance(target, Norm):
        return NormFold(target, weights, dtype)
    if target is None:
        return None
    scheme = weights.linears[target.projection.name].scheme
    if scheme and scheme.block_rows:  # rows that share a scale cannot each take their own
        return None
    return (Fp4RowFold if scheme and scheme.number is FP4 else RowFold)(target, weights, dtype)

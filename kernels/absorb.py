"""Serving latent attention on the latent itself, so that no cached token is ever expanded.

A head's key is K c and its value V c, for the latent c. So q . K c is K'q . c, and the mean of the
values is V times the mean of the latents: K goes into the queries, and V into the outputs.
"""

from collections.abc import Container
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantkit.formats.weight import QuantizedWeight
from quantkit.kernels.graph import Node, Tracer
from quantkit.models.layers import Site
from quantkit.models.ops import by_part
from quantkit.models.weights import Linear, WeightSource, merge_adapter, round_to_int8

_TILE = 128  # every linear kernel's tile of outputs divides it, so none has parts of two heads


@dataclass(frozen=True)
class HeadLinear:
    """A linear layer for each head, made of some of that head's `rows` of a site."""

    site: Site
    heads: int
    rows: range
    transposed: bool

    @property
    def name(self) -> str:
        return f"{self.site.name}.{'keys' if self.transposed else 'values'}"

    @property
    def inputs(self) -> int:
        return len(self.rows) if self.transposed else self.site.inputs

    @property
    def outputs(self) -> int:
        return self.site.inputs if self.transposed else len(self.rows)

    @property
    def padding(self) -> int:
        """Outputs of zeros after each head's."""
        return -self.outputs % _TILE

    def load(self, weights: WeightSource) -> Linear:
        """All heads' layers, one below the other.

        Rows keep their codes. Transposed, a group would run along the outputs, which no kernel
        takes. So those are decoded, and held in 8 or 16 bits, which adds little to their error.
        """
        layer = merge_adapter(self.site, weights.linear)
        weight, scheme = layer.weight, weights.scheme(self.site.projections[0])
        # A bias on the keys adds the same to all of a query's scores, which changes nothing.
        bias = None if layer.bias is None or self.transposed else self._stacked(layer.bias)
        if isinstance(weight, QuantizedWeight) and not self.transposed:
            codes = self._stacked(weight.codes.view(torch.uint8)).view(weight.codes.dtype)
            scales, zeros = self._stacked(weight.scales), self._stacked(weight.zeros)
            # It now reads other inputs than those whose rounding the scheme states.
            scheme = replace(weight.scheme, activations=None)
            overall = None if weight.global_scale is None else self._stacked(weight.global_scale)
            return Linear(QuantizedWeight(codes, scales, zeros, scheme, global_scale=overall), bias)
        matrix = self._stacked(layer.floats())
        if scheme is None:
            return Linear(matrix, bias)
        narrow = scheme.bits <= 4 and not self.site.adapter  # whose change may be under a step
        return Linear(round_to_int8(matrix) if narrow else matrix.half(), bias)

    def by_head(self, down: Linear, up: Linear) -> list[tuple[Linear, Linear]]:
        """A low-rank term of the site, as one for each head's layer."""
        rows = slice(self.rows.start, self.rows.stop)
        ups = torch.unflatten(up.matrix, 0, (self.heads, -1))[:, rows]
        if self.transposed:
            return [(Linear(each.T), Linear(down.matrix.T)) for each in ups]
        biases = [None] * self.heads if up.bias is None else up.bias.view(self.heads, -1)[:, rows]
        return [(down, Linear(each, bias)) for each, bias in zip(ups, biases, strict=True)]

    def _stacked(self, x: Tensor) -> Tensor:
        x = torch.unflatten(x, 0, (self.heads, -1))[:, self.rows.start : self.rows.stop]
        x = x.mT if self.transposed else x
        return torch.cat([x, x.new_zeros(self.heads, self.padding, *x.shape[2:])], 1).flatten(0, 1)


def _by_head(x: Node, layer: HeadLinear) -> Node:
    heads, outputs = layer.heads, layer.outputs
    y = Node("head_linear", heads * (outputs + layer.padding), {"x": x}, {"layer": layer})
    if layer.padding:
        y = Tracer().select(y, by_part(heads, [outputs, layer.padding])[: heads * outputs])
    # Adapters that chunks choose from cannot be merged into the layer, as a model's only one is.
    return Node("adapt", y.width, {"x": y, "y": x}, {"layer": layer}) if layer.site.adapters else y


def absorb(node: Node, shared: Container[Node]) -> Node | None:
    """In `cache` and `attend`, x is then the part of a head that turns, and y the latent's."""
    if node.op != "attend_latent":
        return None
    given, up, attention = node.inputs, node.attrs["up"], node.attrs["attention"]
    heads, attrs = attention.heads, {"attention": attention}
    plain = given["x"].width // heads
    queries = _by_head(given["x"], HeadLinear(up, heads, range(plain), transposed=True))
    cache = Node("cache", 0, {"x": given["key"], "y": given["latent"]}, attrs)
    inputs = {"x": given["turned"], "y": queries, "cache": cache}
    values = HeadLinear(up, heads, range(plain, up.outputs // heads), transposed=False)
    return _by_head(Node("attend", queries.width, inputs, attrs), values)

"""Weights in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from quantkit.formats.table import PackedTable
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.models.layers import FeedForward, Projection, Site, Table

_ROUNDED_ROWS = 256  # at a time, so that their float32 copy stays in cache


@dataclass(frozen=True)
class Linear:
    weight: Tensor | QuantizedWeight  # [outputs, inputs]
    bias: Tensor | None = None

    @property
    def scheme(self) -> Scheme | None:
        return self.weight.scheme if isinstance(self.weight, QuantizedWeight) else None

    @property
    def matrix(self) -> Tensor:
        """The weight in floats: as it is stored if it can be, which takes no copy."""
        return self.weight if isinstance(self.weight, Tensor) else self.dense

    @cached_property
    def dense(self) -> Tensor:
        """The weight in float32."""
        return self.floats().float()

    def floats(self) -> Tensor:
        """As `matrix`, but it keeps no copy of what it decodes."""
        return self.weight if isinstance(self.weight, Tensor) else self.weight.dequantize()

    @staticmethod
    def stack(parts: Sequence["Linear"]) -> "Linear":
        """One layer with the outputs of all of `parts`, which share a scheme."""
        if len(parts) == 1:
            return parts[0]
        dense = [part.weight for part in parts if isinstance(part.weight, Tensor)]
        coded = [part.weight for part in parts if isinstance(part.weight, QuantizedWeight)]
        biases = [part.bias for part in parts if part.bias is not None]
        weight = QuantizedWeight.stack(coded) if coded else torch.cat(dense)
        return Linear(weight, torch.cat(biases) if biases else None)


def merge_adapter(
    site: Site, read: Callable[[Projection], Linear], chosen: int | None = None
) -> Linear:
    """A site of one layer, which has no bias. With an adapter, it is in float32."""
    layer = read(site.projections[0])
    term = site.adapters[chosen] if site.adapters and chosen is not None else site.adapter
    if term is None:
        return layer
    down, up = map(read, term)
    return Linear(layer.dense.addmm(up.dense, down.dense), up.bias)


def int8_scheme(inputs: int) -> Scheme:
    """The grid of `round_to_int8`."""
    return Scheme(8, group_size=next((size for size in (64, 32) if inputs % size == 0), None))


def round_to_int8(weight: Tensor) -> QuantizedWeight:
    """Plain rounding, quick enough to do at load."""
    scheme = int8_scheme(weight.shape[1])
    groups = torch.unflatten(weight, 1, (-1, scheme.group_size or weight.shape[1]))
    codes = groups.new_empty(groups.shape, dtype=torch.int8)
    scales = groups.new_empty((*groups.shape[:2], 1), dtype=torch.float32)
    for start in range(0, len(groups), _ROUNDED_ROWS):
        rows = slice(start, start + _ROUNDED_ROWS)
        part = groups[rows].to(torch.float32, copy=True)
        scales[rows] = (part.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
        codes[rows] = part.div_(scales[rows]).round_()
    zeros = codes.new_zeros(groups.shape[:2])
    return QuantizedWeight(codes.flatten(1), scales[..., 0], zeros, scheme)


@dataclass
class Weights:
    """Any part of a model, for the reference ops to run."""

    tensors: dict[str, Tensor] = field(default_factory=dict)  # vectors and tables, by tensor name
    linears: dict[str, Linear] = field(default_factory=dict)  # by module name
    # By module name, what has multiplied its columns and divided its inputs since it was loaded.
    channel_scales: dict[str, Tensor] = field(default_factory=dict)
    packed_tables: dict[str, PackedTable] = field(default_factory=dict)  # by module name

    def table(self, table: Table) -> Tensor | PackedTable:
        packed = self.packed_tables.get(table.name)
        return self.tensors[table.tensor_name] if packed is None else packed

    def forget_floats(self, expert: FeedForward) -> None:
        """Drop an expert's float32 copies. Those of a whole layer's would take too much memory."""
        for layer in (*expert.gate_up.projections, *expert.down.projections):
            if linear := self.linears.get(layer.name):  # training holds none here
                vars(linear).pop("dense", None)


class WeightSource(Protocol):
    """Where a compiler gets weights, one at a time, so that it never holds two copies of all."""

    def tensor(self, name: str) -> Tensor: ...

    def table(self, table: Table) -> Tensor | PackedTable: ...

    def scheme(self, projection: Projection) -> Scheme | None: ...

    def input_scale(self, projection: Projection) -> float: ...

    def linear(self, projection: Projection) -> Linear: ...

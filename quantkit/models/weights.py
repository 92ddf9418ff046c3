"""Weights in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.models.spec import Projection


@dataclass(frozen=True)
class Linear:
    weight: Tensor | QuantizedWeight  # [outputs, inputs]
    bias: Tensor | None = None

    @property
    def scheme(self) -> Scheme | None:
        return self.weight.scheme if isinstance(self.weight, QuantizedWeight) else None

    @cached_property
    def dense(self) -> Tensor:
        """The weight in float32."""
        weight = self.weight
        return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.float()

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


@dataclass
class Weights:
    """Any part of a model, for the reference ops to run."""

    tensors: dict[str, Tensor] = field(default_factory=dict)  # norms and tables, by tensor name
    linears: dict[str, Linear] = field(default_factory=dict)  # by module name


class WeightSource(Protocol):
    """Where a compiler gets weights, one at a time, so that it never holds two copies of all."""

    def tensor(self, name: str) -> Tensor: ...

    def scheme(self, projection: Projection) -> Scheme | None: ...

    def input_scale(self, projection: Projection) -> float: ...

    def linear(self, projection: Projection) -> Linear: ...

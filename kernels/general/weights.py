"""A checkpoint's weights as transformers' code reads them, in float32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.formats.coding import unsupported
from quantkit.formats.weight import QuantizedWeight
from quantkit.kernels.reference import fake_quantize
from quantkit.models.general.model import GeneralModel
from quantkit.models.general.supply import Supply, map_tensors
from quantkit.models.layers import Projection
from quantkit.models.weights import Linear


def rounded_inputs(x: Tensor, layer: Linear) -> Tensor:
    """What a layer multiplies, if its scheme has activations."""
    weight = layer.weight
    if isinstance(weight, QuantizedWeight) and weight.scheme.activations:
        scheme = weight.scheme
        return fake_quantize(x, scheme.input_number, weight.input_scale, scheme.input_group)
    return x


class StoredWeights(Supply):
    """It keeps the first `budget` bytes that are read, and decodes the rest each time anew."""

    def __init__(self, model: GeneralModel, device: torch.device, budget: int) -> None:
        self.model, self.device, self._room = model, device, budget
        self._tensors: dict[str, Tensor] = {}
        self._linears: dict[str, Linear] = {}
        model.skeleton.place(device)

    def tensor(self, name: str) -> Tensor:
        if name in self._tensors:
            return self._tensors[name]
        module, _, key = name.rpartition(".")
        if key == "weight" and module in self.model.skeleton.linears:
            return self.layer_weights(self.model.skeleton.linears[module]).dense
        tensor = self._widened(name, self.model.tensor(name))
        if self._take(tensor.nbytes):
            self._tensors[name] = tensor
        return tensor

    def part(self, name: str, index: Any) -> Tensor:
        if name in self._tensors or name.rpartition(".")[0] in self.model.skeleton.linears:
            return super().part(name, index)
        return self._widened(name, self.model.tensor(name)[map_tensors(Tensor.cpu, index)])

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        layer = self.layer_weights(projection)
        return functional.linear(rounded_inputs(x, layer), layer.dense, layer.bias)

    def layer_weights(self, projection: Projection) -> Linear:
        if projection.name in self._linears:
            return self._linears[projection.name]
        layer = self.model.linear(projection, self.device)
        if isinstance(layer.weight, Tensor):
            layer = Linear(self._widened(projection.name, layer.weight), layer.bias)
        elif not layer.weight.scheme.activations:  # so the codes are of no more use
            layer = Linear(layer.dense, layer.bias)
        head = projection.outputs == self.model.spec.outputs  # which comes last, and is read most
        if head or self._take(projection.inputs * projection.outputs * (5 if layer.scheme else 4)):
            self._linears[projection.name] = layer
        return layer

    def _take(self, size: int) -> bool:
        fits = size <= self._room
        self._room -= size * fits
        return fits

    def _widened(self, name: str, stored: Tensor) -> Tensor:
        like = self.model.skeleton.shapes.get(name)
        if like is not None and not like.is_floating_point():
            return stored.to(self.device, like.dtype)
        if stored.itemsize == 1:
            raise unsupported(f"codes that its config.json does not describe ({name})")
        return stored.to(self.device, torch.float32)

"""What the readers of all formats share: from a layer's stored tensors to a `QuantizedWeight`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.weight import QuantizedWeight, Scheme

Shape = tuple[int, ...]
Read = Callable[[str], Tensor]
HEAD = "lm_head"  # what files and configs call the output layer, in every family


class FormatError(QuantkitError):
    """The checkpoint is in a format, or uses a part of one, that quantkit does not read."""

    what: str


def unsupported(what: str) -> FormatError:
    error = FormatError(
        f"This checkpoint uses {what}, which quantkit cannot run. "
        "Run `quantkit quantize` on the float model that it was made from."
    )
    error.what = what
    return error


@dataclass(frozen=True)
class StoredLayer:
    """One linear layer in the files. Its tensors go by their names within the module."""

    name: str
    outputs: int
    inputs: int
    shape: Callable[[str], Shape | None]  # None for a tensor that is not there
    read: Read


@dataclass(frozen=True)
class Coding:
    """How one quantized layer is stored."""

    scheme: Scheme  # of the weight that `decode` gives
    shapes: Mapping[str, Shape]  # of the tensors that it must have
    unpack: Callable[[Read], QuantizedWeight]  # with its inputs and groups as they are stored
    groups: Tensor | None = None  # the stored group behind each of the scheme's, if they differ
    order: Tensor | None = None  # as in `QuantizedWeight`

    def decode(self, read: Read) -> QuantizedWeight:
        stored = self.unpack(read)
        if self.groups is None:
            return stored
        return replace(
            stored,
            codes=stored.codes if self.order is None else stored.codes[:, self.order],
            scales=stored.scales[:, self.groups],
            zeros=stored.zeros[:, self.groups],
            scheme=self.scheme,
            order=self.order,
        )

    def evened(self, layer: StoredLayer, index: str | None) -> "Coding":
        """The same weights in equal groups of neighbours, which is all that kernels take.

        A short last group makes all groups that much shorter, with their scales repeated. `index`
        names the tensor, if there is one, that gives each input its group.
        """
        inputs, size = layer.inputs, self.scheme.group_size
        if size is None or not (index or inputs % size):
            return self
        coding = replace(self, shapes={**self.shapes, index: (inputs,)}) if index else self
        plain = homes = torch.arange(inputs) // size
        if index and layer.shape(index) == (inputs,):
            homes = layer.read(index).long()
        permuted = not torch.equal(homes, plain)
        if not permuted and inputs % size == 0:
            return coding
        order = homes.argsort(stable=True)
        if not torch.equal(homes[order], plain):
            raise QuantkitError(
                f"{layer.name}.{index} does not put the layer's inputs into groups of {size}, as "
                "config.json says. Copy or download the model again."
            )
        run = math.gcd(size, inputs) if size < inputs else None
        scheme = replace(self.scheme, group_size=run, permuted=permuted)
        groups = plain[:: run or inputs]
        return replace(coding, scheme=scheme, groups=groups, order=order if permuted else None)


class Format(Protocol):
    """A parsed `quantization_config`."""

    has_codes: bool  # whether any weights are quantized
    kv_scales: bool

    def scheme(self, module: str) -> Scheme | None:
        """As far as the config alone tells."""

    def coding(self, layer: StoredLayer) -> Coding | None:
        """None for a float layer. Missing or misshapen tensors are left for the caller to find."""

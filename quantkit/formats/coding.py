"""What the readers of all formats share: from a layer's stored tensors to a `QuantizedWeight`."""

import math
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.phrases import name_some

Shape = tuple[int, ...]
Read = Callable[[str], Tensor]
HEAD = "lm_head"  # what files and configs call the output layer, in every family
FLOATS = ("BF16", "F16", "F32")  # dtypes, as safetensors spells them
PLAIN = (*FLOATS, "F64")  # of a tensor that is no part of a coding
INDICES = ("I32", "I64")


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


def unknown_keys(stated: Mapping[str, Any], known: Container[str]) -> list[str]:
    """But for those that are left empty, as tools write the features that they did not use."""
    return [key for key, x in stated.items() if key not in known and x not in (None, "", [], {})]


def note_unknown(stated: Mapping[str, Any], known: Container[str]) -> list[str]:
    """For `Format.notes`."""
    if not (keys := unknown_keys(stated, known)):
        return []
    return [
        f"Its quantization_config sets {name_some(keys, 8)}, which quantkit does not know. "
        "If that changes how the weights are read, the answers are wrong."
    ]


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
    # By tensor, the dtypes that it may have. `unpack` must itself check any that is not listed.
    dtypes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    idle: Collection[str] = ()  # tensors that it may also have, and that quantkit has no use for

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
        coding = self
        if index:
            shapes, dtypes = {**self.shapes, index: (inputs,)}, {**self.dtypes, index: INDICES}
            coding = replace(self, shapes=shapes, dtypes=dtypes)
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
    notes: list[str]  # warnings, which are given when the weights are opened

    def scheme(self, module: str) -> Scheme | None:
        """As far as the config alone tells."""

    def coding(self, layer: StoredLayer) -> Coding | None:
        """None for a float layer. Missing or misshapen tensors are left for the caller to find."""

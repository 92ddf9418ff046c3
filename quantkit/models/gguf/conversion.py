"""What every kind of block is converted with, and the entries that its tensors become."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from gguf import GGUFWriter
from numpy.typing import NDArray
from torch import Tensor

from quantkit.models.gguf.architecture import architecture_of
from quantkit.models.layers import Norm, Projection, Table
from quantkit.models.model import Model

Bytes = NDArray[np.uint8]
_Block = TypeVar("_Block")
_OLDEST_BUILD = 9222  # of llama.cpp, that exports are tested in


@dataclass(frozen=True)
class Constant:
    """A small tensor that follows from the config."""

    name: str
    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)


@dataclass(frozen=True)
class Floats:
    """A small tensor, which llama.cpp wants in float32. It is (stored + offset) * factor."""

    name: str
    stored: tuple[str, ...]  # the model's tensors, which are of one size
    places: Tensor  # of its values among theirs, when those are laid end to end
    offset: float = 0.0
    factor: float = 1.0
    exponential: bool = False  # the model stores logarithms

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.places.shape)

    def values(self, model: Model) -> Tensor:
        x = torch.cat([model.tensor(name).float().flatten() for name in self.stored])[self.places]
        return ((x.exp() if self.exponential else x) + self.offset) * self.factor

    def as_stored(self, values: Tensor) -> Tensor:
        """What the model has at the `places`."""
        x = values / self.factor - self.offset
        return x.log() if self.exponential else x


@dataclass(frozen=True)
class TokenTable:
    """An embedding or a head."""

    name: str
    table: Table
    rows: int  # the first of the table's. No token reaches any further

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.table.width


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear layer, or those of the same layer in every expert."""

    name: str
    layers: Sequence[Projection]
    rows: Tensor | None = None  # those that it takes of each. In 2-D, a matrix for each head
    heads: Tensor | None = None  # if its inputs are heads that change places, their new order
    transposed: bool = False
    in_floats: bool = False  # llama.cpp wants it in float32, as it does a router

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.layers[0]
        rows = (first.outputs,) if self.rows is None else tuple(self.rows.shape)
        each = (*rows[:-1], first.inputs, rows[-1]) if self.transposed else (*rows, first.inputs)
        return (len(self.layers), *each) if len(self.layers) > 1 else each

    @property
    def scale_name(self) -> str:
        """Of the tensor that has a factor for each of its layers, in NVFP4."""
        return self.name.removesuffix("weight") + "scale"

    def arrange(self, data: Bytes) -> Bytes:
        """From the encoded rows of one of its layers."""
        if self.rows is not None:
            data = data[self.rows.numpy()]
        if self.heads is not None:  # each block has its own scale, so a head can leave its group
            data = data.reshape(len(data), len(self.heads), -1)[:, self.heads.numpy()]
        if self.transposed:
            data = data.reshape(*data.shape[:-1], self.layers[0].inputs, -1).swapaxes(-2, -3)
        return data

    def restore(self, values: Tensor, weight: Tensor) -> None:
        """The inverse of `arrange`, from one layer's values into its `weight`."""
        values = values.mT if self.transposed else values
        values = values.reshape(-1, weight.shape[1])
        if self.heads is not None:
            values = values.view(len(values), len(self.heads), -1)[:, self.heads.argsort()]
        weight[slice(None) if self.rows is None else self.rows.flatten()] = values.flatten(1)


Entry = Constant | Floats | TokenTable | Matrix


def one_or_each(sizes: list[int]) -> int | list[int]:
    return sizes if len(set(sizes)) > 1 else sizes[0]


def period_of(flags: list[bool]) -> int | None:
    """n, if they are set in all layers but every nth."""
    period = [*flags, False].index(False) + 1
    return period if flags == [(i + 1) % period != 0 for i in range(len(flags))] else None


class Conversion:
    """A model, the architecture that it becomes, and the header so far."""

    def __init__(self, model: Model, note: Callable[[str], None]) -> None:
        self.model, self.spec, self.note = model, model.spec, note
        self.architecture = architecture_of(model.spec)
        self.refuse = self.architecture.refuse
        self.writer = GGUFWriter(None, self.architecture.name)
        self._shapes = dict(model.shapes())

    def note_new_build(self, what: str) -> None:
        self.note(f"This file needs a llama.cpp later than build {_OLDEST_BUILD}, for {what}.")

    def note_eps(self, what: str, own: float) -> None:
        if (eps := self.spec.head.norm.eps) != own:
            self.note(f"llama.cpp normalises {what} with an epsilon of {eps}, in place of {own}.")

    def key(self, setting: str) -> str:
        return f"{self.architecture.name}.{setting}"

    def blocks(self, kind: type[_Block]) -> dict[int, _Block]:
        """By their layers."""
        return {x.layer: x.block for x in self.spec.sublayers if isinstance(x.block, kind)}

    def first(self, kind: type[_Block]) -> _Block | None:
        return next(iter(self.blocks(kind).values()), None)

    def fill(self, sizes: Mapping[int, int]) -> list[int]:
        """One for each layer, with 0 for those that have none."""
        return [sizes.get(layer, 0) for layer in range(self.spec.depth)]

    def floats(
        self, name: str, stored: str, arrange: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Floats:
        """`arrange` may only move values."""
        shape = self._shapes[stored]
        return Floats(name, (stored,), arrange(torch.arange(math.prod(shape)).view(shape)))

    def norm(self, name: str, norm: Norm | None, factor: float = 1.0) -> Iterator[Floats]:
        if norm:
            gain = self.floats(f"{name}.weight", f"{norm.name}.weight")
            yield replace(gain, offset=norm.offset, factor=factor)
            if norm.centered:
                yield self.floats(f"{name}.bias", f"{norm.name}.bias")

    def linear(
        self, name: str, layers: Sequence[Projection], rows: Tensor | None = None
    ) -> Iterator[Entry]:
        yield (matrix := Matrix(f"{name}.weight", layers, rows))
        if layers[0].bias:
            places = torch.arange(len(layers) * layers[0].outputs).view(len(layers), -1)
            places = places if rows is None else places[:, rows]
            biases = tuple(f"{layer.name}.bias" for layer in layers)
            yield Floats(f"{name}.bias", biases, places.view(matrix.shape[:-1]))

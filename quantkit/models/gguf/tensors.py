"""A GGUF file's tensors under the names of a model's own, by running its conversion backwards."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from quantkit.formats.coding import Shape
from quantkit.formats.tensors import Entry as FileEntry
from quantkit.formats.tensors import TensorFiles
from quantkit.models.gguf.conversion import Constant, Entry, Floats, Matrix, TokenTable
from quantkit.models.gguf.file import GgufFile, StoredTensor, unfused
from quantkit.phrases import name_some


def _sources(entry: Entry) -> Sequence[str]:
    """The tensors of the model that an entry is made of."""
    if isinstance(entry, Matrix):
        return [f"{layer.name}.weight" for layer in entry.layers]
    if isinstance(entry, TokenTable):
        return [entry.table.tensor_name]
    return entry.stored if isinstance(entry, Floats) else ()


def _squeezed(shape: Sequence[int]) -> list[int]:
    """Converters differ over axes of 1."""
    return [size for size in shape if size != 1]


class GgufTensors(TensorFiles):
    """Each is decoded when it is read, to a float type that holds it exactly."""

    def __init__(self, file: GgufFile, plan: Sequence[Entry], shapes: Mapping[str, Shape]) -> None:
        self._stored, self._plan, self.size = unfused(file.tensors), plan, file.size
        self.entries = {
            name: FileEntry(file.parts[0], shape, "F32", range(0)) for name, shape in shapes.items()
        }
        self._names = {entry.name for entry in plan}
        self._homes: dict[str, list[tuple[Entry, int]]] = {}  # with its place among the sources
        for entry in plan:
            for place, name in enumerate(_sources(entry)):
                self._homes.setdefault(name, []).append((entry, place))

    @property
    def unread(self) -> list[str]:
        """The tensors of the file that have no part in the model."""
        scales = {entry.scale_name for entry in self._plan if isinstance(entry, Matrix)}
        read = self._names | scales
        return [name for name in self._stored if name not in read]

    def _fault(self, entry: Entry) -> str | None:
        name, shape = entry.name, list(self._stored[entry.name].shape)
        if isinstance(entry, TokenTable):  # rows that no token reaches do not matter
            shape[0] = min(shape[0], entry.shape[0])
        if _squeezed(shape) != _squeezed(entry.shape):
            return f"its {name} has the shape {shape}, not {list(entry.shape)}"
        if isinstance(entry, Constant):
            same = self._stored[name].read().float().allclose(entry.values.float(), rtol=1e-4)
            return None if same else f"its {name} has other values"
        if isinstance(entry, Matrix) and (scale := self._scale(entry)):
            fits = math.prod(scale.shape) == len(entry.layers)
            return None if fits else f"its {entry.scale_name} has the shape {list(scale.shape)}"
        return None

    def faults(self) -> Iterator[str]:
        """The ways in which the file does not hold the model."""
        tensors = self._stored
        yield from filter(None, (self._fault(x) for x in self._plan if x.name in tensors))
        needed = (x for x in self._plan if not isinstance(x, Constant) or x.values.any())
        if missing := [entry.name for entry in needed if entry.name not in tensors]:
            yield f"it lacks {name_some(missing)}"

    def _scale(self, matrix: Matrix) -> StoredTensor | None:
        """NVFP4's factor for each layer. Gemma 4 has a tensor of its own by that name."""
        name = matrix.scale_name
        return None if name in self._names else self._stored.get(name)

    def read(self, name: str) -> Tensor:
        shape, homes = self.entries[name].shape, self._homes[name]
        first = homes[0][0]
        if isinstance(first, TokenTable):
            rows = self._stored[first.name].read()
            spare = shape[0] - len(rows)
            return torch.nn.functional.pad(rows, (0, 0, 0, spare)) if spare else rows
        if isinstance(first, Matrix):
            return self._weight([(x, place) for x, place in homes if isinstance(x, Matrix)])
        size = math.prod(shape)
        values = torch.empty(size)
        for entry, place in homes:
            assert isinstance(entry, Floats)
            found = entry.as_stored(self._stored[entry.name].read().float().flatten())
            places = entry.places.flatten()
            own = places // size == place
            values[places[own] % size] = found[own]
        return values.view(shape)

    def _weight(self, homes: Sequence[tuple[Matrix, int]]) -> Tensor:
        """Of a linear layer, whose rows may be in several matrices."""
        pieces = []
        for matrix, place in homes:
            values = self._stored[matrix.name].read(place, len(matrix.layers))
            if scale := self._scale(matrix):
                values = values.float() * scale.read().flatten()[place]
            pieces.append(values.view(matrix.shape[len(matrix.layers) > 1 :]))
        layer = homes[0][0].layers[0]
        dtype = reduce(torch.promote_types, (each.dtype for each in pieces))
        weight = torch.empty(layer.outputs, layer.inputs, dtype=dtype)
        for (matrix, _), values in zip(homes, pieces, strict=True):
            matrix.restore(values.to(dtype), weight)
        return weight.T if layer.transposed else weight

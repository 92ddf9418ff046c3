"""Experts that are stored as one tensor, read as a tensor for each."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from quantkit.formats.coding import Shape


@dataclass(frozen=True)
class Stack:
    """A tensor that holds the same weights, biases or scales of all of a layer's experts."""

    name: str
    # For each expert, the names of the tensors whose outputs it joins: gate and up, or only down.
    members: tuple[tuple[str, ...], ...]
    member_shape: Shape  # outputs first
    transposed: bool = False  # its outputs come last
    interleaved: bool = False  # outputs go gate, up, gate, up, in place of all the gates first
    required: bool = True  # transformers does not read its members under their own names

    @property
    def shape(self) -> Shape:
        outputs, *inputs = self.member_shape
        joined = outputs * len(self.members[0]), *inputs
        return len(self.members), *(reversed(joined) if self.transposed else joined)

    def take(self, stored: Tensor, expert: int, part: int) -> Tensor:
        """A view of one member."""
        joined, parts = stored[expert].t() if self.transposed else stored[expert], self.members[0]
        return joined[part :: len(parts)] if self.interleaved else joined.chunk(len(parts))[part]

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The stored tensor, from all its members by name."""
        stored = tensors[self.members[0][0]].new_empty(self.shape)
        for expert, names in enumerate(self.members):
            for part, name in enumerate(names):
                self.take(stored, expert, part).copy_(tensors[name])
        return stored

"""What a block must say about itself, so that no other code needs to know its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

from torch import Tensor
from torch.nn import functional

from quantkit.models.layers import Attention, Carried, Norm, Projection, Site, Stateful, Vector
from quantkit.models.ops import Batch, Ops, T
from quantkit.models.sharding import Sharder

_Field = TypeVar("_Field")


@dataclass(frozen=True)
class OutputRows:
    """The last rows of a linear layer, whose outputs reach a later site by linear steps alone.

    Dividing these rows by a scale divides that site's inputs by it.
    """

    projection: Projection
    # The site's inputs as [KV heads, query heads of each, head size]. With grouped-query attention,
    # several inputs come from one row.
    shape: tuple[int, int, int]
    cached_in: Attention | None = None  # if the outputs are its values
    skipped: int = 0  # rows before those of each head, which go elsewhere and are not divided

    @property
    def count(self) -> int:
        return self.shape[0] * (self.skipped + self.shape[2])

    def by_row(self, by_input: Tensor) -> Tensor:
        return functional.pad(by_input.view(self.shape)[:, 0], (self.skipped, 0), value=1).flatten()


@dataclass(frozen=True)
class Block(ABC):
    """The part of a sublayer between its norms.

    Its weights are its `Site`, `Projection`, `Norm` and `Vector` fields, and those of any blocks
    that it holds.
    """

    # How many results of the model's width `forward` gives side by side.
    partial_sums: ClassVar[int] = 1

    def find(self, kind: type[_Field]) -> Iterator[_Field]:
        """Itself, its fields and those of the blocks within it that are of this kind, in order."""
        if isinstance(self, kind):
            yield self
        for value in vars(self).values():
            for each in value if isinstance(value, tuple) else (value,):
                if isinstance(each, Block):
                    yield from each.find(kind)
                elif isinstance(each, kind):
                    yield each

    @property
    def sites(self) -> tuple[Site, ...]:
        """In the order that they run. The first reads the input, and the last gives the output."""
        return tuple(self.find(Site))

    @property
    def calibrated(self) -> tuple[Site, ...]:
        """Its sites, with any pooled one before the first of those whose layers it gathers."""
        return self.sites

    @property
    def entry(self) -> Site | None:
        """The site that has every layer that reads the block's input, if there is one."""
        return self.calibrated[0]

    @property
    def float_layers(self) -> tuple[Projection, ...]:
        """Those in no site, such as a router. They are never quantized."""
        return tuple(self.find(Projection))

    @property
    def vectors(self) -> tuple[Vector, ...]:
        sinks = (each.sinks for each in self.attentions if each.sinks)
        return *self.find(Vector), *sinks, *(v for each in self.stateful for v in each.vectors)

    @property
    def norms(self) -> tuple[Norm, ...]:
        return tuple(self.find(Norm))

    @property
    def attentions(self) -> tuple[Attention, ...]:
        """What it keeps for a sequence: a KV cache for each of these."""
        return tuple(each for each in self.find(Attention) if not each.borrower)

    @property
    def stateful(self) -> tuple[Stateful, ...]:
        """And a recurrent state for each of these."""
        return tuple(self.find(Stateful))  # type: ignore[type-abstract]

    @property
    def reads(self) -> tuple[Carried, ...]:
        """What `forward` takes from the batch's `carried`."""
        return ()

    @property
    def leaves(self) -> tuple[Carried, ...]:
        """What `forward` puts there, for later sublayers."""
        return ()

    def map_sites(self, change: Callable[[Site], Site]) -> Self:
        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            if isinstance(value, Block):
                return value.map_sites(change)
            return change(value) if isinstance(value, Site) else value

        return replace(self, **{key: changed(value) for key, value in vars(self).items()})

    @abstractmethod
    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T: ...

    def finish(self, ops: Ops[T], sums: T) -> T:
        """Its output, from what `forward` gives, once that is summed over the ranks."""
        return sums

    @abstractmethod
    def fold_target(self, site: Site) -> Norm | OutputRows | None:
        """Where within the block a site's channel scales can be folded, if anywhere."""

    @abstractmethod
    def shard(self, sharder: Sharder) -> Self:
        """One rank's part under tensor parallelism. The outputs of all ranks add up to its own."""

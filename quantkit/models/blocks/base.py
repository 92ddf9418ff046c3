"""What a block must say about itself, so that no other code needs to know its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from quantkit.models.layers import Attention, Norm, Projection, Site
from quantkit.models.ops import Batch, Ops, T
from quantkit.models.sharding import Sharder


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

    @property
    def count(self) -> int:
        return self.shape[0] * self.shape[2]

    def by_row(self, by_input: Tensor) -> Tensor:
        return by_input.view(self.shape)[:, 0].flatten()


@dataclass(frozen=True)
class Block(ABC):
    """The part of a sublayer between its norms. Its `Site` and `Norm` fields are its weights."""

    @property
    def sites(self) -> tuple[Site, ...]:
        """In the order that they run. The first reads the input, and the last gives the output."""
        return tuple(each for each in vars(self).values() if isinstance(each, Site))

    @property
    def norms(self) -> tuple[Norm, ...]:
        return tuple(each for each in vars(self).values() if isinstance(each, Norm))

    @property
    def attentions(self) -> tuple[Attention, ...]:
        """What it keeps for a sequence: a KV cache for each of these."""
        return tuple(each for each in vars(self).values() if isinstance(each, Attention))

    def map_sites(self, change: Callable[[Site], Site]) -> Self:
        sites = {key: change(each) for key, each in vars(self).items() if isinstance(each, Site)}
        return replace(self, **sites)

    @abstractmethod
    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T: ...

    @abstractmethod
    def fold_target(self, site: Site) -> OutputRows | None:
        """Where the channel scales of a site other than the first can be folded, if anywhere."""

    @abstractmethod
    def shard(self, sharder: Sharder) -> Self:
        """One rank's part under tensor parallelism. The outputs of all ranks add up to its own."""

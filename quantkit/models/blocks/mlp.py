"""The dense feed-forward block."""

from dataclasses import dataclass, replace
from typing import Self

from quantkit.models.blocks.base import Block, OutputRows
from quantkit.models.layers import FeedForward, Site
from quantkit.models.ops import Batch, Ops, T, feed_forward
from quantkit.models.sharding import Sharder, divide, stretch


@dataclass(frozen=True)
class Mlp(Block, FeedForward):
    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        return feed_forward(ops, self, x, batch)

    def fold_target(self, site: Site) -> OutputRows | None:
        """The rows of up, unless they pass through the activation, which no scale can."""
        up = OutputRows(self.gate_up.projections[-1], (1, 1, self.down.inputs))
        return up if site.name == self.down.name and self.activation.linear_in_up else None

    def shard(self, sharder: Sharder) -> Self:
        return self.shard_at(sharder, sharder.group_units(self.down))

    def shard_at(self, sharder: Sharder, units: tuple[int, ...]) -> Self:
        """Cut at multiples of one of `units`, which are best first."""
        inner = self.down.inputs
        channels = divide(inner, sharder.size, units or (128, 64, 32, 8))[sharder.rank]
        rows = [channels, stretch(channels, 1, inner)] if self.activation.gated else [channels]
        return replace(
            self,
            gate_up=sharder.by_outputs(self.gate_up, rows),
            down=sharder.by_inputs(self.down, channels),
        )

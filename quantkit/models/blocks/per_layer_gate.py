"""The block that brings a layer's own embedding of each token into the residual stream."""

from dataclasses import dataclass, replace
from typing import Self

from quantkit.models.blocks.base import Block
from quantkit.models.layers import Activation, Carried, Site
from quantkit.models.ops import Batch, Ops, T, narrow, project
from quantkit.models.sharding import Sharder, divide


@dataclass(frozen=True)
class PerLayerGate(Block):
    """A gated MLP that has the layer's input from the `PerLayerEmbedding` in the place of up."""

    gate: Site
    activation: Activation
    input: Carried
    out: Site
    kept: range | None = None  # the channels of its input that a shard has

    @property
    def reads(self) -> tuple[Carried, ...]:
        return (self.input,)

    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        gate = ops.activate(project(ops, self.gate, x, batch), self.activation)
        up = batch.carried[self.input]
        if self.kept:
            up = narrow(ops, up, self.kept, self.input.width)
        return project(ops, self.out, ops.multiply(gate, up), batch)

    def fold_target(self, site: Site) -> None:
        """The gate reads the stream itself, and all layers' inputs share one norm."""

    def shard(self, sharder: Sharder) -> Self:
        units = sharder.group_units(self.out) or (32, 8)
        channels = divide(self.input.width, sharder.size, units)[sharder.rank]
        gate, out = sharder.by_outputs(self.gate, [channels]), sharder.by_inputs(self.out, channels)
        return replace(self, gate=gate, out=out, kept=channels)

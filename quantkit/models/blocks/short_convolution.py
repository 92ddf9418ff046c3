"""LFM2's gated short convolution block."""

from dataclasses import dataclass, replace
from typing import Self

from quantkit.models.blocks.base import Block, OutputRows
from quantkit.models.layers import Convolution, Site
from quantkit.models.ops import Batch, Ops, T, project
from quantkit.models.sharding import Sharder, divide, in_each


@dataclass(frozen=True)
class ShortConvolution(Block):
    """`in_proj` gives a gate for before the convolution, one for after it, and its input."""

    in_proj: Site
    convolution: Convolution
    out: Site

    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        before, after, x = ops.split(project(ops, self.in_proj, x, batch), [self.out.inputs] * 3)
        y = ops.convolve(ops.multiply(before, x), self.convolution, batch)
        return project(ops, self.out, ops.multiply(after, y), batch)

    def fold_target(self, site: Site) -> OutputRows | None:
        """The rows of its input, in which it is linear unless the convolution has a bias."""
        rows = OutputRows(self.in_proj.projections[-1], (1, 1, self.out.inputs))
        return rows if site.name == self.out.name and not self.convolution.bias else None

    def shard(self, sharder: Sharder) -> Self:
        width = self.out.inputs
        own = divide(width, sharder.size, sharder.group_units(self.out) or (64, 8))[sharder.rank]
        return replace(
            self,
            in_proj=sharder.by_outputs(self.in_proj, in_each(own, width, [width] * 3)),
            convolution=sharder.convolution(self.convolution, [own]),
            out=sharder.by_inputs(self.out, own),
        )

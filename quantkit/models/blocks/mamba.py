"""The Mamba2 block."""

from dataclasses import dataclass, replace
from typing import Self

from quantkit.models.blocks.base import Block
from quantkit.models.layers import SILU, Convolution, Norm, Recurrence, Site
from quantkit.models.ops import Batch, Ops, T, narrow, normalize, project
from quantkit.models.sharding import Sharder, in_each


@dataclass(frozen=True)
class Mamba2(Block):
    """`in_proj` gives the output gate z, then x, B and C, then each head's step."""

    in_proj: Site
    convolution: Convolution  # of x, B and C
    recurrence: Recurrence  # whose key heads are Mamba's groups
    norm: Norm
    out: Site
    # The norm needs all the heads of a group. With more ranks than groups, each rank computes all
    # that comes before `out`, and keeps these channels.
    kept: range | None = None

    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        keys, _, inner, heads = self.recurrence.widths
        z, xbc, steps = ops.split(
            project(ops, self.in_proj, x, batch), [inner, inner + 2 * keys, heads]
        )
        x, b, c = ops.split(ops.convolve(xbc, self.convolution, batch), [inner, keys, keys])
        y = ops.recur(c, b, x, steps, self.recurrence, batch)
        y = normalize(ops, self.norm, ops.multiply(y, ops.activate(z, SILU)))
        return project(ops, self.out, narrow(ops, y, self.kept, inner) if self.kept else y, batch)

    def fold_target(self, site: Site) -> Norm | None:
        return self.norm if site.name == self.out.name else None

    def shard(self, sharder: Sharder) -> Self:
        (keys, _, inner, heads), groups = self.recurrence.widths, self.recurrence.key_heads
        if sharder.size > groups:
            [kept] = in_each(sharder.own_heads(heads, self.out), heads, [inner])
            in_proj = sharder.whole_site(self.in_proj)
            return replace(self, in_proj=in_proj, out=sharder.by_inputs(self.out, kept), kept=kept)
        own = sharder.own_heads(groups, self.out)
        rows = in_each(own, groups, [inner, inner, keys, keys, heads])
        xbc = in_each(own, groups, [inner, keys, keys])
        gain = sharder.part(self.norm.vectors[0], xbc[0])
        return replace(
            self,
            in_proj=sharder.by_outputs(self.in_proj, rows),
            convolution=sharder.convolution(self.convolution, xbc),
            recurrence=sharder.recurrence(self.recurrence, own),
            norm=replace(self.norm, width=gain.width, groups=len(own)),
            out=sharder.by_inputs(self.out, xbc[0]),
        )

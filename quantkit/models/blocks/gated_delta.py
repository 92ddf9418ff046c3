"""The Gated DeltaNet block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from quantkit.models.blocks.base import Block
from quantkit.models.layers import SILU, Convolution, Norm, Recurrence, Site
from quantkit.models.ops import Batch, Ops, T, by_part, normalize, project
from quantkit.models.sharding import Sharder, in_each

_L2_EPS = 1e-6


@dataclass(frozen=True)
class GatedDeltaNet(Block):
    """`in_proj` gives q, k and v, the output gate z, and the recurrence's gates a and b."""

    in_proj: Site
    convolution: Convolution  # of q, k and v
    recurrence: Recurrence
    norm: Norm  # on each head's output
    out: Site
    # As in Qwen3-Next, `in_proj` has q, k, v and z for each key head, then b and a for each.
    by_key_head: bool = False

    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        layer, size = self.recurrence, self.recurrence.key_dim
        qkv, z, gates = self._parts(ops, project(ops, self.in_proj, x, batch))
        q, k, v = ops.split(ops.convolve(qkv, self.convolution, batch), layer.widths[:3])
        # An L2 norm is an RMS norm over the root of the size. Queries are divided by that again.
        unit = Norm(f"{layer.name}.l2norm", size, _L2_EPS / size, scale=size**-0.5, gain=None)
        q, k = normalize(ops, replace(unit, scale=1 / size), q), normalize(ops, unit, k)
        y = normalize(ops, self.norm, ops.recur(q, k, v, gates, layer, batch))
        return project(ops, self.out, ops.multiply(y, ops.activate(z, SILU)), batch)

    def _parts(self, ops: Ops[T], x: T) -> Sequence[T]:
        """What the convolution reads, z, and the gates."""
        layer = self.recurrence
        (q, k, v, gates), count = layer.widths, layer.key_heads
        if not self.by_key_head:
            return ops.split(x, [q + k + v, v, gates])
        qkvz, ba = ops.split(x, [q + k + 2 * v, gates])
        qkvz = ops.select(qkvz, by_part(count, [width // count for width in (q, k, v, v)]))
        b_first = by_part(count, [layer.heads // count] * 2)
        a_first = b_first[layer.heads :] + b_first[: layer.heads]
        return *ops.split(qkvz, [q + k + v, v]), ops.select(ba, a_first)

    def fold_target(self, site: Site) -> None:
        """All heads share the gains of the norm before `out`, and its gate is not linear."""

    def shard(self, sharder: Sharder) -> Self:
        layer = self.recurrence
        (q, k, v, gates), count = layer.widths, layer.key_heads
        own = sharder.own_heads(count, self.out)
        apart = q, k, v, v, layer.heads, layer.heads
        rows = in_each(own, count, (q + k + 2 * v, gates) if self.by_key_head else apart)
        return replace(
            self,
            in_proj=sharder.by_outputs(self.in_proj, rows),
            convolution=sharder.convolution(self.convolution, in_each(own, count, (q, k, v))),
            recurrence=sharder.recurrence(layer, own),
            out=sharder.by_inputs(self.out, *in_each(own, count, [v])),
        )

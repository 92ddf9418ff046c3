"""The self-attention block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from quantkit.errors import QuantkitError
from quantkit.models.blocks.base import Block, OutputRows
from quantkit.models.layers import SIGMOID, Attention, Carried, Norm, Site
from quantkit.models.ops import Batch, Ops, T, narrow, normalize, project, split_heads
from quantkit.models.sharding import Sharder, divide, stretch


@dataclass(frozen=True)
class SelfAttention(Block):
    qkv: Site
    attention: Attention
    out: Site
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    v_from_k: bool = False  # `qkv` has no v, and the values are the keys before their norm
    gated: bool = False  # each head of q is followed by a gate, whose sigmoid multiplies its output
    lends_kv: bool = False  # later layers attend to its keys and values
    # A norm over all heads needs them all, so each rank of a TP group computes the whole of q and
    # k. These are the channels of them that a shard then keeps.
    kept: tuple[range, range] | None = None

    @property
    def shares_kv(self) -> bool:
        """Whether it has an earlier layer's keys and values, so that `qkv` is only q."""
        return self.attention.borrower is not None

    @property
    def reads(self) -> tuple[Carried, ...]:
        return self._kv if self.shares_kv else ()

    @property
    def leaves(self) -> tuple[Carried, ...]:
        return self._kv if self.lends_kv else ()

    @property
    def _kv(self) -> tuple[Carried, ...]:
        name, width = self.attention.name, self.attention.widths[1]
        return Carried(f"{name}.keys", width), Carried(f"{name}.values", width)

    @property
    def _widths(self) -> tuple[int, int, int]:
        """Of q with any gates, k and v."""
        q, k, v = self.attention.widths
        return q * (1 + self.gated), k, v

    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        return project(
            ops, self.out, self.attend(ops, project(ops, self.qkv, x, batch), batch), batch
        )

    def attend(self, ops: Ops[T], qkv: T, batch: Batch[T]) -> T:
        """What lies between its two sites."""
        attention = self.attention
        widths = [each.outputs for each in self.qkv.projections] if self.kept else self._widths

        def prepared(x: T, norm: Norm | None, part: int) -> T:
            x = normalize(ops, norm, x)
            if self.kept:
                x = narrow(ops, x, self.kept[part], widths[part])
            if attention.rope:
                x = ops.rotate(
                    x, ops.rotary_table(attention.rope), batch.positions, attention.head_dim
                )
            return x

        if self.shares_kv:
            q, (k, v) = qkv, (batch.carried[each] for each in self.reads)
        else:
            q, k, *own = ops.split(qkv, widths[:2] if self.v_from_k else widths)
            v = normalize(ops, self.v_norm, k if self.v_from_k else own[0])
            k = prepared(k, self.k_norm, 1)
            batch.carried.update(zip(self.leaves, (k, v), strict=False))
        if self.gated:
            q, gate = split_heads(ops, q, attention.heads, [attention.head_dim] * 2)
        y = ops.attend(prepared(q, self.q_norm, 0), k, v, attention, batch)
        return ops.multiply(y, ops.activate(gate, SIGMOID)) if self.gated else y

    def fold_target(self, site: Site) -> OutputRows | None:
        """The rows of v, which come last whether or not q, k and v are one tensor."""
        if site.name != self.out.name or self.v_norm or self.v_from_k or self.shares_kv:
            return None
        each = self.attention
        shape = each.kv_heads, each.heads // each.kv_heads, each.head_dim
        return OutputRows(self.qkv.projections[-1], shape, cached_in=each)

    def shard(self, sharder: Sharder) -> Self:
        whole, units = self.attention, sharder.group_units(self.out)
        if not self.shares_kv:  # or it takes the heads that its rank has cached
            sharder.heads[whole.name] = divide_heads(whole, sharder.size, units)[sharder.rank]
        heads, kv_heads = sharder.heads[whole.name]
        (q_width, k_width, _), size = self._widths, whole.head_dim
        q, k = stretch(heads, size), stretch(kv_heads, size)
        across_heads = sharder.size > 1 and self.q_norm and self.q_norm.width > size
        q_rows = range(q_width) if across_heads else stretch(q, 1 + self.gated)
        k_rows = range(k_width) if across_heads else k
        rows = [q_rows, stretch(k_rows, 1, q_width), stretch(k, 1, q_width + k_width)]
        rows = [span for span in rows if span.start < self.qkv.outputs]
        layer = list(sharder.heads).index(whole.name)  # a pipeline stage caches only its own layers
        sinks = whole.sinks and sharder.part(whole.sinks, heads)
        own = replace(whole, layer=layer, heads=len(heads), kv_heads=len(kv_heads), sinks=sinks)
        return replace(
            self,
            qkv=sharder.by_outputs(self.qkv, rows),
            attention=own,
            out=sharder.by_inputs(self.out, q),
            kept=(q, k) if across_heads else None,
        )


def divide_heads(attention: Attention, tp: int, units: Sequence[int]) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. With too few KV heads, several ranks cache each."""
    if tp > attention.heads:
        raise QuantkitError(
            f"--tp is {tp}, and the model has {attention.heads} attention heads. Give at most "
            "that, and spread the rest with --pp."
        )
    per_kv = attention.heads // attention.kv_heads

    def in_heads(width: int) -> list[int]:
        return [math.lcm(width, unit) // width for unit in units]

    if tp <= attention.kv_heads:
        parts = divide(attention.kv_heads, tp, in_heads(per_kv * attention.head_dim))
        return [(stretch(kv, per_kv), kv) for kv in parts]
    return [
        (stretch(queries, 1, kv * per_kv), range(kv, kv + 1))
        for kv, ranks in enumerate(divide(tp, attention.kv_heads))
        for queries in divide(per_kv, len(ranks), in_heads(attention.head_dim))
    ]

"""The self-attention block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from quantkit.errors import QuantkitError
from quantkit.models.blocks.base import Block, OutputRows
from quantkit.models.layers import Attention, Norm, Site
from quantkit.models.ops import Batch, Ops, T, normalize, project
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
    # A norm over all heads needs them all, so each rank of a TP group computes the whole of q and
    # k. These are the channels of them that a shard then keeps.
    kept: tuple[range, range] | None = None

    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        return project(ops, self.out, self.attend(ops, project(ops, self.qkv, x), batch))

    def attend(self, ops: Ops[T], qkv: T, batch: Batch[T]) -> T:
        """What lies between its two sites."""
        attention = self.attention
        widths = [each.outputs for each in self.qkv.projections] if self.kept else attention.widths
        q, k, *own = ops.split(qkv, widths[:2] if self.v_from_k else widths)
        v = normalize(ops, self.v_norm, k if self.v_from_k else own[0])
        q, k = normalize(ops, self.q_norm, q), normalize(ops, self.k_norm, k)
        if self.kept:
            q, k = (
                ops.split(x, [span.start, len(span), width - span.stop])[1]
                for x, span, width in zip((q, k), self.kept, widths, strict=False)
            )
        if attention.rope:
            table = ops.rotary_table(attention.rope)
            q, k = (ops.rotate(each, table, batch.positions, attention.head_dim) for each in (q, k))
        return ops.attend(q, k, v, attention, batch)

    def fold_target(self, site: Site) -> OutputRows | None:
        """The rows of v, which come last whether or not q, k and v are one tensor."""
        if site.name != self.out.name or self.v_norm or self.v_from_k:
            return None
        each = self.attention
        shape = each.kv_heads, each.heads // each.kv_heads, each.head_dim
        return OutputRows(self.qkv.projections[-1], shape, cached_in=each)

    def shard(self, sharder: Sharder) -> Self:
        whole, units = self.attention, sharder.group_units(self.out)
        heads, kv_heads = _divide_heads(whole, sharder.size, units)[sharder.rank]
        (q_width, k_width, _), size = whole.widths, whole.head_dim
        q, k = stretch(heads, size), stretch(kv_heads, size)
        across_heads = sharder.size > 1 and self.q_norm and self.q_norm.width > size
        q_rows, k_rows = (range(q_width), range(k_width)) if across_heads else (q, k)
        rows = [q_rows, stretch(k_rows, 1, q_width), stretch(k, 1, q_width + k_width)]
        rows = [span for span in rows if span.start < self.qkv.outputs]
        layer = next(sharder.cache_layers)
        sinks = whole.sinks and sharder.part(whole.sinks, heads)
        own = replace(whole, layer=layer, heads=len(heads), kv_heads=len(kv_heads), sinks=sinks)
        return replace(
            self,
            qkv=sharder.by_outputs(self.qkv, rows),
            attention=own,
            out=sharder.by_inputs(self.out, q),
            kept=(q, k) if across_heads else None,
        )


def _divide_heads(attention: Attention, tp: int, units: Sequence[int]) -> list[tuple[range, range]]:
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

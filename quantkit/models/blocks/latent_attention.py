"""Multi-head latent attention (DeepSeek-AI, 2024), whose keys and values come from one latent."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from quantkit.models.blocks.attention import divide_heads
from quantkit.models.blocks.base import Block, OutputRows
from quantkit.models.layers import Attention, Norm, Site
from quantkit.models.ops import Batch, Ops, T, by_part, normalize, project
from quantkit.models.sharding import Sharder, stretch


@cache
def _query_order(heads: int, plain: int, turned: int, interleaved: bool) -> tuple[int, ...]:
    """The plain channels of all heads, and then those that turn, in the order that `Rope` takes."""
    order, edge = by_part(heads, [plain, turned]), heads * plain
    within = _halves(turned) if interleaved else range(turned)
    return order[:edge] + tuple(start + i for start in order[edge::turned] for i in within)


def _halves(width: int) -> tuple[int, ...]:
    return by_part(width // 2, [1, 1])


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Block):
    """Each head of q and k has a plain part and one that RoPE turns. All heads share k's second."""

    qkv: Site  # gives q or a latent of its own, the latent of keys and values, and the shared key
    q_norm: Norm | None
    q_up: Site | None
    kv_norm: Norm
    kv_up: Site  # gives each head's plain key and its value
    attention: Attention
    out: Site
    interleaved: bool  # RoPE turns neighbours, not halves

    @property
    def value_dim(self) -> int:
        return self.out.inputs // self.attention.heads

    @property
    def plain_dim(self) -> int:
        return self.kv_up.outputs // self.attention.heads - self.value_dim

    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        attention, plain = self.attention, self.plain_dim
        heads, (_, turned) = attention.heads, attention.cached_parts
        widths = self.qkv.projections[0].outputs, *attention.cached_parts
        q, latent, key = ops.split(project(ops, self.qkv, x, batch), widths)
        if self.q_up:
            q = project(ops, self.q_up, normalize(ops, self.q_norm, q), batch)
        q = ops.select(q, _query_order(heads, plain, turned, self.interleaved))
        q, q_turned = ops.split(q, [heads * plain, heads * turned])
        if self.interleaved:
            key = ops.select(key, _halves(turned))
        if attention.rope:
            table = ops.rotary_table(attention.rope)
            q_turned, key = (ops.rotate(y, table, batch.positions, turned) for y in (q_turned, key))
        latent = normalize(ops, self.kv_norm, latent)
        mixed = ops.attend_latent(q, q_turned, latent, key, self.kv_up, attention, batch)
        return project(ops, self.out, mixed, batch)

    def fold_target(self, site: Site) -> Norm | OutputRows | None:
        if site.name == self.out.name:
            shape = self.attention.heads, 1, self.value_dim
            return OutputRows(self.kv_up.projections[0], shape, skipped=self.plain_dim)
        if self.q_up and site.name == self.q_up.name:
            return self.q_norm
        return self.kv_norm if site.name == self.kv_up.name else None

    def shard(self, sharder: Sharder) -> Self:
        """Each rank has some of the heads. All compute both latents, and cache the same."""
        whole, units = self.attention, sharder.group_units(self.out)
        parts = divide_heads(replace(whole, head_dim=self.value_dim), sharder.size, units)
        heads, _ = sharder.heads[whole.name] = parts[sharder.rank]
        q = stretch(heads, self.plain_dim + whole.cached_parts[1])
        edge = self.qkv.projections[0].outputs
        first = [range(edge) if self.q_up else q, range(edge, self.qkv.outputs)]
        kv = stretch(heads, self.plain_dim + self.value_dim)
        layer = list(sharder.heads).index(whole.name)  # a pipeline stage caches only its own layers
        return replace(
            self,
            qkv=sharder.by_outputs(self.qkv, first),
            q_up=self.q_up and sharder.by_outputs(self.q_up, [q]),
            kv_up=sharder.by_outputs(self.kv_up, [kv]),
            attention=replace(whole, layer=layer, heads=len(heads)),
            out=sharder.by_inputs(self.out, stretch(heads, self.value_dim)),
        )

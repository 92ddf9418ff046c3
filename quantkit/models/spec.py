"""A model described without its weights: an embedding, a list of sublayers and a head.

Each part has its forward pass, written against `Ops`. It names weights without holding them, and
knows no back end, weight format or family.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import ClassVar

import torch

from quantkit.errors import QuantkitError
from quantkit.models.blocks.base import Block, OutputRows
from quantkit.models.blocks.experts import Experts
from quantkit.models.layers import (
    Attention,
    Carried,
    Norm,
    Projection,
    Site,
    Stateful,
    Table,
    Vector,
)
from quantkit.models.ops import Batch, Ops, T, normalize, project


@dataclass(frozen=True)
class Embedding:
    tokens: Table
    positions: Table | None = None
    scale: float = 1.0

    @property
    def tables(self) -> tuple[Table, ...]:
        return (self.tokens, self.positions) if self.positions else (self.tokens,)

    def forward(self, ops: Ops[T], batch: Batch[T]) -> T:
        x = ops.lookup(self.tokens, batch.tokens)
        if self.scale != 1:
            x = ops.affine(x, self.scale, 0.0)
        if self.positions:
            x = ops.add(x, ops.lookup(self.positions, batch.positions))
        return x


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Each layer's own input for a token, from a table and a projection of the token's embedding.

    Both have the channels of all the layers side by side.
    """

    embedding: Embedding
    table: Table
    projection: Projection  # which stays in float
    norm: Norm
    inputs: tuple[Carried, ...]  # by layer

    @property
    def tables(self) -> tuple[Table, ...]:
        return *self.embedding.tables, self.table

    @property
    def vectors(self) -> tuple[Vector, ...]:
        return self.norm.vectors

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (self.projection,)

    def forward(self, ops: Ops[T], batch: Batch[T]) -> dict[Carried, T]:
        x = ops.linear(self.embedding.forward(ops, batch), self.projection)
        x = normalize(ops, self.norm, ops.affine(x, self.projection.inputs**-0.5, 0.0))
        own = ops.affine(ops.lookup(self.table, batch.tokens), self.norm.width**0.5, 0.0)
        x = ops.affine(ops.add(x, own), 0.5**0.5, 0.0)
        parts = ops.split(x, [each.width for each in self.inputs])
        return dict(zip(self.inputs, parts, strict=True))


@dataclass(frozen=True)
class Sublayer:
    """One residual step of a decoder layer: `x + scale * post_norm(block(norm(x)))`."""

    name: str  # such as layers.3.attention
    layer: int
    norm: Norm | None
    block: Block
    post_norm: Norm | None = None
    scale: float = 1.0
    stream_scale: Vector | None = None  # one stored number, which then multiplies that sum

    @property
    def norms(self) -> tuple[Norm, ...]:
        return tuple(norm for norm in (self.norm, *self.block.norms, self.post_norm) if norm)

    @property
    def vectors(self) -> tuple[Vector, ...]:
        """All its small tensors, with those of its norms."""
        own = (self.stream_scale,) if self.stream_scale else ()
        return *(each for norm in self.norms for each in norm.vectors), *self.block.vectors, *own

    @property
    def sites(self) -> tuple[Site, ...]:
        return self.block.sites

    @property
    def experts(self) -> Experts | None:
        return next(self.block.find(Experts), None)

    @property
    def projections(self) -> tuple[Projection, ...]:
        """With those of its adapters, and those that stay in float."""
        layers = (p for site in self.sites for p in chain(site.projections, *site.terms))
        return *layers, *self.block.float_layers

    def fold_target(self, site: Site) -> Norm | OutputRows | None:
        """What can divide a site's inputs by channel scales, at no cost when the model runs."""
        first = (entry := self.block.entry) and site.name == entry.name
        return self.norm if first and self.norm else self.block.fold_target(site)

    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        return self.join(ops, x, self.branch(ops, x, batch))

    def join(self, ops: Ops[T], x: T, branch: T) -> T:
        """The residual stream after it."""
        x = ops.add(x, branch)
        return ops.multiply(x, ops.parameter(self.stream_scale.name)) if self.stream_scale else x

    def branch(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        """What it adds to the residual stream."""
        y = self.run_block(ops, normalize(ops, self.norm, x), batch)
        y = normalize(ops, self.post_norm, self.block.finish(ops, y))
        return y if self.scale == 1 else ops.affine(y, self.scale, 0.0)

    def run_block(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        return self.block.forward(ops, x, batch)


@dataclass(frozen=True)
class Head:
    norm: Norm
    site: Site  # one projection, which has the token table's name when the two are tied
    soft_cap: float | None = None  # on the logits

    @property
    def norms(self) -> tuple[Norm, ...]:
        return (self.norm,)

    @property
    def vectors(self) -> tuple[Vector, ...]:
        return self.norm.vectors

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.site.projections

    @property
    def projection(self) -> Projection:
        return self.site.projections[0]

    def forward(self, ops: Ops[T], x: T) -> T:
        return self.logits(ops, normalize(ops, self.norm, x))

    def logits(self, ops: Ops[T], normalized: T) -> T:
        logits = project(ops, self.site, normalized)
        return ops.soft_cap(logits, self.soft_cap) if self.soft_cap else logits


Part = Embedding | PerLayerEmbedding | Sublayer | Head


@dataclass(frozen=True)
class ModelSpec:
    takes_hidden_states: ClassVar[bool] = False  # in its batch, beside the tokens
    shares_prefixes: ClassVar[bool] = True  # whether its sequences can share their cached blocks

    family: str
    dtype: torch.dtype  # as the config states it
    context: int
    embedding: Embedding
    sublayers: tuple[Sublayer, ...]
    head: Head
    per_layer: PerLayerEmbedding | None = field(default=None, kw_only=True)
    # On the general path: by module, why each matrix that is in no site stays in float.
    floats: Mapping[str, str] = field(default_factory=dict, kw_only=True, hash=False)
    adapters: tuple[str, ...] = field(default=(), kw_only=True)  # the names that chunks choose from

    def forward(self, ops: Ops[T], batch: Batch[T]) -> T:
        """From tokens to the hidden states that the head reads."""
        x = self.first_states(ops, batch)
        self.embed_per_layer(ops, batch)
        for sublayer in self.sublayers:
            x = sublayer.forward(ops, x, batch)
        return x

    def first_states(self, ops: Ops[T], batch: Batch[T]) -> T:
        """What the first sublayer reads."""
        return self.embedding.forward(ops, batch)

    def embed_per_layer(self, ops: Ops[T], batch: Batch[T]) -> None:
        """Put the layers' own inputs into the batch, if they have any."""
        if self.per_layer:
            batch.carried.update(self.per_layer.forward(ops, batch))

    @property
    def parts(self) -> tuple[Part, ...]:
        """Those whose weights it needs."""
        parts = self.embedding, self.per_layer, *self.sublayers, self.head
        return tuple(part for part in parts if part)

    @property
    def separate_embedding(self) -> Embedding | None:
        """One that `forward` does not run, and that a back end compiles on its own."""
        return None

    @property
    def depth(self) -> int:
        return len({sublayer.layer for sublayer in self.sublayers})

    @property
    def width(self) -> int:
        return self.embedding.tokens.width

    @property
    def vocabulary(self) -> int:
        return self.embedding.tokens.rows

    @property
    def tied(self) -> bool:
        return self.head.projection.name == self.embedding.tokens.name

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """Of the sublayers."""
        return tuple(site for sub in self.sublayers for site in sub.sites)

    @cached_property
    def site_projections(self) -> tuple[Projection, ...]:
        """The linear layers that recipes quantize: not the head, nor those of adapters."""
        return tuple(projection for site in self.sites for projection in site.projections)

    @cached_property
    def float_layers(self) -> tuple[Projection, ...]:
        """The linear layers in no site, which recipes never quantize."""
        own = self.per_layer.projections if self.per_layer else ()
        return *own, *(layer for sub in self.sublayers for layer in sub.block.float_layers)

    @cached_property
    def site_parameters(self) -> int:
        return sum(site.parameters for site in self.sites)

    @property
    def active_parameters(self) -> int:
        """Those of the sites that one token goes through."""
        idle = sum(
            (len(each.routed) - each.routing.top_k)
            * sum(s.parameters for s in each.routed[0].sites)
            for each in self.experts
        )
        return self.site_parameters - idle

    @cached_property
    def experts(self) -> tuple[Experts, ...]:
        return tuple(each for sublayer in self.sublayers if (each := sublayer.experts))

    @property
    def tables(self) -> tuple[Table, ...]:
        return *self.embedding.tables, *([self.per_layer.table] if self.per_layer else [])

    @property
    def parameters(self) -> int:
        """The count of weights in tables and linear layers."""
        tables = sum(table.rows * table.width for table in self.tables)
        floats = sum(p.inputs * p.outputs for p in self.float_layers)
        head = 0 if self.tied else self.head.site.parameters
        return tables + floats + head + self.site_parameters

    @cached_property
    def attentions(self) -> tuple[Attention, ...]:
        """In the order of their places in the KV cache."""
        sublayers = (part for part in self.parts if isinstance(part, Sublayer))
        return tuple(each for sublayer in sublayers for each in sublayer.block.attentions)

    @cached_property
    def stateful(self) -> tuple[Stateful, ...]:
        """The layers that keep a recurrent state."""
        sublayers = (part for part in self.parts if isinstance(part, Sublayer))
        return tuple(each for sublayer in sublayers for each in sublayer.block.stateful)

    @property
    def short_context(self) -> int | None:
        """If LongRoPE is on its long factors, the longest context that has its short ones."""
        return next((each.rope.short_context for each in self.attentions if each.rope), None)

    def uniform_attention(self, needed_by: str) -> Attention:
        """One that stands for all, where something has room for only one shape of heads."""
        if len({(each.heads, each.kv_heads, each.head_dim) for each in self.attentions}) != 1:
            raise QuantkitError(
                f"{needed_by} needs attention heads of one shape in every layer, which this model "
                "does not have. Run it with quantkit on the CPU."
            )
        return self.attentions[0]

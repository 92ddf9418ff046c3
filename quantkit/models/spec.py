"""A model described without its weights: an embedding, a list of sublayers and a head.

Every sublayer computes `x + post_norm(linear_out(mix(linear_in(norm(x)))))`.
Names are those of the modules in transformers.
"""

from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Collective = Literal["all_reduce", "reduce_scatter", "all_gather"]


@dataclass(frozen=True)
class Projection:
    """One linear layer."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False
    transposed: bool = False  # its float weight is stored as [inputs, outputs]


@dataclass(frozen=True)
class Site:
    """The linear layers that read one input. Their outputs lie side by side, in order."""

    name: str  # such as layers.3.qkv
    projections: tuple[Projection, ...]
    adapter: tuple[Projection, Projection] | None = None  # down to a low rank and up; it is added

    @property
    def inputs(self) -> int:
        return self.projections[0].inputs

    @property
    def outputs(self) -> int:
        return sum(projection.outputs for projection in self.projections)

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class Norm:
    """Normalises each run of `width` channels: the whole row, or one head of q or k."""

    name: str
    width: int
    eps: float
    centered: bool = False  # LayerNorm, with a bias, in place of RMSNorm
    offset: float = 0.0  # the gain is the stored weight plus this


@dataclass(frozen=True)
class Rope:
    """Turns channels i and i + len(frequencies) of each head. Any beyond them pass through."""

    frequencies: tuple[float, ...] = field(repr=False)
    magnitude: float
    length: int  # positions that it covers
    short_context: int | None = None  # LongRoPE on its long factors: the most for its short ones


@dataclass(frozen=True)
class Attention:
    """Reads [q | k | v]. Query head h uses KV head h // (heads // kv_heads)."""

    name: str
    layer: int  # its place in the KV cache
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int | None = None  # tokens that a query sees, counting itself
    q_norm: Norm | None = None
    k_norm: Norm | None = None

    @property
    def widths(self) -> tuple[int, int, int]:
        kv = self.kv_heads * self.head_dim
        return self.heads * self.head_dim, kv, kv

    @property
    def kv_width(self) -> int:
        """The channels that a token adds to the cache, keys and values together."""
        return 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Mlp:
    activation: Activation
    gated: bool  # reads [gate | up], and gives activation(gate) * up


@dataclass(frozen=True)
class Sublayer:
    name: str  # such as layers.3.attention
    norm: Norm
    linear_in: Site
    mix: Attention | Mlp
    linear_out: Site
    post_norm: Norm | None = None

    @property
    def norms(self) -> tuple[Norm, ...]:
        inner = (self.mix.q_norm, self.mix.k_norm) if isinstance(self.mix, Attention) else ()
        return tuple(norm for norm in (self.norm, *inner, self.post_norm) if norm)

    @property
    def sites(self) -> tuple[Site, Site]:
        return self.linear_in, self.linear_out

    @property
    def projections(self) -> tuple[Projection, ...]:
        """With those of its adapters."""
        return tuple(p for site in self.sites for p in site.projections + (site.adapter or ()))


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    width: int

    @property
    def tensor_name(self) -> str:
        return f"{self.name}.weight"


@dataclass(frozen=True)
class Embedding:
    tokens: Table
    positions: Table | None = None
    scale: float = 1.0

    @property
    def tables(self) -> tuple[Table, ...]:
        return (self.tokens, self.positions) if self.positions else (self.tokens,)


@dataclass(frozen=True)
class Head:
    norm: Norm
    projection: Projection  # named as the token table when the two are tied

    @property
    def norms(self) -> tuple[Norm, ...]:
        return (self.norm,)

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (self.projection,)


class TpGroup(Protocol):
    """The ranks that divide each layer of a stage. All make the same calls, on contiguous rows."""

    size: int
    sequence: bool  # norms and residuals are divided too, by token

    def own(self, rows: int) -> range:
        """This rank's part of so many: no more than `rows / size`, rounded up."""

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        """Sum over the ranks. `out` is the same memory as `x`."""

    def reduce_scatter(self, x: Tensor, out: Tensor) -> None:
        """Sum over the ranks, each getting its own rows. It may spoil `x`."""

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        """From each rank's own rows to all of them."""


@dataclass(frozen=True)
class Shard:
    """Marks a spec whose sublayers and head are one rank's slices of a model's.

    Its body starts from hidden_states, which it first sums over its `peers`.
    """

    embedding: Embedding | None  # with this rank's rows of the token table, if it has any
    head: bool
    quantized: bool  # any layer of the whole model
    peers: TpGroup | None


@dataclass(frozen=True)
class ModelSpec:
    family: str
    dtype: torch.dtype  # as the config states it
    context: int
    embedding: Embedding
    sublayers: tuple[Sublayer, ...]
    head: Head
    # Prefixes of module names, each with one that checkpoints may have in its place.
    aliases: tuple[tuple[str, str], ...] = ()
    # A draft head starts from this reading of [embedding | hidden state]. Attention, which is
    # its first sublayer, reads that pair too, in place of the hidden state.
    input_projection: Head | None = None
    shard: Shard | None = None

    @property
    def width(self) -> int:
        return self.embedding.tokens.width

    @property
    def vocabulary(self) -> int:
        return self.embedding.tokens.rows

    @property
    def tied(self) -> bool:
        return self.head.projection.name == self.embedding.tokens.name

    @property
    def sites(self) -> tuple[Site, ...]:
        return tuple(site for sub in self.sublayers for site in sub.sites)

    @property
    def site_projections(self) -> tuple[Projection, ...]:
        """The linear layers that can be quantized: not the head, nor those of adapters."""
        return tuple(projection for site in self.sites for projection in site.projections)

    @property
    def site_parameters(self) -> int:
        return sum(site.parameters for site in self.sites)

    @property
    def attentions(self) -> tuple[Attention, ...]:
        return tuple(sub.mix for sub in self.sublayers if isinstance(sub.mix, Attention))

    @property
    def parameters(self) -> int:
        """The count of weights in tables and linear layers."""
        tables = sum(table.rows * table.width for table in self.embedding.tables)
        head = 0 if self.tied else self.vocabulary * self.width
        return tables + head + self.site_parameters

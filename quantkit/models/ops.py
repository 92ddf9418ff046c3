"""The operations that every forward pass is written in, and the batch that it runs on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from quantkit.models.layers import (
    Activation,
    Attention,
    Carried,
    Convolution,
    FeedForward,
    Norm,
    Projection,
    Recurrence,
    Rope,
    Routing,
    Site,
    Table,
)

T = TypeVar("T")
Collective = Literal["all_reduce", "reduce_scatter", "all_gather"]
BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(slots=True)
class BlockTable:
    """A sequence's blocks for one group of layers. Those before the `first` were freed."""

    first: int
    blocks: list[int]  # position p is cached in blocks[p // BLOCK_TOKENS - first]

    @property
    def stop(self) -> int:
        return self.first + len(self.blocks)

    def between(self, first: int, stop: int) -> list[int]:
        if first < self.first or stop > self.stop:
            raise ValueError("a chunk has a position that is out of range of its blocks")
        return self.blocks[first - self.first : stop - self.first]


@dataclass(frozen=True, slots=True)
class StateBlocks:
    """Where a chunk's recurrent layers find a sequence's state, and where they save it.

    A chunk may save over its own source, and over no other chunk's of the same step.
    """

    source: Sequence[int] = ()  # the state before the chunk. At position 0 it is zeros instead
    # By the count of the sequence's tokens that the state has then taken in.
    saves: Mapping[int, Sequence[int]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int = 0  # the position of the first; the cache holds all that come before it
    blocks: Sequence[int] = ()  # position p is cached in blocks[p // BLOCK_TOKENS]
    outputs: int = 1  # how many of the last tokens' hidden states are wanted
    tables: Sequence[BlockTable] = ()  # in place of `blocks`, one for each group of layers
    state: StateBlocks = StateBlocks()
    adapter: int | None = None  # which of the spec's `adapters` it runs with

    @property
    def block_tables(self) -> Sequence[BlockTable]:
        return self.tables or [BlockTable(0, list(self.blocks))]


@dataclass(frozen=True)
class Batch(Generic[T]):
    """Chunks packed end to end, a row for each token, with no padding."""

    tokens: T
    positions: T
    chunks: Sequence[Chunk] = ()
    hidden_states: T | None = None  # [tokens, width], for a draft head or a shard
    carried: dict[Carried, T] = field(default_factory=dict)  # filled as the forward pass goes


def pack(
    chunks: Sequence[Chunk], device: torch.device | str = "cpu", hidden_states: Tensor | None = None
) -> Batch[Tensor]:
    tokens = [token for chunk in chunks for token in chunk.tokens]
    positions = [chunk.start + i for chunk in chunks for i in range(len(chunk.tokens))]
    return Batch(
        torch.tensor(tokens, device=device),
        torch.tensor(positions, device=device),
        chunks,
        hidden_states,
    )


def rows_by_adapter(chunks: Sequence[Chunk]) -> dict[int, list[int]]:
    """The rows of a packed batch that have chosen an adapter."""
    rows: dict[int, list[int]] = {}
    end = 0
    for chunk in chunks:
        end += len(chunk.tokens)
        if chunk.adapter is not None and chunk.tokens:
            rows.setdefault(chunk.adapter, []).extend(range(end - len(chunk.tokens), end))
    return rows


class TpGroup(Protocol):
    """The ranks that divide each layer of a stage. All make the same calls, on contiguous rows."""

    size: int
    sequence: bool  # sequence parallelism: norms and residuals are divided too, by token

    def own(self, rows: int) -> range:
        """This rank's part of so many: no more than `rows / size`, rounded up."""

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        """Sum over the ranks. `out` is the same memory as `x`."""

    def reduce_scatter(self, x: Tensor, out: Tensor) -> None:
        """Sum over the ranks, each getting its own rows. It may overwrite `x`."""

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        """From each rank's own rows to all of them."""


class Ops(Protocol[T]):
    """`T` is a tensor or a traced value. Activations are [tokens, channels], in float32."""

    def parameter(self, name: str) -> T:
        """A small stored tensor, such as a norm's gain."""

    def rotary_table(self, rope: Rope) -> T:
        """[positions, cosines | sines]."""

    def lookup(self, table: Table, index: T) -> T: ...

    def affine(self, x: T, scale: float, shift: float) -> T: ...

    def norm(self, x: T, gain: T | None, bias: T | None, norm: Norm) -> T: ...

    def linear(self, x: T, projection: Projection) -> T: ...

    def adapt(self, x: T, y: T, site: Site, batch: Batch[T]) -> T:
        """The site's output `x`, plus what each chunk's own adapter makes of its input `y`."""

    def concat(self, parts: Sequence[T]) -> T: ...

    def split(self, x: T, widths: Sequence[int]) -> Sequence[T]: ...

    def select(self, x: T, channels: tuple[int, ...]) -> T:
        """These channels in this order. They may repeat."""

    def activate(self, x: T, activation: Activation) -> T: ...

    def soft_cap(self, x: T, cap: float) -> T:
        """cap * tanh(x / cap)."""

    def add(self, x: T, y: T) -> T: ...

    def multiply(self, x: T, y: T) -> T:
        """Elementwise, or by a `y` that is a parameter of one number."""

    def rotate(self, x: T, table: T, positions: T, head_dim: int) -> T: ...

    def attend(self, q: T, k: T, v: T, attention: Attention, batch: Batch[T]) -> T:
        """Causal attention within each sequence. Where there is a cache, k and v go into it."""

    def attend_latent(
        self, q: T, q_turned: T, latent: T, key: T, up: Site, attention: Attention, batch: Batch[T]
    ) -> T:
        """As `attend`, with keys and values that `up` makes of the `latent`, head by head.

        A score is `q` times such a key, plus `q_turned` times the `key` that all heads share.
        Only the latent and that key are cached.
        """

    def convolve(self, x: T, convolution: Convolution, batch: Batch[T]) -> T:
        """Within each sequence. Where there is a cache, it goes on from the chunk's state."""

    def recur(self, q: T, k: T, v: T, gates: T, recurrence: Recurrence, batch: Batch[T]) -> T:
        """Within each sequence. Where there is a cache, it goes on from the chunk's state."""

    def route(self, x: T, routing: Routing, bias: T | None = None, gain: T | None = None) -> T:
        """From a router's logits to [tokens, chosen experts | their weights].

        An expert's `bias` counts only in the choice, and its `gain` multiplies its weight.
        """

    def experts(self, x: T, routes: T, experts: tuple[FeedForward, ...]) -> T:
        """The weighted sum of the outputs of each token's experts."""

    def collective(self, op: Collective, x: T, group: TpGroup, batch: Batch[T]) -> T: ...


def normalize(ops: Ops[T], norm: Norm | None, x: T) -> T:
    if norm is None:
        return x
    gain = ops.parameter(f"{norm.name}.{norm.gain}") if norm.gain else None
    if gain is not None and (norm.offset or norm.scale != 1):
        gain = ops.affine(gain, norm.scale, norm.offset * norm.scale)
    bias = ops.parameter(f"{norm.name}.bias") if norm.centered else None
    y = ops.norm(x, gain, bias, norm)
    return y if norm.gain or norm.scale == 1 else ops.affine(y, norm.scale, 0.0)


def narrow(ops: Ops[T], x: T, span: range, width: int) -> T:
    """Some of the `width` channels."""
    return ops.split(x, [span.start, len(span), width - span.stop])[1]


def split_heads(ops: Ops[T], x: T, heads: int, widths: Sequence[int]) -> Sequence[T]:
    """Where each head has parts of these widths side by side, each part of all the heads."""
    order = by_part(heads, widths)
    return ops.split(ops.select(x, order), [heads * width for width in widths])


def by_part(heads: int, widths: Sequence[int]) -> tuple[int, ...]:
    """The order of channels that puts the first part of every head first, and so on."""
    parts = torch.split(torch.arange(heads * sum(widths)).view(heads, -1), list(widths), 1)
    return tuple(torch.cat([part.flatten() for part in parts]).tolist())


def project(ops: Ops[T], site: Site, x: T, batch: Batch[T] | None = None) -> T:
    """Only a site that never has adapters, as the head or a routed expert, needs no `batch`."""
    parts = [ops.linear(x, projection) for projection in site.projections]
    y = ops.concat(parts) if len(parts) > 1 else parts[0]
    if site.adapter:
        down, up = site.adapter
        y = ops.add(y, ops.linear(ops.linear(x, down), up))
    if site.adapters:
        assert batch, "only the batch knows each row's adapter"
        y = ops.adapt(y, x, site, batch)
    return y


def expand(ops: Ops[T], layers: FeedForward, x: T, batch: Batch[T] | None = None) -> T:
    """What `down` reads."""
    return ops.activate(project(ops, layers.gate_up, x, batch), layers.activation)


def feed_forward(ops: Ops[T], layers: FeedForward, x: T, batch: Batch[T] | None = None) -> T:
    return project(ops, layers.down, expand(ops, layers, x, batch), batch)

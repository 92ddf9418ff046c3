"""The operations that the forward pass is written in, and the batch that it runs on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from quantkit.models.spec import Attention, Mlp, Norm, Projection, Rope, Table

T = TypeVar("T")
BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int = 0  # the position of the first; the cache holds all that come before it
    blocks: Sequence[int] = ()  # position p is cached in blocks[p // BLOCK_TOKENS]
    outputs: int = 1  # how many of the last tokens' hidden states are wanted


@dataclass(frozen=True)
class Batch(Generic[T]):
    """Chunks packed end to end, a row for each token, with no padding."""

    tokens: T
    positions: T
    chunks: Sequence[Chunk] = ()
    hidden_states: T | None = None  # [tokens, width], for a model with an intake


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


class Ops(Protocol[T]):
    """`T` is a tensor or a traced value. Activations are [tokens, channels], in float32."""

    def parameter(self, name: str) -> T:
        """A small stored tensor, such as a norm's gain."""

    def rotary_table(self, rope: Rope) -> T:
        """[positions, cosines | sines]."""

    def lookup(self, table: Table, index: T) -> T: ...

    def affine(self, x: T, scale: float, shift: float) -> T: ...

    def norm(self, x: T, gain: T, bias: T | None, norm: Norm) -> T: ...

    def linear(self, x: T, projection: Projection) -> T: ...

    def concat(self, parts: Sequence[T]) -> T: ...

    def split(self, x: T, widths: Sequence[int]) -> Sequence[T]: ...

    def activate(self, x: T, mlp: Mlp) -> T: ...

    def add(self, x: T, y: T) -> T: ...

    def rotate(self, x: T, table: T, positions: T, head_dim: int) -> T: ...

    def attend(self, q: T, k: T, v: T, attention: Attention, batch: Batch[T]) -> T:
        """Causal attention within each sequence. Where there is a cache, k and v go into it."""

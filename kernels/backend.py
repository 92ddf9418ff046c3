"""What every back end offers to the runtime and to evaluation."""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from quantkit.models.ops import Chunk, StateBlocks, blocks_for

KvType = Literal["float", "fp8", "int8"]
KvScales = Sequence[tuple[float, float]]  # of an FP8 cache: for the keys and values of each layer
MAX_STEP_TOKENS = 512  # in one call of `forward`
MAX_LOGIT_ROWS = 64  # in one call of `logits`, which bounds their memory


class Backend(Protocol):
    """One caller at a time. A result may be overwritten by the next call of the same method."""

    name: str  # for people: which kernels run
    device: torch.device  # where the pool and the results are
    kv_type: KvType
    block_bytes: int  # of one cache block: BLOCK_TOKENS positions of one group of layers
    state_blocks: int  # that hold one recurrent state, or 0 if the model has none

    def allocate(self, blocks: int) -> Tensor:
        """Make the KV pool, in place of any earlier one, and return it: uint8 [blocks, bytes].

        Copying a row copies a block. Memory is touched only as blocks are first written.
        """

    def forward(self, chunks: Sequence[Chunk], hidden_states: Tensor | None = None) -> Tensor:
        """Cache the chunks' tokens, and return the hidden states that their `outputs` ask for.

        A draft head or a shard also takes `hidden_states`: float32, a row for each token, on
        `device`.
        """

    def embed(self, chunks: Sequence[Chunk]) -> Tensor:
        """A row for each token. Only for a spec's `separate_embedding`, whose rows tokens count."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, outputs of the head]. It needs no pool."""


class OneSequence:
    """Gives a back end's pool to one sequence at a time, of up to so many tokens."""

    def __init__(self, backend: Backend, tokens: int) -> None:
        self._blocks = range(blocks_for(tokens))
        self._state = range(self._blocks.stop, self._blocks.stop + backend.state_blocks)
        backend.allocate(self._state.stop)

    def chunk(self, tokens: Sequence[int], start: int, outputs: int) -> Chunk:
        """It follows the one before, or with a `start` of 0, begins another sequence."""
        state = StateBlocks(self._state, {start + len(tokens): self._state})
        return Chunk(tokens, start, self._blocks, outputs, state=state)


def output_rows(chunks: Sequence[Chunk]) -> list[int]:
    """The rows of a packed batch that its chunks want back."""
    rows: list[int] = []
    end = 0
    for chunk in chunks:
        end += len(chunk.tokens)
        rows += range(end - chunk.outputs, end)
    return rows

"""Where a sequence's recurrent state lies in the KV pool.

The state is paged like keys and values, so that states, their snapshots and KV blocks all draw on
one pool, and are swapped alike. Each layer's state is cut into small float32 pieces, which fill one
block after another and never cross from one to the next.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantkit.models.layers import Stateful
from quantkit.models.ops import Chunk

# Where no KV block sets their size, a state takes about as many blocks as a hybrid model's does.
# Ranks then agree roughly, and the blocks that only mark a prefix cost little.
_BLOCKS_WITHOUT_KV = 128


class StateLayout:
    def __init__(self, layers: Sequence[Stateful], kv_block_bytes: int) -> None:
        sizes = [4 * layer.piece_floats for layer in layers]
        total = sum(layer.state_bytes for layer in layers)
        self.block_bytes = max(kv_block_bytes or total // _BLOCKS_WITHOUT_KV // 64 * 64, *sizes, 0)
        # By layer name, int32 [pieces, 2]: which of a state's blocks, and the offset in floats.
        self.places: dict[str, Tensor] = {}
        block = offset = 0
        for layer, size in zip(layers, sizes, strict=True):
            places = []
            for _ in range(layer.pieces):
                if offset + size > self.block_bytes:
                    block, offset = block + 1, 0
                places.append((block, offset // 4))
                offset += size
            self.places[layer.name] = torch.tensor(places, dtype=torch.int32)
        self.blocks = block + 1 if layers else 0  # that one state takes

    def source(self, chunk: Chunk) -> Sequence[int]:
        """The blocks of the state that a chunk starts from. There are none at position 0."""
        return self._own(chunk.state.source) if chunk.start else ()

    def saves(self, chunk: Chunk) -> list[tuple[int, Sequence[int]]]:
        """Each state that a chunk saves, in order: after how many of its tokens, and where."""
        saves = sorted(chunk.state.saves.items())
        if not all(0 < length - chunk.start <= len(chunk.tokens) for length, _ in saves):
            raise ValueError("a chunk saves a state at a position that is out of range")
        return [(length - chunk.start, self._own(blocks)) for length, blocks in saves]

    def _own(self, blocks: Sequence[int]) -> Sequence[int]:
        """Another rank's state may take more blocks, and then this one leaves the last unused."""
        if len(blocks) < self.blocks:
            raise ValueError(f"a state is out of range of its {len(blocks)} blocks")
        return blocks[: self.blocks]

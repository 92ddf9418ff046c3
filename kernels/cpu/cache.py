"""The KV pool, in the layout of cache.h."""

from array import array
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.kernels.backend import KvScales, KvType
from quantkit.kernels.cpu import abi
from quantkit.kernels.cpu.memory import reserve
from quantkit.kernels.cpu.packing import PANEL
from quantkit.kernels.layer_groups import ONE_GROUP, LayerGroups
from quantkit.kernels.state_layout import StateLayout
from quantkit.models.layers import Attention, Convolution, Recurrence, Stateful
from quantkit.models.ops import BLOCK_TOKENS, Chunk

_MAX_HEAD_DIM, _MAX_TAPS = 512, 8
_TYPES = {"float": abi.Type.f16, "fp8": abi.Type.fp8, "int8": abi.Type.int8}
_TYPES |= {"int16": abi.Type.int16}
_PAGE = 4096
Stored = KvType | Literal["int16"]


def _check_size(size: int, most: int, what: str) -> None:
    if size > most:
        raise QuantkitError(
            f"The CPU kernels take up to {most} {what}, and this model has {size}. "
            "Set QUANTKIT_KERNELS=reference to run it slowly."
        )


def _head_bytes(attention: Attention, kind: Stored) -> int:
    parts = attention.cached_parts
    _check_size(max(parts), _MAX_HEAD_DIM, "channels in a head")
    dims = sum(-(-part // PANEL) * PANEL for part in parts)
    sizes = {"float": 2 * dims, "int16": 2 * dims + 8, "fp8": dims, "int8": dims + 8}
    return BLOCK_TOKENS * sizes[kind]


def padded_block(size: int) -> int:
    """With a round size, a head's blocks would share a few sets of the CPU's cache."""
    return size + _PAGE if size and size % (8 * _PAGE) == 0 else size


class PagedCache:
    def __init__(
        self,
        attentions: Sequence[Attention],
        kind: Stored,
        scales: KvScales,
        vocabulary: int,
        context: int,
        groups: LayerGroups = ONE_GROUP,
        stateful: Sequence[Stateful] = (),
    ) -> None:
        for layer in stateful:
            if isinstance(layer, Convolution):
                _check_size(layer.taps, _MAX_TAPS, "taps in a convolution")
            elif isinstance(layer, Recurrence):
                _check_size(layer.key_dim, _MAX_HEAD_DIM, "channels in a head")
        self.groups = groups
        heads = [_head_bytes(attention, kind) for attention in attentions]
        sizes = [each.kv_heads * size for each, size in zip(attentions, heads, strict=True)]
        starts, block_bytes = groups.lay_out(attentions, sizes)
        self.block_bytes = padded_block(block_bytes)
        self.places = [  # of each layer in the pool, as fields of its ops
            {"table": groups.of(attention), "cache_offset": start, "head_bytes": size}
            for attention, start, size in zip(attentions, starts, heads, strict=True)
        ]
        self.states = StateLayout(stateful, self.block_bytes)
        self.block_bytes = self.states.block_bytes
        self.scales = scales or [(1.0, 1.0)] * len(attentions)
        self.layout = abi.Cache(
            block_bytes=self.block_bytes,
            type=_TYPES[kind],
            vocabulary=vocabulary,
            context=context,
            tables=len(groups),
            state_blocks=self.states.blocks,
        )

    def describe(self, chunk: Chunk, words: "array[int]") -> None:
        """Append where a chunk is cached, as step.h reads it."""
        for table in self.groups.tables(chunk):
            words.extend((table.first, len(table.blocks)))
            words.extend(table.blocks)
        if self.states.blocks:
            words.extend(self.states.source(chunk))
            words.append(len(saves := self.states.saves(chunk)))
            for after, blocks in saves:
                words.append(after)
                words.extend(blocks)

    def allocate(self, blocks: int) -> Tensor:
        self._pool = reserve(blocks * self.block_bytes).view(blocks, self.block_bytes)
        self.layout.pool, self.layout.blocks = self._pool.data_ptr(), blocks
        return self._pool

"""The KV pool, in the layout of cache.h."""

from collections.abc import Sequence

from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.kernels.backend import KvScales, KvType
from quantkit.kernels.cpu import abi
from quantkit.kernels.cpu.memory import reserve
from quantkit.kernels.cpu.packing import PANEL
from quantkit.models.layers import Attention
from quantkit.models.ops import BLOCK_TOKENS

_MAX_HEAD_DIM = 512
_TYPES = {"float": abi.Type.f16, "fp8": abi.Type.fp8, "int8": abi.Type.int8}
_PAGE = 4096


class PagedCache:
    def __init__(
        self,
        attentions: Sequence[Attention],
        kind: KvType,
        scales: KvScales,
        vocabulary: int,
        context: int,
    ) -> None:
        self.block_bytes = 0
        self.places: list[dict[str, int]] = []  # of each layer in a block, as fields of its ops
        for attention in attentions:
            if attention.head_dim > _MAX_HEAD_DIM:
                raise QuantkitError(
                    f"The CPU kernels take heads of up to {_MAX_HEAD_DIM} channels, and this model "
                    f"has {attention.head_dim}. Set QUANTKIT_KERNELS=reference to run it slowly."
                )
            dims = -(-attention.head_dim // PANEL) * PANEL
            head_bytes = 2 * BLOCK_TOKENS * {"float": 2 * dims, "fp8": dims, "int8": dims + 4}[kind]
            self.places.append({"cache_offset": self.block_bytes, "head_bytes": head_bytes})
            self.block_bytes += attention.kv_heads * head_bytes
        if attentions and self.block_bytes % (8 * _PAGE) == 0:
            self.block_bytes += _PAGE  # or a head's blocks would share a few cache sets
        self.scales = scales or [(1.0, 1.0)] * len(attentions)
        self.layout = abi.Cache(
            block_bytes=self.block_bytes, type=_TYPES[kind], vocabulary=vocabulary, context=context
        )

    def allocate(self, blocks: int) -> Tensor:
        self._pool = reserve(blocks * self.block_bytes).view(blocks, self.block_bytes)
        self.layout.pool, self.layout.blocks = self._pool.data_ptr(), blocks
        return self._pool

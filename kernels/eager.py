"""The reference back end: the forward pass run op by op in torch. Slow, and needs no compiler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from quantkit.kernels.backend import KvScales, KvType, output_rows
from quantkit.kernels.reference import ReferenceOps, round_to_8_bits
from quantkit.models.forward import embed, run_body, run_head, run_share
from quantkit.models.model import Model
from quantkit.models.ops import BLOCK_TOKENS, Chunk, pack
from quantkit.models.spec import Attention, Collective

_HALF_MAX = torch.finfo(torch.float16).max


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """The count belongs to the whole process, so it is put back."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class ReferenceCache:
    """Rounds keys and values as each cache type does, and keeps the results in float32."""

    def __init__(self, attentions: Sequence[Attention], kind: KvType, scales: KvScales) -> None:
        self._kind, self._scales = kind, scales
        heads = (attentions[0].kv_heads, attentions[0].head_dim) if attentions else (1, 1)
        self._block = (len(attentions), 2, BLOCK_TOKENS, *heads)
        self.block_bytes = 4 * torch.Size(self._block).numel()

    def allocate(self, blocks: int) -> Tensor:
        self._pool = torch.empty(blocks, *self._block)
        return self._pool.view(torch.uint8).flatten(1)

    def extend(
        self, attention: Attention, chunk: Chunk, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        positions = torch.arange(chunk.start + len(k))
        blocks = torch.tensor(chunk.blocks)[positions // BLOCK_TOKENS]
        slots = positions % BLOCK_TOKENS
        results = []
        for side, x in enumerate((k, v)):
            if self._kind == "float":
                x = x.clamp(-_HALF_MAX, _HALF_MAX).half().float()
            elif self._kind == "int8":
                x = round_to_8_bits(x, "int")
            else:
                x = round_to_8_bits(x, "float", self._scales[attention.layer][side])
            plane = self._pool[:, attention.layer, side]
            plane[blocks[chunk.start :], slots[chunk.start :]] = x
            results.append(plane[blocks, slots])
        return results[0], results[1]


class EagerBackend:
    def __init__(self, model: Model, kv_type: KvType, kv_scales: KvScales, threads: int) -> None:
        self.name = f"reference (plain torch, slow) on {threads} thread{'s' * (threads > 1)}"
        self.device, self.kv_type = torch.device("cpu"), kv_type
        self._spec, self._threads = model.spec, threads
        self._cache = ReferenceCache(model.spec.attentions, kv_type, kv_scales)
        self._ops = ReferenceOps(model.load(*model.parts), self._cache)
        self.block_bytes = self._cache.block_bytes

    def allocate(self, blocks: int) -> Tensor:
        return self._cache.allocate(blocks)

    @torch.no_grad()
    def forward(self, chunks: Sequence[Chunk], hidden_states: Tensor | None = None) -> Tensor:
        spec, batch = self._spec, pack(chunks, hidden_states=hidden_states)
        with torch_threads(self._threads):
            if spec.shard:
                hidden = run_share(
                    self._ops, spec, batch, partial(self._collect, len(batch.tokens))
                )
            else:
                hidden = run_body(self._ops, spec, batch)
            return hidden[output_rows(chunks)]

    @torch.no_grad()
    def embed(self, chunks: Sequence[Chunk]) -> Tensor:
        embedding = self._spec.shard and self._spec.shard.embedding
        assert embedding, "only a share embeds apart from its body"
        return embed(self._ops, embedding, pack(chunks))

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        with torch_threads(self._threads):
            return run_head(self._ops, self._spec.head, hidden)

    def _collect(self, rows: int, op: Collective, x: Tensor) -> Tensor:
        peers = self._spec.shard and self._spec.shard.peers
        assert peers, "a collective needs peers"
        x, count = x.contiguous(), len(peers.own(rows)) if op == "reduce_scatter" else rows
        out = x if op == "all_reduce" else x.new_empty(count, x.shape[1])
        getattr(peers, op)(x, out)
        return out

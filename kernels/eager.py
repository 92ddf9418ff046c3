"""The reference back end: the forward pass run op by op in torch. Slow, and needs no compiler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.numbers.integer import INT8
from quantkit.kernels.backend import KvScales, KvType, output_rows
from quantkit.kernels.layer_groups import ONE_GROUP, LayerGroups, first_block
from quantkit.kernels.reference import ReferenceOps, Scan, fake_quantize
from quantkit.kernels.state_layout import StateLayout
from quantkit.models.layers import Attention, Stateful
from quantkit.models.model import Model
from quantkit.models.ops import BLOCK_TOKENS, Chunk, blocks_for, pack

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

    def __init__(
        self,
        attentions: Sequence[Attention],
        kind: KvType,
        scales: KvScales,
        groups: LayerGroups = ONE_GROUP,
        stateful: Sequence[Stateful] = (),
    ) -> None:
        self._kind, self._scales, self._groups = kind, scales, groups
        self._sizes = [BLOCK_TOKENS * each.kv_width for each in attentions]  # floats in a block
        self._starts, floats = groups.lay_out(attentions, self._sizes)
        self.states = StateLayout(stateful, 4 * floats)
        self.block_bytes = self.states.block_bytes

    def allocate(self, blocks: int) -> Tensor:
        self._floats = torch.empty(blocks, self.block_bytes // 4, dtype=torch.float32)
        places = zip(self._starts, self._sizes, strict=True)
        self._layers = [self._floats.narrow(1, *place) for place in places]
        return self._floats.view(torch.uint8)

    def extend(
        self, attention: Attention, chunk: Chunk, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        table = self._groups.tables(chunk)[self._groups.of(attention)]
        first, stop = first_block(attention.window, chunk.start), chunk.start + len(k)
        positions = torch.arange(unseen := first * BLOCK_TOKENS, stop)
        seen = torch.tensor(table.between(first, blocks_for(stop)))
        blocks = seen[positions // BLOCK_TOKENS - first]
        slots = positions % BLOCK_TOKENS
        planes = self._layers[attention.layer].tensor_split([BLOCK_TOKENS * k[0].numel()], 1)
        results = []
        for side, x in enumerate((k, v)):
            if self._kind == "float":
                x = x.clamp(-_HALF_MAX, _HALF_MAX).half().float()
            elif self._kind == "int8":
                x = fake_quantize(x, INT8)
            else:
                x = fake_quantize(x, FP8, self._scales[attention.layer][side])
            plane = planes[side].unflatten(1, (BLOCK_TOKENS, *x.shape[1:]))
            plane[blocks[chunk.start - unseen :], slots[chunk.start - unseen :]] = x
            # Zeros stand for the tokens before the window, whose blocks may be gone.
            results.append(torch.cat([x.new_zeros(unseen, *x.shape[1:]), plane[blocks, slots]]))
        return results[0], results[1]

    def scan(self, layer: Stateful, chunk: Chunk, x: Tensor, scan: Scan) -> Tensor:
        (matrices, rows, columns), strip = layer.state_shape, layer.piece_columns
        which, offsets = self.states.places[layer.name].long()[..., None].unbind(1)
        offsets = offsets + torch.arange(layer.piece_floats)
        state = x.new_zeros(1, *layer.state_shape)
        if source := self.states.source(chunk):
            pieces = self._floats[torch.tensor(source)[which], offsets]
            state = pieces.view(1, matrices, -1, rows, strip).transpose(2, 3).flatten(3)
            state = state[..., :columns]
        results, start = [], 0
        for stop, blocks in *self.states.saves(chunk), (len(x), ()):
            if stop > start:
                y, state = scan(x[None, start:stop], state)
                results.append(y[0])
            if blocks:
                pieces = functional.pad(state, (0, -columns % strip)).unflatten(3, (-1, strip))
                pieces = pieces.transpose(2, 3).reshape(offsets.shape)
                self._floats[torch.tensor(blocks)[which], offsets] = pieces
            start = stop
        return torch.cat(results)


class EagerBackend:
    def __init__(
        self,
        model: Model,
        kv_type: KvType,
        kv_scales: KvScales,
        threads: int,
        groups: LayerGroups = ONE_GROUP,
        ops: type[ReferenceOps] = ReferenceOps,
    ) -> None:
        self.name = f"reference (plain torch, slow) on {threads} thread{'s' * (threads > 1)}"
        self.device, self.kv_type = torch.device("cpu"), kv_type
        self._spec, self._threads = model.spec, threads
        spec = model.spec
        self._cache = ReferenceCache(spec.attentions, kv_type, kv_scales, groups, spec.stateful)
        self._ops = ops(model.load(*model.spec.parts), self._cache)
        self.block_bytes, self.state_blocks = self._cache.block_bytes, self._cache.states.blocks

    def allocate(self, blocks: int) -> Tensor:
        return self._cache.allocate(blocks)

    @torch.no_grad()
    def forward(self, chunks: Sequence[Chunk], hidden_states: Tensor | None = None) -> Tensor:
        batch = pack(chunks, hidden_states=hidden_states)
        with torch_threads(self._threads):
            return self._spec.forward(self._ops, batch)[output_rows(chunks)]

    @torch.no_grad()
    def embed(self, chunks: Sequence[Chunk]) -> Tensor:
        assert self._spec.separate_embedding, "only a shard embeds apart from its body"
        return self._spec.separate_embedding.forward(self._ops, pack(chunks))

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        with torch_threads(self._threads):
            return self._spec.head.forward(self._ops, hidden)

"""A rank's part of each step: its shard on a back end, and the rows that it takes and passes on.

The ranks of a stage begin by summing their inputs. So each needs only some of the rows, and zeros
for the rest: those of its own tokens from the embedding, or its part of the stage before.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantkit.distributed.channel import Connection, connect_to_driver
from quantkit.distributed.tp_group import LibraryTpGroup, OrderedTpGroup, own_rows
from quantkit.distributed.worker_group import WorkerGroup
from quantkit.kernels.backend import MAX_LOGIT_ROWS
from quantkit.kernels.free_memory import free_on
from quantkit.kernels.layer_groups import ONE_GROUP, LayerGroups
from quantkit.kernels.select import forced_build, open_backend
from quantkit.models.model import Model
from quantkit.models.ops import Chunk
from quantkit.runtime.parallel.layout import Layout, Slices, divide_tokens
from quantkit.runtime.parallel.shard import ShardModel
from quantkit.runtime.worker import indexable


def _copy_of(x: Tensor, rows: Sequence[int]) -> Tensor:
    return torch.as_tensor(indexable(x)[list(rows)])


class Stage:
    def __init__(
        self,
        workers: WorkerGroup,
        layout: Layout,
        model: Model,
        device: torch.device,
        threads: int,
        kv_cache: str,
        groups: LayerGroups = ONE_GROUP,
    ) -> None:
        self.layout, self._device, self._width = layout, device, model.spec.width
        self._slices = slices = Slices(model.spec, layout, workers.rank, model.scheme)
        self._part, self.is_last = workers.rank % layout.tp, slices.has_head
        self._ranks_on_device = workers.place.local_size if device.type == "cpu" else 1
        tp_group, self._tp_connections = None, []
        if layout.tp > 1:
            group = workers.group(f"stage/{slices.stage}", layout.ranks(slices.stage), device)
            as_on_a_gpu = device.type != "cpu" or forced_build() == "triton"
            tp_group = (LibraryTpGroup if as_on_a_gpu else OrderedTpGroup)(group, layout.sp)
            self._tp_connections = connect_to_driver(group, 1)  # for the last stage's logits
        # Each hop has a group of its own, as NCCL would queue a receive behind a waiting send.
        for source in range(layout.pp - 1 + (layout.embedding_stage(model.spec) > 0)):
            ends = [layout.ranks(stage)[self._part] for stage in (source, source + 1)]
            if workers.rank in ends:
                hop = workers.group(f"hop/{ends[0]}", ends, device)
                if workers.rank == ends[0]:
                    self._next = Connection(hop, 1, layout.pp)
                else:
                    self._previous = Connection(hop, 0)
        self._vocabularies = divide_tokens(model.spec.vocabulary, layout.tp)  # of the TP ranks
        rows = MAX_LOGIT_ROWS if layout.tp > 1 and not workers.rank else 0
        self._logits = torch.empty(rows, model.spec.vocabulary, dtype=torch.float32, device=device)
        shard = ShardModel(model, slices, tp_group)
        self.backend = open_backend(shard, str(device), threads, kv_cache, groups)

    def memory(self) -> tuple[int, int, int]:
        """The bytes of a block, the blocks of a state, and this rank's part of the free bytes."""
        free = free_on(self._device) // self._ranks_on_device
        return self.backend.block_bytes, self.backend.state_blocks, free

    def start(self, chunks: Sequence[Chunk]) -> None:
        """A tied embedding is held by the last stage, which then sends the first its input."""
        if self._slices.embedding and self._slices.stage:
            self._next.send_tensor(_copy_of(self._embed(chunks), self._own_tokens(chunks)))

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """In any stage but the last, every token of the chunks must be an output."""
        slices, count = self._slices, sum(len(chunk.tokens) for chunk in chunks)
        part = own_rows(count, self._part, self.layout.tp)
        rows = part if slices.stage else self._own_tokens(chunks)
        if slices.embedding and not slices.stage:
            x = self._embed(chunks)
            indexable(x)[list({*range(count)}.difference(rows))] = 0
        else:
            x = self._previous.receive_tensor(self._rows(len(rows)))
            if len(rows) < count:
                given, x = x, self._rows(count)
                indexable(x)[:] = 0
                indexable(x)[list(rows)] = indexable(given)
        hidden = self.backend.forward(chunks, x)
        if not self.is_last:
            self._next.send_tensor(_copy_of(hidden, part))
        return hidden

    def gather_logits(self, hidden: Tensor) -> Tensor:
        """The driver joins its logits with those that the rest of its TP group `send_logits`."""
        hidden, logits = _copy_of(hidden, range(len(hidden))), self._logits[: len(hidden)]
        for connection in self._tp_connections:
            connection.send_tensor(hidden)
        parts = [self.backend.logits(hidden)]
        for connection, tokens in zip(self._tp_connections, self._vocabularies[1:], strict=True):
            parts.append(connection.receive_tensor(hidden.new_empty(len(hidden), len(tokens))))
        for part, tokens in zip(parts, self._vocabularies, strict=True):
            indexable(logits)[:, tokens.start : tokens.stop] = indexable(part)
        return logits

    def send_logits(self, count: int) -> None:
        (driver,) = self._tp_connections
        hidden = driver.receive_tensor(self._rows(count))
        driver.send_tensor(_copy_of(self.backend.logits(hidden), range(count)))

    def _rows(self, count: int) -> Tensor:
        return torch.empty(count, self._width, dtype=torch.float32, device=self._device)

    def _own_tokens(self, chunks: Sequence[Chunk]) -> list[int]:
        tokens = (token for chunk in chunks for token in chunk.tokens)
        return [row for row, token in enumerate(tokens) if token in self._slices.tokens]

    def _embed(self, chunks: Sequence[Chunk]) -> Tensor:
        """Vocabulary-parallel embedding. The rows of other ranks' tokens are to be ignored."""
        own = self._slices.tokens

        def local(chunk: Chunk) -> Chunk:
            return replace(chunk, tokens=[t - own.start if t in own else 0 for t in chunk.tokens])

        return self.backend.embed([*map(local, chunks)])

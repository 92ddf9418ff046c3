"""Rank 0, which alone has an engine. To that, all the ranks together are one back end."""

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from quantkit.distributed.messages import Line, Order, write_chunks
from quantkit.distributed.worker_group import WorkerGroup
from quantkit.kernels.backend import MAX_LOGIT_ROWS
from quantkit.models.ops import Chunk
from quantkit.runtime.parallel.layout import divide_tokens
from quantkit.runtime.parallel.stage import Stage
from quantkit.runtime.scheduler import Swap
from quantkit.runtime.worker import Worker


class Executor:
    """`lines` go to ranks 1 and up."""

    def __init__(
        self, workers: WorkerGroup, stage: Stage, lines: Sequence[Line], vocabulary: int
    ) -> None:
        self.workers, self.layout = workers, stage.layout
        self._stage, self._lines = stage, lines
        own, layout = stage.backend, stage.layout
        self.name = (
            f"{own.name}, the first of {layout.size} ranks "
            f"(tp {layout.tp}{' with sp' * layout.sp}, pp {layout.pp})"
        )
        self.device, self.kv_type = own.device, own.kv_type
        self.allocate, self.embed = own.allocate, own.embed
        self.block_bytes = self.measure()[0]
        self._tokens = divide_tokens(vocabulary, layout.tp)
        rows = MAX_LOGIT_ROWS * (layout.tp > 1)
        self._logits = torch.empty(rows, vocabulary, dtype=torch.float32, device=self.device)
        self._started = 0

    def order(self, order: Order, words: Iterable[int] = (), last_stage: bool = False) -> None:
        message = [order, *words]
        for line in self._lines[: self.layout.tp - 1] if last_stage else self._lines:
            line.send_words(message)

    def measure(self) -> tuple[int, int]:
        """The largest block of any rank and the least free memory, once all have caught up."""
        self.order(Order.MEASURE)
        answers = [line.receive_words() for line in self._lines]
        blocks, free = zip(
            [self._stage.backend.block_bytes, self._stage.free_bytes()], *answers, strict=True
        )
        return max(blocks), min(free)

    def start(self, chunks: Sequence[Chunk]) -> None:
        """Set the earlier stages going. `forward` finishes steps in the order that they started."""
        self.order(Order.START, write_chunks(chunks))
        self._stage.start(chunks)
        self._started += 1

    def forward(self, chunks: Sequence[Chunk], hidden_states: Tensor | None = None) -> Tensor:
        if not self._started:
            self.start(chunks)
        self._started -= 1
        if self.layout.pp > 1:
            self.order(Order.FINISH, last_stage=True)
        return self._stage.run(chunks)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.layout.tp == 1:
            return self._stage.backend.logits(hidden)
        self.order(Order.LOGITS, [len(hidden)], last_stage=True)
        self._stage.gather_logits(hidden, self._tokens, logits := self._logits[: len(hidden)])
        return logits


class DriverWorker(Worker):
    """Every rank has a pool of as many blocks, for its own layers and heads."""

    backend: Executor

    def __init__(self, backend: Executor, blocks: int, swap_slots: int) -> None:
        backend.order(Order.ALLOCATE, [blocks, swap_slots])
        super().__init__(backend, blocks, swap_slots)
        backend.measure()  # so that a rank with no room fails now

    def move(self, swaps: Sequence[Swap]) -> None:
        if swaps:
            self.backend.order(Order.SWAP, chain.from_iterable(swaps))
            super().move(swaps)

"""The driver's executor, which makes all the ranks look like one back end to its engine."""

from collections.abc import Sequence

from torch import Tensor

from quantkit.distributed.channel import ControlChannel
from quantkit.distributed.worker_group import WorkerGroup
from quantkit.models.ops import Chunk
from quantkit.runtime.cache.sequence import Swap
from quantkit.runtime.parallel.stage import Stage
from quantkit.runtime.parallel.worker_loop import Command, encode_chunk
from quantkit.runtime.worker import Worker


class Executor:
    def __init__(self, workers: WorkerGroup, stage: Stage, channel: ControlChannel) -> None:
        self.workers, self.layout = workers, stage.layout
        self._stage, self._channel = stage, channel
        own, layout = stage.backend, stage.layout
        self.name = (
            f"{own.name}, the first of {layout.size} ranks "
            f"(tp {layout.tp}{' with sp' * layout.sp}, pp {layout.pp})"
        )
        self.device, self.kv_type = own.device, own.kv_type
        self.allocate, self.embed = own.allocate, own.embed
        self.block_bytes, self.state_blocks, _ = self.measure()
        self._started = 0  # steps that `start` has begun and `forward` has yet to finish

    def send(self, command: Command, *arguments: object, last_stage: bool = False) -> None:
        """To every worker, or to those of the driver's own stage. It does not wait for them."""
        self._channel.broadcast([command, *arguments], self.layout.tp if last_stage else None)

    def measure(self) -> tuple[int, int, int]:
        """The largest block and state of any rank, and the least free memory, once all catch up."""
        self.send(Command.MEASURE)
        blocks, states, free = zip(*self._channel.gather(self._stage.memory()), strict=True)
        return max(blocks), max(states), min(free)

    def start(self, chunks: Sequence[Chunk]) -> None:
        """Set the earlier stages going. `forward` finishes steps in the order that they started."""
        self.send(Command.START, *map(encode_chunk, chunks))
        self._stage.start(chunks)
        self._started += 1

    def forward(self, chunks: Sequence[Chunk], hidden_states: Tensor | None = None) -> Tensor:
        if not self._started:
            self.start(chunks)
        self._started -= 1
        if self.layout.pp > 1:
            self.send(Command.FINISH, last_stage=True)
        return self._stage.run(chunks)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.layout.tp == 1:
            return self._stage.backend.logits(hidden)
        self.send(Command.LOGITS, len(hidden), last_stage=True)
        return self._stage.gather_logits(hidden)


class DriverWorker(Worker):
    """Has every rank allocate and swap the same blocks, each for its own layers and heads."""

    backend: Executor

    def free_bytes(self) -> int:
        return self.backend.measure()[2]

    def allocate(self, blocks: int, swap_slots: int) -> None:
        self.backend.send(Command.ALLOCATE, blocks, swap_slots)
        super().allocate(blocks, swap_slots)
        self.backend.measure()  # so that a rank with no room fails now

    def swap_blocks(self, swaps: Sequence[Swap]) -> None:
        if swaps:
            self.backend.send(Command.SWAP, *swaps)
            super().swap_blocks(swaps)

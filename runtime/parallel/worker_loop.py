"""The worker loop of ranks 1 and up, which run the driver's commands until it ends."""

import os
import signal
import threading
from array import array
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any, NoReturn

from quantkit.distributed.channel import ControlChannel
from quantkit.distributed.worker_group import WorkerGroup
from quantkit.models.ops import BlockTable, Chunk, StateBlocks
from quantkit.runtime.cache.sequence import Swap
from quantkit.runtime.parallel.stage import Stage
from quantkit.runtime.worker import Worker

_DRAIN_NOTICE_SECONDS = 2  # how long a signalled worker waits to hear that the driver is draining


class Command(StrEnum):
    """A message on the control channel is a list of a command and its arguments."""

    MEASURE = auto()  # each worker answers with its stage's `memory`
    ALLOCATE = auto()  # blocks, swap slots
    SWAP = auto()  # the swaps
    START = auto()  # the encoded chunks. A pipeline's last stage only queues them
    FINISH = auto()  # that stage runs the oldest step in its queue
    LOGITS = auto()  # the count of the hidden states that follow


def defer_signals_to_driver(workers: WorkerGroup) -> None:
    """torchrun and service managers signal every rank, and the driver has requests to finish.

    A worker that is signalled alone ends. Python's handlers would not run while it waits in torch.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    ending = signal.SIGTERM, signal.SIGINT
    for number in ending:
        signal.signal(number, lambda *_: None)

    def watch() -> None:
        while os.read(reader, 1)[0] not in ending:
            pass
        if not workers.heartbeat.draining.wait(_DRAIN_NOTICE_SECONDS):
            workers.exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _encode_state(blocks: Sequence[int]) -> str:
    """As one string, since JSON would convert each of its hundreds of blocks in every step."""
    return b64encode(array("i", blocks)).decode()


def _decode_state(text: str) -> Sequence[int]:
    return array("i", b64decode(text))


def encode_chunk(chunk: Chunk) -> list[object]:
    tables = [[table.first, table.blocks] for table in chunk.block_tables]
    saves = [[stop, _encode_state(blocks)] for stop, blocks in chunk.state.saves.items()]
    source = _encode_state(chunk.state.source)
    return [list(chunk.tokens), chunk.start, tables, source, saves, chunk.adapter]


def _decode_chunk(stage: Stage, encoded: list[Any]) -> Chunk:
    """The next stage needs every hidden state, and the driver has its own of the last."""
    tokens, start, tables, source, saves, adapter = encoded
    outputs = 0 if stage.is_last else len(tokens)
    state = StateBlocks(_decode_state(source), {stop: _decode_state(text) for stop, text in saves})
    return Chunk(
        tokens, start, (), outputs, [BlockTable(*table) for table in tables], state, adapter
    )


def worker_loop(stage: Stage, channel: ControlChannel) -> NoReturn:
    worker = Worker(stage.backend)
    started: deque[list[Chunk]] = deque()
    while True:
        command, *arguments = channel.broadcast()
        match Command(command):
            case Command.MEASURE:
                channel.gather(stage.memory())
            case Command.ALLOCATE:
                worker.allocate(*arguments)
            case Command.SWAP:
                worker.swap_blocks([Swap(*swap) for swap in arguments])
            case Command.START:
                chunks = [_decode_chunk(stage, each) for each in arguments]
                stage.start(chunks)
                if stage.is_last and stage.layout.pp > 1:
                    started.append(chunks)
                else:
                    stage.run(chunks)
            case Command.FINISH:
                stage.run(started.popleft())
            case Command.LOGITS:
                stage.send_logits(*arguments)

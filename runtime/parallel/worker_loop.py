"""Ranks 1 and up, which do as rank 0 says until it ends."""

import os
import signal
import threading
from collections import deque
from typing import NoReturn

from quantkit.distributed.messages import Line, Order, read_chunks
from quantkit.distributed.worker_group import WorkerGroup
from quantkit.models.ops import Chunk
from quantkit.runtime.parallel.stage import Stage
from quantkit.runtime.scheduler import Swap
from quantkit.runtime.worker import Worker

_SIGNALLED_TOGETHER = 2  # seconds


def outlast_signals(workers: WorkerGroup) -> None:
    """torchrun and service managers signal every rank, and rank 0 then has requests to finish.

    A rank that is signalled alone ends. Python's handlers would not run while it waits in torch.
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
        if not workers.is_draining(within=_SIGNALLED_TOGETHER):
            workers.exit(1)

    threading.Thread(target=watch, daemon=True).start()


def obey(stage: Stage, line: Line) -> NoReturn:
    started: deque[list[Chunk]] = deque()
    while True:
        order, *words = line.receive_words()
        match Order(order):
            case Order.MEASURE:
                line.send_words([stage.backend.block_bytes, stage.free_bytes()])
            case Order.ALLOCATE:
                worker = Worker(stage.backend, *words)
            case Order.SWAP:
                triples = zip(words[::3], words[1::3], words[2::3], strict=True)
                worker.move([Swap(bool(out), block, slot) for out, block, slot in triples])
            case Order.START:
                chunks = read_chunks(words, wanted=not stage.is_last)
                stage.start(chunks)
                if stage.is_last and stage.layout.pp > 1:
                    started.append(chunks)
                else:
                    stage.run(chunks)
            case Order.FINISH:
                stage.run(started.popleft())
            case Order.LOGITS:
                stage.give_logits(*words)

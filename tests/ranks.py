"""Ranks as threads of this process, on real gloo groups, which spares each its imports."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
from checkpoints import read_logits, with_pool
from tiny import random_tokens
from torch import distributed

from quantkit.distributed.channel import ControlChannel, connect_to_driver
from quantkit.distributed.launch import Place
from quantkit.kernels.select import open_backend
from quantkit.runtime.parallel.executor import DriverWorker, Executor
from quantkit.runtime.parallel.stage import Stage
from quantkit.runtime.parallel.worker_loop import worker_loop

TOKENS = [*random_tokens(58), 0, 271]
_NO_COMMAND = "stop"


class ThreadWorkers:
    def __init__(self, store, rank, size):
        self._store, self.rank, self.place = store, rank, Place(rank, size, rank, size)

    def group(self, name, ranks, device=None):
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=60)
        store = distributed.PrefixStore(name, self._store)
        return distributed.ProcessGroupGloo(store, ranks.index(self.rank), len(ranks), options)


@contextmanager
def on_threads(model, layout):
    """The back end of rank 0, with its pool."""
    store = distributed.HashStore()

    def join(rank):
        workers = ThreadWorkers(store, rank, layout.size)
        group = workers.group("control", range(layout.size))
        stage = Stage(workers, layout, model, torch.device("cpu"), 1, "auto")
        return workers, stage, ControlChannel(rank, layout.size, connect_to_driver(group, 9))

    def work(workers, stage, channel):
        with suppress(ValueError):  # at _NO_COMMAND
            worker_loop(stage, channel)

    with ThreadPoolExecutor(layout.size) as pool:
        first, *others = pool.map(join, range(layout.size))
        loops = [pool.submit(work, *each) for each in others]
        executor = Executor(*first)
        try:
            DriverWorker(executor).allocate(8 + executor.state_blocks, 0)
            yield executor
        finally:
            executor.send(_NO_COMMAND)
            for loop in loops:
                loop.result()


def alone(model):
    return with_pool(open_backend(model, "cpu", 1))


def logits_of(backend, pieces=(41, 1, 2, 16), groups=1):
    return read_logits(backend, TOKENS, pieces, groups=groups)

"""Ranks as threads of this process, on real gloo groups, which spares each its imports."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
from checkpoints import read_logits, with_pool
from tiny import random_tokens
from torch import distributed

from quantkit.kernels.select import open_backend
from quantkit.runtime.parallel.follower import obey
from quantkit.runtime.parallel.launch import Place
from quantkit.runtime.parallel.leader import Leader, LeaderWorker
from quantkit.runtime.parallel.messages import Line
from quantkit.runtime.parallel.stage import Stage

TOKENS = [*random_tokens(58), 0, 271]
_NO_ORDER = 0


class ThreadWorld:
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
        world = ThreadWorld(store, rank, layout.size)
        group = world.group("orders", range(layout.size))
        stage = Stage(world, layout, model, torch.device("cpu"), 1, "auto")
        return world, stage, [Line(group, i, 9) for i in ([0] if rank else range(1, layout.size))]

    def follow(world, stage, lines):
        with suppress(ValueError):  # at _NO_ORDER
            obey(stage, *lines)

    with ThreadPoolExecutor(layout.size) as pool:
        first, *others = pool.map(join, range(layout.size))
        followers = [pool.submit(follow, *each) for each in others]
        leader = Leader(*first, model.spec.vocabulary)
        try:
            yield LeaderWorker(leader, 8, 0).backend
        finally:
            leader.order(_NO_ORDER)
            for follower in followers:
                follower.result()


def alone(model):
    return with_pool(open_backend(model, "cpu", 1))


def logits_of(backend, pieces=(41, 1, 2, 16)):
    return read_logits(backend, TOKENS, pieces)

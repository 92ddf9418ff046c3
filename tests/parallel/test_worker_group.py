"""Ranks that are joined, with no model."""

import threading
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import torch
from forked_ranks import hosts, on_ranks
from torch import distributed

from quantkit import QuantkitError
from quantkit.distributed.group import open_group
from quantkit.distributed.worker_group import WorkerGroup


def wait_a_day_for_a_command(rank):
    """To gloo, a day passes in a second."""
    gloo = distributed.ProcessGroupGloo

    def hurried(store, rank, size, timeout=distributed.default_pg_timeout):
        return gloo(store, rank, size, timeout / (24 * 3600))

    distributed.ProcessGroupGloo = hurried
    with WorkerGroup(2) as workers:
        channel = workers.connect({})
        if rank:
            return channel.broadcast()
        time.sleep(1)
        channel.broadcast([7])
    return None


def test_an_idle_rank_outlives_gloos_usual_timeout(tmp_path):
    assert on_ranks(hosts(tmp_path, 2), wait_a_day_for_a_command) == [None, [7]]


def lose_a_rank_beside_recorded_graphs(rank):
    """NCCL's abort does not return while a CUDA graph holds one of its kernels."""
    aborted, ended = threading.Semaphore(0), threading.Event()

    class Nccl(Mock):
        def abort(self):
            aborted.release()
            threading.Event().wait()

    distributed.ProcessGroupNCCL = lambda *_: Nccl()
    distributed.ProcessGroupNCCL.Options = Mock
    workers = WorkerGroup(2)
    workers.on_end = ended.set
    for name in "stage", "hop":
        workers.group(name, range(2), torch.device("cuda"))
    workers.connect({})
    if rank:
        return workers.leave(QuantkitError("It ran out of memory."))
    return [ended.wait(20), aborted.acquire(timeout=20), aborted.acquire(timeout=20)]


def test_the_driver_hears_of_a_lost_rank_while_nccl_is_still_aborting(tmp_path):
    assert on_ranks(hosts(tmp_path, 2), lose_a_rank_beside_recorded_graphs)[0] == [True] * 3


# JSON adds two quotes, so the text of the third just fills the first frame.
MESSAGES = ["", "x" * 4085, "x" * 4086, "x" * 4087, "é\udcff" * 50_000, [Path("a"), np.int64(3)]]


def exchange(rank):
    with WorkerGroup(3) as workers:
        channel = workers.connect({})
        heard = [channel.broadcast(None if rank else message) for message in MESSAGES]
        return heard, channel.all_gather("y" * 3000 * rank)


def test_messages_of_any_length_reach_every_rank(tmp_path):
    gathered = ["", "y" * 3000, "y" * 6000]
    assert on_ranks(hosts(tmp_path, 3), exchange) == [(MESSAGES, gathered)] * 3


def tensors_of(rank):
    matrix = torch.arange(6.0).view(2, 3) + rank
    return {"strided": matrix.T, "nested": [matrix.bfloat16(), matrix[:0]], "scalar": matrix.sum()}


def exchange_tensors(rank):
    with open_group(2, "cpu", 1) as group:
        return group.on_driver(tensors_of, rank), group.gather(tensors_of(rank))


def test_tensors_travel_inside_messages(tmp_path):
    expected = [(tensors_of(0), [tensors_of(0), tensors_of(1)]), (tensors_of(0), [])]
    found = on_ranks(hosts(tmp_path, 2), exchange_tensors)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def disagree(rank):
    with WorkerGroup(3) as workers:
        workers.connect({"--device": "cuda" if rank == 2 else "cpu"})
        return "connected"


def test_the_handshake_names_the_rank_that_differs_and_ends_all(tmp_path):
    error, *workers = on_ranks(hosts(tmp_path, 3), disagree)
    assert isinstance(error, QuantkitError)
    assert "Ranks 0 and 2 differ in --device: cpu and cuda" in str(error)
    assert workers == [None, None]

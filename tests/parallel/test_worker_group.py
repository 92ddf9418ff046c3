"""Ranks that are joined, with no model."""

import time

from forked_ranks import hosts, on_ranks
from torch import distributed

from quantkit.distributed.messages import Line
from quantkit.distributed.worker_group import WorkerGroup


def wait_a_day_for_an_order(rank):
    """To gloo, a day passes in a second."""
    gloo = distributed.ProcessGroupGloo

    def hurried(store, rank, size, timeout=distributed.default_pg_timeout):
        return gloo(store, rank, size, timeout / (24 * 3600))

    distributed.ProcessGroupGloo = hurried
    with WorkerGroup(2) as workers:
        line = Line(workers.group("orders", range(2)), 1 - rank, 0)
        if rank:
            return line.receive_words()
        time.sleep(1)
        return line.send_words([7])


def test_an_idle_rank_outlives_gloos_usual_timeout(tmp_path):
    assert on_ranks(hosts(tmp_path, 2), wait_a_day_for_an_order) == [None, [7]]

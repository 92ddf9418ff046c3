"""How many threads this process can really run at once."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from quantkit.kernels.cpu.cgroups import MEMBERSHIP, MOUNT, control_groups

_WINDOW = 0.1  # seconds of kernel time behind each decision
_ENOUGH = 0.75  # of their cores, which threads get when nothing competes with them
_LONGEST_WAIT = 32  # windows


def _quota(folder: Path) -> float:
    with suppress(OSError, ValueError):  # cgroup v2 says "max" for no limit
        quota, period = (folder / "cpu.max").read_text().split()
        return int(quota) / int(period)
    with suppress(OSError, ValueError):  # and v1 says -1
        if (limit := int((folder / "cpu.cfs_quota_us").read_text())) > 0:
            return limit / int((folder / "cpu.cfs_period_us").read_text())
    return math.inf


def cgroup_cores(mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> float:
    """The tightest CPU quota on this process."""
    return min(map(_quota, control_groups(mount, membership)), default=math.inf)


def default_threads() -> int:
    """The least of the affinity mask, the cgroup quota and OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    limit = min(cores or 1, cgroup_cores(), int(asked) if asked.isdigit() else math.inf)
    return max(1, round(limit))


class ThreadCount:
    """Leaves out threads that other processes keep from their cores, and tries them again later.

    A step waits for each task, so a thread with half a core is worse than no thread.
    """

    def __init__(self, most: int, cpu_clock: Callable[[], float] = time.process_time) -> None:
        self.size = self._most = most
        self._cpu_clock, self._cpu = cpu_clock, cpu_clock()
        self._worked = 0.0
        self._trying = False
        self._wait = self._left = 1  # windows between tries, and until the next

    def record(self, seconds: float) -> None:
        """The kernels have run for this long on `size` threads."""
        self._worked += seconds
        if self._worked < _WINDOW:
            return
        before, self._cpu = self._cpu, self._cpu_clock()
        starved = self._cpu - before < _ENOUGH * self.size * self._worked
        tried, self._trying, self._worked = self._trying, False, 0.0
        if starved and self.size > 1:
            self.size -= 1
            self._wait = self._left = min(2 * self._wait, _LONGEST_WAIT) if tried else 1
        elif self.size < self._most:
            self._left -= 1
            if tried or self._left <= 0:
                self.size, self._trying = self.size + 1, True


@cache
def shared_thread_count(most: int) -> ThreadCount:
    """A model and its draft run on the same threads."""
    return ThreadCount(most)

"""How many threads this process can really run at once."""

import math
import os
from contextlib import suppress
from pathlib import Path


def _quota(folder: Path) -> float:
    with suppress(OSError, ValueError):  # cgroup v2 says "max" for no limit
        quota, period = (folder / "cpu.max").read_text().split()
        return int(quota) / int(period)
    with suppress(OSError, ValueError):  # and v1 says -1
        if (limit := int((folder / "cpu.cfs_quota_us").read_text())) > 0:
            return limit / int((folder / "cpu.cfs_period_us").read_text())
    return math.inf


def cgroup_cores(root: Path = Path("/")) -> float:
    """The tightest CPU quota on this process's control groups and their parents."""
    folders = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / controllers
            folders += [mount / level for level in (group, *group.parents)]
    return min(map(_quota, folders), default=math.inf)


def default_threads() -> int:
    """The least of the affinity mask, the cgroup quota and OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    limit = min(cores or 1, cgroup_cores(), int(asked) if asked.isdigit() else math.inf)
    return max(1, round(limit))

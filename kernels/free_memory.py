"""How much memory is free, on the host or on a GPU."""

import re
from itertools import product
from pathlib import Path

import psutil
import torch

from quantkit.kernels.cpu.cgroups import MEMBERSHIP, MOUNT, control_groups

# For cgroup v2 and v1: the files of the limit and the use, and the name in
# memory.stat of the file cache that the kernel takes back when it must.
_VERSIONS = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_memory(mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> int:
    """What the machine has free, or less if a cgroup above this process allows less."""
    free: int = psutil.virtual_memory().available
    for folder, (*files, cache_name) in product(control_groups(mount, membership), _VERSIONS):
        try:
            limit, used = (int((folder / name).read_text()) for name in files)
            cache = re.search(rf"^{cache_name} (\d+)", (folder / "memory.stat").read_text(), re.M)
        except (OSError, ValueError):  # another kind of group, or a limit of "max"
            continue
        free = min(free, limit - used + (int(cache[1]) if cache else 0))
    return max(free, 0)


def free_on(device: torch.device) -> int:
    return free_memory() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]

"""How much memory there is, and sizes as people write them."""

import re
from itertools import product
from pathlib import Path

import psutil
import torch

from quantkit.errors import QuantkitError
from quantkit.kernels.cpu.cgroups import MEMBERSHIP, MOUNT, control_groups

# For cgroup v2 and v1: the files of the limit and the use, and the name in
# memory.stat of the file cache that the kernel takes back when it must.
_VERSIONS = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def parse_size(size: int | str) -> int:
    """Bytes, from a count of them or a text such as 64MB (decimal) or 2GiB (binary)."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise QuantkitError(f"{size!r} is not a size. Write it as 64MB, 1.5GB or 2GiB.")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return round(float(match[1]) * (1 << 10 * power if match[3] else 1000**power))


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

"""Where Linux keeps the limits that a container puts on this process."""

from contextlib import suppress
from pathlib import Path

MOUNT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def control_groups(mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> list[Path]:
    """The folders of its groups and of all their parents, in cgroup v1 and v2."""
    folders = []
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            folders += [mount / controllers / level for level in (group, *group.parents)]
    return folders

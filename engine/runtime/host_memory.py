"""How much of the host's memory a job may still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """For all ranks of this node together. The page cache counts as available, since the kernel gives it up."""
    return max(0, min([psutil.virtual_memory().available, *_room_under_each_limit()]))


def _room_under_each_limit() -> Iterator[int]:
    """A container's or a scheduler's limit may be on any ancestor of this process's cgroup."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            with suppress(OSError, ValueError):  # it is not mounted here, or its limit is "max"
                if not controllers:  # cgroup v2
                    yield _room(CGROUPS / ancestor, "memory.max", "memory.current", "")
                elif "memory" in controllers.split(","):
                    yield _room(
                        CGROUPS / controllers / ancestor, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
                    )


def _room(group: Path, limit_file: str, usage_file: str, prefix: str) -> int:
    limit, usage = (int((group / name).read_text()) for name in (limit_file, usage_file))
    counters = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    page_cache = sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return limit - usage + page_cache

"""How much of the machine this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """The cores this process may run on, or as many as a container's CPU quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, quota_in_cores(Path("/")) or cores or 1)


@cache
def quota_in_cores(root: Path) -> int | None:
    """The least quota of this process's cgroups and of those above them, rounded up."""
    quotas = []
    for files in _quota_files(root):
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join(each.read_text() for each in files).split())
            quotas += [math.ceil(quota / period)] * (quota > 0)
    return min(quotas, default=None)


def _quota_files(root: Path) -> Iterator[list[Path]]:
    """A container may see its own cgroup at the top, under whatever path it is listed."""
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            own = PurePosixPath(path.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controllers / x for x in (own, *own.parents)):
                if not controllers:  # version 2
                    yield [folder / "cpu.max"]
                elif "cpu" in controllers.split(","):
                    yield [folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"]

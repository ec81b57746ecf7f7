"""The cores and the memory that this process may count on, within a container's or a job's limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroups and those above them, any of which may set a limit. Version 2 names no controller."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(own.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in some files of a cgroup. Nothing if they are absent or say "max" or -1, for no limit."""
    with suppress(OSError):
        words = [word for name in names for word in (folder / name).read_text().split()]
        if all(word.isdigit() for word in words):
            return [int(word) for word in words]
    return []


def _processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def usable_cores() -> int:
    """This process's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        if quota := _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return max(1, cores // _processes())


def spare_memory() -> int:
    """This process's share of the bytes that are still free."""
    spare = psutil.virtual_memory().available // _processes()
    for folder in _cgroup_folders("memory"):
        for limit in _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes"):
            # A cgroup's own usage counts the files that it has read, which the kernel drops when it must.
            spare = min(spare, limit // _processes() - psutil.Process().memory_info().rss)
    return max(0, spare)

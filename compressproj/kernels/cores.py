"""Counts the cores that this process may use. `setup.py` runs it: the standard library only."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def usable() -> int:
    """A container sees all the cores of its host, but is stopped whenever its quota is spent."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(visible or 1, _quota(ROOT)))


@functools.cache  # Every eager op asks.
def _quota(root: Path) -> float:
    """In cores: the lowest among the control groups of this process and those above them."""
    return min(map(_quota_of, _groups(root)), default=math.inf)


def _groups(root: Path) -> Iterator[Path]:
    """Their folders, in both versions of cgroups.

    A container may have its own group at the top of the hierarchy, and yet be told the path that
    the group has on the host. Then only the last of these folders exists.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for hierarchy in {controllers, "cpu"} if controllers else {""}:
            yield from (root / "sys/fs/cgroup" / hierarchy / g for g in [group, *group.parents])


def _quota_of(group: Path) -> float:
    """For no limit, version 2 writes "max", and version 1 writes -1."""
    names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    match " ".join(_read(group / name) for name in names).split():
        case [quota, period] if quota.isdecimal() and period.isdecimal():
            return int(quota) / int(period)
    return math.inf


def _read(file: Path) -> str:
    """Most of these files are absent on any one machine."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""

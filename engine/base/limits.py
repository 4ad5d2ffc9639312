"""The cores and memory that this process may use, which a batch system or a container makes less than the machine's."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def allowed_cores() -> set[int]:
    """Return the numbers of the cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    count = os.cpu_count() or 1
    has_affinity = sys.platform == "win32" and count <= 64  # Windows tells it for one group of 64, and macOS has none.
    return set(psutil.Process().cpu_affinity() if has_affinity else range(count))


def available_cores(membership: Path = MEMBERSHIP, root: Path = CGROUP_ROOT) -> int:
    """Count the cores that this process can keep busy, given its affinity and the CPU quotas of its cgroups."""
    limits = [len(allowed_cores())]
    for folder in _cgroups("cpu", membership, root):
        match _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def machine_memory(membership: Path = MEMBERSHIP, root: Path = CGROUP_ROOT) -> int:
    """Return the bytes that this process can use before it is killed or throttled by the machine or a cgroup."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups("memory", membership, root):
        words = _words(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
        statistics = _words(folder, "memory.stat")
        if "hierarchical_memory_limit" in statistics:  # Version 1 tells here of ancestors that a container hides.
            words.append(statistics[statistics.index("hierarchical_memory_limit") + 1])
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def _cgroups(controller: str, membership: Path, root: Path) -> Iterator[Path]:
    """Yield the folder of each cgroup, of version 1 or 2, through which a controller limits this process."""
    for line in _text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names no controllers.
            mount, group = root / controller if controllers else root, Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names for word in _text(folder / name).split()]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:  # Most of these files are absent on any one system, and some are hidden from users.
        return ""

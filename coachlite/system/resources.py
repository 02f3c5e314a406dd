"""The memory and the cores that this process may use, under a container, a scheduler or `ulimit`."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc/self")
_TRAINER_BYTES = 1_000_000_000  # the memory that a run needs apart from stored data, such as a replay buffer
# Maps the limits of `ulimit -v` and `ulimit -d` to the field of `/proc/self/statm` that shows how much of
# each is in use.
_MAPPING_LIMITS = {resource.RLIMIT_AS: 0, resource.RLIMIT_DATA: 5}


def usable_memory() -> int:
    """Returns the machine's memory in bytes, or the lowest cgroup limit on this process if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory"):
        sizes += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(sizes)


def spare_memory() -> int:
    """Returns the bytes of memory that are left for a run's stored data, such as its replay buffer."""
    sizes, pages = [max(usable_memory() - _TRAINER_BYTES, _TRAINER_BYTES // 2)], _numbers(PROC / "statm")
    for kind, entry in _MAPPING_LIMITS.items():
        if pages and (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            sizes.append(max(limit - pages[entry] * os.sysconf("SC_PAGE_SIZE"), 0))
    return min(sizes)


def shortage(needed: float, spare: int) -> str:
    """Returns the end of an error message about a lack of memory."""
    return f"at least {needed / 1e9:,.1f} GB of memory, and this run has {spare / 1e9:,.1f} GB to spare"


def usable_cores() -> int:
    """Returns the number of cores that this process may use, or fewer if a cgroup limits its CPU time."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        first_version = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or first_version:
            case [quota, period] if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, for cgroups v1 and v2."""
    memberships = [line.split(":", 2) for line in _text(PROC / "cgroup").splitlines()]
    for mount in _text(PROC / "mountinfo").splitlines():
        _, _, _, root, folder, *_, kind, _, options = mount.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            for _, controllers, group in memberships:
                if controller in controllers.split(",") if kind == "cgroup" else not controllers:
                    # A container may see only its own part of the cgroup tree.
                    own = Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
                    yield from (folder / each for each in (own, *own.parents))


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""


def _numbers(file: Path) -> list[int]:
    """Returns the numbers in the file, or an empty list if the file is missing or says `max`."""
    with contextlib.suppress(ValueError):
        return [int(word) for word in _text(file).split()]
    return []

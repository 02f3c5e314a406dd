"""Memory and cores under cgroups, as Slurm and containers lay them out, and under `ulimit`."""

import os
import resource
from pathlib import Path

import pytest

from coachlite.system import resources

GB = 10**9
V2 = "30 24 0:26 {root} {at} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "24 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "31 24 0:27 {root} {at}/memory rw - cgroup cgroup rw,memory\n"
    "32 24 0:28 {root} {at}/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
)


@pytest.fixture
def machine(monkeypatch):
    """Has 64 GB and 32 cores. Lays out the given memberships, mounts and files."""
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64_000_000, "SC_PAGE_SIZE": 1000}.get)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(resources, "PROC", Path("proc"))

    def lay_out(memberships, mounts, files, root="/"):
        own = {"proc/cgroup": memberships, "proc/mountinfo": mounts.format(root=root, at="groups")}
        for name, text in (own | {f"groups/{name}": f"{value}\n" for name, value in files.items()}).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        return resources.usable_memory(), resources.usable_cores()

    return lay_out


def test_the_lowest_limit_above_a_nested_group_holds(machine):
    files = {
        "slurm/memory.max": 60 * GB,
        "slurm/job_7/memory.max": 4 * GB,
        "slurm/job_7/cpu.max": "250000 100000",
        "slurm/job_7/step_0/memory.max": "max",
        "slurm/job_7/step_0/cpu.max": "max 100000",
        "slurm/job_8/memory.max": GB,
    }
    assert machine("0::/slurm/job_7/step_0\n", V2, files) == (4 * GB, 3)


def test_the_first_version_has_a_tree_for_each_controller(machine):
    files = {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/job/memory.limit_in_bytes": 4 * GB,
        "memory/other/memory.limit_in_bytes": GB,
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100_000,
        "cpu,cpuacct/other/cpu.cfs_quota_us": 50_000,
        "cpu,cpuacct/other/cpu.cfs_period_us": 100_000,
    }
    assert machine("5:cpuset:/\n4:memory:/job/task\n3:cpu,cpuacct:/other\n0::/\n", V1, files) == (4 * GB, 1)


def test_a_container_sees_only_its_part_of_the_tree(machine):
    files = {"memory/memory.limit_in_bytes": 8 * GB, "memory/inner/memory.limit_in_bytes": 2 * GB}
    assert machine("4:memory:/docker/abc/inner\n", V1, files, root="/docker/abc") == (2 * GB, 32)


def test_without_cgroups_the_machine_is_the_limit(machine):
    assert (resources.usable_memory(), resources.usable_cores()) == (64 * GB, 32)
    assert resources.spare_memory() == 63 * GB


def test_what_is_mapped_already_counts_against_ulimit(machine, monkeypatch):
    machine("", "", {})
    Path("proc/statm").write_text("1500000 600000 0 0 0 700000 0\n")
    limits = {resource.RLIMIT_AS: 4 * GB, resource.RLIMIT_DATA: resource.RLIM_INFINITY}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits[kind],) * 2)
    assert resources.spare_memory() == 2.5 * GB
    limits[resource.RLIMIT_DATA] = 2 * GB
    assert resources.spare_memory() == 1.3 * GB

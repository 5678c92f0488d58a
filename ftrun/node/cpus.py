"""How much CPU time this job may use."""

from __future__ import annotations

from contextlib import suppress

from ftrun.node.memory import cgroup_folder


def cpu_limit() -> float | None:
    """The tightest CPU quota of any cgroup above us, in CPUs, or None. A pod's CPU limit is such a quota."""
    limits = []
    for marker, names in (("cpu.max", ["cpu.max"]), ("cpu.cfs_quota_us", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        own = cgroup_folder("cpu", marker)
        for folder in (own, *own.parents) if own else ():
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota_us, period_us = map(int, " ".join((folder / name).read_text() for name in names).split())
                limits.append(quota_us / period_us)
    return min((limit for limit in limits if limit > 0), default=None)

"""Keeps the cores busy from the suite's first second to its last, without crowding them.

About half of the tests' time is spent in waiting for real deadlines, and the other half in importing torch. So the
two kinds are mixed, the longest start early, and spare workers take a test whenever a core has nothing to do.
"""

import fcntl
import os
import time
import zlib
from pathlib import Path

import pytest

STEADY_WORKERS = 4  # the others are spare
IDLE_CORES = 0.2
LOOK_S, LONGEST_WAIT_S = 0.4, 60
# Parts of the names of those that take a minute or more. One that is missing here only makes the run's end drag.
LONG = (
    "frameworks",
    "chaos",
    "seeded_set",
    "sweep_of_kills",
    "test_with_torch",
    "test_gpu_check",
    "test_the_tutorial",
    "never_ends",
    "true_goodput",
    "fsdp_resumes",
    "noise_on_their_gradients",
    "drops_large_packets",
    "test_own_etcd",
    "batch_of_schedules",
)
# A worker sets these up again each time that it comes from another file.
COSTLY_FIXTURES = {"slurm_cluster", "locked", "crashed", "undisturbed_weights"}


def _takes_seconds(item):
    return "job" in item.fixturenames or item.get_closest_marker("slow") is not None


def _group(item):
    """The name of the tests that are to follow each other in one worker, if it is one of such."""
    if COSTLY_FIXTURES.isdisjoint(item.fixturenames):
        return None
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "-".join(filter(None, [item.path.stem, parameters.get("slurm_cluster")]))


def _place(item):
    """The same in every run. The quick tests come last and in their own order, to fill the gaps at the end."""
    name = _group(item) or item.nodeid
    chance = zlib.crc32(name.encode()) / 2**32
    if _group(item) or any(part in name for part in LONG):
        return 0.6 * chance
    return chance if _takes_seconds(item) else 1


def pytest_itemcollected(item):
    if group := _group(item):
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=_place)


def _idle_s():
    ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    return sum(int(row[4]) + int(row[5]) for row in rows if row[0] in ours) / os.sysconf("SC_CLK_TCK")


def _await_an_idle_core(lock_path):
    """One worker looks at a time, or all would take the same gap. None waits for long, as it holds further tests."""
    deadline = time.monotonic() + LONGEST_WAIT_S
    with open(lock_path, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        while time.monotonic() < deadline:
            before_s = _idle_s()
            time.sleep(LOOK_S)
            if _idle_s() - before_s >= IDLE_CORES * LOOK_S:
                return


@pytest.hookimpl(wrapper=True, tryfirst=True)  # before the test's time limit begins
def pytest_runtest_protocol(item):
    number = int(getattr(item.config, "workerinput", {}).get("workerid", "gw0").removeprefix("gw"))
    if number >= STEADY_WORKERS and _takes_seconds(item) and not _group(item):
        _await_an_idle_core(Path(item.config.option.basetemp).parent / "idle-core.lock")
    return (yield)

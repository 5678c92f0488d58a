"""Whose memory is on one GPU after teardown: what the job left behind, or a stranger's."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ftrun.node.accelerators.interface import Held
from ftrun.node.processes import tree
from ftrun.words import size_in_words

TOLERANCE_BYTES = 256 << 20
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel


@dataclass(frozen=True)
class Usage:
    """One reading of a GPU's memory."""

    used_bytes: int
    bytes_by_pid: dict[int, int | None]  # None where the driver does not tell


class MemoryLedger:
    """Tells whether the job has given one GPU's memory back.

    It compares the memory in use with the level before the first launch, leaving other programs ("strangers") out of
    both.
    """

    def __init__(self, gpu: str, baseline: Usage) -> None:
        self._gpu = gpu
        self._baseline = baseline
        self._strangers = set(baseline.bytes_by_pid)  # known as such even if their pids are of another namespace
        self._suspects: set[int] = set()  # listed while the ranks ran
        self._since_teardown: Usage | None = None

    def note_running(self, listed: Collection[int]) -> None:
        self._suspects = set(listed)
        self._since_teardown = None

    def held(self, now: Usage, job: Mapping[int, int | None]) -> Held | None:
        """What the job still holds on this GPU, or None if it is free.

        `job` maps the job's pids to their start times.
        """
        self._note_signs_of_life(now)
        holders = {pid: size for pid, size in now.bytes_by_pid.items() if not self._is_stranger(pid, job)}
        stranger_sizes = [size for pid, size in now.bytes_by_pid.items() if pid not in holders]
        unexplained_bytes = now.used_bytes - sum(size or 0 for size in stranger_sizes)
        idle_bytes = self._baseline.used_bytes - sum(size or 0 for size in self._baseline.bytes_by_pid.values())
        # The job's listed memory counts even if an unlisted stranger has meanwhile freed as much.
        listed_bytes = min(unexplained_bytes, sum(size or 0 for size in holders.values()))
        held_bytes = max(unexplained_bytes - max(idle_bytes, 0), listed_bytes)
        if held_bytes <= TOLERANCE_BYTES or (None in stranger_sizes and not holders):
            return None
        by = ", ".join(f"pid {pid} ({_state(pid, job)})" for pid in sorted(holders))
        return Held(
            self._gpu, f"{size_in_words(held_bytes)} still held by {by or 'a process that the driver does not list'}"
        )

    def note_released(self) -> None:
        self._since_teardown = None
        self._suspects = set()

    def _note_signs_of_life(self, now: Usage) -> None:
        """Note as a stranger any process that arrives or allocates after the teardown, since the job's own are gone."""
        first = self._since_teardown = self._since_teardown or now
        for pid, size in now.bytes_by_pid.items():
            arrived = pid not in first.bytes_by_pid and pid not in self._suspects
            earlier = first.bytes_by_pid.get(pid)
            if arrived or (size and earlier and size > earlier):
                self._strangers.add(pid)

    def _is_stranger(self, pid: int, job: Mapping[int, int | None]) -> bool:
        started = start_time(pid)
        # It is one of the job's own processes, and its pid has not been reused since.
        if pid in job and pid not in self._baseline.bytes_by_pid and started in (None, job[pid]):
            return False
        return started is not None or pid in self._strangers


def job_on_gpus(
    known: Mapping[int, int | None], alive: Collection[int], listed: Collection[int]
) -> dict[int, int | None]:
    """Update the map from the job's pids to their start times.

    A pid that has ended is forgotten unless a GPU still lists it, or the job would in time claim every pid.
    """
    return {pid: started for pid, started in known.items() if pid in listed} | {pid: start_time(pid) for pid in alive}


def start_time(pid: int) -> int | None:
    """When the process started, in clock ticks. It is 0 if /proc hides the process, and None if it has exited."""
    if os.access(f"/proc/{pid}/stat", os.R_OK):
        return tree.start_ticks(pid)
    try:
        os.getsid(pid)
    except (OSError, OverflowError):
        return None
    return 0 if pid else None


def _state(pid: int, job: Mapping[int, int | None]) -> str:
    if start_time(pid) is not None:
        return "still running"
    if pid in job or os.path.realpath("/proc/self/ns/pid").endswith(_HOST_PID_NAMESPACE):
        return "exited"
    return "exited, or outside this container"

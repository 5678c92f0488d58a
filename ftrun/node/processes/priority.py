"""Letting a process use only the CPU time that others leave over, for a while.

Without privileges, a process's own nice value can never be lowered again. That of its session's "autogroup" can, and
Linux shares the CPUs out by sessions unless a cgroup does so. Without autogroups, nothing here has an effect.
"""

from __future__ import annotations

import asyncio
import os
from contextlib import suppress

from ftrun.node.processes import tree

_LOWEST, _USUAL = b"19", b"0"
_SAMPLE_S, _LEAST_SHARE = 0.5, 0.25  # of one CPU
_RETRY_S = 0.05


async def give_way(pid: int, until: asyncio.Event) -> None:
    """The process must lead a session of its own. It stops giving way early if too little time is left over for it."""
    with suppress(OSError), open(f"/proc/{pid}/autogroup", "wb", buffering=0) as group:
        await _set(group.fileno(), _LOWEST)
        while not until.is_set():
            before_s = tree.cpu_s(pid)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(until.wait(), _SAMPLE_S)
            if tree.cpu_s(pid) - before_s < _LEAST_SHARE * _SAMPLE_S:
                break
        await _set(group.fileno(), _USUAL)


async def _set(group: int, nice: bytes) -> None:
    while True:
        with suppress(BlockingIOError):  # Linux allows users ten such changes a second, over the whole machine
            os.write(group, nice)
            return
        await asyncio.sleep(_RETRY_S)

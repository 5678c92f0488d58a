"""Runs inside every Python rank, before the script: reports its progress and its uncaught exception to the agent.

It is loaded as `_ftrun_hook`, so imports within this folder are relative, and nothing else of ftrun is imported.
"""

from __future__ import annotations

import faulthandler
import os
import signal

from .failure import FailureReporter
from .line import Line
from .probe import Probe

DUMP_SIGNAL = signal.SIGRTMIN + 11  # the agent sends the same one
_PR_SET_PTRACER = 0x59616D61

running_probe: Probe | None = None


def install(wiring: str) -> None:
    global running_probe
    agent_pid, channel_fd, stacks_fd = map(int, wiring.split(":"))
    line = Line.open(channel_fd, agent_pid)
    if line is None:
        return
    os.set_inheritable(stacks_fd, False)
    faulthandler.register(DUMP_SIGNAL, stacks_fd, all_threads=True)
    _allow_py_spy(agent_pid)
    running_probe = Probe(line, stacks_fd)
    # Under a wrapper script this may be any Python that it runs, whose failure the wrapper may well expect.
    if os.getppid() == agent_pid:
        running_probe.on_exception_noted = FailureReporter(line, running_probe).check
    running_probe.start()


def _allow_py_spy(agent_pid: int) -> None:
    """Where Yama restricts ptrace, py-spy needs leave to read us, and a forked worker must give it again."""
    if not os.path.exists("/proc/sys/kernel/yama"):
        return
    try:
        import ctypes
    except ImportError:
        return
    prctl = ctypes.CDLL(None).prctl

    def allow() -> None:
        prctl(_PR_SET_PTRACER, ctypes.c_ulong(agent_pid), 0, 0, 0)

    allow()
    os.register_at_fork(after_in_child=allow)

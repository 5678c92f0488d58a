"""Runs inside every Python rank, before the script: reports its progress, its saves and its uncaught exception.

It is loaded as `_ftrun_hook`, so imports within this folder are relative, and nothing else of ftrun is imported.
"""

from __future__ import annotations

import atexit
import faulthandler
import os
import signal
import sys
from collections.abc import Callable

from . import finite, reruns, saving, starts, steps, trackers
from .agent_socket import AgentSocket
from .collectives import turn_recorder_on, wait_for_gloo
from .default_store import note_launch, route_default_store
from .descriptors import files_being_written
from .exits import watch_exit
from .failure import FailureReporter, describe, has_raised
from .files import FileWatch
from .imports import ImportRecorder, listed_packages
from .libraries import watch_libraries
from .loads import LoadWatch
from .probe import Probe

DUMP_SIGNAL = signal.SIGRTMIN + 11  # the agent sends the same one
_PR_SET_PTRACER = 0x59616D61

running_probe: Probe | None = None


def prepare(wiring: str) -> Callable[[], None] | None:
    """What comes before any code of the user's. A standby parks in here. Returns what is left to do."""
    basics, *standby_fds = wiring.split("+")
    agent_pid, channel_fd, stacks_fd = map(int, basics.split(":"))
    agent = AgentSocket.open(channel_fd, agent_pid)
    if agent is None:
        if standby_fds:
            os._exit(1)
        return None
    os.set_inheritable(stacks_fd, False)
    atexit.register(_after_exit_handlers, agent)
    listed = listed_packages()
    if standby_fds:
        from .standby import serve

        modules, start_cold = serve(agent, [int(fd) for fd in standby_fds], listed, _on_import)
        modules.serve(lambda name: recorder.note(name), start_cold, saving.watch_frameworks)
    recorder = ImportRecorder(listed, _on_import)
    sys.meta_path.insert(0, recorder)
    return lambda: _install(agent, agent_pid, stacks_fd, recorder)


def _on_import() -> None:
    route_default_store()
    watch_libraries()
    turn_recorder_on()
    starts.watch_groups()
    saving.watch_frameworks()


def _after_exit_handlers(agent: AgentSocket) -> None:
    """Python then spends half a second on taking torch apart, which matters only if a file has yet to be flushed."""
    if hasattr(sys, "last_value") and agent.is_ours and not files_being_written():
        agent.send({"type": "spent"})
    wait_for_gloo()


def _install(agent: AgentSocket, agent_pid: int, stacks_fd: int, recorder: ImportRecorder) -> None:
    global running_probe
    faulthandler.register(DUMP_SIGNAL, stacks_fd, all_threads=True)
    _allow_py_spy(agent_pid)
    note_launch()
    FileWatch(agent).start()
    LoadWatch(agent).start()
    reruns.start(agent)
    # Under a wrapper script this may be any Python that it runs, whose failure the wrapper may well expect.
    is_the_rank = os.getppid() == agent_pid
    saving.start(agent, is_the_rank)
    trackers.start()
    finite.on_alarm = lambda what, step, loss_step: agent.tell(
        {"type": "diverged", "what": what, "step": step, "loss_step": loss_step, "steps_before": steps.steps_before()}
    )
    if os.environ.get("SLURM_JOB_ID"):
        _survive_warnings()
    can_have_standby = is_the_rank and sys.version_info >= (3, 10)
    probe = running_probe = Probe(agent, stacks_fd, recorder if can_have_standby else None, is_the_rank)
    watch_exit(probe.report_exit)

    def report_under_wrapper() -> None:
        if has_raised():
            probe.report_exit(1)

    on_exception_noted = FailureReporter(agent, probe).check if is_the_rank else report_under_wrapper
    probe.start(on_exception_noted, on_give_up=lambda error: agent.send(describe(error, error.__traceback__)))


def _survive_warnings() -> None:
    """Slurm may send its warning to every process. If the script does not handle it, the agent has the ranks save.

    Python is not told, so a script that asks still finds no handler there.
    """
    import ctypes

    for number in (signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) == signal.SIG_DFL:
            ctypes.CDLL(None).signal(int(number), ctypes.c_void_p(signal.SIG_IGN))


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

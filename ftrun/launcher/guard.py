"""The process that the user started. It forks the agent, passes signals on, and cleans up if the agent is killed.

The agent does the same for the guard: it sees the end of their pipe. Both adopt orphans, so whichever survives has
every rank beneath it.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from msgspec.structs import replace

from ftrun.errors import EXIT_MACHINES_FAILED, EXIT_SIGNAL_BASE
from ftrun.node.processes import tree
from ftrun.outcome import Outcome, SharedOutcome
from ftrun.settings import PASSED_ON, Settings
from ftrun.text import say

_SWEEP_S = 10.0


def run(settings: Settings, on_stop: Callable[[Outcome], None]) -> Outcome:
    """Run the agent in a child process, and return its outcome. `on_stop` is called for each signal to stop.

    The signals are still blocked when this returns, so that a late one cannot change the exit code.
    """
    stops = {signal.Signals[name] for name in settings.stop_signals}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        stops.discard(signal.SIGHUP)
    watched = {*stops, *PASSED_ON, signal.SIGCHLD}
    _fill_closed_streams()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no exit status is kept
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    tree.adopt_orphans()
    inherited = set(tree.children_of(os.getpid()))  # after `helper & exec ftrun`; not ours to signal
    from_guard, to_agent = os.pipe()
    shared = SharedOutcome()
    agent_pid = os.fork()
    if agent_pid == 0:
        os.close(to_agent)
        _become_agent(settings, stops, from_guard, shared)
    os.close(from_guard)
    heard: set[int] = set()

    def pass_on(numbers: bytes) -> None:
        with suppress(OSError):
            os.write(to_agent, numbers)
        heard.update(numbers)
        if not stops.isdisjoint(numbers):
            on_stop(shared.read())

    os.set_blocking(to_agent, False)
    status = _await_agent(agent_pid, watched, pass_on)
    if status < 0 or not inherited:  # orphans of those may have come to us too
        _sweep(inherited)
    outcome = replace(shared.read(), exit_code=status, was_signalled=not heard.isdisjoint(stops))
    os.close(to_agent)
    shared.close()
    if status < 0:
        reason = f"the agent (pid {agent_pid}) was killed by signal {-status}; its ranks have been ended"
        say(reason)
        was_killed = not outcome.was_signalled
        return replace(outcome, exit_code=EXIT_SIGNAL_BASE - status, reason=reason, was_killed=was_killed)
    return outcome


def _fill_closed_streams() -> None:
    """Open /dev/null for any standard stream that is closed, or the next file to be opened would take its place."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _become_agent(settings: Settings, stops: set[signal.Signals], from_guard: int, shared: SharedOutcome) -> NoReturn:
    code = EXIT_MACHINES_FAILED
    try:
        os.setsid()  # a signal to the user's process group must not take both of us at once
        from ftrun.agent.startup import serve

        code = serve(settings, stops, from_guard, shared)
    except BaseException:
        say("internal error in the agent; please report it")
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)  # without waiting for threads that hang in a driver or a mount


def _await_agent(agent_pid: int, watched: set[signal.Signals], pass_on: Callable[[bytes], None]) -> int:
    """Pass signals on until the agent has ended. Returns its exit code, or minus the signal that killed it."""
    # Handlers and not sigwait: a library may have started a thread, which would take the signal and die of it.
    arrived, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    if signal.SIGINT not in watched:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    for number in watched:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, watched)

    def hear() -> None:
        if numbers := os.read(arrived, 1024).replace(bytes([signal.SIGCHLD]), b""):
            pass_on(numbers)

    while (ended := os.waitpid(-1, os.WNOHANG))[0] != agent_pid:
        if ended[0] == 0:
            hear()
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    signal.set_wakeup_fd(-1)
    os.close(wakeup)
    hear()  # what came too late for the agent
    os.close(arrived)
    return os.waitstatus_to_exitcode(ended[1])


def _sweep(inherited: set[int]) -> None:
    """Kill everything beneath this process, except the children that it had before ftrun started."""
    deadline = time.monotonic() + _SWEEP_S
    while pids := tree.descendants(inherited):
        if time.monotonic() > deadline:
            say(f"cannot kill {tree.describe(pids)}")
            return
        tree.signal_groups(pids, signal.SIGKILL)
        time.sleep(0.002)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0] and time.monotonic() < deadline:
                pass

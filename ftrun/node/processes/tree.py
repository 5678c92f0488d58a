"""Finding and ending the processes beneath this one. The guard uses it too, so it imports little."""

from __future__ import annotations

import ctypes
import os
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None, use_errno=True).prctl
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def _is_proc_ours() -> bool:
    with suppress(OSError), open("/proc/self/status") as status:
        pids = next((row.split()[1:] for row in status if row.startswith("NSpid:")), [os.readlink("/proc/self")])
        return pids == [str(os.getpid())]
    return False


# In a pid namespace with another's /proc, its numbers name other processes. Nothing below then reads it.
PROC_IS_OURS = _is_proc_ours()


def adopt_orphans() -> None:
    """From now on a descendant whose parent dies becomes our child, so none can slip away by detaching."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def children_of(pid: int) -> list[int]:
    """The children of this process, zombies included."""
    if not PROC_IS_OURS:
        return []
    if not _KERNEL_LISTS_CHILDREN:
        import psutil  # reads all of /proc, which is slow on a large machine

        with suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children()]
        return []
    found: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as listing:
                found += map(int, listing.read().split())
    return found


def with_descendants(roots: Iterable[int]) -> list[int]:
    found = list(roots)
    for pid in found:
        found += children_of(pid)
    return found


def descendants(spared: Collection[int] = ()) -> list[int]:
    """Everything beneath this process, except the children in `spared` and what is beneath them."""
    return with_descendants(pid for pid in children_of(os.getpid()) if pid not in spared)


def signal_groups(pids: Iterable[int], number: int) -> None:
    """Signal the whole group of each, once: unlike a list of pids, a group cannot be outrun by forking.

    Every child of ours starts a session, so these groups hold nothing but our descendants.
    """
    own_session, done = os.getsid(0), set()
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == own_session:
                os.kill(pid, number)
            elif (group := os.getpgid(pid)) not in done:
                done.add(group)
                os.killpg(group, number)


def signal_each(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def status_of(pid: int) -> dict[str, str]:
    """The fields of /proc/PID/status, or none if it is gone."""
    if not PROC_IS_OURS:
        return {}
    try:
        with open(f"/proc/{pid}/status", errors="replace") as status:
            return {key: value.strip() for key, _, value in (row.partition(":") for row in status)}
    except OSError:
        return {}


def command_line(pid: int) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as words:
        return words.read()
    return b""


def start_ticks(pid: int) -> int | None:
    """When it started, which tells it from a later process with its pid. None once it has exited."""
    fields = _stat(pid)
    return int(fields[19]) if len(fields) > 19 and fields[0] not in (b"Z", b"X") else None


def has_terminal(pid: int) -> bool | None:
    """None if there is no such process."""
    fields = _stat(pid)
    return fields[4] != b"0" if fields else None


def memory_bytes(pid: int, field: str = "VmRSS") -> int:
    """One of the sizes in /proc/PID/status, or 0 if the process is gone."""
    return 1024 * int(status_of(pid).get(field, "0").split()[0])


def cpu_s(pid: int) -> float:
    return sum(map(int, _stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on."""
    if not PROC_IS_OURS:
        return []
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()
    return []


def is_dying(pid: int) -> bool:
    """Whether the process has begun to exit.

    The kernel frees its memory first, and may take seconds over its devices.
    """
    return PROC_IS_OURS and "VmRSS" not in status_of(pid)


def describe(pids: Iterable[int]) -> str:
    statuses = [(pid, status_of(pid)) for pid in list(pids)[:8]]
    return ", ".join(f"pid {pid} ({it.get('Name', '?')}, state {it.get('State', '?')})" for pid, it in statuses)

"""The parts of a standby that belong to the whole process: its face in /proc, its traces, and its output."""

from __future__ import annotations

import _thread
import ctypes
import os
import select
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress

from .. import audits

_PR_SET_MM, _PR_SET_MM_MAP = 35, 14
_LEAVING_TRACES = ("os.mkdir", "os.rename", "os.remove", "os.system", "subprocess.Popen")
_has_left_traces = False
_shown: list[object] = []  # the kernel reads these for as long as we live


def first_environment() -> dict[str, str]:
    with open("/proc/self/environ", "rb") as file:
        pairs = [os.fsdecode(item).partition("=") for item in file.read().split(b"\0") if item]
    return {name: value for name, _, value in pairs}


def change_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def present(argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Set /proc/self/cmdline and environ. This takes no privilege, but a kernel without checkpoint support refuses."""
    words = b"".join(os.fsencode(word) + b"\0" for word in argv)
    text = words + b"".join(os.fsencode(f"{name}={value}") + b"\0" for name, value in env.items())
    _shown.append(memory := ctypes.create_string_buffer(text))
    with open("/proc/self/stat", "rb") as file:
        stat = file.read().rpartition(b")")[2].split()
    code_start, code_end, stack, data_start, data_end, heap = (int(stat[n - 3]) for n in (26, 27, 28, 45, 46, 47))
    start = ctypes.addressof(memory)
    places = start, start + len(words), start + len(words), start + len(text)
    libc, layout = ctypes.PyDLL(None), ctypes.create_string_buffer(104)  # PyDLL keeps other threads off the heap
    sbrk, prctl = libc.sbrk, libc.prctl
    sbrk.restype, sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    struct.pack_into("12QIi", layout, 0, code_start, code_end, data_start, data_end, heap, 0, stack, *places, 0, 0, -1)
    struct.pack_into("Q", layout, 40, sbrk(0))
    prctl(_PR_SET_MM, _PR_SET_MM_MAP, ctypes.addressof(layout), len(layout), 0)


def watch_for_traces() -> None:
    def note(what: object, *_: object) -> None:
        global _has_left_traces
        _has_left_traces = _has_left_traces or not any(part in str(what) for part in ("__pycache__", "/dev/"))

    def note_open(file: object, _mode: object, flags: int) -> None:
        if flags & os.O_ACCMODE != os.O_RDONLY:
            note(file)

    audits.listen({"open": note_open})
    audits.listen(dict.fromkeys(_LEAVING_TRACES, note))


def is_entangled() -> bool:
    """With the world outside: by files that it wrote, by children, or by any socket but the one to the agent."""
    sockets = 0
    for fd in set(os.listdir("/proc/self/fd")) - {"0", "1", "2"}:
        with suppress(OSError):
            sockets += os.readlink(f"/proc/self/fd/{fd}").startswith("socket:")
    return _has_left_traces or sockets > 1 or _has_children()


def _has_children() -> bool:
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


class Capture:
    """Takes back what imports print. Our stdout and stderr are already the rank's, but nobody reads them yet."""

    def __init__(self, read_fds: Sequence[int]) -> None:
        self._streams = dict(zip(read_fds, (2, 1)))  # noqa: B905 - there is one for both, if they go the same way
        self._chunks: list[tuple[int, bytes]] = []
        self._reading, self._running = _thread.allocate_lock(), _thread.allocate_lock()
        self._stop_fd, self._stopper_fd = os.pipe()
        for fd in read_fds:
            os.set_inheritable(fd, False)
        self._running.acquire()
        self._reading.acquire()
        _thread.start_new_thread(self._run, ())
        self.take()  # waits for the thread, which would else count as an import's

    def _run(self) -> None:
        self._reading.release()
        while self._stop_fd not in _readable([self._stop_fd, *self._streams], None):
            self._read()
        self._running.release()

    def _read(self) -> None:
        with self._reading:
            while ready := _readable(list(self._streams), 0):
                self._chunks += [(self._streams[fd], os.read(fd, 65536)) for fd in ready]

    def take(self) -> list[tuple[int, bytes]]:
        self._read()
        with self._reading:
            taken, self._chunks = self._chunks, []
        return taken

    def close(self) -> None:
        os.write(self._stopper_fd, b".")
        self._running.acquire()
        for fd in (self._stop_fd, self._stopper_fd, *self._streams):
            os.close(fd)


def _readable(fds: Sequence[int], timeout_ms: int | None) -> list[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll(timeout_ms)]

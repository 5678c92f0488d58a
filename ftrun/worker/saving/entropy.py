"""Telling a dataset that draws on the system's entropy from one that has lost some state in a resume.

Both give another batch than before. The first is excused, since no undisturbed run could repeat it either. Two copies
of one process start from the same state, however well it is hidden, so only entropy can make them differ. That does not
hold for what the copies share. So each gets its own place in the open files, and shared memory rules the excuse out.
"""

from __future__ import annotations

import fcntl
import os
import signal
import stat
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch

from ftrun.worker.saving.dataset_numbers import walk

_PATIENCE_S = 20  # a copy may wait for a lock that one of the original's threads held


def differs_by_itself(load: Callable[[], int | None], roots: Iterable[Any]) -> bool:
    """`load` sets the random state, loads one batch from the roots, and returns its digest, or None if it cannot."""
    with suppress(Exception):  # such as a lack of memory for the fork
        if not any(_is_shared(found.value) for found in walk(roots)):
            first = _in_a_copy(load)
            return bool(first) and _in_a_copy(load) not in (first, b"")
    return False


def _is_shared(value: Any) -> bool:
    is_shared_tensor = isinstance(value, torch.Tensor) and value.is_cpu and value.is_shared()  # type: ignore[no-untyped-call]
    return is_shared_tensor or type(value).__module__.startswith("multiprocessing")


def _open_files_anew() -> None:
    """Or a copy's reads would move the original's place in them, behind the back of its buffers."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            flags, mode = fcntl.fcntl(fd, fcntl.F_GETFL), os.fstat(fd).st_mode
        except OSError:  # it was the listing's own
            continue
        if stat.S_ISREG(mode) and flags & os.O_ACCMODE != os.O_WRONLY:
            # A temporary file's other flags would fail here. If this fails all the same, the copy gives no answer.
            own = os.open(f"/proc/self/fd/{fd}", flags & (os.O_ACCMODE | os.O_APPEND))
            os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, fd)
            os.close(own)


def _in_a_copy(load: Callable[[], int | None]) -> bytes:
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        pid = os.fork()
    if not pid:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_PATIENCE_S)
            _open_files_anew()
            torch.set_num_threads(1)  # as in a DataLoader's worker, since OpenMP's threads do not survive a fork
            if (digest := load()) is not None:
                os.write(writing, b"%d\n" % digest)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.readline()
    os.waitpid(pid, 0)
    return answer

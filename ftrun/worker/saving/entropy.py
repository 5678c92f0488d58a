"""Telling a dataset that draws on the system's entropy from one that has lost some state in a resume.

Both give another batch than before. The first is excused, since no undisturbed run could repeat it either. Two copies
of one process have all their state in common, however well it is hidden, so only entropy can make them differ.
"""

from __future__ import annotations

import os
import signal
import warnings
from collections.abc import Callable

import torch

_PATIENCE_S = 20  # a copy may wait for a lock that one of the original's threads held


def differs_by_itself(load: Callable[[], int | None]) -> bool:
    """`load` sets the random state, loads one batch, and returns its digest, or None if it cannot."""
    first = _in_a_copy(load)
    return bool(first) and _in_a_copy(load) not in (first, b"")


def _in_a_copy(load: Callable[[], int | None]) -> bytes:
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        pid = os.fork()
    if not pid:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_PATIENCE_S)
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

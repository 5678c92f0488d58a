"""What belongs to the whole process, and is in no module's attributes."""

from __future__ import annotations

import gc
import locale
import logging
import os
import random
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_Readings = dict[str, Callable[[], object]]


def _loaded(name: str) -> Any:
    return sys.modules[name]


# An import may keep one of these for later, as it does when it makes a tensor or a log handler.
READ_BY_IMPORTS: _Readings = {
    "sys.stdout": lambda: sys.stdout,
    "sys.stderr": lambda: sys.stderr,
    "torch's default dtype": lambda: _loaded("torch").get_default_dtype(),
}
# An import that changes one of these would do so before the script's first line, and not where the script has it.
SETTINGS: _Readings = {
    **READ_BY_IMPORTS,
    "a signal's handler": lambda: [signal.getsignal(number) for number in signal.valid_signals()],
    "the root logger": lambda: (logging.root.level, logging.root.handlers[:]),
    "the working folder": os.getcwd,
    "the locale": lambda: locale.setlocale(locale.LC_ALL),
    "the interpreter's limits": lambda: (sys.getrecursionlimit(), sys.getswitchinterval(), gc.isenabled()),
    "multiprocessing's start method": lambda: _loaded("multiprocessing").get_start_method(allow_none=True),
    "numpy's handling of errors": lambda: _loaded("numpy").geterr(),
    "torch's gradient mode": lambda: _loaded("torch").is_grad_enabled(),
    "torch's precision": lambda: _loaded("torch").get_float32_matmul_precision(),
    "torch's determinism": lambda: _loaded("torch").are_deterministic_algorithms_enabled(),
    "cuDNN's settings": lambda: [
        getattr(_loaded("torch").backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")
    ],
}
# An import may draw from these, or seed them. That is the same as in a cold rank until the script has used them.
GENERATORS: _Readings = {
    "random": random.getstate,
    "numpy.random": lambda: [getattr(it, "data", it) for it in _loaded("numpy.random").get_state()],
    "torch.random": lambda: _loaded("torch").get_rng_state().tolist(),
}


def read(readings: _Readings) -> dict[str, object]:
    """Those of libraries that are loaded."""
    found = {}
    for name, reading in readings.items():
        with suppress(KeyError, AttributeError, RuntimeError):
            found[name] = reading()
    return found


def differences(before: dict[str, object], after: dict[str, object]) -> list[str]:
    return [name for name in before if name in after and before[name] != after[name]]

"""Kills a rank at a chosen moment, once in a job. The folder CRASH_MARKERS remembers which kills have happened.

- Importing this kills the process halfway through writing the file that CRASH_WRITING matches. The kernel does it: a
  limit on file size ends the writer at that very byte, and no clean-up runs.
- `after_step` kills rank 0 after the step CRASH_AFTER_STEP.
"""

import fnmatch
import os
import resource
import signal
import sys
from pathlib import Path

import torch

for name in ("deepspeed", "peft"):  # the frameworks spend seconds on importing whichever they find installed
    if name not in Path(sys.argv[0]).name:
        sys.modules[name] = None

CUT_AT_BYTES = 1000
_save = torch.save


def _first_time(kill):
    marker = Path(os.environ["CRASH_MARKERS"], f"crashed-{kill}")
    if marker.exists():
        return False
    marker.touch()
    return True


def after_step(step):
    if os.environ["RANK"] == "0" and os.environ.get("CRASH_AFTER_STEP") == str(step) and _first_time("after-step"):
        os.kill(os.getpid(), signal.SIGKILL)


def _arm(path):
    if not isinstance(path, str | os.PathLike) or not fnmatch.fnmatch(os.fspath(path), os.environ["CRASH_WRITING"]):
        return
    if _first_time("writing"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (CUT_AT_BYTES, CUT_AT_BYTES))


def _on_audit(event, arguments):
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _arm(arguments[0])


def _armed_save(state, file, *arguments, **options):  # torch opens its files from C++, unseen by the audit hook
    _arm(file)
    return _save(state, file, *arguments, **options)


if "CRASH_WRITING" in os.environ:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    sys.addaudithook(_on_audit)
    torch.save = _armed_save

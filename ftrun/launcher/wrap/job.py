"""One job of a wrapped command: torchrun's command line, run by ftrun."""

from __future__ import annotations

import os
import shlex
import signal
import sys
import time
from pathlib import Path

from ftrun.errors import EXIT_SIGNAL_BASE
from ftrun.launcher.options import arguments, cli, table
from ftrun.launcher.running import reporting_errors, run
from ftrun.launcher.wrap.folder import VARIABLE, WrapFolder

_PASSING_ON_S = 5.0


def main() -> None:
    """Run one job.

    The arguments are ftrun's own options as one word, the Python that would have run torchrun, and torchrun's own.
    """
    folder, (options, python, *words) = WrapFolder(Path(os.environ[VARIABLE])), sys.argv[1:]
    environ = folder.without_ours(os.environ)
    os.environ.clear()
    os.environ.update(environ)
    with folder.enter_job() as record:
        is_too_late = folder.stopping.exists()
        code = (
            EXIT_SIGNAL_BASE + signal.SIGTERM if is_too_late else reporting_errors(lambda: _run(options, python, words))
        )
        record.write(str(code))
    # A shell would go on to its next line, which may publish the model, before the signal had reached it.
    deadline = time.monotonic() + _PASSING_ON_S
    while folder.stopping.exists() and not folder.passed_on.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    sys.exit(code)


def _run(options: str, python: str, words: list[str]) -> int:
    theirs, script = arguments.split(words)
    ours, _ = arguments.split(shlex.split(options))
    # A tool passes torchrun's defaults on, and its user has not chosen them.
    if (entry := theirs.get(table.MAX_RESTARTS.name)) and entry.text == "0":
        del theirs[table.MAX_RESTARTS.name]
    for option in table.WITHOUT_EFFECT.options:
        theirs.pop(option.name, None)
    environ = {name: value for name, value in os.environ.items() if (name, value) != ("PET_MAX_RESTARTS", "0")}
    return run(cli.settle(theirs | ours, script, {"PYTHON_EXEC": python} | environ))

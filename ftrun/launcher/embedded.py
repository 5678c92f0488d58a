"""ftrun as the child of a Python caller, which learns the outcome from a copy of the journal."""

from __future__ import annotations

import os
import signal
from dataclasses import replace
from pathlib import Path

from ftrun.errors import EXIT_SIGNAL_BASE, FtrunError
from ftrun.journal.events import Exited
from ftrun.journal.writer import Journal
from ftrun.launcher.options import cli
from ftrun.launcher.running import run
from ftrun.node.processes import tree


def main(caller_pid: str, folder: str, *argv: str) -> int:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the calling thread may have blocked some
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    tree.die_with_parent(signal.SIGTERM)
    if os.getppid() != int(caller_pid):
        return EXIT_SIGNAL_BASE + signal.SIGTERM
    try:
        settings = cli.parse(argv, {name: value for name, value in os.environ.items() if not name.startswith("PET_")})
        stops = tuple(dict.fromkeys([*settings.stop_signals, "SIGTERM", "SIGINT"]))  # the caller stops us with these
        return run(replace(settings, journal_copy=Path(folder), stop_signals=stops))
    except FtrunError as error:
        journal = Journal(Path(folder), print)
        journal.write(Exited(code=error.exit_code, reason=str(error)))
        journal.close(5)
        return error.exit_code
    except KeyboardInterrupt:
        return EXIT_SIGNAL_BASE + signal.SIGINT

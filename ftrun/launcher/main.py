"""The `ftrun` command."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from ftrun.errors import EXIT_SIGNAL_BASE, EXIT_USAGE, FtrunError
from ftrun.outcome import Outcome
from ftrun.schedulers.detect import detect_scheduler
from ftrun.schedulers.kubernetes import is_in_pod
from ftrun.settings import Settings
from ftrun.text import say


def main(argv: Sequence[str] | None = None) -> int:
    if sys.platform != "linux":
        print(f"ftrun: this is {sys.platform}, and ftrun runs on Linux only", file=sys.stderr)
        return EXIT_USAGE
    if os.getpid() == 1 and is_in_pod(os.environ):  # Linux would drop the signal, as it has no handler yet
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    return reporting_errors(partial(_run_command_line, sys.argv[1:] if argv is None else argv))


def _run_command_line(argv: Sequence[str]) -> int:
    from ftrun.launcher.options import arguments, cli, table

    flags, words = arguments.split(argv)
    if table.WRAP.name in flags and table.HELP.name not in flags:
        from ftrun.launcher.wrap import command

        return command.run(flags, words)
    return run(cli.settle(flags, words, os.environ))


def reporting_errors(work: Callable[[], int]) -> int:
    try:
        return work()
    except FtrunError as error:
        say(str(error))
        with suppress(FtrunError):  # it may have been about the scheduler's variables
            detect_scheduler(os.environ).report(Outcome(exit_code=error.exit_code, reason=str(error)))
        return error.exit_code
    except KeyboardInterrupt:
        return EXIT_SIGNAL_BASE + 2


def run(settings: Settings) -> int:
    from ftrun.launcher import guard

    scheduler = detect_scheduler(os.environ)
    outcome = scheduler.run(settings, partial(guard.run, on_stop=scheduler.signalled))
    scheduler.report(outcome)
    return outcome.exit_code

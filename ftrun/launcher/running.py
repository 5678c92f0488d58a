"""Running one job under its scheduler, for the `ftrun` command, for --wrap and for the library."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ftrun.errors import EXIT_SIGNAL_BASE, FtrunError
from ftrun.outcome import Outcome
from ftrun.schedulers.detect import detect_scheduler
from ftrun.settings import Settings
from ftrun.text import say


def reporting_errors(work: Callable[[], int]) -> int:
    """Run `work`, and turn an FtrunError into one line for the user and an exit code."""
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

"""The `ftrun` command."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from functools import partial

from ftrun.errors import EXIT_USAGE
from ftrun.launcher.running import reporting_errors, run
from ftrun.schedulers.kubernetes import is_in_pod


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

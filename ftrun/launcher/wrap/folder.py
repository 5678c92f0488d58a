"""The temporary folder through which a wrapped command and its jobs learn of each other.

bin/         stand-ins for launchers, in case the command sets a PYTHONPATH of its own
jobs/N-PID   locked for as long as that job runs; it then holds the job's exit code
stopping     no further job may start
passed-on    the command has got the signal that stopped its job

A job does without the folder if it runs on another node, or starts in the background after the command has ended.
"""

from __future__ import annotations

import fcntl
import io
import os
import shlex
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import ftrun

VARIABLE, START_VARIABLE = "_FTRUN_WRAP", "_FTRUN_WRAP_START"
_BOOT = str(Path(__file__).with_name("boot"))
_LAUNCHERS = ("torchrun", "accelerate")


class WrapFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._bin, self.stopping = path, path / "bin", path / "stopping"
        self.passed_on = path / "passed-on"

    def prepare(self, options: Sequence[str]) -> dict[str, str]:
        """Fill the folder, and return the environment for the command."""
        self._bin.mkdir()
        (self.path / "jobs").mkdir()
        # Isolated, since the command's PYTHONPATH and working folder may hold modules of any name.
        start = f"import sys; sys.path.append({str(Path(ftrun.__file__).parents[1])!r}); import {__package__}.job"
        python = [sys.executable, "-E", "-c", f"import sys; del sys.path[0]; {start} as job; job.main()"]
        for name in filter(shutil.which, _LAUNCHERS):
            _write_program(
                self._bin / name,
                f"PATH=$(printf %s \"$PATH\" | tr : '\\n' | grep -vxF {shlex.quote(str(self._bin))} | paste -sd:)\n"
                f'PYTHONPATH={shlex.quote(_BOOT)}${{PYTHONPATH:+:$PYTHONPATH}} exec {name} "$@"',
            )
        added = {"PYTHONPATH": _BOOT, "PATH": str(self._bin)}
        paths = {name: os.pathsep.join(filter(None, [ours, os.environ.get(name)])) for name, ours in added.items()}
        return {
            **os.environ,
            **paths,
            VARIABLE: str(self.path),
            START_VARIABLE: shlex.join([*python, shlex.join(options)]),
        }

    def without_ours(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The command's environment without what `prepare` has added, for the ranks."""
        clean = {name: value for name, value in environ.items() if name not in (VARIABLE, START_VARIABLE)}
        for name, ours in (("PYTHONPATH", _BOOT), ("PATH", str(self._bin))):
            if rest := [entry for entry in clean.pop(name, ours).split(os.pathsep) if entry != ours]:
                clean[name] = os.pathsep.join(rest)
        return clean

    def enter_job(self) -> IO[str]:
        """Register this process as a running job, until the returned file is closed.

        Write the exit code to that file.
        """
        try:
            file = open(self.path / f"jobs/{time.monotonic_ns():024d}-{os.getpid()}", "w")  # noqa: SIM115
        except FileNotFoundError:
            return io.StringIO()
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def running_jobs(self) -> list[int]:
        return [int(path.name.partition("-")[2]) for path in self._jobs() if _is_locked(path)]

    def exit_codes(self) -> list[int]:
        """The exit codes of all jobs, in the order of their starts.

        A job that was killed has left none, and counts as 1.
        """
        return [int(path.read_text() or 1) for path in self._jobs()]

    def _jobs(self) -> list[Path]:
        return sorted((self.path / "jobs").iterdir())


def _write_program(path: Path, text: str) -> None:
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)


def _is_locked(path: Path) -> bool:
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False

"""Running the wrapped command, and passing signals and exit codes between it, its jobs and our caller."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ftrun.errors import EXIT_SIGNAL_BASE, UsageError
from ftrun.launcher.options import table
from ftrun.launcher.options.sources import OptionEntry, OptionValues
from ftrun.launcher.options.values import quoted
from ftrun.launcher.wrap.folder import WrapFolder
from ftrun.settings import WARNINGS
from ftrun.text import say

_STOPS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_PATHS = (table.CHECKPOINT_DIR, table.LOG_DIR, table.CONFIG, table.RESUME_FROM)
_FROM_THE_TERMINAL = 0x80  # SI_KERNEL: the whole process group has got it
_POLL_S = 0.1
_WHY_NOT = "many tools start it only for several GPUs, or when told to"


def run(flags: Mapping[str, OptionEntry], words: Sequence[str]) -> int:
    options = _for_the_jobs(flags)
    if not words:
        raise UsageError("--wrap needs a command, as in: ftrun --wrap accelerate launch train.py")
    if not shutil.which(words[0]):
        raise UsageError(f"the command {quoted(words[0])} was not found or cannot be run; check its name and PATH")
    heard = {number for number in (*_STOPS, *WARNINGS) if signal.getsignal(number) != signal.SIG_IGN}
    with tempfile.TemporaryDirectory(prefix="ftrun-wrap-") as path:
        folder = WrapFolder(Path(path))
        environ = folder.prepare(options)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*heard, signal.SIGCHLD})
        try:
            command = subprocess.Popen(
                words, env=environ, close_fds=False, preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            )
        except OSError as error:
            raise UsageError(f"cannot run {quoted(words[0])}: {error.strerror}; a script needs a #! line") from None
        _wait(command, folder, heard)
        codes, was_stopped = folder.exit_codes(), folder.stopping.exists()
    if not codes:
        say(f"WARNING: {quoted(words[0])} never started torchrun on this node while it ran; {_WHY_NOT}")
    code = command.returncode if command.returncode >= 0 else EXIT_SIGNAL_BASE - command.returncode
    # A tool may turn every failure into 1, or die of the signal that stopped its job, or ignore that.
    return codes[-1] if (code or was_stopped) and codes and codes[-1] else code


def _for_the_jobs(flags: Mapping[str, OptionEntry]) -> list[str]:
    """ftrun's options as words for each job. Paths are made absolute, in case the command changes its folder.

    The values are checked now, before the command has done anything.
    """
    values, words = OptionValues(flags), []
    for name, entry in flags.items():
        option = table.OPTIONS[name]
        # Reading the value raises UsageError if it is wrong.
        values[option]
        is_path = option in _PATHS and entry.text not in ("", "none")
        words.append(f"--{name}={os.path.abspath(os.path.expanduser(entry.text)) if is_path else entry.text}")
    return [word for word in words if not word.startswith(f"{table.WRAP.flag}=")]


def _wait(command: subprocess.Popen[bytes], folder: WrapFolder, heard: set[signal.Signals]) -> None:
    """Wait for the command and its jobs, and pass signals on.

    The jobs get a signal first, and the command only once they have ended. It might kill them before they have saved.
    """
    owed: set[int] = set()
    while command.poll() is None or folder.running_jobs():
        if (arrived := signal.sigtimedwait({*heard, signal.SIGCHLD}, _POLL_S)) and arrived.si_signo in heard:
            if arrived.si_signo in _STOPS:
                folder.stopping.touch()
            jobs = folder.running_jobs()
            if arrived.si_code != _FROM_THE_TERMINAL:
                owed |= {arrived.si_signo} if arrived.si_signo in _STOPS or not jobs else set()
                for pid in jobs:
                    with suppress(ProcessLookupError):
                        os.kill(pid, arrived.si_signo)
        if not folder.running_jobs():
            while owed:
                command.send_signal(owed.pop())
            if folder.stopping.exists():
                folder.passed_on.touch()

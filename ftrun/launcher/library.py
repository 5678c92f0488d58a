"""`ftrun.launch`. The job runs in a child process, so the caller's signals, threads and children stay its own."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ftrun.errors import EXIT_SIGNAL_BASE, LaunchError
from ftrun.journal import events
from ftrun.journal.reader import read_journal
from ftrun.launcher.options.option import nearest
from ftrun.launcher.options.table import OPTIONS
from ftrun.rendezvous.protocol.records import Cause
from ftrun.worker import call

E = TypeVar("E", bound=events.Event)

# Without the working directory on the path, where a file of the user's could hide a module of ours.
_START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from ftrun.launcher.embedded import main; sys.exit(main(*sys.argv[2:]))"
)


def launch(
    target: str | os.PathLike[str] | Callable[..., Any], args: Sequence[Any] = (), **options: object
) -> dict[int, Any]:
    """Run a script or a picklable function on every rank, and restart the job when it fails.

    The options are those of the command line: `launch(train, (config,), nproc_per_node=8, checkpoint_dir="out")`.
    Returns what the function returned on this node, by global rank; for a script each value is None.
    Raises LaunchError unless the job succeeds.
    """
    if isinstance(args, str | bytes):
        raise TypeError("args must be a sequence of arguments, not one string")
    outcome = run_job(target, args, options)
    if outcome.code:
        raise outcome.error()
    return outcome.results


@dataclass
class JobResult:
    """What the caller learns of a job: ftrun's exit code, this node's journal, and the ranks' return values."""

    code: int
    journal: list[events.Event]
    results: dict[int, Any] = field(default_factory=dict)

    def last(self, kind: type[E]) -> E | None:
        return next((event for event in reversed(self.journal) if isinstance(event, kind)), None)

    @property
    def launched(self) -> events.Launched | None:
        """This node's launch of the job's last generation, or None if it had no part in that."""
        launched, planned = self.last(events.Launched), self.last(events.Planned)
        return launched if launched and planned and launched.generation == planned.plan.generation else None

    @property
    def cause(self) -> Cause | None:
        exited = self.last(events.Exited)
        return exited.cause if exited else None

    def error(self) -> LaunchError:
        exited, cause = self.last(events.Exited), self.cause
        parts = [exited.reason if exited else "", *((cause.summary, cause.detail) if cause else ())]
        message = "\n".join(filter(None, parts)).rstrip() or f"ftrun ended with exit code {self.code}"
        return LaunchError(message, self.code, cause.rank if cause else None)


def run_job(
    target: str | os.PathLike[str] | Callable[..., Any],
    args: Sequence[Any],
    options: Mapping[str, object],
    templates: bool = False,
) -> JobResult:
    """Run the job in a child process, and wait for it.

    With `templates`, `${local_rank}` is replaced in a function's arguments, as it is in a script's.
    """
    if call.LOADING_MAIN in os.environ:
        raise RuntimeError("each rank imports the main module; launch the job under `if __name__ == '__main__':`")
    flags = [_flag(name, value) for name, value in options.items() if value is not None]
    with tempfile.TemporaryDirectory(prefix="ftrun-call-") as folder:
        if callable(target):
            _write_call(Path(folder, call.CALL_FILE), target, args, templates)
            words = ["--run-path", "--", call.__file__, folder.replace("$", "$$"), "${local_rank}"]
        else:
            words = ["--", os.fspath(target), *map(str, args)]
        outcome = JobResult(_run_ftrun([folder, *flags, *words]), list(read_journal(Path(folder), gaps=[])))
        if outcome.code == 0 and (launched := outcome.launched):
            first = launched.seat.first_rank
            for rank in range(first, first + launched.seat.nproc):
                outcome.results[rank] = _read_result(call.result_file(folder, launched.generation, rank))
    return outcome


def _flag(keyword: str, value: object) -> str:
    name = keyword.replace("_", "-")
    if name not in OPTIONS or OPTIONS[name].is_for_command_line:
        raise TypeError(f"unknown option {keyword!r}; the nearest is {nearest(name, OPTIONS).replace('-', '_')}")
    return f"--{name}={OPTIONS[name].form.as_typed(value)}"


def _write_call(path: Path, function: Callable[..., Any], args: Sequence[Any], templates: bool) -> None:
    """Pickle the function and its arguments for the ranks, after what they need to import the caller's main module.

    That is what multiprocessing's spawn tells its children. Its own function for it would fix the start method.
    """
    main = sys.modules["__main__"]
    caller: dict[str, object] = {"sys_path": sys.path, "sys_argv": sys.argv, "templates": templates}
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        caller["init_main_from_name"] = name
    elif os.path.isfile(file := getattr(main, "__file__", "")):
        caller["init_main_from_path"] = os.path.abspath(file)
    elif getattr(function, "__module__", None) == "__main__":
        raise TypeError("the ranks cannot import a function from a notebook or a prompt; move it into a module")
    with path.open("wb") as sink:
        pickle.dump(caller, sink)
        try:
            pickle.dump((function, tuple(args)), sink)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            raise TypeError(f"the function and its arguments must be picklable: {error}") from error


def _run_ftrun(words: Sequence[str]) -> int:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    command = [sys.executable, "-c", _START, str(Path(__file__).parents[2]), str(os.getpid()), *words]
    # In a session of its own, so that Ctrl-C reaches it once, through us.
    process = subprocess.Popen(command, start_new_session=True)
    interruption: BaseException | None = None
    while process.returncode is None:
        try:
            process.wait()
        except BaseException as error:  # Ctrl-C, or whatever a handler of the caller's raises
            interruption = interruption or error
            process.send_signal(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
    if interruption:
        raise interruption
    return process.returncode if process.returncode >= 0 else EXIT_SIGNAL_BASE - process.returncode


def _read_result(path: str) -> Any:
    """A rank's return value. It is None for a script, and for a function that left by sys.exit(0)."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return pickle.load(file)
    return None

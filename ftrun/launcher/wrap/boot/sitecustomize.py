"""Python runs this first in each process of a wrapped command. It may be any Python 3, with or without ftrun."""

from __future__ import annotations

import importlib.machinery
import os
import signal
import sys
from typing import Any

_TORCHRUN = "torch.distributed.run"
_HERE, _START = os.path.dirname(__file__), os.environ.get("_FTRUN_WRAP_START", "")


def _ftrun(words: list[str]) -> list[str]:
    return ["/bin/sh", "-c", f'exec {_START} "$@"', "ftrun", sys.executable, *words]


def _words_for(args: Any, parser: Any) -> list[str]:
    """The command line that torchrun would have parsed into `args`."""
    words = []
    for action in parser._actions:
        value = getattr(args, action.dest, None)
        if action.option_strings and value is not None and str(value) != str(action.default):
            text = ",".join(value) if isinstance(value, list) else int(value) if isinstance(value, bool) else value
            words.append(f"--{action.dest}={text}")
    # torch.distributed.launch gives each rank its number as an argument.
    local_rank = [] if getattr(args, "use_env", True) else ["--local-rank=${local_rank}"]
    return [*words, "--", args.training_script, *local_rank, *args.training_script_args]


def _run(args: Any) -> None:
    """Stands in for torchrun's `run`, for a tool that calls that in its own process."""
    import subprocess
    import threading

    sys.stdout.flush()
    job = subprocess.Popen(_ftrun(_words_for(args, sys.modules[_TORCHRUN].get_args_parser())))
    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        handlers[signal.SIGINT] = signal.signal(signal.SIGINT, lambda *_: None)  # the job gets Ctrl-C itself
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            handlers[number] = signal.signal(number, lambda number, _: job.send_signal(number))
    code = job.wait()
    for each, handler in handlers.items():
        signal.signal(each, handler)
    if code:
        raise SystemExit(code if code > 0 else 128 - code)


class _TorchrunFinder:
    """Replaces `run` as soon as torchrun's module has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _TORCHRUN else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_replace(module: Any) -> None:
                execute(module)
                module.run = _run

            spec.loader.exec_module = execute_and_replace
        return spec


def _boot() -> None:
    """Put ftrun in torchrun's place in this process, and then run the `sitecustomize` that this file hides.

    A process that is torchrun itself is replaced at once. Any other may yet import torchrun, so it gets the finder.
    """
    # Under `python -m`, sys.argv[0] is still "-m". The module's name is only in orig_argv, just before its arguments.
    typed = getattr(sys, "orig_argv", [])[: -len(sys.argv) + 1 or None]  # Python's own words, with the program's name
    is_module = sys.argv[:1] == ["-m"] and typed[-1:] in ([_TORCHRUN], [f"-m{_TORCHRUN}"])
    if _START and (is_module or os.path.basename(sys.argv[0]) == "torchrun"):
        command = _ftrun(sys.argv[1:])
        os.execv(command[0], command)
    if _START:
        sys.meta_path.insert(0, _TorchrunFinder())
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    ourselves = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the one that this hides
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ourselves)


_boot()

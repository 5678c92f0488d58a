"""What the ranks are to run, checked before any starts."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Literal

from ftrun.errors import UsageError
from ftrun.launcher.options import table
from ftrun.launcher.options.help import USAGE
from ftrun.launcher.options.sources import OptionValues
from ftrun.launcher.options.values import quoted
from ftrun.settings import Command


def read_command(
    options: OptionValues, words: Sequence[str], environ: Mapping[str, str], notices: list[str]
) -> Command:
    if not words or not words[0]:
        raise UsageError(f"no script was given; usage: {USAGE} (ftrun --help says more)")
    target, args, kind = words[0], tuple(words[1:]), _kind(options)
    if kind == "program":
        _find_program(target, "the program", environ)
        return Command(kind, target, args)
    python = sys.executable
    if kind != "run_path" and environ.get("PYTHON_EXEC"):
        python = _find_program(environ["PYTHON_EXEC"], "PYTHON_EXEC", environ)
    else:
        _note_foreign_interpreter(environ, notices)
    if kind != "module":
        _check_script(target, environ)
    return Command(kind, target, args, python)


def _kind(options: OptionValues) -> Literal["script", "module", "program", "run_path"]:
    if options[table.RUN_PATH]:
        return "run_path"
    if options[table.NO_PYTHON] and options[table.MODULE]:
        raise UsageError(
            f"{options.origin(table.NO_PYTHON)} and {options.origin(table.MODULE)} exclude each other; drop one"
        )
    if options[table.NO_PYTHON]:
        return "program"
    return "module" if options[table.MODULE] else "script"


def _find_program(name: str, what: str, environ: Mapping[str, str]) -> str:
    if found := shutil.which(name, path=environ.get("PATH", os.defpath)):
        return os.path.abspath(found)
    if os.path.isfile(name):
        fix = "make it executable with chmod +x" if os.sep in name else f"it is not on PATH; write ./{name}"
        raise UsageError(f"{what} {quoted(name)} cannot be run: {fix}")
    raise UsageError(f"{what} {quoted(name)} was not found; check its name and PATH")


def _check_script(script: str, environ: Mapping[str, str]) -> None:
    if "local_rank" in script and "$" in script:
        return  # a different file for each rank
    if not os.path.exists(script):
        if shutil.which(script, path=environ.get("PATH", os.defpath)):
            raise UsageError(f"{quoted(script)} is a program, not a script here; drop it, or add --no-python")
        raise UsageError(f"the script {quoted(script)} does not exist; check its path, or add -m if it is a module")
    if os.path.isdir(script) and not os.path.exists(os.path.join(script, "__main__.py")):
        raise UsageError(f"the script {quoted(script)} is a folder without __main__.py; name a file in it")
    if not os.access(script, os.R_OK):
        raise UsageError(f"the script {quoted(script)} cannot be read; check its permissions")


def _note_foreign_interpreter(environ: Mapping[str, str], notices: list[str]) -> None:
    active = environ.get("VIRTUAL_ENV") or environ.get("CONDA_PREFIX")
    if active and os.path.realpath(active) != os.path.realpath(sys.prefix):
        notices.append(
            f"the ranks will run on {sys.executable}, which is outside the active environment {active}; "
            "install ftrun there, or set PYTHON_EXEC"
        )

"""Noting which installed libraries this rank imports, and under what conditions, so that a standby can do the same."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

from .patches import Patch, namespace, patches

_INSTALLED = {"site-packages", "dist-packages"}
_ALWAYS_OWN = ("__main__", "sitecustomize", "usercustomize")  # wherever they lie
_ON_INTERRUPT = _signal.default_int_handler
_MAX_STEPS = 1000
_MAX_SCENES_CHARS = 40_000
STANDARD: frozenset[str] = getattr(sys, "stdlib_module_names", frozenset())


class Origins:
    """Tells installed libraries from the user's own code, which includes editable installs."""

    def __init__(self) -> None:
        self._folders: dict[str, bool] = {}
        self._standard = os.path.dirname(os.__file__) + os.sep
        words = getattr(sys, "orig_argv", [])
        self._own_package = words[3].partition(".")[0] if words[2:3] == ["-m"] and words[3:] else None

    def installed(self, name: str, file: str) -> bool:
        if name in _ALWAYS_OWN or name.partition(".")[0] == self._own_package:
            return False
        folder = os.path.dirname(os.path.realpath(file) if os.path.islink(file) else file)
        if folder not in self._folders:
            self._folders[folder] = not _INSTALLED.isdisjoint(os.path.realpath(folder).split(os.sep))
        return self._folders[folder]

    def own(self, name: str, file: str) -> bool:
        standard = file.startswith(self._standard) and _INSTALLED.isdisjoint(file.split(os.sep))
        return not (standard or self.installed(name, file))


def file_of(module: object) -> str | None:
    file = namespace(module).get("__file__")
    return file if isinstance(file, str) else None


def stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_ctime_ns]


def changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name in sorted({*before, *after}) if before.get(name) != after.get(name)}


def scene(launch_env: dict[str, str]) -> dict[str, Any]:
    """What the script has arranged by now that an import may depend on."""
    root = getattr(sys.modules.get("logging"), "root", None)
    filters = getattr(sys.modules.get("warnings"), "filters", ())
    return {
        "env": changes(launch_env, dict(os.environ)),
        "path": [entry for entry in sys.path if isinstance(entry, str)],
        "cwd": os.getcwd(),
        "argv": [str(word) for word in sys.argv],
        "redirected": sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__,
        "log_level": root.level if root and root.handlers else None,
        "strict": any(text[0] == "error" and text[2].__module__ == "builtins" for text in filters),
        "handled": [n for n in range(1, 32) if callable(it := _signal.getsignal(n)) and it is not _ON_INTERRUPT],
    }


class _Moment(NamedTuple):
    scene: str
    number: int  # of modules that had been looked for
    lines: dict[str, int]  # how far each of the user's unfinished modules had come


class Recorder:
    """A finder that finds nothing, and so is in no traceback. A step is an import outside any library's own."""

    def __init__(self, done: list[tuple[str, str]], shelved: Iterable[str], on_import: Callable[[], None]) -> None:
        self._done, self._on_import = done, on_import  # by the standby that this rank was
        self._steps: dict[str, _Moment] = {}
        self._numbers = dict.fromkeys([*sys.modules, *shelved], -1)  # of all modules, as they were looked for
        self._origins = Origins()
        self._launch_env = dict(os.environ)
        self.imported_at = time.time()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        try:
            self.imported_at = time.time()
            self._on_import()
            self._numbers.setdefault(name, len(self._numbers))
            caller = sys._getframe(2)
            if caller.f_code.co_name == "_find_and_load_unlocked" and name.partition(".")[0] not in STANDARD:
                if len(self._steps) < _MAX_STEPS and (lines := self._own_lines(caller)) is not None:
                    self._steps.pop(name, None)  # an earlier try failed
                    self._steps[name] = _Moment(json.dumps(scene(self._launch_env)), len(self._numbers), lines)
        except Exception:  # the script's import goes on, whatever it has done to the interpreter
            return

    def _own_lines(self, frame: FrameType | None) -> dict[str, int] | None:
        """None inside a library's import."""
        lines = {}
        while frame:
            if frame.f_code.co_name == "<module>":
                name = frame.f_globals.get("__name__", "")
                if self._origins.installed(name, frame.f_code.co_filename):
                    return None
                lines[name] = frame.f_lineno
            frame = frame.f_back
        return lines

    def recipe(self) -> dict[str, Any]:
        modules, moments, done = sys.modules.copy(), self._steps.copy(), dict(self._done)
        own = {name for name in ("__main__", *moments) if self._is_own(name, modules)}
        fresh = [name for name in moments if name not in done and self._is_library(name, modules)]
        found = list(patches(modules, own)) if fresh else []
        wanted, left_out = self._done[:], None
        for name in fresh:
            if patch := next((each for each in found if self._may_precede(each, moments[name])), None):
                left_out = name, f"the script may have changed {patch.module}.{patch.name} before that"
                break
            wanted.append((name, moments[name].scene))
        scenes: dict[str, int] = {}
        steps = []
        for name, text in wanted[:_MAX_STEPS]:
            if text not in scenes and len(text) + sum(map(len, scenes)) > _MAX_SCENES_CHARS:
                left_out = name, "the script arranges too much before that"
                break
            steps.append((name, scenes.setdefault(text, len(scenes))))
        files = [os.path.abspath(file_of(modules[name]) or "") for name in own]
        return {
            "steps": steps,
            "scenes": list(scenes),
            "own_files": json.dumps({file: stamp(file) for file in files}),
            "stubs": [name for name, module in modules.items() if "." not in name and self._is_stub(name, module)],
            "left_out": left_out,
        }

    def _may_precede(self, patch: Patch, moment: _Moment) -> bool:
        """It came no sooner than the import of what it patches, nor than the line that defines it."""
        target, author = (self._numbers.get(name, -1) for name in (patch.module, patch.author))
        return max(target, author) + 1 < moment.number and moment.lines.get(patch.author, patch.line) >= patch.line

    def _is_stub(self, name: str, module: object) -> bool:
        """Put into `sys.modules` by hand, to block a package or to stand in for it."""
        asked_for_in_vain = name in self._steps and not namespace(module).get("__spec__")
        return module is None or name not in self._numbers or (asked_for_in_vain and self._numbers[name] >= 0)

    def _is_library(self, name: str, modules: dict[str, Any]) -> bool:
        file = file_of(modules.get(name))
        return file is not None and self._origins.installed(name, file)

    def _is_own(self, name: str, modules: dict[str, Any]) -> bool:
        file = file_of(modules.get(name))
        return file is not None and self._origins.own(name, file)

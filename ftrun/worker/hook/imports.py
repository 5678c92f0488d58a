"""Noting which installed libraries this rank imports, and under what conditions, so that a standby can do the same."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

_INSTALLED = {"site-packages", "dist-packages"}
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
        if name == "__main__" or name.partition(".")[0] == self._own_package:
            return False
        folder = os.path.dirname(os.path.realpath(file) if os.path.islink(file) else file)
        if folder not in self._folders:
            self._folders[folder] = not _INSTALLED.isdisjoint(os.path.realpath(folder).split(os.sep))
        return self._folders[folder]

    def own(self, name: str, file: str) -> bool:
        standard = file.startswith(self._standard) and _INSTALLED.isdisjoint(file.split(os.sep))
        return not (standard or self.installed(name, file))


def file_of(module: object) -> str | None:
    """Without waking a lazy module."""
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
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
    return {
        "env": changes(launch_env, dict(os.environ)),
        "path": [each for each in sys.path if isinstance(each, str)],
        "cwd": os.getcwd(),
        "argv": [str(each) for each in sys.argv],
        "redirected": sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__,
    }


class Recorder:
    """A finder that finds nothing, and so is in no traceback. A step is an import outside any library's own."""

    def __init__(self, done: list[tuple[str, str]], on_import: Callable[[], None]) -> None:
        self._done, self._on_import = done, on_import  # by the standby that this rank was
        self._steps: dict[str, str] = {}
        self._origins = Origins()
        self._launch_env = dict(os.environ)
        self._imported_at = time.monotonic()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        try:
            self._imported_at = time.monotonic()
            self._on_import()
            caller = sys._getframe(2)
            if caller.f_code.co_name == "_find_and_load_unlocked" and name.partition(".")[0] not in STANDARD:
                if len(self._steps) < _MAX_STEPS and not self._inside_library(caller):
                    self._steps.pop(name, None)  # an earlier try failed
                    self._steps[name] = json.dumps(scene(self._launch_env))
        except Exception:  # the script's import goes on, whatever it has done to the interpreter
            return

    def _inside_library(self, frame: FrameType | None) -> bool:
        while frame:
            code = frame.f_code
            if code.co_name == "<module>" and self._origins.installed(
                frame.f_globals.get("__name__", ""), code.co_filename
            ):
                return True
            frame = frame.f_back
        return False

    def recipe(self) -> dict[str, Any]:
        modules = sys.modules.copy()
        done = dict(self._done)
        fresh = [each for each in self._steps.copy().items() if each[0] not in done]
        scenes: dict[str, int] = {}
        steps = []
        for name, text in self._done + [each for each in fresh if self._is_library(each[0], modules)]:
            if text not in scenes and len(text) + sum(map(len, scenes)) > _MAX_SCENES_CHARS:
                break
            steps.append((name, scenes.setdefault(text, len(scenes))))
        own = {file_of(modules.get(name)) for name in ("__main__", *self._steps.copy()) if self._is_own(name, modules)}
        return {
            "steps": steps[:_MAX_STEPS],
            "scenes": list(scenes),
            "own_files": json.dumps({os.path.abspath(file): stamp(file) for file in own if file}),
            "quiet_s": time.monotonic() - self._imported_at,
        }

    def _is_library(self, name: str, modules: dict[str, Any]) -> bool:
        file = file_of(modules.get(name))
        return file is not None and self._origins.installed(name, file)

    def _is_own(self, name: str, modules: dict[str, Any]) -> bool:
        file = file_of(modules.get(name))
        return file is not None and self._origins.own(name, file)

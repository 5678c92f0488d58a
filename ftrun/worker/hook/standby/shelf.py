"""Imported libraries that are kept out of `sys.modules` until the script asks for them, and are checked then."""

from __future__ import annotations

import atexit
import os
import random
import sys
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ..imports import scene
from .step import Step

_METADATA = (".dist-info", ".egg-info", ".egg-link", ".pth")


class Bundle:
    """A package with its lazy parts, and the packages that they were the first to import. They refer to each other."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.modules: dict[str, Any] = {}


def offers(path: Iterable[str], names: Collection[str]) -> list[tuple[str, list[str]]]:
    """All on that path that decides what an import of these names finds."""
    found = []
    for folder in dict.fromkeys(path):
        try:
            entries = os.listdir(folder or ".")
        except OSError:
            continue
        relevant = [entry for entry in entries if entry.endswith(_METADATA) or _is_module(folder, entry, names)]
        if relevant:
            found.append((folder, sorted(relevant)))
    return found


def _is_module(folder: str, entry: str, names: Collection[str]) -> bool:
    if entry in names:
        return os.path.exists(os.path.join(folder, entry, "__init__.py"))
    return entry.endswith((".py", ".pyc", ".so")) and entry.partition(".")[0] in names


class Shelf:
    def __init__(self, bundles: list[Bundle], sought: set[str], start_cold: Callable[[str, str], NoReturn]) -> None:
        self._bundles, self._sought, self._start_cold = bundles, sought, start_cold
        self._launch_env, self._pid = dict(os.environ), os.getpid()
        self._written: dict[str, str | None] = {}
        self.done: list[tuple[str, str]] = []
        self._exiting = False  # a library's exit handler may import it, and the script must not run again for that
        atexit.register(setattr, self, "_exiting", True)

    def names(self) -> list[str]:
        return [name for bundle in self._bundles for name in bundle.modules]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        module = next((bundle.modules[name] for bundle in self._bundles if name in bundle.modules), None)
        if module is None:
            return None
        real = getattr(module, "__spec__", None) or ModuleSpec(name, None)
        spec = ModuleSpec(name, _Loader(self, real.loader), origin=real.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations, spec.has_location = real.submodule_search_locations, real.has_location
        return spec

    def hand_out(self, name: str) -> None:
        """With all that was imported before it, since it may build on that."""
        while any(name in bundle.modules for bundle in self._bundles):
            bundle = self._bundles[0]
            if os.getpid() == self._pid and not self._exiting and (reason := self._objection(bundle.steps[0])):
                self._start_cold(bundle.steps[0].name, reason)
            sys.modules.update(bundle.modules)
            del self._bundles[0]
            for step in bundle.steps:
                self._written.update(step.writes)
                step.take_effect()

    def _objection(self, step: Step) -> str | None:
        then, now = step.scene, scene(self._launch_env)
        expected = dict(step.reads)
        if step.reads_unseen:
            expected.update({name: self._launch_env.get(name) for name in now["env"]}, **then["env"])
        for name, value in expected.items():
            if os.environ.get(name) not in (value, self._written.get(name, value)):
                return f"the script set {name} otherwise than last time before it imported {step.name}"
        if step.random and step.random[0] != random.getstate():
            return f"importing {step.name} uses random, and so did the script before it"
        if clash := step.clash(now):
            return f"{step.name} cannot be imported ahead of time: {clash}"
        differences = {
            "sys.path": now["path"] != then["path"]
            and offers(now["path"], self._sought) != offers(then["path"], self._sought),
            "the working folder": now["cwd"] != then["cwd"],
            "sys.argv": step.reads_argv and now["argv"] != then["argv"],
        }
        what = next((what for what, differs in differences.items() if differs), None)
        return what and f"the script set {what} otherwise than last time before it imported {step.name}"


class _Loader:
    def __init__(self, shelf: Shelf, real: object) -> None:
        self._shelf, self._real = shelf, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        """An import returns whatever is in `sys.modules` afterwards."""
        name = stand_in.__name__
        self._shelf.hand_out(name)
        vars(stand_in).update(getattr(sys.modules[name], "__dict__", {}))  # for whoever loads a spec by hand

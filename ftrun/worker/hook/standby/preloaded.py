"""Preloaded modules stay out of `sys.modules` until the script asks for them, and are checked then.

They are released in the order in which a cold rank completed them. So a module never comes before what it builds on,
and a lazy part of torch comes only when a cold rank would import it.
"""

from __future__ import annotations

import _thread
import atexit
import io
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from ..imports import changes, namespace, package_of
from . import process, settings
from .effects import Effects
from .patches import Patches
from .variables import Variables


class Entry(NamedTuple):
    """One import that the standby has done early, with the conditions under which it was done."""

    name: str
    cpus: frozenset[int]
    env: dict[str, str | None]  # what the script had changed by then
    drawn_from: list[str]  # random generators
    effects: Effects


class PreloadedModules:
    """Hides the modules that a standby has imported, and hands each to the script when the script imports it."""

    def __init__(
        self, names: list[str], cold_order: list[str], entries: Sequence[Entry], variables: Variables, missing: set[str]
    ) -> None:
        """`names` are in the order in which they were completed here. `missing` were looked for in vain."""
        # Cython makes these without an import and shares them, so a library that found none would make a second.
        names = [name for name in names if name != "cython_runtime" and not name.startswith("_cython_")]
        self._missing, self._path, self._finders = missing, sys.path[:], sys.meta_path[:]
        self._entries, self._variables = {entry.name: entry for entry in entries}, variables
        self._waiting = {name: sys.modules[name] for name in _ordered(names, cold_order)}
        self._lock, self._pid = _thread.RLock(), os.getpid()
        self._is_exiting = False
        self._detached: set[str] = set()
        self._patches, self._additions = Patches(), list[str]()

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def libraries(self) -> list[str]:
        return list(dict.fromkeys(map(package_of, self._entries)))

    def hide(self) -> None:
        self._settings = settings.read({**settings.READ_BY_IMPORTS, **settings.GENERATORS})
        places = {name: place for place, name in enumerate(self._waiting)}
        for name, module in self._waiting.items():
            parent, _, child = name.rpartition(".")
            is_lazy_part = places.get(parent, len(places)) < places[name]
            if is_lazy_part and namespace(self._waiting[parent]).get(child) is module:
                del namespace(self._waiting[parent])[child]
                self._detached.add(name)
        self._patches.note(list(sys.modules))
        for name in self._waiting:
            del sys.modules[name]
        self._patches.watch(sys.modules)

    def serve(
        self,
        on_entry: Callable[[str], None],
        start_cold: Callable[[str, str], NoReturn],
        on_release: Callable[[], None],
    ) -> None:
        self._on_entry, self._start_cold, self._on_release = on_entry, start_cold, on_release
        self._launch_env = dict(os.environ)
        # A library's exit handler may import it, and the script must not run again for that.
        atexit.register(setattr, self, "_is_exiting", True)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (module := self._waiting.get(name)) is None:
            return None
        real = namespace(module).get("__spec__") or ModuleSpec(name, None)
        spec = ModuleSpec(name, _Loader(self, real.loader), origin=real.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations, spec.has_location = real.submodule_search_locations, real.has_location
        return spec

    def release(self, wanted: str) -> None:
        with self._lock:
            names = list(self._waiting) if wanted in self._waiting else []
            batch = names[: names.index(wanted) + 1] if names else []
            if os.getpid() == self._pid and not self._is_exiting and (reason := self._objection(batch, wanted)):
                self._start_cold(next((name for name in names if name in self._entries), wanted), reason)
            entries = [entry for name, entry in self._entries.items() if name in batch]
            for entry in entries:
                self._on_entry(entry.name)
            for name in batch:
                sys.modules.pop(name, None)  # so that the order is that of a cold rank
                sys.modules[name] = self._waiting.pop(name)
                process.change_environment(self._variables.writes.get(name, {}))
            self._patches.watch(batch)
            for name in self._detached.intersection(batch):
                parent, _, child = name.rpartition(".")
                namespace(sys.modules.get(parent)).setdefault(child, sys.modules[name])
                self._patches.allow(parent, child, sys.modules[name])
        for entry in entries:
            self._path += entry.effects.added_to_path  # the standby's later imports have searched these too
            entry.effects.take_effect()
        self._on_release()

    def _objection(self, batch: Sequence[str], wanted: str) -> str | None:
        env = dict(os.environ)
        if batch and (change := self._change_to_importing()):
            return f"the script {change} before it imported {wanted}"
        for name in batch:
            if variable := self._variables.first_difference(name, env):
                return f"the script set {variable} otherwise than last time before it imported {wanted}"
            if name in self._entries and self._entries[name].cpus != os.sched_getaffinity(0):
                return f"the script chose other CPUs than last time before it imported {wanted}"
            if "." not in name and self._is_replaced(name, wanted):
                return f"the script has a {name} of its own"
        entries = [self._entries[name] for name in batch if name in self._entries]
        if entries and self._variables.has_compiled(batch):
            # There is no seeing what compiled code reads, so it must find all that the script sets as it was.
            then, now = entries[-1].env, changes(self._launch_env, env)
            if variable := self._variables.first_foreign(then, now):
                return f"the script set {variable} otherwise than last time before it imported {wanted}"
        generators = {name: settings.GENERATORS[name] for entry in entries for name in entry.drawn_from}
        changed = settings.differences(self._settings, settings.read({**settings.READ_BY_IMPORTS, **generators}))
        if what := next(iter(changed), None) or self._patch_that_matters(batch):
            return f"{what} had been changed by the time that {wanted} was imported"
        return None

    def _change_to_importing(self) -> str:
        """A finder that comes before Python's own may patch what it loads, and a new folder may hold a new module."""
        for finder in itertools.takewhile(lambda it: it is not PathFinder, sys.meta_path):
            if finder not in self._finders and package_of(type(finder).__module__) != package_of(__name__):
                return f"added the import hook {type(finder).__name__}"
        added = [folder for folder in sys.path if folder not in self._path]
        self._path += added
        found = (name for name in (self._missing if added else ()) if PathFinder.find_spec(name, added))
        return next((f"put {name} on its path" for name in found), "")

    def _patch_that_matters(self, batch: Sequence[str]) -> str | None:
        """An attribute that is new can matter only to a module that asks for it by name."""
        for patch in self._patches.find():
            if not patch.is_addition:
                return patch.what
            self._additions.append(patch.what)
        files = (namespace(self._waiting[name]).get("__file__") or "" for name in batch if self._additions)
        for file in (file for file in files if file.endswith(".py")):
            with suppress(OSError), io.open_code(file) as source:
                text = source.read()
                if what := next((it for it in self._additions if it.rpartition(".")[2].encode() in text), None):
                    return what
        return None

    def _is_replaced(self, name: str, wanted: str) -> bool:
        """By a file that comes earlier on the script's path, or by hand in `sys.modules`."""
        if name != wanted and sys.modules.get(name, self._waiting[name]) is not self._waiting[name]:
            return True
        found, preloaded = PathFinder.find_spec(name), namespace(self._waiting[name]).get("__spec__")
        is_comparable = found and found.origin and preloaded and preloaded.name == name and preloaded.has_location
        return bool(found and preloaded and is_comparable and found.origin != preloaded.origin)


def _ordered(names: list[str], cold_order: list[str]) -> list[str]:
    """One that the cold rank never had goes with the next that it did have."""
    cold_places, places = {name: place for place, name in enumerate(cold_order)}, {}
    place = len(cold_order)
    for name in reversed(names):
        place = places[name] = cold_places.get(name, place)
    return sorted(names, key=places.__getitem__)


class _Loader:
    """Stands in for a hidden module's loader: it releases the module instead of running its code again."""

    def __init__(self, modules: PreloadedModules, real: object) -> None:
        self._modules, self._real = modules, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        """An import returns whatever is in `sys.modules` afterwards."""
        name = stand_in.__name__
        self._modules.release(name)
        vars(stand_in).update(namespace(sys.modules[name]))  # for whoever loads a spec by hand

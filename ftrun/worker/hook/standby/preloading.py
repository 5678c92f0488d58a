"""Doing a rank's imports of the listed libraries again, with the variables and CPUs that the script had set by then."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
import time
from collections.abc import Collection, Mapping
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING, Any

from .. import audits
from ..cuda import has_context
from ..imports import LISTED, changes, package_of, unpack
from ..places import is_installed
from . import process, settings
from .effects import Effects
from .patches import Patch, Patches
from .preloaded import Entry, PreloadedModules
from .variables import Variables

if TYPE_CHECKING:
    from ..messages import Orders


class LeaveOut(BaseException):
    """This import is not to be done ahead of time, nor any that follows it."""

    def __init__(self, module: str, reason: str, lasting: bool = True) -> None:
        self.module, self.reason, self.lasting = module, reason, lasting


class Preloading:
    """Does a standby's imports, and raises LeaveOut at the first that a cold rank could tell from its own."""

    def __init__(self, orders: Orders, listed: Collection[str], output_fds: list[int]) -> None:
        self._orders, self._listed, self._capture = orders, listed, process.Capture(output_fds)
        self._launch_env, self._launch_cpus = dict(os.environ), os.sched_getaffinity(0)
        self._variables = Variables()
        self._entries: list[Entry] = []
        self._stamps = {folder: _stamp(folder) for folder in sys.path if folder.endswith("-packages")}
        self._patches, self._noted = Patches(), set[str]()
        self._missing: set[str] = set()  # modules that a library has looked for in vain
        self._is_importing = False
        self._own_module = ""  # of the user's, which the current import has asked for
        self._began_at, self._first_path = time.time(), sys.path[:]
        self._made_folders: list[str] = []  # for modules that a library writes as it is imported, as torch 2.6 does

    def run(self) -> PreloadedModules:
        recipe = unpack(self._orders["recipe"]) if self._orders["recipe"] else self._guess()
        at_start = set(sys.modules)
        sys.meta_path.insert(0, self)
        audits.listen({"open": self._note_read})
        self._is_importing = True
        for name, context in recipe["entries"]:
            if name in self._orders["left_out"]:
                break
            if name not in sys.modules:
                self._import(name, context)
        self._is_importing = False
        sys.meta_path.remove(self)
        self._capture.close()
        process.change_environment(changes(dict(os.environ), self._launch_env))
        os.sched_setaffinity(0, self._launch_cpus)
        sys.path[:] = self._first_path + self._made_folders
        # The standard library stays where it is, and so does what claims its names.
        shared = {*map(package_of, at_start), *sys.stdlib_module_names}
        names = [name for name in sys.modules if package_of(name) not in shared and not name.startswith("__")]
        return PreloadedModules(names, recipe["order"], self._entries, self._variables, self._missing)

    def _guess(self) -> dict[str, Any]:
        """For a spare, which has seen no rank run: the listed libraries that the script names."""
        script = sys.orig_argv[3].replace(".", os.sep) + ".py" if sys.argv[0] == "-m" else sys.argv[0]
        source = ""
        if os.path.isfile(script):
            with open(script, errors="replace") as file:
                source = file.read()
        names = [name for name in re.findall(r"^(?:import|from) (\w+)", source, re.M) if name in self._listed]
        names += ["torch._dynamo"] * ("torch" in names)  # which every optimizer imports
        names += ["transformers.trainer"] * ("transformers" in names and "Trainer" in source)
        context: dict[str, Any] = {"env": {}, "cpus": self._launch_cpus}
        return {"entries": [(name, context) for name in names], "order": []}

    def _import(self, name: str, context: dict[str, Any]) -> None:
        if context.get("makes_context"):
            raise LeaveOut(name, "it makes a CUDA context")
        process.change_environment(context["env"])
        os.sched_setaffinity(0, context["cpus"])
        effects = Effects()
        settings_before, generators_before = settings.read(settings.SETTINGS), settings.read(settings.GENERATORS)
        new, self._noted = sys.modules.keys() - self._noted, set(sys.modules)
        self._patches.note(new)
        self._patches.watch(new)
        try:
            with effects.holding_back(), self._variables.watching():
                importlib.import_module(name)
        except BaseException as error:
            if not self._own_module:
                raise LeaveOut(name, f"it raised {error!r}", lasting=False) from None
        effects.printed = self._capture.take()
        drawn_from = settings.differences(generators_before, settings.read(settings.GENERATORS))
        self._entries.append(Entry(name, frozenset(context["cpus"]), context["env"], drawn_from, effects))
        if self._own_module:
            raise LeaveOut(name, f"it imports {self._own_module}, which is your own code")
        if has_context():
            raise LeaveOut(name, "it makes a CUDA context")
        if changed := settings.differences(settings_before, settings.read(settings.SETTINGS)):
            raise LeaveOut(name, f"it changes {changed[0]}")
        if patch := next(filter(lambda patch: _could_matter_early(patch, name), self._patches.find()), None):
            raise LeaveOut(name, f"it changes {patch.what}")
        for variable in set(self._orders["changing"]) - context["env"].keys():
            if any(variable in reads for reads in self._variables.reads.values()):
                raise LeaveOut(name, f"it reads {variable}, which every restart changes")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Sees every module before it is loaded, and lets none of the user's through."""
        finders = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None and path is None:
            self._missing.add(name)
        if spec is None or not (spec.origin and spec.has_location) or package_of(name) in sys.stdlib_module_names:
            return spec
        is_import = sys._getframe(2).f_code.co_name != "find_spec"  # and not just a look
        if is_import and path is None and name not in self._listed and not _is_installed(spec):
            folder = os.path.dirname(spec.origin)
            if folder in self._first_path or not _is_made_since(self._began_at, folder):
                self._own_module = name  # the library may swallow the exception
                raise LeaveOut("", "")
            self._made_folders.append(folder)
        if spec.origin.endswith(".so"):
            self._variables.note_compiled(name)
        return spec

    def _note_read(self, file: Any, _mode: object, flags: int) -> None:
        """Of a file with a library's settings. The agent watches the files that are installed."""
        if self._is_importing and not isinstance(file, int) and flags & os.O_ACCMODE == os.O_RDONLY:
            path = os.path.abspath(os.fsdecode(file))
            if not (
                is_installed(path) or path.endswith((".pyc", ".py")) or path.startswith(("/proc/", "/sys/", "/dev/"))
            ):
                self._stamps.update({} if os.path.isdir(path) else {path: _stamp(path)})

    def objection(self, env_changes: Mapping[str, str | None]) -> str | None:
        """Why these imports will not do for the rank that we are to become, as far as that shows already."""
        for module, reads in self._variables.reads.items():
            for name in env_changes.keys() & reads.keys():
                if reads[name] == self._launch_env.get(name):  # and not what the script had made of it
                    return f"importing {module} read {name}, which has changed"
        changed = (path for path, then in self._stamps.items() if _stamp(path) != then)
        return next((f"{path} has changed" for path in changed), None)


def _could_matter_early(patch: Patch, importing: str) -> bool:
    """Whether the script's lines before that import could compute something else for finding this done already.

    The libraries that are always listed only add bookkeeping to each other, and Python's own are given backports.
    """
    owner = package_of(patch.module)
    is_to_another = owner not in (package_of(importing), patch.author, *sys.stdlib_module_names)
    return is_to_another and not (patch.is_addition or package_of(importing) in LISTED)


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _is_made_since(since: float, folder: str) -> bool:
    return all(entry.stat().st_ctime > since for entry in os.scandir(folder))


def _is_installed(spec: ModuleSpec) -> bool:
    assert spec.origin
    folder = os.path.dirname(spec.origin)
    return _holds_libraries(folder if spec.submodule_search_locations is None else os.path.dirname(folder))


@functools.cache
def _holds_libraries(folder: str) -> bool:
    is_pythons_own = folder.startswith(os.path.dirname(os.__file__))
    return is_pythons_own or folder.endswith("-packages") or any(it.endswith(".dist-info") for it in os.listdir(folder))

"""Doing a rank's library imports again, each under the conditions that it met, and watching what they depend on."""

from __future__ import annotations

import importlib
import json
import os
import random
import re
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from ..imports import STANDARD, Origins, changes, stamp
from ..libraries import watch_libraries
from ..wait_for_rank0 import skip_back_off
from . import process
from .inputs import watching_arguments, watching_variables
from .shelf import Bundle, Shelf, offers
from .step import Step


class Doubt(BaseException):
    """This import is not to be done ahead of time, nor any that follows it."""

    def __init__(self, module: str, reason: str, lasting: bool = True) -> None:
        self.module, self.reason, self.lasting = module, reason, lasting


class Warming:
    def __init__(self, orders: dict[str, Any], output_fds: list[int]) -> None:
        self._orders, self._capture = orders, process.Capture(output_fds)
        self._origins = Origins()
        self._launch_env, self._launch_cwd, self._words = dict(os.environ), os.getcwd(), sys.argv[1:]
        self._own_files: dict[str, list[int]] = json.loads(orders["own_files"])
        self._earlier = [json.loads(scene) for scene in orders["earlier_scenes"]]
        self._stamps: dict[str, list[int]] = {}
        self._sought: set[str] = set()
        self._written: dict[str, str | None] = {}
        self._at_start = {name.partition(".")[0] for name in sys.modules}
        self._bundles: list[Bundle] = []
        self._owners: dict[str, Bundle] = {}  # by top-level package
        self._steps: list[Step] = []
        self._forbidden = ""  # what the current step has tried to import
        self.module_count = 0

    def run(self) -> None:
        path, argv, finders = sys.path[:], sys.argv, sys.meta_path
        scenes = [json.loads(scene) for scene in self._orders["scenes"]]
        self._path = [folder for scene in scenes for folder in scene["path"]]
        finders.insert(0, self)
        random_state = random.getstate()
        for name, index in self._orders["steps"]:
            self._replay(Step(name, scenes[index]))
        finders.remove(self)
        random.setstate(random_state)
        self._capture.close()
        process.change_environment(changes(dict(os.environ), self._launch_env))
        os.chdir(self._launch_cwd)
        sys.path[:], sys.argv = path, argv
        self._offers = offers(self._path, self._sought)
        skip_back_off()
        watch_libraries()
        for bundle in self._bundles:
            for name in bundle.modules:
                sys.modules.pop(name, None)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Sees every module before it is loaded, and lets none of the user's through."""
        self._sought.add(name.partition(".")[0])
        if name in self._orders["stubs"]:
            self._forbid(f"{name}, which the script has replaced in sys.modules")
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.origin and spec.has_location:
            if self._origins.own(name, spec.origin) and sys._getframe(2).f_code.co_name != "find_spec":
                self._forbid(f"{name}, which is not an installed library")
            self._stamps[spec.origin] = stamp(spec.origin)
            if spec.origin.endswith(".so") and name.partition(".")[0] not in STANDARD:
                self._steps[-1].reads_unseen = True
        return spec

    def _forbid(self, what: str) -> NoReturn:
        self._forbidden = what  # the library may swallow the exception
        raise Doubt("", "")

    def _replay(self, step: Step) -> None:
        self._steps.append(step)
        wanted = {**self._launch_env, **step.scene["env"]}
        env = {name: value for name, value in wanted.items() if value is not None}
        process.change_environment(changes(dict(os.environ), env))
        os.chdir(step.scene["cwd"] if os.path.isdir(step.scene["cwd"]) else self._launch_cwd)
        sys.path[:] = step.scene["path"]
        known, state = set(sys.modules), process.state()
        try:
            with step.holding_back(), watching_arguments(step), watching_variables(step, env, self._orders["varying"]):
                _import(step.name)
        except BaseException as error:
            if not self._forbidden:
                raise Doubt(step.name, f"it raised {error!r}", lasting=False) from None
        step.printed, step.writes = self._capture.take(), changes(env, dict(os.environ))
        self._shelve(step, [name for name in sys.modules if name not in known])
        self._judge(step, state)
        self._written.update(step.writes)

    def _shelve(self, step: Step, names: list[str]) -> None:
        root = re.split("[.:]", step.name)[0]
        bundle = self._owners.get(root) or (self._bundles[-1] if self._bundles and root in self._at_start else None)
        if bundle is None:
            if root in self._at_start:
                raise Doubt(step.name, "part of it is imported when Python starts")
            self._bundles.append(bundle := Bundle())
        bundle.steps.append(step)
        for name in names:
            root = name.partition(".")[0]
            if not (root in STANDARD or root in self._at_start or root.startswith("__")):
                self._owners.setdefault(root, bundle).modules[name] = sys.modules[name]
        self.module_count += len(names)

    def _judge(self, step: Step, state_before: dict[str, object]) -> None:
        arranged, state = step.scene["env"], process.state()
        changing = [name for name in self._orders["changing"] if name in step.reads and name not in arranged]
        altered = [what for what in state if state[what] != state_before.get(what, state[what])]
        is_first = self._bundles[-1].steps == [step]  # only that one is checked when the script gets there
        reasons = {
            f"it imports {self._forbidden}": self._forbidden,
            "it makes a CUDA context": process.has_cuda_context(),
            f"it reads {', '.join(changing)}, which every restart changes": changing,
            "it reads sys.argv, which --resume-arg changes": step.reads_argv and self._orders["changing_argv"],
            f"it changes {' and '.join(altered)}": altered,
            "it changes the state of random": step.random and not is_first,
            "it changes how warnings are shown": step.shows_warnings,
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), step.clash(step.scene)):
            raise Doubt(step.name, reason)
        for name, value in arranged.items():
            if (step.reads_unseen or name in step.reads) and not self._is_steady(name, value):
                raise Doubt(step.name, f"the script computes {name} first, and may get another value", lasting=False)
        cwd = step.scene["cwd"]
        if is_first and cwd not in (self._launch_cwd, *(e["cwd"] for e in self._earlier)):
            raise Doubt(step.name, "the script first changes its folder, and may choose another", lasting=False)

    def _is_steady(self, name: str, value: str | None) -> bool:
        return self._is_spelt_out(name, value) or any(each["env"].get(name) == value for each in self._earlier)

    def _is_spelt_out(self, name: str, value: str | None) -> bool:
        """An import sets it, or it stands in the user's code as a constant."""
        if value is None or self._written.get(name) == value:
            return True
        spelt = re.compile(rf"""{re.escape(name)}["']?\]?\s*[=,:]\s*(["']){re.escape(value)}\1\s*([,)}}#;]|$)""", re.M)
        for path in filter(os.path.isfile, self._own_files):
            with open(path, errors="replace") as source:
                if spelt.search(source.read()):
                    return True
        return False

    def objection(self, env_changes: Mapping[str, str | None], words: list[str]) -> str | None:
        """Why these imports will not do for the rank that we are to become."""
        for step in self._steps:
            for name in env_changes:
                if name in step.reads and name not in step.scene["env"]:
                    return f"importing {step.name} read {name}, which has changed"
            if step.reads_argv and words != self._words:
                return f"importing {step.name} read sys.argv, which has changed"
        if "RANK" in env_changes or "WORLD_SIZE" in env_changes:
            for step in self._steps:
                for name, value in step.scene["env"].items():
                    if (step.reads_unseen or name in step.reads) and not self._is_spelt_out(name, value):
                        return f"the script computes {name} before it imports {step.name}, and the world has changed"
        for path, then in (*self._own_files.items(), *self._stamps.items()):
            if stamp(path) != then:
                return f"{path} has changed"
        if offers(self._path, self._sought) != self._offers:
            return "a package has been installed, removed or shadowed"
        return None

    def shelf(self, start_cold: Callable[[str, str], NoReturn]) -> Shelf:
        importlib.invalidate_caches()
        shelf = Shelf(self._bundles, self._sought, start_cold)
        shelf.done = [(name, self._orders["scenes"][index]) for name, index in self._orders["steps"]]
        return shelf


def _import(what: str) -> None:
    package, _, name = what.partition(":")
    if name:
        getattr(__import__(package, fromlist=[name]), name, None)
    else:
        importlib.import_module(package)

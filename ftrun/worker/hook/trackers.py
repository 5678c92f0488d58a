"""Keeping a job that restarts in one wandb run."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import os
import sys
import zlib
from typing import Any

JOB_VARIABLE = "_FTRUN_JOB"
_CHOSEN_BY = ("id", "resume_from", "fork_from")  # arguments with which a script chooses its run itself
_CHOSEN_BY_VARIABLES = ("WANDB_RUN_ID", "WANDB_SWEEP_ID")


def start() -> None:
    if job := os.environ.pop(JOB_VARIABLE, ""):
        if wandb := sys.modules.get("wandb"):  # a standby has preloaded it
            _wrap_init(wandb, job)
        else:
            sys.meta_path.insert(0, _Finder(job))


class _Finder:
    """Wraps `wandb.init` once wandb has been imported."""

    def __init__(self, job: str) -> None:
        self._job, self._is_looking = job, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "wandb" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.origin and spec.origin.endswith(".py"):  # and not the folder in which wandb keeps its runs
            execute = spec.loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                execute(module)
                _wrap_init(module, self._job)

            spec.loader.exec_module = execute_and_wrap
        return spec


def _wrap_init(wandb: Any, job: str) -> None:
    """A script may make several runs, or one for each rank. Each gets an id that is the same after a restart."""
    if not hasattr(init := getattr(wandb, "init", None), "__code__"):
        return
    calls, pid = itertools.count(), os.getpid()
    takes_id = "id" in init.__code__.co_varnames  # type: ignore[union-attr]

    @functools.wraps(init)  # type: ignore[arg-type]
    def init_with_an_id(*arguments: Any, **options: Any) -> Any:
        original: Any = init
        if os.getpid() != pid or _is_chosen(options):
            return original(*arguments, **options)
        key = f"{job} {os.environ.get('RANK')} {next(calls)}".encode()
        run_id = f"{zlib.crc32(key):08x}{zlib.adler32(key):08x}"
        if takes_id:  # wandb reads its variables only once
            return original(*arguments, **{**options, "id": run_id, "resume": "allow"})
        os.environ["WANDB_RUN_ID"] = run_id
        try:
            return original(*arguments, **options)
        finally:
            del os.environ["WANDB_RUN_ID"]

    wandb.init = init_with_an_id


def _is_chosen(options: dict[str, Any]) -> bool:
    settings = options.get("settings")
    has_id = settings.get("run_id") if isinstance(settings, dict) else getattr(settings, "run_id", None)
    has_id = has_id or any(map(options.get, _CHOSEN_BY)) or any(map(os.environ.get, _CHOSEN_BY_VARIABLES))
    return bool(has_id) or (options.get("resume") or os.environ.get("WANDB_RESUME") or "allow") != "allow"

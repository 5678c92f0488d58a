"""--autosave for Lightning. Its checkpoint lacks the random state and the place in the data, so ours adds them.

It saves just before a batch is fetched. All that belongs to the last step, validation included, is over by then.
"""

from __future__ import annotations

import glob
import importlib
import inspect
import json
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from ftrun.worker.frameworks.check import digests_of
from ftrun.worker.frameworks.identity import describe_data, untested
from ftrun.worker.frameworks.lightning_data import DataPlace
from ftrun.worker.frameworks.resuming import Named, was_looked_up
from ftrun.worker.frameworks.saver import Framework, size_bytes, trained_tensors
from ftrun.worker.frameworks.session import Session, decline

TESTED = (2, 6), (2, 6)
KEY = "ftrun_places"  # in the checkpoint: each rank's place in the data
_SETTINGS = ("max_steps", "max_epochs", "accumulate_grad_batches", "precision", "gradient_clip_val")
_SETTINGS_OF_DATA = ("limit_train_batches", "overfit_batches", "val_check_interval")
_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}
Method = Callable[..., Any]


def train(original: Method, trainer: Any, /, *arguments: Any, **options: Any) -> Any:
    package = importlib.import_module(original.__module__.removesuffix(".trainer.trainer"))
    if reason := untested(package.__name__, *TESTED) or _obstacle(trainer):
        decline(reason)
        return original(trainer, *arguments, **options)
    with ExitStack() as stack:
        adapter = _Adapter(trainer, package, stack)
        result = original(trainer, *arguments, **options)
        adapter.has_finished = True
        return result


def _obstacle(trainer: Any) -> str:
    if any(kind.__name__ in _TUNERS for callback in trainer.callbacks for kind in type(callback).__mro__):
        return "a fit() that tunes is not resumed"
    if type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher":
        return "the script starts processes of its own to train"
    plugin = type(trainer.strategy.checkpoint_io).__name__ if trainer.strategy._checkpoint_io else "TorchCheckpointIO"
    return "" if plugin == "TorchCheckpointIO" else f"the script saves through {plugin}"


class _Adapter:
    _session: Session

    def __init__(self, trainer: Any, package: Any, stack: ExitStack) -> None:
        self._trainer, self._package, self._stack = trainer, package, stack
        self._places: list[dict[str, Any]] | None = None  # from the checkpoint
        self._has_begun = self.has_finished = False
        self._wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._restore)

    def _wrap(self, holder: Any, name: str, around: Method) -> None:
        self._stack.enter_context(patch.object(holder, name, partial(around, getattr(holder, name))))

    def _restore(self, original: Method, asked: Any = None, *rest: Any) -> None:
        """The first moment at which the ranks have met."""
        trainer, module = self._trainer, self._trainer.lightning_module
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            decline("training_step() fetches its own batches")
        elif session := Session.open(self._folder(), trainer.world_size):
            self._session, self._data = session, DataPlace(trainer, self._package, self._stack)
            settings = {name: getattr(trainer, name) for name in (*_SETTINGS, *_SETTINGS_OF_DATA)}
            settings |= {"module": module.hparams, "data": getattr(trainer.datamodule, "hparams", None)}
            settings["samples"] = describe_data(getattr(trainer.fit_loop._data_source.instance, "dataset", None))
            path = session.resume(settings | {"strategy": type(trainer.strategy).__name__}, module, _named(asked))
            self._stack.callback(lambda: session.close(trainer.global_step, self.has_finished))
            if path:
                self._wrap(trainer._checkpoint_connector, "restore_callbacks", self._restore_callbacks)
                original(path, False)  # ours may hold any hyperparameters, and not weights only
            else:
                original(asked, *rest)
            self._places = (trainer._checkpoint_connector._loaded_checkpoint or {}).get(KEY)
            if self._places:
                self._stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
            self._wrap(trainer.fit_loop.epoch_loop, "on_run_start", self._on_epoch_start)
            self._wrap(trainer.fit_loop.epoch_loop, "advance", self._before_batch)
            return
        original(asked, *rest)

    def _restore_callbacks(self, original: Method) -> None:
        """A logger gives each start a new folder, and in another folder ModelCheckpoint forgets its best model."""
        states = self._trainer._checkpoint_connector._loaded_checkpoint.get("callbacks", {})
        for callback in self._trainer.checkpoint_callbacks:
            if folder := states.get(callback.state_key, {}).get("dirpath"):
                callback.dirpath = folder
        original()

    def _folder(self) -> str:
        """Not a logger's folder, which is a new one at each start."""
        trainer = self._trainer
        folder = str(getattr(trainer.checkpoint_callback, "dirpath", None) or "")
        versions = [f"{prefix}{logger.version}" for logger in trainer.loggers[:1] for prefix in ("", "version_")]
        is_loggers = Path(folder).parent.name in versions
        return folder if folder and not is_loggers else os.path.join(trainer.default_root_dir, "checkpoints")

    def _on_epoch_start(self, original: Method, fetcher: Any) -> None:
        original(fetcher)
        if self._has_begun:
            return
        trainer, module, session = self._trainer, self._trainer.lightning_module, self._session
        self._has_begun, self._step, self._scripts_saves = True, trainer.global_step, self._last_saves()
        framework = Framework(
            save=self._save,
            trained=lambda: trained_tensors(module, trainer.optimizers),
            frozen_bytes=size_bytes(weight for weight in module.parameters() if not weight.requires_grad),
            is_sharded=trainer.strategy.restore_checkpoint_after_setup,
            digests=lambda: digests_of(module, trainer.optimizers),
            extra=self._metrics,
        )
        session.begin(self._step, framework)
        if session.resumed_extra:  # a scheduler or a callback may ask for them before they are logged again
            metrics = json.loads(session.resumed_extra)
            trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        if self._places:
            self._data.go_back_to(self._places, session)
        session.check()

    def _metrics(self) -> bytes:
        return json.dumps(
            {
                name: value.tolist()
                for name, value in self._trainer._logger_connector._callback_metrics.items()
                if torch.is_tensor(value)
            }
        ).encode()

    def _before_batch(self, original: Method, fetcher: Any) -> None:
        self._data.before_fetch()
        if self._trainer.global_step != self._step and not self._trainer.should_stop:
            # Resuming from before one of the script's saves would forget that one, and what it has rotated away.
            has_saved = self._last_saves() != self._scripts_saves
            self._step, self._scripts_saves = self._trainer.global_step, self._last_saves()
            self._session.after_step(self._step, is_due=has_saved)
        original(fetcher)

    def _last_saves(self) -> list[int]:
        return [getattr(callback, "_last_global_step_saved", 0) for callback in self._trainer.checkpoint_callbacks]

    def _save(self, folder: Path) -> str:
        trainer, name = self._trainer, f"autosave-step={self._trainer.global_step}.ckpt"
        places = self._session.peers.everyones(self._data.place())
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        trainer.strategy.save_checkpoint({**checkpoint, KEY: places}, str(folder / name))
        return name


def _named(asked: Any) -> Named | None:
    if not asked:
        return None
    path = os.fspath(asked)

    def step() -> int | None:
        with suppress(Exception):  # Lightning says what is wrong with it, if it comes to be loaded
            return int(torch.load(path, "meta", weights_only=True, mmap=True)["global_step"])
        return None

    def newest() -> str | None:
        return max(glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*.ckpt")), key=_changed_at, default=None)

    return Named(path, os.path.basename(path).startswith(("last", "hpc_ckpt")) or was_looked_up(path, newest), step)


def _changed_at(path: str) -> tuple[bool, float]:
    """A script may pass over ours, and over `last.ckpt`."""
    return not os.path.basename(path).startswith(("autosave-", "last")), os.lstat(path).st_mtime

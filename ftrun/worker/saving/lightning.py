"""--autosave for Lightning.

It saves just before a batch is fetched. All that belongs to the last step, validation included, is over by then.
"""

from __future__ import annotations

import copy
import glob
import importlib
import inspect
import os
import warnings
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ftrun.worker.saving import format_1, loaders
from ftrun.worker.saving.attributes import Attributes
from ftrun.worker.saving.check import Subject, settings_digest
from ftrun.worker.saving.digests import digest
from ftrun.worker.saving.identity import describe_data
from ftrun.worker.saving.lightning_data import LoaderBuilds
from ftrun.worker.saving.patching import Method, wrapped
from ftrun.worker.saving.resuming import Named, was_looked_up
from ftrun.worker.saving.session import Session, decline

_SETTINGS = ("max_steps", "max_epochs", "accumulate_grad_batches", "precision", "gradient_clip_val")
_SETTINGS_OF_DATA = ("limit_train_batches", "overfit_batches", "val_check_interval")
_WORLD_SIZE = "ftrun_world_size"  # in the checkpoint
_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}
_RUNNING_TOTALS = ("value", "cumulated_batch_size")  # of a metric that is reduced over an epoch


class _Extra(NamedTuple):
    """This adapter's own state. Autosaves store it as a tuple, so add fields at the end only."""

    logged: dict[str, Any]
    totals: dict[str, Any]
    builds: dict[str, Any] | None = None


def train(original: Method, trainer: Any, /, *arguments: Any, **options: Any) -> Any:
    package = importlib.import_module(original.__module__.removesuffix(".trainer.trainer"))
    if reason := _obstacle(trainer):
        decline(reason)
        return original(trainer, *arguments, **options)
    with ExitStack() as stack:
        adapter = _LightningAdapter(trainer, package, stack)
        try:
            result = original(trainer, *arguments, **options)
        except Exception as error:
            adapter.suspect(error)
            raise
        adapter.has_finished = True
        return result


def _obstacle(trainer: Any) -> str:
    if any(kind.__name__ in _TUNERS for callback in trainer.callbacks for kind in type(callback).__mro__):
        return "a fit() that tunes is not resumed"
    if type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher":
        return "the script starts processes of its own to train"
    plugin = type(trainer.strategy.checkpoint_io).__name__ if trainer.strategy._checkpoint_io else "TorchCheckpointIO"
    return "" if plugin == "TorchCheckpointIO" else f"the script saves through {plugin}"


class _LightningAdapter:
    """Serves one call of `fit()`: it wraps the parts of Lightning's loop at which the session must save or restore."""

    _session: Session

    def __init__(self, trainer: Any, package: Any, stack: ExitStack) -> None:
        self._trainer, self._stack = trainer, stack
        self._call = importlib.import_module(f"{package.__name__}.trainer.call")
        self._path: str | None = None  # the save that it resumes from, if ftrun chose that
        self._saved_world_size = 0
        self._has_begun = self.has_finished = False
        self._wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._restore)
        for callback in trainer.callbacks:
            if hasattr(callback, "config_filename") and hasattr(callback, "overwrite"):
                self._wrap(callback, "setup", partial(_allow_the_same_config, callback))

    def suspect(self, error: Exception) -> None:
        if self._has_begun:
            self._session.suspect(error)

    def _wrap(self, holder: Any, name: str, around: Method) -> None:
        self._stack.enter_context(wrapped(holder, name, around))

    def _restore(self, original: Method, asked: Any = None, *rest: Any, **options: Any) -> None:
        """The first moment at which the ranks have met."""
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
            decline("training_step() fetches its own batches")
        elif session := Session.open(self._folder(), trainer.world_size):
            self._session, self._path = (
                session,
                session.resume(self._settings(), [trainer.lightning_module], _named(asked)),
            )
            asked = session.instead_of(asked)
            modules = trainer.lightning_module.modules()
            session.datasets.left_out = [trainer, *modules, trainer.datamodule, *trainer.callbacks]
            self._stack.callback(lambda: session.close(trainer.global_step, self.has_finished))
            self._wrap(connector, "restore_training_state", self._restore_training_state)
            self._builds = LoaderBuilds(trainer, session, self._wrap)
            if session.saved and (builds := _Extra(*session.saved.extra).builds):
                self._builds.expect(builds)
            self._wrap(trainer.fit_loop.epoch_loop, "on_run_start", self._on_epoch_start)
            self._wrap(trainer.fit_loop.epoch_loop, "advance", self._before_batch)
        if not self._path:
            original(asked, *rest, **options)
            return
        self._wrap(connector, "restore_callbacks", self._restore_callbacks)
        # Ours may hold any hyperparameters, and not weights only.
        original(
            self._path, **{"weights_only": False} if "weights_only" in inspect.signature(original).parameters else {}
        )
        checkpoint = connector._loaded_checkpoint or {}
        self._old_places = checkpoint.get(format_1.KEY)
        self._saved_world_size = checkpoint.get(_WORLD_SIZE, len(self._old_places or ()))
        self._stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")

    def _settings(self) -> dict[str, Any]:
        trainer = self._trainer
        settings = {name: getattr(trainer, name) for name in (*_SETTINGS, *_SETTINGS_OF_DATA)}
        settings |= {"module": trainer.lightning_module.hparams, "data": getattr(trainer.datamodule, "hparams", None)}
        settings["samples"] = describe_data(getattr(trainer.fit_loop._data_source.instance, "dataset", None))
        return settings | {"strategy": type(trainer.strategy).__name__}

    def _restore_training_state(self, original: Method) -> None:
        if not self._trainer.strategy.restore_checkpoint_after_setup:  # such a strategy has loaded its optimizer by now
            self._session.note_optimizers(settings_digest(self._trainer.optimizers))
        original()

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
        callbacks = {f"{type(it).__name__} {number}": it for number, it in enumerate(trainer.callbacks)}
        objects = Attributes(callbacks | {"data": trainer.datamodule}, {"model": module}, lambda: trainer.global_step)
        subject = Subject(
            save=self._save,
            models=objects.models,
            optimizers=trainer.optimizers,
            schedules=lambda: [config.scheduler for config in trainer.lr_scheduler_configs],
            objects=objects,
            wrappers=[trainer.strategy.model],
            is_sharded=trainer.strategy.restore_checkpoint_after_setup,
        )
        if self._path and self._old_places and len(self._old_places) == session.peers.size:
            sources = trainer.fit_loop._combined_loader.flattened
            session.saved = format_1.from_lightning(self._old_places[session.peers.rank], sources)
        session.begin(self._step, subject, self._extra, self._can_save)
        if session.saved and session.saved.objects:
            self._restore_metrics(_Extra(*session.saved.extra))
            with session.rejecting():
                subject.objects.restore(session.saved.objects)
        if self._saved_world_size:
            self._go_back(fetcher)
        session.restore(has_missed_its_place=not self._builds.finish_resume())

    def _extra(self) -> tuple[Any, ...]:
        return tuple(_Extra(*self._metrics(), self._builds.as_stored()))

    def _can_save(self) -> bool:
        is_within_an_epoch = self._trainer.fit_loop.epoch_loop.batch_progress.current.completed > 0
        self._builds.forget_spent_loaders()
        # A resume asks the script for the loaders again, and only a batch can show whether they are the same.
        is_in_doubt = self._builds.has_other_training_loaders and not is_within_an_epoch
        return self._session.datasets.can_save(is_within_an_epoch) and not is_in_doubt

    def _go_back(self, fetcher: Any) -> None:
        """Then the epoch goes on as if it had just begun here, and Lightning has nothing to make up for."""
        loop, session = self._trainer.fit_loop, self._session
        sources, progress = loop._combined_loader.flattened, loop.epoch_loop.batch_progress.current
        self._start_the_epoch_again()
        if not all(hasattr(loader, "load_state_dict") for loader in sources):
            count = min(progress.completed * self._saved_world_size // session.peers.size, loop.max_batches - 1)
            progress.ready = progress.started = progress.processed = progress.completed = count
            if not session.saved:  # from a world of another size
                plain = (it for it in sources if isinstance(it, DataLoader))
                loaders.expect([{"loader": loaders.describe(it), "count": count} for it in plain])
            fetcher.teardown()
            with session.skipping():
                iter(fetcher)
                for _ in range(count):
                    next(fetcher, None)
        loop.restarting = False
        for each in (loop, loop.epoch_loop):
            getattr(each, "reset_restart_stage", lambda: None)()

    def _start_the_epoch_again(self) -> None:
        """Scripts set things up for an epoch in its first hook. What that changes of the saved state is taken back."""
        trainer = self._trainer
        if not getattr(trainer.fit_loop, "restarted_mid_epoch", False):  # before 2.5, Lightning has called it itself
            return
        states = [copy.deepcopy(callback.state_dict()) for callback in trainer.callbacks]
        self._call._call_callback_hooks(trainer, "on_train_epoch_start")
        self._call._call_lightning_module_hook(trainer, "on_train_epoch_start")
        for callback, state in zip(trainer.callbacks, states, strict=True):
            if digest(callback.state_dict()) != digest(state):
                callback.load_state_dict(state)

    def _metrics(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The last that were logged, and the totals of those that are reduced over this epoch."""
        trainer = self._trainer
        logged = {name: it for name, it in trainer._logger_connector._callback_metrics.items() if torch.is_tensor(it)}
        running = {key: it for key, it in trainer.fit_loop._results.items() if it.is_tensor and it.meta.on_epoch}
        totals = {
            key: {name: getattr(it, name).item() for name in _RUNNING_TOTALS if hasattr(it, name)}
            for key, it in running.items()
            if not it.has_reset
        }
        return {name: it.tolist() for name, it in logged.items()}, totals

    def _restore_metrics(self, saved: _Extra) -> None:
        """A scheduler or a callback may go by them."""
        trainer, results = self._trainer, self._trainer.fit_loop._results
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in saved.logged.items()})

        def update(original: Method, key: str, *arguments: Any) -> None:
            for name, total in saved.totals.pop(key, {}).items():  # the metric exists only once it is logged again
                setattr(results[key], name, getattr(results[key], name).new_tensor(total))
            original(key, *arguments)

        self._wrap(results, "update_metrics", update)

    def _before_batch(self, original: Method, fetcher: Any) -> None:
        if self._trainer.global_step != self._step and not self._trainer.should_stop:
            # Resuming from before one of the script's saves would forget that one, and what it has rotated away.
            is_due = self._last_saves() != self._scripts_saves or self._session.was_refused
            self._step, self._scripts_saves = self._trainer.global_step, self._last_saves()
            self._session.after_step(self._step, is_due)
        original(fetcher)

    def _last_saves(self) -> list[int]:
        return [getattr(callback, "_last_global_step_saved", 0) for callback in self._trainer.checkpoint_callbacks]

    def _save(self, folder: Path) -> str:
        trainer, name = self._trainer, f"autosave-step={self._trainer.global_step}.ckpt"
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        # Lightning's own writer would serialise it into a buffer first.
        with wrapped(
            trainer.strategy.checkpoint_io, "save_checkpoint", lambda _, state, path, **__: torch.save(state, path)
        ):
            trainer.strategy.save_checkpoint({**checkpoint, _WORLD_SIZE: trainer.world_size}, str(folder / name))
        return name


def _allow_the_same_config(callback: Any, original: Method, trainer: Any, *arguments: Any, **options: Any) -> None:
    """LightningCLI refuses to start where it has saved its config before."""
    with suppress(OSError, TypeError):
        text = Path(trainer.log_dir, callback.config_filename).read_text()
        is_restart = os.environ.get("FTRUN_GENERATION") != "0"
        callback.overwrite |= is_restart or text == callback.parser.dump(callback.config, skip_none=False)
    original(trainer, *arguments, **options)


def _named(asked: Any) -> Named | None:
    if not asked:
        return None
    path = os.fspath(asked)

    def step() -> int | None:
        with suppress(Exception):  # Lightning says what is wrong with it, if it comes to be loaded
            return int(torch.load(path, "meta", weights_only=True, mmap=True)["global_step"])
        return None

    def newest(but: Collection[str] = ()) -> str | None:
        paths = glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*.ckpt"))
        return max((it for it in paths if os.path.basename(it) not in but), key=_changed_at, default=None)

    means_newest = os.path.basename(path).startswith(("last", "hpc_ckpt")) or was_looked_up(path, newest)
    return Named(path, means_newest, step, newest)


def _changed_at(path: str) -> tuple[bool, float]:
    """A script may pass over ours, and over `last.ckpt`."""
    return not os.path.basename(path).startswith(("autosave-", "last")), os.lstat(path).st_mtime

"""When Lightning has asked the script for its DataLoaders, so that a resume asks in the same way.

Lightning may ask for the validation loaders only at the first validation, and it asks for all loaders again under
`reload_dataloaders_every_n_epochs`. Its checkpoint holds nothing of that.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

from torch.utils.data import DataLoader, Dataset

from ftrun.worker.saving import loaders, randomness
from ftrun.worker.saving.dataset_facts import digest_of_contents
from ftrun.worker.saving.patching import Method
from ftrun.worker.saving.session import Session

# The training loaders, and the validation loaders by the moment at which Lightning has asked for them.
_TRAINING, _IN_SANITY_CHECK, _AT_START, _LATE = "training", "sanity check", "start", "late"


class _Build(NamedTuple):
    """One call in which Lightning has asked for loaders. Autosaves store it as a tuple."""

    epoch: int
    descriptions: list[str]
    reload_epoch: float = 0  # from which Lightning counts the epochs to the next reload of the validation loaders
    random: randomness.RandomState = ()  # before the call
    contents: tuple[int, ...] = ()  # digests of the training's datasets, which the script may have made with its model


class LoaderBuilds:
    """Notes the last build of each kind in one `fit()`. After a resume, it repeats each at its moment."""

    def __init__(self, trainer: Any, session: Session, wrap: Callable[[Any, str, Method], None]) -> None:
        self._trainer, self._session = trainer, session
        self._fit_loop, self._val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        self._builds: dict[str, _Build] = {}
        self._saved: dict[str, _Build] | None = None  # until the resume has repeated them all
        # Weakly, since the script may replace them.
        held = [*_datasets_of(self._fit_loop), *_datasets_of(self._val_loop)]
        self._set_ups_datasets = [weakref.ref(it) for it in held if type(it).__weakrefoffset__]
        self._has_started = False
        self.has_other_training_loaders = False  # of another kind or length than those that the run began with
        wrap(self._fit_loop, "setup_data", self._set_up_training)
        wrap(self._val_loop, "setup_data", self._set_up_validation)
        wrap(self._fit_loop, "run", self._run)
        wrap(self._fit_loop, "on_run_start", self._on_train_start)

    def as_stored(self) -> dict[str, Any]:
        builds = {kind: tuple(build) for kind, build in self._builds.items()}
        return {"builds": builds, "has_other_training_loaders": self.has_other_training_loaders}

    def expect(self, stored: dict[str, Any]) -> None:
        """Takes what `as_stored` gave at the snapshot. Call it before Lightning sets its loops up."""
        self._saved = {kind: _Build(*build) for kind, build in stored["builds"].items()}
        self.has_other_training_loaders = stored["has_other_training_loaders"]

    def finish_resume(self) -> bool:
        """Call it once the script's objects are back. Returns whether the loaders are like those at the snapshot."""
        self._repeat_validation(_LATE)
        saved, self._saved = self._saved or {}, None
        if self.forget_spent_loaders():
            saved.pop(_LATE, None)
        return all(kind in self._builds and self._builds[kind] == build for kind, build in saved.items())

    def forget_spent_loaders(self) -> bool:
        """Whether Lightning will replace the validation loaders before it next uses any. They then do not matter."""
        if are_spent := bool(self._val_loop._should_reload_val_dl):
            self._session.datasets.drop_validation_loaders(but_of=_datasets_of(self._val_loop))
        return are_spent

    def _run(self, original: Method) -> None:
        """The sanity check has just ended, unless this is a resume, which skips it."""
        states = randomness.get_states()
        self._repeat_validation(_IN_SANITY_CHECK)
        randomness.set_states(states)  # as Lightning does after that check
        original()

    def _on_train_start(self, original: Method) -> None:
        self._repeat_validation(_AT_START)
        original()
        self._has_started = True
        for dataset in _datasets_of(self._val_loop) if self._val_loop._data_source.is_defined() else ():
            if not any(loader.dataset is dataset for loader in _loaders_of(self._fit_loop)):
                self._session.datasets.watch_for_evaluation(dataset)
        self._watch_validation_loaders(are_late=False)

    def _set_up_training(self, original: Method) -> None:
        """Lightning calls this at each epoch. It makes new loaders only if there are none, or if a reload is due."""
        before, saved = self._fit_loop._combined_loader, (self._saved or {}).get(_TRAINING)
        # `estimated_stepping_batches` may ask before the checkpoint has been loaded, and so in epoch 0.
        if saved and not self._has_started and saved.epoch <= self._trainer.current_epoch:
            self._call_in_epoch(saved.epoch, original)
            self._builds[_TRAINING] = self._training_build(saved.epoch)
            return
        original()
        if self._fit_loop._combined_loader is not before:
            new, last = self._training_build(self._trainer.current_epoch), self._builds.get(_TRAINING)
            self.has_other_training_loaders |= bool(last and last.descriptions != new.descriptions)
            self._builds[_TRAINING] = new

    def _training_build(self, epoch: int) -> _Build:
        left_out = [*self._session.datasets.left_out, *(dataset() for dataset in self._set_ups_datasets)]
        contents = tuple(digest_of_contents(loader.dataset, left_out) for loader in _loaders_of(self._fit_loop))
        return _Build(epoch, _describe(self._fit_loop), contents=contents)

    def _set_up_validation(self, original: Method, is_repeated: bool = False) -> None:
        """Lightning calls this at each validation, and as the training starts."""
        if self._saved is not None and not is_repeated:  # the undisturbed run may not have asked yet
            return
        loop, before, states = self._val_loop, self._val_loop._combined_loader, randomness.get_states()
        original()
        if loop._combined_loader is not before and not is_repeated:
            kind = _LATE if self._has_started else _IN_SANITY_CHECK if self._trainer.sanity_checking else _AT_START
            reload_epoch, random = loop._last_val_dl_reload_epoch, states if kind == _LATE else ()
            self._builds[kind] = _Build(self._trainer.current_epoch, _describe(loop), reload_epoch, random)
            if kind == _LATE:
                self._watch_validation_loaders(are_late=True)

    def _repeat_validation(self, kind: str) -> None:
        if not (saved := (self._saved or {}).get(kind)):
            return
        self._val_loop._combined_loader, self._trainer.validating = None, True
        randomness.set_states(saved.random)
        self._call_in_epoch(saved.epoch, lambda: self._val_loop.setup_data(is_repeated=True))
        self._val_loop._last_val_dl_reload_epoch, self._trainer.training = saved.reload_epoch, True
        self._builds[kind] = saved._replace(descriptions=_describe(self._val_loop))
        if kind == _LATE:
            self._watch_validation_loaders(are_late=True)

    def _call_in_epoch(self, epoch: int, set_up: Callable[[], object]) -> None:
        """The script reads it as `current_epoch`. It may fail for lack of something that it made while training."""
        with self._session.rejecting(), patch.object(self._fit_loop.epoch_progress.current, "completed", epoch):
            set_up()

    def _watch_validation_loaders(self, are_late: bool) -> None:
        watched_anyway = [dataset() for dataset in self._set_ups_datasets]
        self._session.datasets.watch_validation_loaders(_loaders_of(self._val_loop), watched_anyway, are_late)


def _datasets_of(loop: Any) -> list[Any]:
    """Those that the script has given to `fit()` for that loop, or else all that its module holds."""
    source = loop._data_source
    held = vars(source.instance).values() if source.is_module() else [source.instance]
    return [dataset for it in held for dataset in _datasets_in(it)]


def _loaders_of(loop: Any) -> list[Any]:
    sources = [] if loop._combined_loader is None else loop._combined_loader.flattened
    return [it for it in sources if isinstance(it, DataLoader)]


def _describe(loop: Any) -> list[str]:
    return list(map(loaders.describe, _loaders_of(loop)))


def _datasets_in(value: Any) -> list[Any]:
    several = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return [it.dataset if isinstance(it, DataLoader) else it for it in several if isinstance(it, DataLoader | Dataset)]

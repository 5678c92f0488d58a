"""When Lightning has asked the script for its DataLoaders, so that a resume asks in the same way.

Lightning may ask for the validation loaders only at the first validation, and it asks for all loaders again under
`reload_dataloaders_every_n_epochs`. Its checkpoint holds nothing of that.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

from torch.utils.data import DataLoader, Dataset

from ftrun.worker.saving import loaders, randomness
from ftrun.worker.saving.dataset_watch import DatasetWatch
from ftrun.worker.saving.patching import Method

_TRAIN, _VALIDATION = "train", "val"  # as in the names of Lightning's own attributes
_SANITY_CHECK, _START, _LATER = "sanity check", "start", "later"  # the moments at which it asks


class _Build(NamedTuple):
    """The last time that Lightning asked for one loop's loaders. Autosaves store it as a tuple."""

    epoch: int
    reload_epoch: float  # from which Lightning counts the epochs to the next reload
    moment: str
    descriptions: list[str]


class LoaderBuilds:
    """Notes each call that makes new loaders in one `fit()`. After a resume, it repeats the last ones."""

    def __init__(self, trainer: Any, datasets: DatasetWatch, wrap: Callable[[Any, str, Method], None]) -> None:
        self._trainer, self._datasets = trainer, datasets
        self._loops = {_TRAIN: trainer.fit_loop, _VALIDATION: trainer.fit_loop.epoch_loop.val_loop}
        self._builds: dict[str, _Build] = {}
        self._saved: dict[str, _Build] | None = None
        self._has_started = False
        for name, loop in self._loops.items():
            wrap(loop, "setup_data", partial(self._set_up, name))
        wrap(trainer.fit_loop, "run", self._after_sanity_check)
        wrap(trainer.fit_loop, "on_run_start", self._on_train_start)

    def as_stored(self) -> dict[str, tuple[Any, ...]]:
        return {name: tuple(build) for name, build in self._builds.items()}

    def expect(self, stored: dict[str, tuple[Any, ...]]) -> None:
        """Takes what `as_stored` gave at the snapshot. Call it before Lightning sets its loops up."""
        self._saved = {name: _Build(*build) for name, build in stored.items()}

    @property
    def are_as_saved(self) -> bool:
        return self._saved is None or self._saved == self._builds

    @property
    def has_reloaded(self) -> bool:
        """Whether the training's loaders are no longer those of the set-up."""
        return _TRAIN in self._builds and self._builds[_TRAIN].moment == _LATER

    def _after_sanity_check(self, original: Method) -> None:
        """A resume skips that check. What it draws, or a later reload, has no effect on the set-up's random numbers."""
        if self._saved and _VALIDATION in self._saved and self._saved[_VALIDATION].moment != _START:
            states = randomness.get_states()
            self._ask_for_validation_loaders()
            randomness.set_states(states)
        original()

    def _ask_for_validation_loaders(self) -> None:
        self._trainer.validating = True
        self._loops[_VALIDATION].setup_data()
        self._trainer.training = True

    def _on_train_start(self, original: Method) -> None:
        if self._saved and _VALIDATION in self._saved and _VALIDATION not in self._builds:
            self._ask_for_validation_loaders()
        original()
        self._has_started = True
        self._datasets.watch_for_evaluation(self._validation_datasets())

    def _set_up(self, name: str, original: Method) -> None:
        """Lightning calls this often. It makes new loaders only if there are none, or if a reload is due."""
        loop, before = self._loops[name], self._loops[name]._combined_loader
        if self._saved is not None and not self._has_started:
            if name in self._saved:
                self._repeat(name, self._saved[name], original)
                return
            if name == _VALIDATION:  # the undisturbed run had not asked for these yet
                return
        original()
        if loop._combined_loader is not before:
            reload_epoch = getattr(loop, f"_last_{name}_dl_reload_epoch")
            moment = _LATER if self._has_started else _SANITY_CHECK if self._trainer.sanity_checking else _START
            self._builds[name] = _Build(self._trainer.current_epoch, reload_epoch, moment, _describe(loop))
            if name == _VALIDATION and self._has_started:
                self._datasets.watch_for_evaluation(self._validation_datasets(), are_made_late=True)

    def _repeat(self, name: str, saved: _Build, set_up: Method) -> None:
        loop, progress = self._loops[name], self._trainer.fit_loop.epoch_progress.current
        if progress.completed < saved.epoch:  # `estimated_stepping_batches` asks before the checkpoint has been loaded
            set_up()
            return
        with patch.object(progress, "completed", saved.epoch):  # which the script reads as `current_epoch`
            set_up()
        setattr(loop, f"_last_{name}_dl_reload_epoch", saved.reload_epoch)
        self._builds[name] = saved._replace(descriptions=_describe(loop))

    def _validation_datasets(self) -> list[Any]:
        """Lightning may not have asked for their loaders yet, so this also looks at what the script's modules hold."""
        source = self._loops[_VALIDATION]._data_source
        if not source.is_defined():
            return []
        held = list(vars(source.instance).values()) if source.is_module() else [source.instance]
        trained_on = {id(getattr(it, "dataset", None)) for it in self._loops[_TRAIN]._combined_loader.flattened}
        found = (dataset for it in (*held, self._trainer.val_dataloaders) for dataset in _datasets_in(it))
        return [dataset for dataset in found if id(dataset) not in trained_on]


def _describe(loop: Any) -> list[str]:
    sources = loop._combined_loader.flattened if loop._combined_loader is not None else []
    return [loaders.describe(it) for it in sources if isinstance(it, DataLoader)]


def _datasets_in(value: Any) -> list[Any]:
    several = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return [it.dataset if isinstance(it, DataLoader) else it for it in several if isinstance(it, DataLoader | Dataset)]

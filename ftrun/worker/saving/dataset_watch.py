"""What a script changes in its datasets while a framework trains, as when a callback makes the samples harder.

No snapshot holds that state. It comes back only if the script's hooks set it again, so each snapshot notes what has
changed, and a resume checks that the same is true of its datasets.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch.utils.data import DataLoader

from ftrun.worker.saving.dataset_facts import FactFinder, Facts, sampler_settings
from ftrun.worker.saving.digests import digest
from ftrun.worker.saving.randomness import generators_in, get_states, set_states


class _WatchedLoader:
    """One loader's dataset, collate function and samplers."""

    def __init__(self, loader: Any, left_out: list[Any]) -> None:
        self.loader, self._left_out = weakref.ref(loader), left_out
        self._of_workers, self._of_samplers = FactFinder(left_out), FactFinder(left_out)
        self._in_workers = Facts()  # at the last look, the facts about what each worker has a copy of
        self.first = self.look(loader)
        self._as_the_pass_began = self._in_workers

    def look(self, loader: Any) -> Facts:
        self._in_workers, settings = self._of_workers.find([loader.dataset, loader.collate_fn]), []
        with suppress(Exception):  # an object may answer a look at it in any way
            settings = sampler_settings(loader, self._left_out)
        facts = self._in_workers.copy()
        facts.update(self._of_workers.shared + self._of_samplers.find(settings))
        return facts

    def begin_pass(self, loader: Any) -> None:
        self.loader, self._as_the_pass_began = (
            weakref.ref(loader),
            self._of_workers.find([loader.dataset, loader.collate_fn]),
        )

    @property
    def is_ahead_of_its_workers(self) -> bool:
        """They keep the dataset that they began with, whereas a resume would start them with that of the last look."""
        return bool(getattr(self.loader(), "num_workers", 0)) and self._in_workers != self._as_the_pass_began


class _LateLoader(_WatchedLoader):
    """A loader that was made while training. A resume may make another, so all its facts count as a change."""

    def __init__(self, loader: Any, left_out: list[Any]) -> None:
        super().__init__(loader, left_out)
        self.first = Facts()

    def look(self, loader: Any) -> Facts:
        return Facts([digest(sorted(super().look(loader).items()))])


class DatasetWatch:
    """Watches the datasets that one training reads."""

    def __init__(self, give_up: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._give_up, self._warn, self._has_warned = give_up, warn, False
        self._by_loader: dict[str, _WatchedLoader] = {}
        self._holders: list[Any] = []  # loaders of our own, each of which only holds a dataset for evaluation
        self._for_evaluation: list[_WatchedLoader] = []  # of those
        self._for_validation: list[_WatchedLoader] = []  # of the script's
        self._is_evaluating = False
        self._inherited: set[int] = set()  # the facts that had changed before this process resumed
        self.left_out: list[Any] = []  # the framework's objects, whose state is saved in other ways
        self.changes: dict[int, int] = {}  # the facts that `can_save` last found changed, and how often each was true

    def watch(self, name: str, loader: Any) -> None:
        """Call it before any of the script's hooks has run, if that is before the loader's first pass."""
        # A name holds the loader's length, which a hook may have changed since its last pass.
        old_name = next((key for key, it in self._by_loader.items() if it.loader() is loader), name)
        if known := self._by_loader.pop(old_name, None):
            known.begin_pass(loader)
        self._by_loader[name] = known or _WatchedLoader(loader, self.left_out)

    def watch_for_evaluation(self, dataset: Any) -> None:
        """A resumed process must watch the same datasets, though it may not have evaluated yet."""
        if not any(loader.dataset is dataset for loader in self._holders):
            self._holders.append(DataLoader(dataset))
            self._for_evaluation.append(_WatchedLoader(self._holders[-1], self.left_out))

    def watch_validation_loaders(self, loaders: list[Any], watched_anyway: list[Any], are_late: bool) -> None:
        """Watches these in place of any earlier ones. They `are_late` if they were made while training."""
        kind = _LateLoader if are_late else _WatchedLoader
        self._for_validation = [kind(loader, [*self.left_out, *watched_anyway]) for loader in loaders]

    def drop_validation_loaders(self, but_of: list[Any]) -> None:
        """Stops watching them, except for those that read one of these datasets."""
        kept = set(map(id, but_of))
        self._for_validation = [it for it, loader in _alive(self._for_validation) if id(loader.dataset) in kept]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Passes that begin meanwhile are no training, though gradients may be on."""
        self._is_evaluating, before = True, self._is_evaluating
        try:
            yield
        finally:
            self._is_evaluating = before

    def begin_pass(self, name: str, loader: Any, has_counted: bool) -> None:
        if has_counted:  # a resume reads only one pass again
            self._give_up("the dataset changes as it is read, and ftrun cannot restore that from epoch to epoch")
        if not self._is_evaluating:
            self.watch(name, loader)

    def can_save(self, is_within_an_epoch: bool) -> bool:
        """Finds the `changes`, and says whether a resume from here could tell if it has them."""
        read = self._read()
        self.changes = _counted(_changed(read) | self._inherited, read)
        training = [(watched, now) for watched, now in read if watched in self._by_loader.values()]
        if not is_within_an_epoch:  # it would check before the epoch's pass has begun
            return not (_changed(training) or any(_counted(self._inherited, training).values()))
        is_ahead = any(watched.is_ahead_of_its_workers for watched, _ in training)
        if is_ahead and not self._has_warned:
            self._has_warned = True
            self._warn(
                "WARNING: the script has changed a dataset after its DataLoader's workers had started, which so do "
                "not see the change; --autosave takes no snapshot in the rest of such an epoch"
            )
        return not is_ahead

    def has_all(self, changes: Mapping[int, int]) -> bool:
        """Whether the changes that a snapshot has noted have come back. It may load a sample to bring them back.

        Later snapshots note those facts too, though they were true from the start of this process.
        """
        self._inherited = set(changes)
        if not changes or _counted(changes, self._read()) == changes:
            return True
        # Reading a sample may have made a dataset set itself up in this process: in an evaluation, or in a hook that
        # logs one though workers do the training's reading.
        for _, loader in _alive([*self._for_evaluation, *self._for_validation]):
            _load_a_sample(loader.dataset)
        if _counted(changes, self._read()) != changes:
            for name, watched in list(self._by_loader.items()):
                if (loader := watched.loader()) is not None and loader.num_workers:
                    _load_a_sample(loader.dataset)
                    self.watch(name, loader)
        return _counted(changes, self._read()) == changes

    def _read(self) -> list[tuple[_WatchedLoader, Facts]]:
        """For each loader that is still there, what is true of it now."""
        watched = [*self._by_loader.values(), *self._for_evaluation, *self._for_validation]
        return [(it, it.look(loader)) for it, loader in _alive(watched)]


def _alive(watched: list[_WatchedLoader]) -> list[tuple[_WatchedLoader, Any]]:
    return [(it, loader) for it in watched if (loader := it.loader()) is not None]


def _changed(read: list[tuple[_WatchedLoader, Facts]]) -> set[int]:
    return {fact for watched, now in read for fact, _ in now.items() ^ watched.first.items()}


def _load_a_sample(dataset: Any) -> None:
    generators = generators_in([dataset])
    state = get_states(generators)
    with suppress(Exception):  # it may be a stream
        dataset[0]
    set_states(state, generators)


def _counted(facts: Iterable[int], read: list[tuple[_WatchedLoader, Facts]]) -> dict[int, int]:
    return {fact: sum(now[fact] for _, now in read) for fact in facts}

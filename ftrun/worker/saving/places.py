"""How far a pass over a DataLoader has come, and what its workers take with them into the next pass.

Autosaves store these records, so add fields and never rename one.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ftrun.worker.saving.loader_workers import Sample
from ftrun.worker.saving.randomness import RandomState

_MOST_DROPPED = 1000  # batches for each worker, all of which a resume would load


@dataclass
class Persistent:
    """What is known of a loader's persistent workers. A resume starts new ones, which must go on as those would have.

    If a pass is left early, they still load what they were asked for, and draw numbers for it that no batch tells of.
    """

    is_stream: bool  # they read an IterableDataset
    seed: int | None = None  # that they began with
    ahead: dict[int, Any] = field(default_factory=dict)  # by batch, the indices that they have been asked for
    dropped: dict[int, list[Any]] = field(default_factory=dict)  # by worker, what it loaded that the last pass left
    has_dropped_too_many: bool = False
    have_drawn: bool = False
    have_ended: bool = False  # with their loader, before the snapshot
    # They have kept the dataset as it was when they began, whereas new ones get what the script has made of it since.
    # These two tell whether that matters.
    sample: Sample | None = None  # the first worker's last batch, for an indexed dataset
    first_batches: frozenset[int] = frozenset()  # the digests of those with which passes over a stream have begun


@dataclass
class Place:
    """How far one pass over a loader has come."""

    loader: str  # a description that is the same in every process
    number: int = 0  # of the passes over such a loader before this one
    at_start: RandomState = ()
    at_first_batch: RandomState = ()  # a sampler draws its order only then
    had_workers: bool = False  # persistent ones, from an earlier pass; they draw no new seed
    before: dict[int, RandomState] = field(default_factory=dict)  # by batch, in the process that loads it
    count: int = 0
    last_batch: int = 0  # its digest
    last_indices: int = 0  # the digest of its samples' indices
    is_open: bool = True  # its iterator is alive. A wrapper may hold the last batch of one that is used up.
    has_counted: bool = False  # the dataset has changed by being read, so no batch may be jumped over
    persistent: Persistent | None = None

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Place:
        persistent = stored.get("persistent")
        return replace(cls(**stored), persistent=Persistent(**persistent) if persistent else None)

    def as_stored(self) -> dict[str, Any]:
        persistent = self.persistent and dict(vars(self.persistent), ahead=dict(self.persistent.ahead))
        return dict(vars(self), before=dict(self.before), persistent=persistent)

    @property
    def have_workers_changed(self) -> bool:
        """Persistent ones, since they began."""
        return self.persistent is not None and (self.persistent.have_drawn or self.has_counted)

    @property
    def needs_replay(self) -> bool:
        """Only loading again all that its persistent workers ever loaded would bring their state back.

        A random state can be sent to a new worker, but a count or the place in a stream cannot.
        """
        workers = self.persistent
        if workers is None or not self.have_workers_changed:
            return False
        return self.has_counted or workers.is_stream or workers.has_dropped_too_many

    @property
    def can_new_workers_follow(self) -> bool:
        """Whether they would load the next pass as this one's persistent workers would."""
        workers = self.persistent
        if workers is None or workers.have_ended:
            return True
        # A stream may count its epoch after its last batch, so only a second pass shows that it repeats itself.
        is_unproven = workers.is_stream and not (self.had_workers and len(workers.first_batches) == 1)
        return not (self.needs_replay or is_unproven)

    def take_workers_from(self, last: Place, count: int) -> None:
        """Takes over what is known of the persistent workers of the pass before. There are `count` of them."""
        assert self.persistent
        old = last.persistent or self.persistent
        self.had_workers, self.has_counted = True, last.has_counted
        self.persistent = workers = replace(old, ahead={}, dropped={})
        if workers.is_stream:
            return
        self.before = {number % count: state for number, state in sorted(last.before.items())}
        # A worker from which that pass took no batch has not told of its earlier ones either.
        dropped = {worker: [*old.dropped.get(worker, ())] if last.count <= worker else [] for worker in range(count)}
        for number, index in old.ahead.items():
            dropped[number % count].append(index)
        workers.has_dropped_too_many |= any(len(it) > _MOST_DROPPED for it in dropped.values())
        workers.dropped = {} if workers.has_dropped_too_many else dropped

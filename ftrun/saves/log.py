"""From what a node's ranks report to that node's share of each save. It touches no file and reads no clock."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence

import msgspec

from ftrun.ledger import MAX_ENTRIES, NOT_FINITE, Change, Content, Save, kind_of, shape_of
from ftrun.saves import names
from ftrun.saves.names import Naming, lies_in

Version = tuple[int, int]  # a file's size, and its time of modification
MISSING: Version = (0, 0)
_MAX_FILES, _MAX_WINDOWS = 8192, 8


class FileHistory(msgspec.Struct, omit_defaults=True):
    """What has happened to one path in the course of a save."""

    writers: set[int] = set()  # none if it was deleted, or if an older file was renamed to it
    holds: frozenset[Content] | None = None  # None until somebody has looked inside
    before: Version | None = None  # of the file that was there
    kept: str = ""  # where that version is now
    after: Version | None = None  # None until it has been examined
    defect: str = ""
    is_moved_save: bool = False  # a folder that is the last save, renamed to make way for this one
    tick: int = 0  # of its last write
    is_finite: bool = False  # it was seen to be, though the rank's weights were not

    @property
    def has_arrived(self) -> bool:
        """Whether the new version has been seen on disk, or is yet to be examined. A rank may die before its write."""
        return bool(self.writers) and self.after not in (MISSING, self.before or MISSING)

    def note_missing(self) -> None:
        """Note that the file is gone.

        One that was seen whole still counts towards its save, as a rank on another node may have cleared it away.
        """
        if self.defect or not self.after:
            self.after = MISSING


class Window(msgspec.Struct, eq=False):
    """All that this node's ranks have done to files between two steps. It may or may not turn out to be a save.

    Once the weights have turned to NaN, one window takes all further saves. They so count as one long save that is
    torn: what they destroy is kept, and a launch undoes them.
    """

    tick: int
    number: int
    telling: Change  # the one that says most about the step
    is_late: bool
    files: dict[str, FileHistory] = {}
    buffered: set[Content] = set()
    renames: int = 0
    busy_ranks: set[int] = set()  # that have not moved on yet
    in_background: bool = False
    is_settled: bool = False
    is_finite: bool = True
    deleting: dict[int, str] = {}  # by rank, a path that it has said it will delete, and may not have yet

    @property
    def is_needed(self) -> bool:
        """Whether this window may yet have to be undone."""
        return not self.is_settled or any(file.kept for file in self.files.values())


class SaveLog:
    """Sorts one generation's changes into windows, and describes each window as a Save.

    Paths are absolute. `earlier` are the saves that were known at the launch. A "tick" is how often a rank has stepped,
    and a "shape" is a path with its numbers taken out.
    """

    def __init__(self, job: str, generation: int, world_size: int, naming: Naming, earlier: Sequence[Save]) -> None:
        self.job, self.generation, self._world_size, self._naming = job, generation, world_size, naming
        self.first_step: int | None = 0  # that the generation started from, if it is known
        self.has_failed = False
        self.windows: list[Window] = []
        self.not_finite: Window | None = None  # until a save with finite weights follows
        self._last_files: list[str] = []  # of the last checkpoint that training has moved on from
        self._shapes = {shape_of(os.path.join(save.folder, name)) for save in earlier for name in save.entries}
        self._earlier_kinds = {(save.folder, kind) for save in earlier if save.is_checkpoint for kind in save.kinds}
        self._numbers: dict[tuple[int, int], int] = {}  # by rank and tick, of the save that it has come to since then
        self._drafts: set[str] = set()  # the shapes of folders that were filled and then renamed
        self._made: set[str] = set()  # folders, until a save in them is complete

    def expect(self, entry: str) -> None:
        """Note the checkpoint that the script resumes from, since its new saves are likely to be named alike."""
        self._shapes.add(shape_of(entry))

    def add(self, change: Change, rank: int, before: Callable[[Window], None] = lambda _: None) -> None:
        """Log one change. `before` is first called with the window that the change is about to go into."""
        if change.action == "make folder":
            if len(self._made) >= _MAX_FILES:
                self._made.clear()
            self._made.add(change.path)
        elif change.action == "step":
            for window in self.windows:
                window.busy_ranks.discard(rank)
        else:
            window = self._window_for(change, rank)
            if not change.is_finite:
                window.is_finite, self.not_finite = False, window
            window.is_settled = False
            if self.has_failed and not (window.buffered or any(map(self._may_be_state, window.files))):
                window.is_late = True  # it has held only other files so far
            window.in_background |= change.in_background
            window.busy_ranks.add(rank)
            before(window)
            self._apply(window, change, rank)

    def ended(self) -> list[Window]:
        """The windows that training has moved on from, and that are not yet settled."""
        return [window for window in self.windows if not window.is_settled and self._has_ended(window)]

    def settle(self, window: Window) -> Save | None:
        """Mark the window as over, and learn from it how saves are named. Its files must have been examined."""
        window.is_settled = True
        if (save := self.save_of(window)) and save.is_checkpoint and window.is_finite:
            if self.not_finite and self.not_finite.tick < window.tick:
                self.not_finite = None
            entries = self._entries(window)  # while the last files are still those of the save before
            self._last_files = list(self._written(window, save.folder))
            self._shapes.update(map(shape_of, (*entries, *self._last_files)))
            self._made.difference_update(entries[:1])
        self.windows = [it for it in self.windows[:-_MAX_WINDOWS] if it.is_needed] + self.windows[-_MAX_WINDOWS:]
        return save

    def spare_finite_copies(self) -> None:
        """After a success. A script that has met NaN may have ended by saving an earlier copy of its weights.

        Such files must not be undone with the saves that hold NaN. One that was written together with those is a part
        of their checkpoint, unless it is named as the best.
        """
        if not (window := self.not_finite):
            return
        # The window may span many rounds of saving, each at a tick of its own.
        state = self._state(window)
        spoilt_ticks = {file.tick for file in state.values() if not file.is_finite or file.defect}
        sound_ticks = {file.tick for file in state.values() if "weights" in (file.holds or ())} - spoilt_ticks
        if sound_ticks and not spoilt_ticks:
            # No save with NaN is left, so the window becomes an ordinary save. Dumps are no part of that.
            dumps = {path for path, it in window.files.items() if self._is_state(path, it)} - state.keys()
            window.files = {path: it for path, it in window.files.items() if it.writers and path not in dumps}
            window.is_finite, self.not_finite = True, None
        else:
            spared = (path for path, it in window.files.items() if it.writers and it.tick in sound_ticks)
            best = (path for path, it in state.items() if it.is_finite and not it.defect and self._is_best(path))
            for path in {*spared, *best}:
                del window.files[path]

    def _is_best(self, path: str) -> bool:
        return names.is_best(path, self._naming.folder_of(self._naming.entry_of(path)))

    def on_disk(self, window: Window) -> dict[str, FileHistory]:
        """The files written in this window, except those that a faster rank has since replaced in a later one."""
        later = self.windows[self.windows.index(window) + 1 :]
        return {
            path: file
            for path, file in window.files.items()
            if file.writers and not (file.after and any(path in other.files for other in later))
        }

    def is_draft(self, path: str) -> bool:
        return names.is_draft(path) or not self._drafts.isdisjoint(map(shape_of, (path, *names.parents(path))))

    def is_like_a_save(self, path: str) -> bool:
        """Whether this is, or lies in, something that is named as the saves so far were."""
        is_side_file = (os.path.dirname(path), kind_of(path)) in self._earlier_kinds
        return is_side_file or any(shape_of(place) in self._shapes for place in (path, *names.parents(path)))

    def belonging_to(self, window: Window) -> dict[str, FileHistory]:
        """The files to undo if the save is torn. A log or a score that is written once is not among them."""
        folders = tuple(f"{entry}/" for entry in self._entries(window))
        has_destroyed = any(file.kept for file in window.files.values())
        return {
            path: file
            for path, file in window.files.items()
            if (self._is_state(path, file) and not self._is_dump(window, path))
            or file.kept
            or file.is_moved_save
            or (self.is_draft(path) and (has_destroyed or file.holds))  # it shows that the next save had begun
            or path.startswith(folders)
            or self.is_like_a_save(path)
        }

    def save_of(self, window: Window) -> Save | None:
        """Describe the window as this node's share of a save. Returns None if it has nothing to do with saving."""
        state, entries, telling = self._state(window), self._entries(window), window.telling
        begun = {} if window.is_settled else self.belonging_to(window)
        if not (state or begun or window.buffered):
            return None
        main = entries[0] if entries else ""
        # If no file has arrived yet, the save lies where those before it did.
        places = (it for path in begun for it in reversed((path, *names.parents(path))) if shape_of(it) in self._shapes)
        folder = self._naming.folder_of(main or next(places, "") or next(iter(begun), ""))
        holds = frozenset(window.buffered).union(*(file.holds or () for file in state.values()))
        written = {path: it for path, it in self._written(window, folder).items() if it.has_arrived and not it.defect}
        parts = [file for path, file in written.items() if path in state]
        versions = [file.after for file in state.values()]
        counted = None if self.first_step is None or not telling.steps else self.first_step + telling.steps
        is_reused = any(file.before for path, file in state.items() if lies_in(path, main))
        name = names.parse(main)
        defects = (f"{os.path.basename(path)} {file.defect}" for path, file in state.items() if file.defect)
        return Save(
            job=self.job,
            generation=self.generation,
            tick=window.tick,
            number=window.number,
            world_size=self._world_size,
            step=counted if telling.step is None else telling.step,
            mark=telling.mark,
            best=telling.best,
            label=f"{name.series} {name.order}" if name.order and not is_reused else "",
            folder=folder,
            entries=tuple(os.path.relpath(entry, folder) for entry in entries if lies_in(entry, folder))[:MAX_ENTRIES],
            first_rank=min((min(file.writers) for file in state.values()), default=0),
            holds=holds,
            is_checkpoint=bool(state) and self._naming.may_resume_from(main, "optimizer" in holds, bool(window.tick)),
            is_remote=bool(window.buffered and window.tick) and not (state or begun),
            is_new_folder=main in self._made and not is_reused,
            is_reused=is_reused,
            is_irreversible=any(file.before and not file.kept for file in parts),
            work=len(written) + window.renames,
            kinds=frozenset(map(kind_of, written)),
            writers=len({rank for file in parts for rank in file.writers}),
            parts=len(parts),
            state_files=len(state),
            modified_ns=max((version[1] for version in versions if version), default=0) if all(versions) else 0,
            flaw=next(defects, "") if window.is_finite else NOT_FINITE,
            uses_optimizer=telling.uses_optimizer,
            ranked_writers=len(
                {rank for path, it in state.items() for rank in it.writers if names.has_rank(path, rank)}
            ),
            is_settled=window.is_settled,
            is_late=window.is_late,
        )

    def _apply(self, window: Window, change: Change, rank: int) -> None:
        if window.telling.mark is None and (change.holds or change.step is not None):
            window.telling = change
        for deleter, path in list(window.deleting.items()):
            # The deletion is over if its rank has gone on, or if any rank writes in that place.
            if deleter == rank or (change.action != "delete" and lies_in(change.path, path)):
                _take(window, window.deleting.pop(deleter))
        if change.action == "rename":
            self._rename(window, change, rank)
        elif change.action == "delete" and not window.is_finite:
            # The rank may be killed before it gets that far. A save with NaN that was forgotten now would then stay.
            window.deleting[rank] = change.path
            for path, file in window.files.items():
                file.after = None if lies_in(path, change.path) else file.after
        elif change.action == "delete":
            _take(window, change.path)
        elif not change.path:
            window.buffered.update(change.holds or ())
        elif len(window.files) < _MAX_FILES:
            file = window.files.setdefault(change.path, FileHistory())
            file.writers.add(rank)
            file.tick, file.is_finite = change.tick, change.writes_finite
            file.holds, file.after = None if change.holds is None else frozenset(change.holds), None

    def _window_for(self, change: Change, rank: int) -> Window:
        """The window that this change belongs to, which is made if it is new."""
        if self.not_finite and not change.is_finite:
            return self.not_finite
        windows = {(window.tick, window.number): window for window in self.windows}
        key = change.tick, self._numbers.get((rank, change.tick), 0)
        for window in self.windows if change.in_background and change.path else ():
            # A slow writer may still be at one save's folder when the state for the next has been taken.
            is_open = window.in_background and not window.is_settled and change.path not in window.files
            if is_open and change.action == "write" and os.path.dirname(change.path) in self._entries(window):
                key = window.tick, window.number
        if key in windows and self._begins_the_next(windows[key], change, rank):
            key = key[0], key[1] + 1
            self._numbers[rank, key[0]] = key[1]
        if key not in windows:
            windows[key] = Window(*key, telling=change, is_late=self.has_failed)
            self.windows = [windows[key] for key in sorted(windows)]
        return windows[key]

    def _begins_the_next(self, window: Window, change: Change, rank: int) -> bool:
        """Whether this change begins a new save, though the rank has not stepped since the one in `window`.

        With no steps to go by, a save ends where its rank destroys it or writes another.
        """
        own = [path for path, file in window.files.items() if rank in file.writers and self._may_be_state(path, file)]
        if change.tick:
            return change.action == "write" and not change.in_background and self._has_counted_on(window, change, own)
        if change.action in ("delete", "write", "rename") and any(lies_in(path, change.path) for path in own):
            return True
        is_new_state = change.action in ("write", "rename") and (change.is_folder or self._may_be_state(change.path))
        if is_new_state and os.path.basename(change.path) in map(os.path.basename, own):
            return True  # the same file in another folder
        entry = change.path if change.is_folder else self._naming.entry_of(change.path)
        return is_new_state and any(names.are_two_saves(entry, self._naming.entry_of(path)) for path in own[:2])

    def _has_counted_on(self, window: Window, change: Change, own: list[str]) -> bool:
        """Whether the file's name or the script's counters show a later epoch or step than the window's.

        Steps may cease to show, as when the optimizer is compiled after a warm-up. Any other number in a name is not
        enough, since a rank may be saving model_0.pt and model_1.pt of an ensemble.
        """
        new, *old = (names.parse(self._naming.entry_of(path)) for path in (change.path, *own[:MAX_ENTRIES]))
        marks = {change.mark, window.telling.mark}
        has_new_mark = None not in marks and len(marks) > 1
        return any(
            it.series == new.series and (has_new_mark or (it.has_counter and it.order != new.order)) for it in old
        )

    def _has_ended(self, window: Window) -> bool:
        """Whether all the ranks that wrote in this window have moved on from it."""
        if window is self.not_finite:
            return False
        if window.in_background and window.tick:  # steps say nothing about such a writer, so it takes the next save
            is_stale = window not in self.windows[-_MAX_WINDOWS:] and not self._state(window)  # samples, not a save
            return is_stale or any(other.tick > window.tick and self._state(other) for other in self.windows)
        return all(self._numbers.get((rank, window.tick), 0) > window.number for rank in window.busy_ranks)

    def _rename(self, window: Window, change: Change, rank: int) -> None:
        # The draft may be in another window. It shows that it begins the next save only when it gets its real name,
        # and other ranks, which may count their steps otherwise, have helped to fill a folder.
        is_draft = self.is_draft(change.source)
        drafts = [it for it in self.windows if it is window or (is_draft and not (it.is_settled and it.tick))]
        drafts += [it for it in self.windows if (it.tick, it.number + 1) == (window.tick, window.number)]
        moved = {path: file for other in drafts for path, file in _take(other, change.source).items()}
        if change.source in self._made:
            self._made.add(change.path)
        for path, file in moved.items():
            target = window.files.setdefault(change.path + path[len(change.source) :], FileHistory())
            target.writers, target.holds, target.after = target.writers | file.writers, file.holds, None
            target.tick, target.is_finite = file.tick, file.is_finite
        if change.is_folder and any(self._may_be_state(change.path + path[len(change.source) :]) for path in moved):
            self._shapes.add(shape_of(change.path))  # a folder that is put in place as a whole is one save
            self._drafts.update({shape_of(change.source)} - self._shapes)
        if moved:
            window.renames += change.is_folder or self._is_state(change.path, window.files[change.path])
        elif change.is_folder:
            old = [file for path, file in window.files.items() if lies_in(path, change.source)]
            if old and all(file.kept for file in old):  # an undo puts those back, and then this name must be free again
                window.files[change.path] = FileHistory(writers={rank}, is_moved_save=True)
        else:
            # A draft that another writer or an earlier step has filled becomes a save now. Anything else is an older
            # save that makes way, as last.pt does for previous.pt.
            window.files.setdefault(change.path, FileHistory()).writers.update([rank] * is_draft)

    def _may_be_state(self, path: str, file: FileHistory | None = None) -> bool:
        """Whether this file may hold training state, even if nobody has looked inside it yet."""
        has_the_suffix = path.endswith(names.SURE_SUFFIXES) and not self.is_draft(path)
        return has_the_suffix or self._is_state(path, file)

    def _is_state(self, path: str, file: FileHistory | None) -> bool:
        """Whether this file holds training state, by its contents or its name. Drafts and downloads do not count."""
        holds = (file and file.holds) or frozenset()
        is_own_state = "optimizer" in holds and self.windows[-1].tick
        is_download = "/.cache/" in path and not is_own_state and not self._naming.is_inside(path)
        return not (is_download or self.is_draft(path)) and (bool(holds) or self._naming.names_state(path))

    def _state(self, window: Window) -> dict[str, FileHistory]:
        """The window's files that hold training state and have arrived."""
        arrived = ((path, file) for path, file in window.files.items() if file.has_arrived)
        return {path: file for path, file in arrived if self._is_state(path, file) and not self._is_dump(window, path)}

    def _is_dump(self, window: Window, path: str) -> bool:
        """Whether this file is a dump of the state that turned to NaN, saved under a name of its own for debugging."""
        if window.is_finite or not any(self._shapes):
            return False
        return not (self.is_like_a_save(path) or names.parse(self._naming.entry_of(path)).is_last)

    def _written(self, window: Window, folder: str) -> dict[str, FileHistory]:
        """The files that count towards a save's size. The best weights do not, as they are saved only now and then."""
        state = self._state(window)
        paths = list(window.files)
        first = 0 if window.tick or not state else paths.index(next(iter(state)))  # what came before is the set-up
        small = (it for it in paths[first:] if lies_in(it, folder) and not (names.is_log(it) or self.is_draft(it)))
        return {path: window.files[path] for path in (*state, *small) if not names.is_best(path, folder)} or state

    def _entries(self, window: Window) -> list[str]:
        """The files and folders that make up the window's save. The one to resume from comes first."""
        state, holds = self._state(window), dict[str, set[Content]]()
        company = Counter(map(os.path.dirname, state))
        for path in sorted(state, key=lambda path: min(state[path].writers)):
            folder = os.path.dirname(path)
            is_one_save = shape_of(folder) in self._shapes or self._has_folder_per_save(path, company[folder])
            holds.setdefault(self._naming.entry_of(path, is_one_save, company[folder]), set()).update(
                state[path].holds or ()
            )
        begun = (self._naming.entry_of(path) for path in window.files)  # a save may begin with its config.json
        new_folders = [it for it in begun if it in self._made and "checkpoint" in os.path.basename(it)]
        return sorted(holds, key=lambda entry: self._naming.precedence(entry, holds[entry])) or new_folders[:1]

    def _has_folder_per_save(self, path: str, company: int) -> bool:
        """Whether the last save had a file of this name in a sibling folder, so each save has a folder of its own.

        `company` is how many state files this folder has. One file alone may as well be best/model.pt, so it counts
        only if the last save was known to be a folder.
        """
        beside = os.path.dirname(os.path.dirname(path)), os.path.basename(path)
        return any(
            (os.path.dirname(folder := os.path.dirname(old)), os.path.basename(old)) == beside
            and old != path
            and (company > 1 or shape_of(folder) in self._shapes)
            for old in self._last_files[:MAX_ENTRIES]
        )


def _take(window: Window, place: str) -> dict[str, FileHistory]:
    """Remove and return the files written at or under `place`, which is deleted or renamed.

    What they replaced stays noted.
    """
    taken = {path: file for path, file in window.files.items() if file.writers and lies_in(path, place)}
    for path, file in taken.items():
        window.files[path] = FileHistory(before=file.before, kept=file.kept)
        if not file.before:
            del window.files[path]
    return taken

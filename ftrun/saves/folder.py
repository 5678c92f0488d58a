"""One checkpoint folder, and what ftrun stores about it.

While a job runs, each node that saves keeps a part: its share of the latest saves, and how to undo them. It is written
before a rank destroys anything, so it is there even if the node is not. A launch folds the parts into the record.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ftrun.ledger import Key, Save, merged, shortfall
from ftrun.saves import checkpointers, format_1
from ftrun.saves.files import kept
from ftrun.saves.files.aside import NUMBERED_HOME, Aside
from ftrun.saves.files.notes import FolderNote, Notes
from ftrun.saves.log import FileHistory
from ftrun.saves.names import ACCELERATES_FOLDER, HOME, Naming
from ftrun.saves.owner import Ownership
from ftrun.saves.verify.formats import Reader

RECORD_FILE, PART_PREFIX = "record.json", "part-"
Undo = dict[Key, dict[str, FileHistory]]  # by a save's key, what happened to each of its paths


class FolderRecord(FolderNote, kw_only=True):
    """The stored note of a folder's latest whole saves, from which a later job learns of them."""

    saves: tuple[Save, ...] = ()
    resume_from: str = ""  # the --resume-from that has been applied
    floor_ns: int = 0  # what is no newer than this was there then, and counts only if it is that checkpoint


class StoredPart(FolderNote, kw_only=True):
    """One node's stored note of its share of the latest saves, and of how to undo them.

    On disk its paths are relative to the folder, which other nodes may have mounted elsewhere.
    """

    saves: list[Save]
    undo: list[tuple[Key, dict[str, FileHistory]]]


class _LastFolder(FolderNote, kw_only=True):
    root: str


class LastFolder:
    """Remembers where this same command saved when it last ran, so that a save in which it was killed can be undone."""

    def __init__(self, *command: str) -> None:
        self._notes = Notes(Path(os.getcwd(), f"command-{zlib.crc32(os.fsencode(repr(command)))}"), in_folder=False)
        self.root = ""

    def read(self) -> None:
        note = self._notes.read("folder.json", _LastFolder)
        self.root = note.root if note and os.path.isdir(note.root) else ""

    def write(self, root: str) -> None:
        if root != self.root:
            self.root = root
            with suppress(OSError):
                self._notes.write("folder.json", _LastFolder(root=root))


class Folder:
    """A checkpoint folder with its notes, its owner and its kept files. Every call may block.

    `is_named` is True for --checkpoint-dir, and False for a folder that was learnt from the ranks.
    """

    def __init__(self, root: str, naming: Naming, command: str = "", resume_from: str = "") -> None:
        self.root, self.is_named, self.resume_from = root, root == naming.root, resume_from
        self.naming = naming if self.is_named else Naming()
        # Accelerate sorts everything in its checkpoints/ by number, and fails on a name without one.
        self.notes = Notes(Path(root), in_folder=self.is_named and os.path.basename(root) != ACCELERATES_FOLDER)
        self.ownership, self.keeper = Ownership(self.notes, command), kept.VersionKeeper(root, self.notes)
        self.reader = Reader()
        self.is_claimed = False  # by ftrun's own saving code, whose writes no hook reports
        self.first_ns: int | None = None  # what is newer than this has been written since the job began

    def record(self) -> FolderRecord:
        record = self.notes.read(RECORD_FILE, FolderRecord)
        if record is None and (old := format_1.read(self.notes)):
            record = FolderRecord(resume_from=old.resume_from)
        return replace(record, saves=self.located(record.saves)) if record else FolderRecord()

    def write_record(self, record: FolderRecord) -> None:
        """Store the record.

        If it notes a --resume-from, it goes into the folder's own .ftrun/ if there is one. A job that is requeued on a
        node with another home must find it, or it would roll back again.
        """
        is_inside = bool(record.resume_from) and self.notes.inside.is_dir()
        notes = Notes(Path(self.root), in_folder=True) if is_inside else self.notes
        notes.write(RECORD_FILE, replace(record, saves=self.unlocated(record.saves)))

    def parts(self) -> dict[str, StoredPart]:
        stored = {name: self.notes.read(name, StoredPart) for name in self.notes.names(PART_PREFIX)}
        if (old := format_1.read(self.notes)) and (undone := format_1.under_way(old, self.root, self.notes)):
            stored[format_1.FILE] = StoredPart(saves=[undone[0]], undo=[(undone[0].key, undone[1])])
        return {name: self._respelt(part, os.path.join, self.located) for name, part in stored.items() if part}

    def write_part(self, name: str, part: StoredPart) -> None:
        with suppress(OSError):  # a full disk or home must not end the job, and this node remembers it all
            relative = self._respelt(part, lambda root, path: os.path.relpath(path, root), self.unlocated)
            self.notes.write(PART_PREFIX + name, relative)

    def fold_parts(self, ledger: Sequence[Save], running: str = "") -> None:
        """Merge the nodes' parts into the record, and delete them with their kept files. Nothing may be left to undo.

        Parts whose names begin with `running` belong to a live generation, and are left alone.
        """
        parts = {
            name: it for name, it in self.parts().items() if not (running and name.startswith(PART_PREFIX + running))
        }
        record = self.record()
        saves = merged([*record.saves, *ledger], (save for part in parts.values() for save in part.saves))
        whole = [it for it in saves if it.folder == self.root and it.entries and not shortfall(it, saves)]
        with suppress(OSError):
            if whole or parts:
                self.write_record(replace(record, saves=tuple(replace(it, is_settled=True) for it in whole)))
        for name, part in parts.items():
            for _, files in part.undo:
                for file in files.values():
                    kept.drop(file.kept)
            self.notes.remove(name)

    def make_way(self) -> None:
        """Move ftrun's notes out of this folder, because the script lists or removes it."""
        if not (self.keeper.is_listed or checkpointers.is_claimed(self.root)):
            self.keeper.is_listed = True
            self.notes.leave_folder(stays=RECORD_FILE if self.record().resume_from else "")

    def aside(self) -> Aside:
        root = Path(self.root)
        is_accelerates = root.name == ACCELERATES_FOLDER and any(root.glob("checkpoint_*[0-9]/"))
        return Aside(root, root / (NUMBERED_HOME if is_accelerates else HOME))

    def located(self, saves: Iterable[Save]) -> tuple[Save, ...]:
        """Return the saves with this folder's path filled in where they have none."""
        return tuple(save if save.folder or save.is_remote else replace(save, folder=self.root) for save in saves)

    def unlocated(self, saves: Iterable[Save]) -> tuple[Save, ...]:
        """Return the saves without this folder's path, which may be another on other nodes."""
        return tuple(replace(save, folder="") if save.folder == self.root else save for save in saves)

    def _respelt(
        self, part: StoredPart, spell: Callable[[str, str], str], place: Callable[[list[Save]], tuple[Save, ...]]
    ) -> StoredPart:
        """Return the part with `spell` applied to each path and `place` to its saves, for storing or loading it.

        Nodes may mount this folder at different paths. So a part's paths are relative to the folder on disk, and
        absolute in memory. `spell(root, path)` turns one form into the other, and `place` does so for the saves.
        """

        def respelt(path: str) -> str:
            return os.path.normpath(spell(self.root, path)) if path else ""

        undo = [
            (key, {respelt(path): replace(it, kept=respelt(it.kept)) for path, it in files.items()})
            for key, files in part.undo
        ]
        return StoredPart(saves=list(place(part.saves)), undo=undo)

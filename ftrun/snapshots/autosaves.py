"""--autosave's saves on disk, and its notes of which run each belongs to.

    checkpoint-120/                         as the framework wrote it, with nothing of ftrun's inside
    .ftrun/autosaves/checkpoint-120.json    the note
    .ftrun/autosaves/checkpoint-120.state/  what the framework's files lack
    .ftrun/autosaves/writing-STEP-ID-RANKS/ on several nodes, a copy of each rank's slot, until all are there

A note lists the size and time of each file. Once one of those differs, the save is the user's: it is never resumed from
unasked, and never deleted. Nor is one deleted to which a file was added.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.saves.checkpointers import names_in
from ftrun.saves.files.notes import backdate, make_home
from ftrun.saves.names import HOME
from ftrun.snapshots.packing import BESIDE, Layout, files_in, manifest_of
from ftrun.snapshots.slot import HEADER_BYTES, Facts, Header, Run, Slot, copy_bytes
from ftrun.snapshots.staging import sync_folder

FORMAT_VERSION = 1
_WRITING, _RESTORED, _REJECTED, _WHOLE = "writing-", "restored-", "rejected-", "whole"

Versions = dict[str, tuple[int, int]]  # of files: sizes, and times in whole seconds


class Note(msgspec.Struct, frozen=True, kw_only=True):
    """What ftrun stores about one save that --autosave can resume from: its run, its step and its files."""

    format: int = FORMAT_VERSION
    run: Run
    world_size: int
    step: int
    name: str
    is_ours: bool  # otherwise the script saved it itself
    files: Versions
    facts: tuple[Facts, ...] = ()  # by rank

    @property
    def saved_at(self) -> float:
        return max(at for _, at in self.files.values())


def differences(one: Run, other: Run) -> list[str]:
    """The names of the fields and environment variables in which two runs differ. None at all means the same run.

    Within one job the script may have been edited and the world resized, so fewer fields are compared there.
    """
    fields, variables = ["call", "folder", "settings", "model"], set()
    if one.job != other.job:
        optional = ("modules", "configs", "seed", "weights", "optimizer", "layers")
        known = (it for it in optional if getattr(one, it) and getattr(other, it))
        fields += ["script", "arguments", *known]
        if one.variables is not None and other.variables is not None:
            variables = {f"${name}" for name, _ in one.variables.items() ^ other.variables.items()}
    return [field for field in fields if getattr(one, field) != getattr(other, field)] + sorted(variables)


def is_same_run(one: Run, other: Run) -> bool:
    return not differences(one, other)


class Autosaves:
    """The autosaves in one folder. Ranks and agents on several nodes may all use it at once."""

    def __init__(self, root: Path) -> None:
        self.root, self._home = root, root / HOME / "autosaves"

    def notes(self, must_see: bool = False) -> list[Note]:
        """The notes of the saves that are still as they were written, the newest first.

        A note that cannot be read is skipped, unless `must_see` is set: then the error is raised.
        """
        notes = []
        for name in names_in(self._home):
            with suppress(FileNotFoundError, IsADirectoryError if must_see else OSError, *MALFORMED):
                note = msgspec.json.decode((self._home / name).read_bytes(), type=Note)
                if note.format == FORMAT_VERSION and name == f"{note.name}.json" and self.is_intact(note):
                    notes.append(note)
        return sorted(notes, key=lambda note: note.step, reverse=True)

    def is_intact(self, note: Note) -> bool:
        names_in(self.root)  # makes NFS forget that a name was missing
        return bool(note.files) and versions_of(self.root, note.name).items() >= note.files.items()

    def note_scripts_save(self, note: Note) -> None:
        """Note a save that the script made itself, and drop the older autosaves that it makes needless."""
        if note.files:
            self._write_note(note)
            self._drop_older(note)

    def finish(self, runs: Sequence[Run]) -> None:
        """Drop the autosaves of these finished runs, so that nothing resumes from them."""
        calls = {(run.job, run.call) for run in runs}
        self._drop(lambda old: (old.run.job, old.run.call) in calls or any(is_same_run(old.run, run) for run in runs))
        for prefix in (_WRITING, _RESTORED):
            self._remove_folders(prefix)
        self.remove_empty_home()

    def remove_empty_home(self) -> None:
        """Remove ftrun's own folder if it is empty.

        Some scripts refuse a folder that holds anything but checkpoints.
        """
        with suppress(OSError):
            self._home.rmdir()
            self._home.parent.rmdir()
        backdate(self._home.parent)

    def make_room(self) -> Path:
        """Make and return a new folder that all nodes see, to unpack a snapshot in."""
        self._make_home()
        self._remove_folders(_RESTORED)
        (folder := self._home / f"{_RESTORED}{os.urandom(8).hex()}").mkdir()
        return folder

    def has_reached(self, slot: Slot, header: Header, or_later: bool = False) -> bool:
        """Whether this snapshot is on disk already or, with `or_later`, a later one of the same run is."""
        new = manifest_of(slot, header)
        steps = [note.step for note in self.notes() if note.run == new.run]
        return new.step in steps or (or_later and max(steps, default=-1) > new.step)

    def beside(self, name: str) -> Path:
        """The folder that holds the state which the framework's own files of this save lack."""
        return self._home / f"{name}.state"

    def set_aside(self, name: str) -> None:
        """Move away an autosave that has failed its check, so that no script takes it for the newest."""
        with suppress(OSError):  # another rank was first
            (self.root / name).rename(self._home / f"{_REJECTED}{os.urandom(4).hex()}-{name}")

    def add(self, part: Sequence[tuple[Slot, Header]], keeps_older: bool = False) -> Path | None:
        """Write one node's part of a snapshot. Returns the new save if that has completed it.

        The ranks' own agent and its peer may both do this, even at the same time. Older autosaves are then dropped,
        unless it `keeps_older`.
        """
        folder = self.folder_for(part[0][1])
        self._make_home()
        folder.mkdir(exist_ok=True)
        if len(part) == part[0][1].world_size:  # this node has every rank, so the save is built straight from memory
            return self._commit(folder, part, keeps_older)
        for slot, header in part:  # for whoever finds all ranks' copies there
            if not (folder / str(header.rank)).exists():
                _copy_slot(slot, header, folder)
        return self._commit(folder, (), keeps_older)

    def commit_what_is_whole(self) -> None:
        """Commit the newest snapshot whose slots are all on disk.

        On a mount that lags, it may be that none of its writers saw all the others' files.
        """
        for name in sorted(names_in(self._home), reverse=True):
            with suppress(OSError):
                if re.fullmatch(rf"{_WRITING}\d+-\w+-\d+", name) and self._commit(self._home / name, (), False):
                    return

    def _commit(self, folder: Path, part: Sequence[tuple[Slot, Header]], keeps_older: bool) -> Path | None:
        """Put the save together from its slots, and move it into place.

        `part` has every rank's slot if this node holds them all. If it is empty, the slots are read from `folder`.
        Returns None if slots are still to come, or if another writer was first.
        """
        # The folder's name ends with the number of ranks, and each copied slot is named after its rank.
        ranks, names = range(int(folder.name.rpartition("-")[2])), set(names_in(folder))
        if _WHOLE in names or not (part or set(map(str, ranks)) <= names):
            return None
        draft = folder / f"draft-{os.urandom(8).hex()}"
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            part = part or [_open_slot(folder / str(rank), stack) for rank in ranks]
            manifests = [manifest_of(*it) for it in part]
            Layout(manifests).write({header.rank: slot for slot, header in part}, draft)
            # Drop the draft if a slot was reused while it was being read, or if another writer has finished.
            if not all(slot.still_holds(header) for slot, header in part) or (folder / _WHOLE).exists():
                return None
            whole = draft.rename(folder / _WHOLE)  # only one writer can succeed in this
        for inner, _, _ in os.walk(whole):
            sync_folder(Path(inner))
        first, name = manifests[0], self._free_name(manifests[0].name)
        (whole / first.name).rename(whole / name)
        files, facts = versions_of(whole, name), tuple(manifest.facts for manifest in manifests)
        note = Note(
            run=first.run, world_size=len(ranks), step=first.step, name=name, is_ours=True, files=files, facts=facts
        )
        # The save moves into place last, so it is never seen without its extra state and its note.
        shutil.rmtree(self.beside(name), ignore_errors=True)
        (whole / BESIDE).rename(self.beside(name))
        self._write_note(note)
        (whole / name).rename(self.root / name)
        sync_folder(self.root)
        if not keeps_older:
            self._drop_older(note)
        self._remove_folders(_WRITING, up_to=folder.name)
        return self.root / name

    def folder_for(self, header: Header) -> Path:
        return self._home / f"{_WRITING}{header.step:012d}-{header.id}-{header.world_size}"

    def _free_name(self, name: str) -> str:
        """This name, with a version added if it is taken. Another run may have left a save of the same step."""
        path, free, count = Path(name), name, 0
        while os.path.lexists(self.root / free):
            count += 1
            free = f"{path.stem}-v{count}{path.suffix}"
        return free

    def _make_home(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        make_home(self.root, self._home.parent)
        self._home.mkdir(exist_ok=True)
        backdate(self._home.parent)

    def _write_note(self, note: Note) -> None:
        self._make_home()
        with open(self._home / f"{note.name}.json", "wb") as file:
            file.write(msgspec.json.encode(note))
            file.flush()
            os.fsync(file.fileno())

    def _drop_older(self, new: Note) -> None:
        self._drop(lambda old: is_same_run(old.run, new.run) and old.name != new.name and old.step <= new.step)

    def _drop(self, is_needless: Callable[[Note], bool]) -> None:
        """Delete the notes that are needless, and their saves if ftrun wrote them and they are unchanged."""
        for note in filter(is_needless, self.notes()):
            with suppress(OSError):  # another node was first
                if note.is_ours and versions_of(self.root, note.name) == note.files:
                    doomed = self._home / f"{_WRITING}-{os.urandom(8).hex()}"
                    doomed.mkdir()
                    (self.root / note.name).rename(doomed / note.name)  # no half of it is left if we die
                    shutil.rmtree(doomed)
                (self._home / f"{note.name}.json").unlink()
                shutil.rmtree(self.beside(note.name), ignore_errors=True)
        for name in names_in(self._home):
            if name.endswith(".json") and not os.path.lexists(self.root / name.removesuffix(".json")):
                with suppress(OSError, *MALFORMED):  # rotated away; ours are noted just before they appear
                    if not msgspec.json.decode((self._home / name).read_bytes(), type=Note).is_ours:
                        (self._home / name).unlink()

    def _remove_folders(self, prefix: str, up_to: str = "~") -> None:
        for name in names_in(self._home):
            if name.startswith(prefix) and name <= up_to:
                shutil.rmtree(self._home / name, ignore_errors=True)


def _copy_slot(slot: Slot, header: Header, folder: Path) -> None:
    draft = folder / f"draft-{os.urandom(8).hex()}"
    try:
        with open(draft, "xb", buffering=0) as file:
            copy_bytes(slot.fd, 0, HEADER_BYTES + header.size_bytes, file.fileno())
            os.fsync(file.fileno())
        if slot.still_holds(header):
            draft.rename(folder / str(header.rank))
    finally:
        draft.unlink(missing_ok=True)


def _open_slot(path: Path, stack: ExitStack) -> tuple[Slot, Header]:
    slot = Slot(os.open(path, os.O_RDONLY))
    stack.callback(slot.close)
    if header := slot.header():
        return slot, header
    raise OSError(f"{path} is damaged")


def versions_of(folder: Path, name: str) -> Versions:
    return {path: (status.st_size, int(status.st_mtime)) for path, status in files_in(folder, name).items()}

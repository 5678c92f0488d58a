"""--autosave's saves on disk, and its notes of which run each belongs to.

    checkpoint-120/                         as the framework wrote it, with nothing of ftrun's inside
    .ftrun/autosaves/checkpoint-120.json    the note
    .ftrun/autosaves/writing-STEP-ID-RANKS/ a folder for each rank's files, until all are there

A note lists the size and time of each file. Once one of those differs, the save is the user's: it is never resumed from
unasked, and never deleted. Nor is one deleted to which a file was added.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.saves.checkpointers import names_in
from ftrun.saves.files.notes import backdate, make_home
from ftrun.saves.names import HOME
from ftrun.snapshots.packing import Manifest, files_in, manifest_of, unpack
from ftrun.snapshots.slot import Facts, Header, Run, Slot
from ftrun.snapshots.staging import sync_folder

FORMAT_VERSION = 1
_WRITING, _RESTORED, _MANIFEST, _WHOLE = "writing-", "restored-", "manifest.json", "whole"

Versions = dict[str, tuple[int, int]]  # of files: sizes, and times in whole seconds


class Note(msgspec.Struct, frozen=True, kw_only=True):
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
    """The fields by which these are two runs. Within a job the script may have been edited, and the world resized."""
    fields = ["call", "folder", "settings", "model"]
    if one.job != other.job:
        known = (it for it in ("modules", "configs", "seed", "weights") if getattr(one, it) and getattr(other, it))
        fields += ["script", "arguments", *known]
    return [field for field in fields if getattr(one, field) != getattr(other, field)]


def is_same_run(one: Run, other: Run) -> bool:
    return not differences(one, other)


class Autosaves:
    def __init__(self, root: Path) -> None:
        self.root, self._home = root, root / HOME / "autosaves"

    def notes(self) -> list[Note]:
        """Of the saves that are still as they were written, newest first."""
        notes = []
        for name in names_in(self._home):
            with suppress(OSError, *MALFORMED):
                note = msgspec.json.decode((self._home / name).read_bytes(), type=Note)
                if note.format == FORMAT_VERSION and name == f"{note.name}.json" and self.is_intact(note):
                    notes.append(note)
        return sorted(notes, key=lambda note: note.step, reverse=True)

    def is_intact(self, note: Note) -> bool:
        names_in(self.root)  # makes NFS forget that a name was missing
        return bool(note.files) and versions_of(self.root, note.name).items() >= note.files.items()

    def note_scripts_save(self, note: Note) -> None:
        if note.files:
            self._write_note(note)
            self._drop_older(note)

    def finish(self, runs: Sequence[Run]) -> None:
        """They are not to be resumed."""
        calls = {(run.job, run.call) for run in runs}
        self._drop(lambda old: (old.run.job, old.run.call) in calls or any(is_same_run(old.run, run) for run in runs))
        self._remove_folders(_WRITING)
        self._remove_folders(_RESTORED)
        self.remove_empty_home()

    def remove_empty_home(self) -> None:
        """Scripts refuse a folder that holds anything but checkpoints."""
        with suppress(OSError):
            self._home.rmdir()
            self._home.parent.rmdir()
        backdate(self._home.parent)

    def make_room(self) -> Path:
        """A new folder that all nodes see, to unpack a snapshot in."""
        self._make_home()
        self._remove_folders(_RESTORED)
        (folder := self._home / f"{_RESTORED}{os.urandom(8).hex()}").mkdir()
        return folder

    def has_reached(self, slot: Slot, header: Header, or_later: bool = False) -> bool:
        new = manifest_of(slot, header)
        steps = [note.step for note in self.notes() if note.run == new.run]
        return new.step in steps or (or_later and max(steps, default=-1) > new.step)

    def add_slot(self, slot: Slot, header: Header) -> None:
        """By the rank's agent or by its peer, even both at once."""
        part = self.folder_for(header) / str(header.rank)
        if part.exists():
            return
        manifest, draft = manifest_of(slot, header), part.with_name(f"draft-{os.urandom(8).hex()}")
        self._make_home()
        draft.mkdir(parents=True)
        try:
            unpack(slot, manifest, draft, sync=True)
            (draft / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
            if slot.still_holds(header):
                draft.rename(part)
        except OSError:
            if draft.parent.exists() and not part.exists():  # or else another writer has got further
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def commit_what_is_whole(self) -> None:
        """On a mount that lags, none of its writers may have seen all the others' files."""
        for name in sorted(names_in(self._home), reverse=True):
            if re.fullmatch(rf"{_WRITING}\d+-\w+-\d+", name) and self.commit(self._home / name):
                return

    def commit(self, folder: Path, keeps_older: bool = False) -> Path | None:
        """The new save; None if files are still to come, or another writer was first."""
        world_size = int(folder.name.rpartition("-")[2])
        if not {str(rank) for rank in range(world_size)} <= set(names_in(folder)):
            return None
        try:
            (folder / _WHOLE).mkdir()
        except (FileExistsError, FileNotFoundError):
            return None
        facts = []
        for rank in range(world_size):
            manifest = msgspec.json.decode((folder / str(rank) / _MANIFEST).read_bytes(), type=Manifest)
            facts.append(manifest.facts)
            for name, _ in manifest.files:
                (folder / _WHOLE / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / str(rank) / name).rename(folder / _WHOLE / name)
        for inner, _, _ in os.walk(folder / _WHOLE):
            sync_folder(Path(inner))
        name = self._free_name(manifest.name)
        (folder / _WHOLE / manifest.name).rename(folder / _WHOLE / name)
        files = versions_of(folder / _WHOLE, name)
        note = Note(
            run=manifest.run,
            world_size=world_size,
            step=manifest.step,
            name=name,
            is_ours=True,
            files=files,
            facts=tuple(facts),
        )
        self._write_note(note)
        (folder / _WHOLE / name).rename(self.root / name)
        sync_folder(self.root)
        if not keeps_older:
            self._drop_older(note)
        self._remove_folders(_WRITING, up_to=folder.name)
        return self.root / name

    def folder_for(self, header: Header) -> Path:
        return self._home / f"{_WRITING}{header.step:012d}-{header.id}-{header.world_size}"

    def _free_name(self, name: str) -> str:
        """Another run may have left a save of this step."""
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
        """The notes, and those of their saves that are ours."""
        for note in filter(is_needless, self.notes()):
            with suppress(OSError):  # another node was first
                if note.is_ours and versions_of(self.root, note.name) == note.files:
                    doomed = self._home / f"{_WRITING}-{os.urandom(8).hex()}"
                    doomed.mkdir()
                    (self.root / note.name).rename(doomed / note.name)  # no half of it is left if we die
                    shutil.rmtree(doomed)
                (self._home / f"{note.name}.json").unlink()
        for name in names_in(self._home):
            if name.endswith(".json") and not os.path.lexists(self.root / name.removesuffix(".json")):
                with suppress(OSError, *MALFORMED):  # rotated away; ours are noted just before they appear
                    if not msgspec.json.decode((self._home / name).read_bytes(), type=Note).is_ours:
                        (self._home / name).unlink()

    def _remove_folders(self, prefix: str, up_to: str = "~") -> None:
        for name in names_in(self._home):
            if name.startswith(prefix) and name <= up_to:
                shutil.rmtree(self._home / name, ignore_errors=True)


def versions_of(folder: Path, name: str) -> Versions:
    return {path: (status.st_size, int(status.st_mtime)) for path, status in files_in(folder, name).items()}

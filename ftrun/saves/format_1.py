"""Reading saves.json, which was the record of a checkpoint folder in format 1."""

from __future__ import annotations

import os

import msgspec

from ftrun.ledger import Save
from ftrun.saves.files.kept import kept_name
from ftrun.saves.files.notes import FolderNote, Notes
from ftrun.saves.log import FileHistory, Version
from ftrun.saves.verify.contents import version_of

FILE = "saves.json"


class _Save(msgspec.Struct):
    name: str
    under_way: bool = True
    rewritten: bool = False


class _Ledger(msgspec.Struct):
    saves: list[_Save] = []


class _FileSet(msgspec.Struct):
    """The last complete save of a series."""

    files: dict[str, Version]


class Format1Record(FolderNote, kw_only=True):
    ledger: _Ledger = msgspec.field(default_factory=_Ledger)
    sets: tuple[_FileSet, ...] = ()
    resume_from: str = ""


def read(notes: Notes) -> Format1Record | None:
    return notes.read(FILE, Format1Record)


def under_way(record: Format1Record, root: str, notes: Notes) -> tuple[Save, dict[str, FileHistory]] | None:
    """The save in which that job died, with what it had replaced. Paths are relative to the folder."""
    last = record.ledger.saves[-1:]
    if not (last and last[0].under_way):
        return None
    files: dict[str, FileHistory] = {}
    for name, version in (item for saved in record.sets for item in saved.files.items()):
        places = (home / "kept" / kept_name(name, version) for home in (notes.inside, notes.outside))
        if (kept := next(filter(os.path.exists, places), None)) and version_of(os.path.join(root, name)) != version:
            files[name] = FileHistory(writers={0}, before=version, kept=str(kept))
    entries, flaw = (last[0].name,), "an earlier job died while writing it"
    save = Save(job=FILE, generation=0, tick=0, entries=entries, is_reused=last[0].rewritten, flaw=flaw, work=1)
    # With nothing to put back, its files speak for themselves.
    return (msgspec.structs.replace(save, is_new_folder=not save.is_reused), files) if files else None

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
    """The save that was under way when the record's job died, and the backups of the files that it had replaced.

    Returns None if no save was under way, or if there is no backup to put back. The save is then judged by its files
    alone, like any other old checkpoint. Paths are relative to the folder.
    """
    if not (record.ledger.saves and record.ledger.saves[-1].under_way):
        return None
    torn = record.ledger.saves[-1]
    replaced: dict[str, FileHistory] = {}
    for complete_save in record.sets:
        for name, version in complete_save.files.items():
            places = (home / "kept" / kept_name(name, version) for home in (notes.inside, notes.outside))
            backup = next(filter(os.path.exists, places), None)
            if backup and version_of(os.path.join(root, name)) != version:
                replaced[name] = FileHistory(writers={0}, before=version, kept=str(backup))
    if not replaced:
        return None
    save = Save(
        job=FILE,
        generation=0,
        tick=0,
        entries=(torn.name,),
        is_reused=torn.rewritten,
        is_new_folder=not torn.rewritten,
        flaw="an earlier job died while writing it",
        work=1,
    )
    return save, replaced

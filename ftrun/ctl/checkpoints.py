"""`ftctl checkpoints`: what a folder holds, what a launch would do there and why, and undoing that."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from ftrun.ctl.job import LoggedJob
from ftrun.errors import EXIT_DONE, FtrunError, UsageError
from ftrun.launcher.options import table, values
from ftrun.launcher.options.cli import option_layers
from ftrun.launcher.options.sources import OptionValues
from ftrun.saves.choose import Chooser, Survey
from ftrun.saves.files.restore import list_set_aside, restore
from ftrun.saves.folder import RECORD_FILE, Folder, FolderRecord
from ftrun.saves.judge import Candidate, Witnessed
from ftrun.saves.names import Naming
from ftrun.text import printable
from ftrun.words import duration, some_of


class FoundCheckpoint(Struct):
    """One checkpoint in the folder."""

    name: str
    complete: bool
    reason: str
    saved_at: float


class Move(Struct):
    """A repair that a launch would make."""

    action: str
    name: str
    reason: str


class Moved(Struct):
    """Something that has been set aside."""

    name: str
    path: str


class Account(Struct, kw_only=True):
    """All that the command tells of a folder. With --json, these fields are the output."""

    format: int = 1
    folder: str
    owner: str | None
    resume_from: str | None
    reason: str
    checkpoints: list[FoundCheckpoint]
    repairs: list[Move]
    set_aside: list[Moved]
    restored: list[str]


def run(args: argparse.Namespace, print_json: Callable[[object], None]) -> int:
    options = OptionValues(*option_layers({}, os.environ))
    # Only as a path: the checks of a launch would speak of options that this command does not have.
    named = args.folder or options.read(table.CHECKPOINT_DIR, values.path, None)
    root = Path(named or _of_the_newest_job()).absolute()
    if not root.is_dir():
        raise UsageError(f"{root} is no folder; name the one that the script saves in")
    pattern = args.checkpoint_pattern or (None if args.folder else options[table.CHECKPOINT_PATTERN])
    folder = Folder(os.path.abspath(root), Naming(os.path.abspath(root), pattern or ""))
    try:
        restored = [] if args.restore is None else _restore(folder, args.restore)
        account = _account(folder, restored)
    except OSError as error:
        raise UsageError(
            f"cannot use {error.filename or root}: {error.strerror}; check the mount and its rights"
        ) from None
    print_json(account) if args.json else print(printable("\n".join(_render(account))))
    return EXIT_DONE


def _of_the_newest_job() -> str:
    try:
        saved = LoggedJob(None, os.environ).summary().checkpoint
    except FtrunError:
        saved = None
    if saved is None or saved.folder is None:
        raise UsageError(
            "no job that was started from here has been seen to save; name the folder: ftctl checkpoints DIR"
        )
    return saved.folder


def _restore(folder: Folder, wanted: str) -> list[str]:
    if rival := folder.ownership.rival(""):
        raise UsageError(f"{folder.root} belongs to {rival}; stop that job first")
    items = list_set_aside(Path(folder.root))
    if not items:
        raise UsageError(f"nothing has been set aside in {folder.root}")
    name = os.path.relpath(wanted, folder.root) if os.path.isabs(wanted) else os.path.normpath(wanted)
    chosen = [
        item for item in items if not wanted or name in (item.name, item.batch) or item.name.startswith(f"{name}/")
    ]
    if not chosen:
        raise UsageError(
            f"{wanted} has not been set aside; these have: {some_of(dict.fromkeys(it.name for it in items))}"
        )
    aside = folder.aside()
    try:
        said = [restore(Path(folder.root), item, aside) for item in chosen if item.batch == chosen[0].batch]
    finally:
        aside.close()
    # The user has brought these back, so from now on only their own formats may speak against them.
    folder.fold_parts(())
    if folder.notes.find(RECORD_FILE):
        folder.write_record(FolderRecord(resume_from=folder.record().resume_from))
    return said


def _account(folder: Folder, restored: list[str]) -> Account:
    survey = Chooser(folder, Witnessed()).survey()
    torn = [
        FoundCheckpoint(it.name, False, f"its job was not seen to finish it, and {it.reason}", 0.0)
        for it in survey.torn
    ]
    judged = [
        FoundCheckpoint(it.name, not it.defect, _standing(it), it.contents.modified_ns / 1e9) for it in survey.judged
    ]
    undoings = [
        Move("put back" if it.save.is_reused else "set aside", it.name, f"torn: {it.reason}") for it in survey.torn
    ]
    resume_from, reason = _choice(survey)
    return Account(
        folder=folder.root,
        owner=str(survey.rival) if survey.rival else None,
        resume_from=resume_from,
        reason=reason,
        checkpoints=torn + [it for it in judged if all(it.name != other.name for other in torn)],
        repairs=undoings + [Move(it.action, os.path.relpath(it.path, folder.root), it.reason) for it in survey.repairs],
        set_aside=[Moved(item.name, str(item.path)) for item in list_set_aside(Path(folder.root))],
        restored=restored,
    )


def _choice(survey: Survey) -> tuple[str | None, str]:
    """What a launch would resume from, and why."""
    for torn in survey.torn:
        if torn.restores and any(file.kept for file in torn.files.values()):
            name = torn.earlier[-1].name if torn.earlier else torn.name
            return name, f"resume from {name}, as it was before the last save began"
    if survey.refusal:
        return None, f"stop: {survey.refusal}"
    if survey.unrecognised:
        return None, f"leave it to the script: {some_of(survey.unrecognised)} not recognised; see --checkpoint-pattern"
    if not survey.whole:
        return None, "start from zero: there is no checkpoint"
    top = survey.whole[0]
    pointer = next((it for it in survey.found.pointers if it.names_it(top.path)), None)
    why = f"because {os.path.basename(pointer.path)} names it" if pointer else "the newest complete checkpoint"
    return top.name, f"resume from {top.name}, {why}"


def _standing(found: Candidate) -> str:
    return found.defect or ("its job was seen to finish it" if found.save else "its format shows nothing wrong")


def _render(account: Account) -> Iterator[str]:
    yield from account.restored
    yield account.folder + (f" belongs to {account.owner}, so no other job moves anything" if account.owner else "")
    width = max((len(found.name) for found in account.checkpoints), default=0)
    for found in account.checkpoints:
        age = f"{duration(max(time.time() - found.saved_at, 0))} old" if found.saved_at else ""
        yield f"  {found.name:{width}}  {'complete' if found.complete else 'torn':8}  {age:>14}  {found.reason}"
    yield f"a launch would {account.reason}"
    for move in account.repairs:
        action = {"copy": "make again", "point": "correct"}.get(move.action, move.action)
        yield f"  and first {action} {move.name} ({move.reason})"
    if account.set_aside:
        yield "set aside, the latest first (--restore [NAME] undoes a move):"
        yield from (f"  {moved.name}  in {os.path.dirname(moved.path)}" for moved in account.set_aside[:20])

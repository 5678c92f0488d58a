"""`ftctl checkpoints`: what a folder holds, what a launch would do there and why, and undoing that."""

from __future__ import annotations

import argparse
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from ftrun.checkpoint.folder import CheckpointFolder, Survey
from ftrun.checkpoint.inspect.judge import Verdict
from ftrun.checkpoint.repair.restore import list_set_aside, restore
from ftrun.ctl.job import LoggedJob
from ftrun.errors import EXIT_DONE, FtrunError, UsageError
from ftrun.launcher.options import table, values
from ftrun.launcher.options.cli import option_layers
from ftrun.launcher.options.sources import OptionValues
from ftrun.text import printable
from ftrun.words import duration, some_of

_SHOWN = 5  # of each series


class Found(Struct):
    name: str
    complete: bool
    reason: str
    saved_at: float


class Move(Struct):
    action: str
    name: str
    reason: str


class Moved(Struct):
    name: str
    path: str


class Account(Struct, kw_only=True):
    """With --json, these fields are the output."""

    format: int = 1
    folder: str
    owner: str | None
    resume_from: str | None
    reason: str
    checkpoints: list[Found]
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
    try:
        restored = [] if args.restore is None else _restore(CheckpointFolder(root, pattern), args.restore)
        account = _account(CheckpointFolder(root, pattern), restored)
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


def _restore(folder: CheckpointFolder, wanted: str) -> list[str]:
    if rival := folder.ownership.rival(""):
        raise UsageError(f"{folder.root} belongs to {rival}; stop that job first")
    items = list_set_aside(folder.root)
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
    aside = folder.aside(folder.look(fresh=True))
    try:
        said = [restore(folder.root, item, aside) for item in chosen if item.batch == chosen[0].batch]
    finally:
        aside.close()
    folder.forget({item.name for item in chosen})
    return said


def _account(folder: CheckpointFolder, restored: list[str]) -> Account:
    survey = folder.survey()
    judges = [judge for judge in survey.look.judges if judge.are_checkpoints]
    verdicts = [verdict for judge in judges for verdict in itertools.islice(judge.verdicts(), _SHOWN)]
    return Account(
        folder=str(folder.root),
        owner=str(survey.rival) if survey.rival else None,
        resume_from=survey.whole[0].name if survey.whole else None,
        reason=_why(survey),
        checkpoints=[Found(it.candidate.name, not it.defect, _standing(it), it.found.saved_at) for it in verdicts],
        repairs=[Move(repair.action, repair.name, repair.reason) for repair in survey.torn],
        set_aside=[Moved(item.name, str(item.path)) for item in list_set_aside(folder.root)],
        restored=restored,
    )


def _why(survey: Survey) -> str:
    if survey.lost:
        return f"stop: no checkpoint is whole, though some were ({survey.lost}); --resume-from=none starts afresh"
    if survey.unrecognised:
        return f"leave it to the script: {some_of(survey.unrecognised)} not recognised; see --checkpoint-pattern"
    if not survey.whole:
        return "start from zero: there is no checkpoint"
    top = survey.whole[0]
    judge, candidate = survey.look.find(top.name) or (None, None)
    if judge and judge.pointer and judge.pointer[1] == candidate:
        return f"resume from {top.name}, because {judge.pointer[0].entry.path} names it"
    if top.verdict and top.verdict.safe:
        return f"resume from {top.name}, as it was before its last save"
    return f"resume from {top.name}, the newest complete checkpoint"


def _standing(verdict: Verdict) -> str:
    if verdict.save is None:
        return verdict.defect or "its format shows nothing wrong"
    if verdict.save.under_way:
        return (
            f"its job was not seen to finish it, {f'and {verdict.defect}' if verdict.defect else 'but it looks whole'}"
        )
    return verdict.defect or "its job was seen to finish it"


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

"""Putting saves into the protocol's terms, in which they are compared between nodes and between generations."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from ftrun.ledger import Save, shortfall
from ftrun.rendezvous.protocol.records import Checkpoint, Plan, line
from ftrun.saves import names
from ftrun.saves.choose import Survey
from ftrun.saves.folder import Folder
from ftrun.saves.judge import Candidate, paths_of

_BY_STEPS = 1  # the series of all saves whose names say nothing of their order


@dataclass(frozen=True)
class Completed:
    """A save that has just been found to be complete."""

    checkpoint: Checkpoint
    folder: str
    saved_at: float
    steps_before: int = 0  # in its generation
    is_late: bool = False


def describe(found: Candidate, named: Folder | None) -> Checkpoint:
    """The protocol's record for a checkpoint that was found in a folder. `named` is --checkpoint-dir, if given."""
    return _checkpoint(found.name, found.folder, found.save, found.contents.digest, named)


def completed_by(save: Save, named: Folder | None) -> Completed:
    name = save.name or (f"a save into a buffer{'' if save.step is None else f' at step {save.step}'}")
    checkpoint = _checkpoint(name, save.folder, save, str(save.modified_ns or save.key[1:]), named)
    return Completed(checkpoint, save.folder, save.modified_ns / 1e9 or time.time(), save.tick, save.is_late)


def last_in_time(ledger: Sequence[Save], plan: Plan, named: Folder | None) -> Checkpoint | None:
    """The last save that this generation completed before its failure, whether it is still on disk or not.

    Saves that hold an optimizer go before those that do not.
    """
    own = [it for it in ledger if it.key[:2] == (plan.job, plan.generation) and not it.is_late]
    own = [it for it in own if named is None or it.is_remote or it.folder == named.root]
    complete = [it for it in own if (it.is_checkpoint or it.is_remote) and not shortfall(it, ledger)]
    last = max(reversed(complete), key=lambda it: ("optimizer" in it.holds, it.is_checkpoint), default=None)
    return completed_by(last, named).checkpoint if last else None


def files_to_resume(name: str, path: str, survey: Survey | None) -> dict[str, list[str]]:
    """The files that a resuming script may read, by the name of their checkpoint.

    That covers the agreed checkpoint, and others that a script may take for the newest, such as last.pt.
    """
    chosen = next((it for it in (survey.whole if survey else ()) if it.name == name), None)
    if not (survey and chosen):
        return {name: [path]}
    saved_with_it = paths_of(chosen.save, all_entries=True) if chosen.save else ()
    newest = [series[0][0] for series in survey.found.series]  # the main path of each series' newest save
    named_last = [it for it in newest if names.parse(it).is_last]
    # The best, final or averaged weights are left out.
    aliases = {os.path.basename(it): [it] for it in (*saved_with_it, *named_last) if not names.parse(it).is_extra}
    return aliases | {name: [*chosen.contents.files] or [*chosen.contents.paths]}


def _checkpoint(name: str, folder: str, save: Save | None, digest: str, named: Folder | None) -> Checkpoint:
    """Build the protocol's record for a save.

    The number in its name puts it in order. The step does so instead if the name is reused, or if the name has no
    number and the script stores counters in the save.
    """
    parsed = names.parse("" if save and save.is_remote else name)
    order, series = parsed.order, zlib.crc32(os.fsencode(parsed.series))
    step, mark = (save.step, save.mark) if save else (None, None)
    goes_by_step = save and (save.is_reused if order else mark is not None)
    if goes_by_step and step is not None:
        order, series = (step,), _BY_STEPS
    return Checkpoint(
        name=line(name),
        folder="" if named and folder == named.root else line(folder),
        order=order,
        stamp="" if parsed.order else digest,
        series=series,
        step=parsed.step if step is None else step,
        mark=mark if series == _BY_STEPS else None,
        is_remote=save is not None and save.is_remote,
    )

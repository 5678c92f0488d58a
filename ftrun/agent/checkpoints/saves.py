"""The job's saves as the protocol needs them: listings between generations, and a watch while ranks run.

All work on files is done on one thread, in the order in which the ranks have reported it.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from ftrun import ledger
from ftrun.agent.checkpoints.describing import Completed, completed_by, describe, files_to_resume, last_in_time
from ftrun.agent.checkpoints.folders import Folders
from ftrun.agent.reporting.reporter import Reporter
from ftrun.errors import UsageError
from ftrun.journal.events import CheckpointSeen
from ftrun.ledger import Change
from ftrun.node.offloop import OffLoop
from ftrun.node.processes import identity
from ftrun.node.processes.channel import Answer
from ftrun.outcome import LastSave
from ftrun.rendezvous.protocol.policy import is_date
from ftrun.rendezvous.protocol.records import Checkpoint, Listing, Plan, Settlement, line
from ftrun.saves.choose import Survey
from ftrun.saves.folder import RECORD_FILE
from ftrun.saves.settle import UNDECODABLE, is_rolling_back, start_of
from ftrun.settings import Settings
from ftrun.snapshots.slot import Claimant

LOOK_TIMEOUT_S = 20.0  # without any progress
MOVE_TIMEOUT_S = 600.0  # making last.ckpt again may be a large write
_SETTLE_TRIES, _SETTLE_RETRY_S = 4, 0.25
_IDLE_SHARE = 300  # time between looks for saves that no rank reports, as a multiple of what one costs
T = TypeVar("T")


class Saves:
    """The agent's async front to `Folders`. It lasts for the whole job.

    A mount can hang, so each call goes to one thread and has a deadline. Methods that are not async only queue their
    work.
    """

    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._settings, self._reporter = settings, reporter
        self._said: list[str] = []
        self.folders = Folders(settings, self._said.append)
        self._mount = OffLoop(str(settings.checkpoint_dir or "the checkpoint folder"))
        self._generation = self._settled = self._failed_tries = 0
        self._survey: Survey | None = None  # the last
        self._survey_due, self._failed_at = 0.0, float("inf")
        self._device: int | None = None  # of the folder, when it held a checkpoint
        self._journalled: tuple[str, float] | None = None
        self._maybe_new: Checkpoint | None = None
        self.newest: Checkpoint | None = None
        self.last_save: LastSave | None = None  # how far the job has come on disk
        self.saved_at: dict[str, float] = {}  # of the whole ones, by name

    @property
    def has_begun_a_save(self) -> bool:
        """Whether this generation's ranks have. On a slow mount, the follower may still be the last generation's."""
        follower = self.folders.follower
        shares = follower.shares if follower and follower.log.generation == self._generation else ()
        return any(save.tick or save.is_checkpoint for save in shares)

    @property
    def has_kept_any(self) -> bool:
        """Whether ftrun has kept any old version of a file in this generation, and so may have filled the disk."""
        return bool(self.folders.follower and self.folders.follower.has_kept_any)

    def path_of(self, checkpoint: Checkpoint) -> str:
        """The checkpoint's path on this node.

        Raises UsageError for a name that leads out of its folder, which no agent would have put into the plan.
        """
        folder, name = checkpoint.folder or os.path.abspath(self._settings.checkpoint_dir or ""), checkpoint.name
        if name != self._settings.resume_from and (name.startswith("/") or ".." in name.split("/")):
            raise UsageError(f"the checkpoint {name!r} is not inside {folder}")
        return os.path.join(folder, name)

    def files_to_resume(self, checkpoint: Checkpoint) -> dict[str, list[str]]:
        return files_to_resume(checkpoint.name, self.path_of(checkpoint), self._survey)

    async def open(self) -> None:
        """Read what is remembered of the folder, and check --resume-from. Raises UsageError if that cannot be used."""

        def work() -> None:
            self.folders.open()
            if (folder := self.folders.named) and is_rolling_back(folder):
                survey = (chooser := self.folders.chooser(folder)).survey()
                if not survey.torn:
                    start_of(folder, chooser, survey)
            elif folder and folder.resume_from:
                record = folder.notes.find(RECORD_FILE) or folder.notes.find("saves.json")
                self._said.append(
                    f"--resume-from={folder.resume_from} was applied before; to repeat it, remove {record}"
                )

        with suppress(OSError):
            await self._call(work, LOOK_TIMEOUT_S if self.folders.named else 1)

    def begin(self, plan: Plan, is_first_node: bool) -> None:
        self._generation, self._failed_at = plan.generation, float("inf")
        agreed = self.path_of(plan.checkpoint) if plan.checkpoint else ""
        self._start(partial(self.folders.begin, plan, is_first_node, agreed))

    def failed(self, is_for_space: bool) -> None:
        self._failed_at = time.time()
        self._start(partial(self.folders.failed, is_for_space))

    def tell(self, change: Change, rank: int) -> None:
        self._start(partial(self.folders.change, change, rank))

    async def ask(self, change: Change, rank: int) -> Answer:
        return await self._call(partial(self.folders.change, change, rank))

    def loaded(self, path: str) -> None:
        self._start(partial(self.folders.loaded, path))

    def resumed(self, has_resumed: bool) -> None:
        self._start(partial(self.folders.resumed, has_resumed))

    async def earlier_work_at(self, change: Change) -> str | None:
        return await self._call(partial(self.folders.earlier_work_at, change))

    async def lack_of_room(self) -> str:
        with suppress(OSError):
            return await self._call(self.folders.lack_of_room, 1)
        return ""

    async def claim(self, root: Path, claimant: Claimant) -> str | None:
        return await self._call(partial(self.folders.claim, root, claimant))

    async def follow(self, is_first_node: bool, has_hook: bool) -> list[Completed]:
        """Return the saves that have been completed since the last call. This is called while the ranks run.

        Only the first node also looks for saves that no rank reports.
        """
        with suppress(OSError):
            completed = await self._take_completed(self.folders.poll)
            if is_first_node and time.monotonic() >= self._survey_due:
                began = time.process_time()
                survey = await self._call(partial(self.folders.look_for_unreported, has_hook))
                self._survey_due = time.monotonic() + _IDLE_SHARE * (time.process_time() - began)
                completed += self._unreported(survey) if survey else []
            return completed
        return []

    def forget_settlements(self) -> None:
        self._settled = 0

    async def conclude(self, succeeded: bool) -> list[Completed]:
        """Return the last saves that were completed. This is called once the ranks are gone."""
        with suppress(OSError):
            return await self._take_completed(partial(self.folders.conclude, succeeded), timeout_s=5)
        return []

    async def look(self, plan: Plan, fresh: bool = True) -> Listing | None:
        """List the checkpoint folder for the leader. If the node cannot look, the listing says why."""
        try:
            return await self._call(partial(self._listing, plan, fresh))
        except OSError as error:
            return Listing(error=line(str(error)), settled=self._settled)
        finally:
            if self._survey:
                self._note(self._survey)

    async def settle(self, order: Settlement) -> None:
        """Carry out the leader's order to set saves aside.

        An order that fails stays open, so the agent's loop calls this again. After a few tries it counts as done, and
        the leader learns from the next listing what is still torn.
        """
        will_retry = self._failed_tries + 1 < _SETTLE_TRIES
        done = order.persist or await self._repair(partial(self._carry_out, order), MOVE_TIMEOUT_S, will_retry)
        self._failed_tries = 0 if done else self._failed_tries + 1
        if 0 < self._failed_tries < _SETTLE_TRIES:
            await asyncio.sleep(_SETTLE_RETRY_S)
        else:
            self._settled, self._failed_tries = order.number, 0

    async def end(self, plan: Plan | None, are_all_ranks_gone: bool) -> None:
        """Close the folders when the agent exits.

        Torn saves are undone if that is safe, so the same command works again.
        """
        succeeded = plan is not None and plan.phase == "succeeded"

        def work() -> list[str]:
            if plan:
                self.folders.hear(plan)
            must_undo = are_all_ranks_gone and not succeeded and self.folders.follower is not None
            said = self.folders.settle(lambda settler: list(settler.undo_what_is_sure())) if must_undo else []
            if plan and plan.phase == "failed":
                said += dict.fromkeys(self.folders.first_alarm.put_back())
            self.folders.first_alarm.drop()
            self._survey = self.folders.close(succeeded, are_all_ranks_gone)
            return said

        if await self._repair(work, 5) and self._survey:  # so that the journal has the last save
            self._note(self._survey)

    async def _call(self, work: Callable[[], T], timeout_s: float = LOOK_TIMEOUT_S) -> T:
        """Run `work` on the folder's thread and wait for it. Then print what it has left in `_said`."""
        try:
            return await self._mount.call(work, timeout_s, lambda: self.folders.reads)
        finally:
            while self._said:
                self._reporter.say_once(self._said.pop(0))

    def _start(self, work: Callable[[], object]) -> None:
        """Queue `work` for the folder's thread, without waiting for it."""

        def guarded() -> None:
            try:
                with suppress(OSError):
                    work()
            except Exception as error:  # a fault in watching a save must not end the job
                self._said.append(f"internal error in following a save, please report it: {error!r}")

        self._mount.start(guarded)

    async def _repair(self, work: Callable[[], list[str]], timeout_s: float, will_retry: bool = False) -> bool:
        """Run `work`, and print the sentences that it returns. Returns False if it failed."""
        try:
            for sentence in await self._call(work, timeout_s):
                self._reporter.say(sentence)
        except OSError as error:
            if will_retry and isinstance(error, FileNotFoundError):  # another node has just made the same move
                return False
            why = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
            self._reporter.say_once(
                f"could not put the checkpoint folder in order ({why}), so an unfinished save may still be there; "
                "check that the folder is mounted, can be written and has free space"
            )
            return False
        return True

    def _carry_out(self, order: Settlement) -> list[str]:
        """Undo the torn saves, and set aside those that are newer than the agreed one.

        If this node's newest checkpoint is not the one that the order knew of, no whole save is set aside.
        """
        whole = [it.name for it in self._survey.whole] if self._survey else []
        why = f"not every node sees it; the agreed checkpoint is {order.keep}" if self.folders.named else ""
        why = (UNDECODABLE if order.rejection else why) if whole[:1] == [order.newest] else ""
        return self.folders.settle(lambda settler: list(settler.settle(order.keep, why)))

    def _listing(self, plan: Plan, fresh: bool) -> Listing | None:
        self.folders.hear(plan)
        folder, saved = self.folders.main, last_in_time(self.folders.known(), plan, self.folders.named)
        serial = ledger.digest(plan.ledger)
        if folder is None:
            return Listing(saved=saved, ledger_serial=serial, settled=self._settled) if saved or plan.ledger else None
        survey = self._survey = self.folders.chooser(folder, fresh).survey()
        device = os.stat(next(path for path in (Path(folder.root), *Path(folder.root).parents) if path.exists())).st_dev
        if self._device is None and (survey.whole or survey.ledger):
            self._device = device
        owner = folder.ownership.living(wait=False)
        is_late = [
            it.save.is_late if it.save else it.contents.modified_ns / 1e9 > self._failed_at for it in survey.whole
        ]
        must_roll_back = is_rolling_back(folder) and not survey.rival
        torn = [f"{it.name}: {it.reason}" for it in survey.torn] + ["--resume-from"] * must_roll_back
        return Listing(
            whole=tuple(describe(it, self.folders.named) for it in survey.whole),
            late=_leading(is_late),
            ours=_leading([it.is_ours for it in survey.whole]),
            saved=saved,
            foreign=survey.rival is not None,
            writer=owner.member if owner and owner.job == plan.job and owner.member != identity.member_id() else "",
            emptied=not survey.whole and device == self._device,
            ledger_serial=serial,
            torn=line(next(iter(torn), "") or next((f"{it.path}: {it.reason}" for it in survey.repairs), "")),
            is_provisional=bool(torn),
            refusal=line(survey.refusal),
            unrecognised=bool(survey.unrecognised) and folder.is_named,
            settled=self._settled,
        )

    async def _take_completed(
        self, look: Callable[[], list[ledger.Save]], timeout_s: float = LOOK_TIMEOUT_S
    ) -> list[Completed]:
        completed = [completed_by(save, self.folders.named) for save in await self._call(look, timeout_s)]
        for save in completed:
            self._note_newest(save.checkpoint, save.saved_at, save.folder)
        return completed

    def _unreported(self, survey: Survey) -> list[Completed]:
        """The folder's newest save, if it is new, is this job's, and has not changed since the last look."""
        top = survey.whole[0] if survey.whole else None
        before, self._maybe_new = self._maybe_new, describe(top, self.folders.named) if top else None
        if not (top and self._maybe_new and self._maybe_new == before != self.newest and top.is_ours):
            return []
        self._note_newest(self._maybe_new, top.contents.modified_ns / 1e9, top.folder)
        return [Completed(self._maybe_new, top.folder, top.contents.modified_ns / 1e9)]

    def _note(self, survey: Survey) -> None:
        if survey.whole:
            top, last_save = survey.whole[0], self.last_save
            self._note_newest(describe(top, self.folders.named), top.contents.modified_ns / 1e9, top.folder)
            # Another job's saves are no progress of ours. One from before this job counts only if its name shows a
            # step.
            if survey.rival or not (top.is_ours or (self.last_save and self.last_save.position)):
                self.last_save = last_save
        self.saved_at = {line(it.name): it.contents.modified_ns / 1e9 for it in survey.whole}
        folder = self.folders.named
        if survey.rival and folder:
            self._reporter.say_once(
                f"{folder.root} belongs to {survey.rival}; this job runs, but ftrun changes nothing there"
            )
        if survey.unrecognised and folder:
            self._reporter.say_once(
                f"nothing in --checkpoint-dir is recognised as a checkpoint ({', '.join(survey.unrecognised)}), so the "
                "script must find its own; name them with --checkpoint-pattern"
            )

    def _note_newest(self, checkpoint: Checkpoint, saved_at: float, folder: str) -> None:
        self.newest, self.saved_at = checkpoint, {checkpoint.name: saved_at}
        self.last_save = LastSave(checkpoint.series, () if is_date(checkpoint.order) else checkpoint.order)
        if (checkpoint.name, saved_at) != self._journalled:
            self._journalled = checkpoint.name, saved_at
            self._reporter.record(CheckpointSeen(name=checkpoint.name, saved_at=saved_at, folder=line(folder)))


def _leading(flags: list[bool]) -> int:
    """How many of the flags are true before the first that is false."""
    return [*flags, False].index(False)

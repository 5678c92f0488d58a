"""The checkpoint folder as the protocol needs it: listings between generations, and a watch while ranks run."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from ftrun.agent.checkpoints.folders import Folders
from ftrun.agent.reporting.reporter import Reporter
from ftrun.checkpoint.folder import Survey, Whole
from ftrun.checkpoint.follow import Activity, Completed, Follower
from ftrun.checkpoint.record import RECORD_FILE
from ftrun.journal.events import Saved
from ftrun.ledger import Ledger
from ftrun.node.offloop import OffLoop
from ftrun.node.processes.channel import Answer, Intent
from ftrun.outcome import LastSave
from ftrun.rendezvous.protocol.policy import is_date
from ftrun.rendezvous.protocol.records import Checkpoint, Listing, Plan, Settlement, line
from ftrun.settings import Settings

LOOK_TIMEOUT_S = 20.0  # without any progress
MOVE_TIMEOUT_S = 600.0  # making last.ckpt again may be a large write
_SETTLE_TRIES, _SETTLE_RETRY_S = 4, 0.25
_IDLE_SHARE = 300  # time between looks, as a multiple of what one costs
_SURVEY_EVERY_S = 3.0
T = TypeVar("T")


def _as_record(found: Whole) -> Checkpoint:
    return Checkpoint(
        name=line(found.name), order=found.order, stamp=found.stamp, series=found.series, reached=found.reached
    )


class Saves:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._settings, self._reporter = settings, reporter
        self._said: list[str] = []
        self.folders = Folders(settings, self._said.append)
        self._mount = OffLoop(str(settings.checkpoint_dir or "the checkpoint folder"))
        self._copier = OffLoop("a safe copy")
        self._copying: asyncio.Task[None] | None = None
        self._settled = self._failed_tries = 0
        self._is_following = False  # until the first repair after a generation
        self._look_due = self._survey_due = 0.0
        self._device: int | None = None  # of the folder, when it held a checkpoint
        self._unrecognised_before = self._told_unrecognised = False
        self._journalled: tuple[str, float] | None = None
        self._timely: Completed | None = None
        self.newest: Checkpoint | None = None
        self.last_save: LastSave | None = None  # how far the job has come on disk
        self.saved_at: dict[str, float] = {}  # of the whole ones, by name

    @property
    def main(self) -> Follower | None:
        return self.folders.main

    @property
    def ledger(self) -> Ledger | None:
        """If this node has anything to add to the plan's."""
        folder = self.main.folder if self.main else None
        if folder and (folder.ownership.held or folder.record.ledger.provisional):
            return folder.record.ledger
        return None

    async def _call(self, work: Callable[[], T], timeout_s: float = LOOK_TIMEOUT_S) -> T:
        def reads() -> int:
            return sum(follower.folder.inspector.reader.reads for follower in self.folders.followers)

        try:
            return await self._mount.call(work, timeout_s, reads)
        finally:
            while self._said:
                self._reporter.say_once(self._said.pop(0))

    async def check_resume_from(self) -> None:
        """Raises UsageError."""
        if self.main and (wanted := self._settings.resume_from):
            with suppress(OSError):
                survey = await self._call(self.main.folder.survey)
                if not self.main.folder.is_rolling_back:
                    record = self.main.folder.notes.find(RECORD_FILE)
                    self._reporter.say_of_all(
                        f"--resume-from={wanted} was applied before; to repeat it, remove {record}"
                    )
                self._note(survey, at_rest=False)

    async def begin(self, plan: Plan, activity: Activity) -> None:
        self.folders.activity, self._timely, self._is_following = activity, None, True
        self._survey_due = time.monotonic() + _SURVEY_EVERY_S
        with suppress(OSError):
            await self._call(partial(self.folders.begin, plan))

    def failed(self, is_for_space: bool) -> None:
        for follower in self.folders.followers:
            follower.failed_at = time.time()
            follower.protector.is_off |= is_for_space  # a quota shows only so

    async def earlier_work_at(self, intent: Intent) -> str | None:
        return await self._call(partial(self.folders.earlier_work_at, intent))

    async def announce(self, intent: Intent, rank: int) -> Answer:
        self._look_due = min(self._look_due, time.monotonic() + 1)
        return await self._call(partial(self.folders.announce, intent, rank))

    async def claim(self, root: Path, is_checkpointers: bool) -> str | None:
        return await self._call(partial(self.folders.claim, root, is_checkpointers))

    async def follow(self, activity: Activity, is_first_node: bool, at_once: bool) -> list[Completed]:
        """While ranks run. One node is enough to look out for saves that no rank announces."""
        self.folders.activity = activity
        if at_once or time.monotonic() >= self._look_due:
            with suppress(OSError):
                cost_s = await self._call(partial(self._observe, is_first_node or at_once, fresh=at_once))
                self._look_due = time.monotonic() + _IDLE_SHARE * cost_s
                if is_first_node and self.folders.named and not self.newest and time.monotonic() >= self._survey_due:
                    began = time.process_time()
                    self._note(await self._call(partial(self.folders.named.folder.survey, False, False)), False)
                    cost_s = time.process_time() - began
                    self._survey_due = time.monotonic() + max(_SURVEY_EVERY_S, _IDLE_SHARE * cost_s)
        if self._copying is None or self._copying.done():
            self._copying = asyncio.create_task(self._copy())
        return self._take_completed()

    def _observe(self, is_first_node: bool, fresh: bool) -> float:
        began = time.thread_time()
        for follower in self.folders.followers:
            if is_first_node or follower.is_busy:
                follower.observe(self.folders.activity, fresh)
        if fresh or any(follower.completed for follower in self.folders.followers if follower is not self.main):
            self.folders.choose_main()
        return time.thread_time() - began

    def _take_completed(self) -> list[Completed]:
        completed: list[Completed] = []
        for follower in self.folders.followers:
            taken, follower.completed = follower.completed, []
            completed += taken if follower is self.main else []
        for save in completed:
            self._timely = self._timely if save.is_late else save
            self.last_save = LastSave(
                save.series, save.reached or (_unless_date(save.order) if save.is_numbered else ())
            )
            self.newest = Checkpoint(name=line(save.name), order=save.order, stamp=str(save.saved_at))
            self.saved_at = {line(save.name): save.saved_at}
            self._journal(save.name, save.saved_at)
        return completed

    async def copy_found(self) -> None:
        def work() -> None:
            if self.main and not self.main.folder.ownership.rival(self.main.folder.job, wait=False):
                self.main.protector.copy_found()

        with suppress(OSError):
            await self._call(work)

    async def _copy(self) -> None:
        for protector in [follower.protector for follower in self.folders.followers]:
            while protector.to_copy:
                saved = protector.to_copy.pop()
                try:
                    await self._copier.call(partial(protector.copy, saved), 24 * 3600)
                    await self._call(partial(protector.copied, saved))
                except OSError as error:
                    self._reporter.say_once(f"cannot keep a safe copy of {saved.name}: {error.strerror or error}")

    def forget_settlements(self) -> None:
        self._settled = 0

    async def look(self, plan: Plan, activity: Activity, fresh: bool = True) -> Listing | None:
        self.folders.activity = activity
        try:
            found = await self._call(partial(self._survey, plan, fresh))
        except OSError as error:
            return Listing(error=line(str(error)), settled=self._settled)
        self._take_completed()
        if found is None or self.main is None:
            return None
        survey, is_emptied = found
        self._note(survey, at_rest=True)
        folder, whole = self.main.folder, survey.whole
        is_late = [
            bool(it.verdict and it.verdict.save and it.verdict.save.late and not it.verdict.safe) for it in whole
        ]
        torn = f"{survey.torn[0].name}: {survey.torn[0].reason}" if survey.torn else ""
        return Listing(
            whole=tuple(map(_as_record, whole)),
            late=_leading(is_late) if folder.ownership.held else 0,
            ours=_leading([it.is_ours for it in whole]),
            saved=self._last_in_time(),
            foreign=survey.rival is not None,
            emptied=is_emptied,
            ledger_serial=max(folder.base.serial, plan.ledger.serial if plan.ledger else 0),
            torn=line(survey.lost or torn or ("--resume-from" if folder.is_rolling_back and not survey.rival else "")),
            had_whole=bool(survey.lost),
            unrecognised=bool(survey.unrecognised),
            settled=self._settled,
        )

    def _survey(self, plan: Plan, fresh: bool) -> tuple[Survey, bool] | None:
        self.folders.hear(plan)
        if self._is_following and any(follower.generation == plan.generation for follower in self.folders.followers):
            self._observe(is_first_node=True, fresh=fresh)  # ranks on other nodes may outlive ours
        if self.main is None:
            return None
        folder = self.main.folder
        survey = folder.survey(fresh)
        device = os.stat(next(path for path in (folder.root, *folder.root.parents) if path.exists())).st_dev
        if self._device is None and (survey.whole or self.main.has_saved or folder.notes.find(RECORD_FILE)):
            self._device = device
        return survey, not survey.whole and device == self._device

    def _last_in_time(self) -> Checkpoint | None:
        if (save := self._timely) is None:
            return None
        stamp = "" if save.is_numbered else str(save.saved_at)
        return Checkpoint(name=line(save.name), order=save.order, stamp=stamp, series=save.series, reached=save.reached)

    async def settle(self, order: Settlement) -> None:
        """An order that fails stays open, and is tried again for a while. Then the leader hears what is still torn."""
        done = order.persist or await self._carry_out(order)
        self._failed_tries = 0 if done else self._failed_tries + 1
        if 0 < self._failed_tries < _SETTLE_TRIES:
            await asyncio.sleep(_SETTLE_RETRY_S)
        else:
            self._settled, self._failed_tries = order.number, 0

    async def _carry_out(self, order: Settlement) -> bool:
        def work() -> list[str]:
            if self.main is None:
                return []
            whole = [found.name for found in self.main.folder.survey().whole]
            knows_more = whole and whole[0] not in (order.keep, order.newest)
            if self.main.folder.is_named:
                return [] if knows_more else self.main.folder.settle(order.keep, order.rejection)
            keep = order.keep if order.keep in whole else next(iter(whole), None)  # nodes may see it differently
            return self.main.folder.settle(keep, order.rejection)

        self._is_following = False
        try:
            for sentence in await self._call(work, MOVE_TIMEOUT_S):
                self._reporter.say(sentence)
        except OSError as error:
            self._reporter.say_once(
                f"trouble in the checkpoint folder: {error.filename or 'it'}: {error.strerror or error}"
            )
            return False
        return True

    async def end(self, activity: Activity, succeeded: bool) -> list[Completed]:
        def work() -> None:
            if self._is_following:
                self._observe(is_first_node=True, fresh=True)
            for follower in self.folders.followers:
                follower.end(succeeded)
            self.folders.choose_main()

        self.folders.activity = activity
        with suppress(OSError):
            await self._call(work, 5)
            if not succeeded and self.main and self._is_following:  # so that the journal has the last save
                self._note(await self._call(partial(self.main.folder.survey, False, False), 2), at_rest=False)
        return self._take_completed()

    def _journal(self, name: str, saved_at: float) -> None:
        if (name, saved_at) != self._journalled:
            self._journalled = name, saved_at
            folder = line(str(self.main.folder.root)) if self.main else ""
            self._reporter.record(Saved(name=line(name), saved_at=saved_at, folder=folder))

    def _note(self, found: Survey, at_rest: bool) -> None:
        say = self._reporter.say_once
        if found.whole:
            top = found.whole[0]
            self.newest = _as_record(top)
            self._journal(top.name, top.saved_at)
            # Training never moves on from the save that a script makes on SIGTERM.
            position = top.reached or (() if top.stamp else _unless_date(top.order))
            if not found.rival and (position or top.is_ours):
                self.last_save = LastSave(top.series, position)
        self.saved_at = {line(it.name): it.saved_at for it in found.whole}
        if found.rival and self.main:
            say(f"{self.main.folder.root} belongs to {found.rival}; this job runs, but ftrun changes nothing there")
        # A first checkpoint that is half written may not look like one yet.
        if found.unrecognised and (at_rest or self._unrecognised_before) and not self._told_unrecognised:
            self._told_unrecognised = True
            say(
                f"nothing in --checkpoint-dir is recognised as a checkpoint ({', '.join(found.unrecognised)}), so the "
                "script must find its own and restarts earn nothing; name them with --checkpoint-pattern"
            )
        self._unrecognised_before = bool(found.unrecognised)


def _unless_date(order: tuple[int, ...]) -> tuple[int, ...]:
    return () if is_date(order) else order


def _leading(flags: list[bool]) -> int:
    return [*flags, False].index(False)

"""Acting on a generation's saves as they are completed: the rehearsal, the ledger, and requests that wait for one."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass

from ftrun.agent.checkpoints.saves import Saves
from ftrun.agent.context import AgentContext
from ftrun.agent.generation.local_ranks import LocalRanks
from ftrun.agent.generation.resume_watch import ResumeWatch
from ftrun.checkpoint.follow import Activity
from ftrun.node.processes.writers import bytes_written
from ftrun.rendezvous.protocol import events
from ftrun.rendezvous.protocol.records import Checkpoint, Plan, Request

_LEDGER_EVERY_S = 30.0
_COPY_FOUND_AFTER_S = 10.0  # unless the script has read it sooner


@dataclass(frozen=True)
class _AtRequest:
    request: Request
    newest: Checkpoint | None
    unsaved_work_s: float


class SaveMonitor:
    def __init__(self, context: AgentContext, plan: Plan, saves: Saves, local: LocalRanks, resume: ResumeWatch) -> None:
        self._context, self._saves, self._local, self._resume = context, saves, local, resume
        self._owes_rehearsal = context.settings.rehearse and plan.rehearsed is None
        self._began_at = time.time()
        self._ledger_due_at = 0.0
        self._has_copied_found = False
        self._at_request: _AtRequest | None = None

    def has_saved_since(self, request: Request | None) -> bool:
        then = self._at_request
        return then is not None and then.request == request and then.newest != self._saves.newest

    def unsaved_work_s(self, request: Request | None) -> float:
        then = self._at_request
        return then.unsaved_work_s if then and then.request == request else float("inf")

    async def watch(self) -> None:
        saves, seat, plan = self._saves, self._context.me.member.seat, self._context.current_plan()
        if not saves.folders.followers:
            return
        is_first_node = seat is not None and seat.group_rank == 0
        request = plan.request if plan and plan.request and plan.request.after_checkpoint else None
        if is_first_node:
            await self._copy_found_for_ranks_without_hook()
        for save in await saves.follow(self._activity(), is_first_node, at_once=request is not None):
            self._context.me.report(events.Saved())
            self._resume.judge(save)
            if self._owes_rehearsal:
                self._owes_rehearsal = False
                self._local.rehearse(save.name)
        self._report_ledger()
        if request is None:
            self._at_request = None
        elif not (self._at_request and self._at_request.request == request):
            unsaved_work_s = time.time() - max([self._began_at, *saves.saved_at.values()])
            self._at_request = _AtRequest(request, saves.newest, unsaved_work_s)

    async def _copy_found_for_ranks_without_hook(self) -> None:
        has_waited = self._resume.has_read or time.time() - self._began_at > _COPY_FOUND_AFTER_S
        if self._saves.main and has_waited and not (self._resume.has_hook or self._has_copied_found):
            self._has_copied_found = True
            self._resume.stop_watching_reads()
            await self._saves.copy_found()

    def _report_ledger(self) -> None:
        """Now and then, in case this node is lost. The teardown reports the final one."""
        ledger, me = self._saves.ledger, self._context.me
        if ledger and ledger != me.member.ledger and time.monotonic() >= self._ledger_due_at:
            self._ledger_due_at = time.monotonic() + _LEDGER_EVERY_S
            me.report(events.SavesSeen(ledger))

    def _activity(self) -> Activity:
        running = [rank.child.pid for rank in self._local.ranks if rank.status is None]
        pids = running if self._resume.has_hook else self._context.children.job_pids()
        return Activity(self._resume.steps, bytes_written([os.getpid(), *pids]))

"""A generation's saves as they happen: answering the ranks, the rehearsal, and requests that wait for a save."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from ftrun.agent.checkpoints.saves import Saves
from ftrun.agent.context import AgentContext
from ftrun.agent.generation.local_ranks import LocalRanks
from ftrun.agent.generation.resume_watch import ResumeWatch
from ftrun.ledger import Ledger
from ftrun.node.processes.channel import Answer, Changing, answer
from ftrun.node.processes.rank import Rank
from ftrun.rendezvous.protocol import events
from ftrun.rendezvous.protocol.decide import CATCH_UP_S
from ftrun.rendezvous.protocol.records import Checkpoint, EndRequest, Plan

_SHARE_EVERY_S = 2.0


@dataclass(frozen=True)
class _AtRequest:
    """How things stood when a request that waits for a checkpoint was first seen."""

    request: EndRequest
    newest: Checkpoint | None
    unsaved_work_s: float


class SaveMonitor:
    """Passes the ranks' reports about files on to `Saves`, and acts on each save that is completed."""

    def __init__(self, context: AgentContext, plan: Plan, saves: Saves, local: LocalRanks, resume: ResumeWatch) -> None:
        self._context, self._saves, self._local, self._resume = context, saves, local, resume
        self._owes_rehearsal = context.settings.rehearse and plan.rehearsed is None
        self._began_at = time.time()
        self._generation, self._share_due_at = plan.generation, 0.0
        self._answers: set[asyncio.Task[None]] = set()
        self._at_request: _AtRequest | None = None

    def has_saved_since(self, request: EndRequest | None) -> bool:
        then = self._at_request
        return then is not None and then.request == request and then.newest != self._saves.newest

    def unsaved_work_s(self, request: EndRequest | None) -> float:
        then = self._at_request
        return then.unsaved_work_s if then and then.request == request else float("inf")

    def hear(self, rank: Rank, change: Changing) -> None:
        """Take a rank's report of a change to a file. If the rank waits for an answer, it gets one from a new task."""
        if change.answer_fd < 0:
            self._saves.tell(change, rank.spec.rank)
        else:
            self._answers.add(task := asyncio.create_task(self._answer(rank, change)))
            task.add_done_callback(self._answers.discard)

    def close(self) -> None:
        for task in self._answers:
            task.cancel()

    async def watch(self) -> None:
        saves, seat, plan = self._saves, self._context.me.member.seat, self._context.current_plan()
        request = plan.request if plan and plan.request and plan.request.after_checkpoint else None
        for save in await saves.follow(seat is not None and seat.group_rank == 0, self._resume.has_hook):
            self._context.me.report(events.SaveCompleted())
            self._resume.judge(save)
            if self._owes_rehearsal:
                self._owes_rehearsal = False
                self._local.rehearse(save.checkpoint)
        self._report_share()
        if request is None:
            self._at_request = None
        elif not (self._at_request and self._at_request.request == request):
            unsaved_work_s = time.time() - max([self._began_at, *saves.saved_at.values()])
            self._at_request = _AtRequest(request, saves.newest, unsaved_work_s)

    async def _answer(self, rank: Rank, change: Changing) -> None:
        reply = Answer()
        try:
            if await self._is_left_behind():
                reply = Answer(refused=True)
                return
            with suppress(OSError):
                await self._resume.before(rank, change)
                reply = await self._saves.ask(change, rank.spec.rank)
        except Exception as error:  # a fault in watching a save must not keep it from being made
            self._context.reporter.say_once(f"internal error in following a save, please report it: {error!r}")
        finally:
            if reply.refused:
                self._context.reporter.say_once("the job has gone on without this node, so its ranks may not save")
            answer(change, reply)

    async def _is_left_behind(self) -> bool:
        """Whether the job has gone on without this node.

        Just after a suspension, this first waits for the current plan.
        """
        clock = self._context.clock
        while clock.now() < clock.resumed_at + CATCH_UP_S:
            await asyncio.sleep(0.05)
        plan = self._context.current_plan()
        return plan is not None and (plan.generation > self._generation or plan.phase == "gathering")

    def _report_share(self) -> None:
        """Report this node's share of the saves now and then, in case the node is lost.

        The teardown reports the last.
        """
        share, me = self._saves.folders.share, self._context.me
        if share != (me.member.ledger or Ledger()) and time.monotonic() >= self._share_due_at:
            self._share_due_at = time.monotonic() + _SHARE_EVERY_S
            me.report(events.SavesSeen(share))

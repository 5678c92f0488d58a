"""This node's share of one generation: starting its ranks, and telling how they end."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ftrun.agent.checkpoints.saves import Saves
from ftrun.agent.context import AgentContext
from ftrun.agent.generation.failures import Evidence, FailedRank, describe
from ftrun.agent.standbys import Standbys
from ftrun.journal.events import Failed
from ftrun.node.memory import OomWatch
from ftrun.node.processes import error_files, tree
from ftrun.node.processes.channel import Diverged, Exiting, Message
from ftrun.node.processes.rank import Rank, RankSpec
from ftrun.node.processes.watchdog import WatchdogLine, find_watchdog_line
from ftrun.rendezvous.protocol import events
from ftrun.rendezvous.protocol.records import Cause, Checkpoint, line

# A scheduler signals ranks and agents together, and a rank may die of it before its agent has heard anything.
_STOP_STATUSES = {status for n in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP) for status in (-n, 128 + n)}
_STOP_SIGNAL_WAIT_S = 0.5
_WATCHDOG_CHECK_S = 0.5

_SAVED_OUT_OF_SIGHT = (
    "the script saved its state into a buffer, as it would for an upload; ftrun cannot see where that went, so check "
    "in the script's own output that it resumes from there"
)


class LocalRanks:
    """Starts this node's ranks, and reports to the protocol when one fails or all have finished.

    Each sign of a failure starts an "inquest": a task that gathers the evidence on that rank and makes a Cause of it.
    """

    def __init__(
        self,
        context: AgentContext,
        gpu_label: Callable[[int], str | None],
        on_message: Callable[[Rank, Message], None],
        is_in_checkpoint: Callable[[str], bool],
        saves: Saves,
    ) -> None:
        self._context, self._me, self._gpu_label = context, context.me, gpu_label
        self._on_message, self._is_in_checkpoint = on_message, is_in_checkpoint
        self._saves = saves
        self.ranks: list[Rank] = []
        self.failed: set[int] = set()
        self._memory_bytes: dict[int, int] = {}  # by rank
        self._oom = OomWatch()
        self._inquests: dict[int, asyncio.Task[None]] = {}
        self._failed_before_teardown: set[int] | None = None  # None until the teardown has begun

    def start(self, specs: Sequence[RankSpec], standbys: Standbys) -> None:
        for spec in specs:
            rank = Rank(spec, self._on_message, self._on_news, self._context.reporter.say_once)
            try:
                if process := standbys.take(spec, self._me.member.generation):
                    rank.adopt(process)
                else:
                    rank.start(self._context.children)
            except (OSError, ValueError) as error:
                cause = self._identify(rank).cause("crash", f"could not be started: {error}")
                self._fail(rank, replace(cause, permanent=not isinstance(error, BlockingIOError | MemoryError)))
                return
            self.ranks.append(rank)
            self._context.delivery.follow(rank.relays)

    def divergence(self, rank: Rank, told: Diverged) -> Cause:
        """The Cause for a rank's report that its weights or loss are no longer finite."""
        who, step = self._identify(rank), self._steps_before(told.steps_before) + (told.loss_step or told.step)
        if told.what == "loss":
            what = (
                f"the loss of {who.name} has been NaN or infinite since step {step}, so its GradScaler skips each step"
            )
        elif told.loss_step:
            what = f"the weights have turned to NaN or infinity; it began with the loss of {who.name} in step {step}"
        else:
            what = f"the weights have turned to NaN or infinity by step {step}, as first seen on {who.name}"
        cause = replace(who.cause("crash", ""), summary=line(what), not_finite=True, step=step)
        is_rough = told.loss_step is None
        return replace(cause, is_step_rough=is_rough, secondary=is_rough and self._has_peers)

    @property
    def _has_peers(self) -> bool:
        plan = self._context.current_plan()
        return plan is not None and plan.world_size > 1

    def _steps_before(self, told: int | None) -> int:
        """The steps trained before this generation: as the rank tells, or else the step that it resumed from."""
        plan = self._context.current_plan()
        if told is not None or plan is None or plan.resumed == "no":
            return told or 0
        return plan.snapshot or (plan.checkpoint and plan.checkpoint.step) or 0

    def restart_for(self, rank: Rank, what: str) -> None:
        """End the generation because of what this rank did, without spending the restart budget."""
        self._fail(rank, self._identify(rank).cause("restart", what))

    def rehearse(self, after: Checkpoint) -> None:
        """Kill the last rank for --rehearse, and report that as a failure that spends no budget."""
        if not self.failed and self._failed_before_teardown is None and all(rank.status is None for rank in self.ranks):
            who = self._identify(rank := self.ranks[-1])
            when = _SAVED_OUT_OF_SIGHT if after.is_remote else f"{after.name} was saved"
            summary = line(f"rehearsal: killed {who.name} after {when}")
            self._fail(rank, replace(who.cause("restart", ""), summary=summary, rehearsal=True))
            self._inquests[rank.spec.rank] = asyncio.create_task(asyncio.sleep(0))
            rank.child.send(signal.SIGKILL)

    def await_exit(self, rank: Rank, exiting: Exiting) -> None:
        """Give a rank whose main thread has failed some time for its exit handlers, and then stop waiting for it.

        If the rank is a wrapper script, only its Python is killed, and the wrapper decides on the exit code.
        """

        def give_up() -> None:
            if rank.status is not None or self._failed_before_teardown is not None:
                return
            if exiting.pid == rank.child.pid:
                rank.lingers_with = exiting.code
                self._on_news(rank)
            elif tree.PROC_IS_OURS and exiting.pid in tree.with_descendants([rank.child.pid]):
                who = self._identify(rank).name
                self._context.reporter.say(f"killing the Python of {who}, which failed but does not exit")
                with suppress(ProcessLookupError):
                    os.kill(exiting.pid, signal.SIGKILL)

        asyncio.get_running_loop().call_later(self._context.settings.deadlines.lingering_s, give_up)

    def note_memory(self) -> None:
        """Note how much memory each rank uses, because that cannot be read once a rank has been killed."""
        for rank in self.ranks:
            if rank.status is None and (size_bytes := tree.memory_bytes(rank.child.pid)):
                self._memory_bytes[rank.spec.rank] = size_bytes

    def send(self, number: int) -> None:
        """Send a signal to each rank's own process.

        Its DataLoader workers would die of a warning meant for the script.
        """
        for rank in self.ranks:
            if rank.status is None:
                with suppress(ProcessLookupError):
                    os.kill(rank.child.pid, number)

    def begin_teardown(self) -> None:
        """Note which ranks have failed by themselves. From here on, a rank's death may be our own doing."""
        self._context.children.reap()
        for rank in self.ranks:
            rank.channel.receive()
            self._on_news(rank)
        self._failed_before_teardown = set(self._inquests)

    async def conclude(self) -> None:
        """Finish the inquests and close the ranks' pipes, once the ranks have been ended."""
        await asyncio.gather(*(rank.drain(2, to_the_end=True) for rank in self.ranks), *self._inquests.values())
        for rank in self.ranks:
            rank.close()

    def _on_news(self, rank: Rank) -> None:
        """React to a change in a rank: start an inquest if it has failed, or report that all ranks have finished."""
        if rank.spec.rank in self._inquests:
            return
        # During a teardown only an exception counts, as from a rank that has lost its peers. An exit may be our doing.
        is_running = self._failed_before_teardown is None
        if rank.raised or (is_running and (rank.status or rank.watchdog or rank.lingers_with)):
            self._inquests[rank.spec.rank] = asyncio.create_task(self._inquest(rank))
        elif is_running and len(self.ranks) == self._me.member.nproc and all(it.status == 0 for it in self.ranks):
            if not self._inquests and self._me.member.stage == "working" and not self._context.stop_is_coming():
                self._me.report(events.RanksFinished())

    async def _inquest(self, rank: Rank) -> None:
        """Find out why this rank failed, and write that to the journal.

        Report it too, unless the teardown caused it.
        """
        at = rank.raised.at if rank.raised else time.time()
        is_only_a_line = rank.watchdog and not (rank.raised or rank.status or rank.lingers_with)
        if rank.watchdog and is_only_a_line and not await self._watchdog_is_fatal(rank, rank.watchdog):
            rank.watchdog = None
            del self._inquests[rank.spec.rank]
            self._on_news(rank)
            return
        if rank.status in _STOP_STATUSES or (rank.raised and rank.raised.interrupted):
            if self._failed_before_teardown is None:
                await asyncio.sleep(_STOP_SIGNAL_WAIT_S)
        while self._context.stop_is_coming():
            await asyncio.sleep(0.02)
        who = self._identify(rank, at)
        try:
            cause = describe(await self._evidence(rank), who, self._oom)
        except Exception as error:  # a failure that goes unreported would hang the job
            cause = who.cause("crash", f"failed (internal error in telling why: {error!r})")
        if raised := rank.raised:
            step = self._steps_before(raised.steps_before) + raised.steps + 1 if raised.steps else None
            cause = replace(cause, step=step, collective=raised.collectives or None, raised_by=raised.raised_by[:200])
        if cause.out_of_space and (room := await self._saves.lack_of_room()):
            cause = replace(cause, summary=line(f"{who.name} could not write: {room}"))
        if cause.out_of_space and self._saves.has_kept_any:  # so it may be ftrun's own fault
            why = "ftrun had kept the last save meanwhile, and will not do so again"
            cause = replace(cause, kind="restart", summary=line(f"{cause.summary}; {why}"))
        self._context.reporter.record(Failed(generation=self._me.member.generation, cause=cause))
        by_itself = self._failed_before_teardown is None or rank.spec.rank in self._failed_before_teardown
        if cause.secondary or (by_itself and not self._me.member.departure):
            self._fail(rank, cause)

    async def _watchdog_is_fatal(self, rank: Rank, watchdog: WatchdogLine) -> bool:
        """Whether a line from NCCL's watchdog in the rank's output means that the rank has failed.

        It does not if the line is from an old log, if the script has told NCCL to live on, or if the rank keeps
        training. Unless the rank is seen to wait for NCCL, it must stand still for a while in the middle of training.
        Without the hook the answer is no, and the real watchdog ends the process by itself in the end.
        """
        had_been_waiting = rank.waiting_for_nccl_s > 2 * _WATCHDOG_CHECK_S
        before = await rank.ask(_WATCHDOG_CHECK_S)
        if rank.pulse is None or not rank.pulse.nccl_aborts or not watchdog.may_be_of(rank.spec.rank, rank.pulse):
            return False
        if had_been_waiting:  # the newer back end now counts the collective as done, which would look like progress
            return True
        if not (rank.pulse.nccl_pending or rank.pulse.under_way):
            return False
        clock, before = self._context.clock, before or rank.pulse
        patience_s = 0 if rank.pulse.nccl_pending else 2 * self._context.settings.deadlines.suspicious_s
        deadline = clock.now() + patience_s
        while True:
            await asyncio.wait([rank.child.exited], timeout=_WATCHDOG_CHECK_S)
            if (await rank.ask(_WATCHDOG_CHECK_S) or before).place != before.place:
                return False
            if rank.status is not None or rank.raised or self._failed_before_teardown is not None:
                return rank.status != 0 and (not patience_s or rank.status == -signal.SIGABRT)
            if clock.now() >= deadline:
                return True

    async def _evidence(self, rank: Rank) -> Evidence:
        raised, file, logs = rank.raised, rank.spec.error_file, self._context.logs
        if raised:
            if file and self._context.settings.command.kind == "run_path":  # as torchrun's --run-path promises
                with suppress(OSError):
                    await logs.call(
                        lambda: error_files.write(file, raised.summary.strip(), raised.traceback, raised.at), 1
                    )
            in_checkpoint = bool(raised.files) and all(map(self._is_in_checkpoint, raised.files))
            flags = raised.cannot_start, raised.failed_import, in_checkpoint
            return Evidence(rank.status, raised.summary, raised.traceback, *flags)
        await rank.drain(0.2)
        if rank.status == -signal.SIGABRT:  # which confirms a line that we had doubted
            rank.watchdog = rank.watchdog or find_watchdog_line(rank.last_output.encode())
        exception = traceback = ""
        if file and (rank.status or rank.lingers_with) > 0:
            with suppress(OSError):
                exception, traceback = await logs.call(lambda: error_files.read(file), 0.5)
        lingers = rank.status is None and bool(rank.lingers_with)
        return Evidence(
            rank.lingers_with if lingers else rank.status,
            exception,
            traceback,
            watchdog=rank.watchdog if (rank.status or 0) <= 0 else None,
            output=rank.last_output,
            lingers=lingers,
            memory_bytes=self._memory_bytes.get(rank.spec.rank, 0),
        )

    def _identify(self, rank: Rank, at: float | None = None) -> FailedRank:
        me = self._me.member
        return FailedRank(rank.spec.rank, me.id, me.node, self._gpu_label(rank.spec.local_rank), at or time.time())

    def _fail(self, rank: Rank, cause: Cause) -> None:
        if rank.spec.rank not in self.failed:
            self.failed.add(rank.spec.rank)
            self._me.report(events.RankFailed(cause))

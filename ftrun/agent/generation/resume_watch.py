"""Seeing whether this node's ranks load the checkpoint, and holding back a rank that would destroy it unread."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Sequence

from msgspec.structs import replace

from ftrun.agent.checkpoints.describing import Completed
from ftrun.agent.checkpoints.saves import Saves
from ftrun.agent.context import AgentContext
from ftrun.agent.generation.rehearsal import Rehearsal
from ftrun.journal.events import Restored
from ftrun.node.processes.channel import Changing
from ftrun.node.processes.rank import Rank
from ftrun.node.reads import ReadWatch
from ftrun.rendezvous.protocol.events import LoadsSeen
from ftrun.rendezvous.protocol.records import Loads, Plan, line
from ftrun.rendezvous.protocol.resuming import ADVICE, may_give_way
from ftrun.saves.names import lies_in

TRAINING_STEPS, TRAINING_S = 3, 10.0  # the time is for a script that shows collectives but no optimizer
_HOLD_S = 20.0  # less than a rank's own patience
_NO_HOOK_AFTER_S = 1.0
_MAX_WATCHED = 256
_NAMELESS = "some other state"


class ResumeWatch:
    """Watches what one generation's ranks load, and reports that as `Loads`. Make it before the ranks start.

    The hook reports the loads that it sees. For other readers, the kernel tells when the checkpoint's files are read.
    """

    def __init__(
        self, context: AgentContext, plan: Plan, saves: Saves, ranks: Sequence[Rank], rehearsal: Rehearsal
    ) -> None:
        self._plan, self._saves, self._ranks, self._rehearsal = plan, saves, ranks, rehearsal
        self._me, self._reporter, self._current_plan = context.me, context.reporter, context.current_plan
        self._began = time.monotonic()
        self._under_way_at: float | None = None
        self._loads = Loads()
        self._steps: dict[int, int] = {}
        self._is_judged = self._has_told_folder = self._has_started_over = self._may_be_fetching = False
        self._read_by_somebody = self._from_autosave = self._told_source = ""
        self._has_autosave = context.settings.autosave
        self._agreed = saves.path_of(plan.checkpoint) if plan.checkpoint else ""
        self._newest = saves.files_to_resume(plan.checkpoint) if plan.checkpoint else {}
        self._reads = {name: ReadWatch(paths[:_MAX_WATCHED]) for name, paths in self._newest.items()}

    def _current(self) -> Plan:
        return self._current_plan() or self._plan

    @property
    def steps(self) -> int:
        """How many steps the slowest rank has made, among those that show any."""
        counts = [max(rank.pulse.steps, self._steps.get(rank.spec.rank, 0)) for rank in self._ranks if rank.pulse]
        return min(filter(None, counts), default=0)

    @property
    def has_hook(self) -> bool:
        return any(rank.pulse for rank in self._ranks)

    @property
    def has_read(self) -> bool:
        return bool(self._loads.read)

    def is_in_checkpoint(self, path: str) -> bool:
        files = self._newest.get(self._plan.checkpoint.name, []) if self._plan.checkpoint else []
        places = [os.path.realpath(file) for file in (self._agreed, *files[:_MAX_WATCHED]) if file]
        return any(path == place or path.startswith(f"{place}/") for place in places)

    def restored(self, name: str) -> None:
        """Note that a Checkpointer has restored this checkpoint. An empty name means a snapshot in memory."""
        if not name or (self._plan.checkpoint and name == self._plan.checkpoint.name):
            self._note(replace(self._loads, read=line(name or self._plan.source)))
        else:
            self._note(replace(self._loads, other=line(name)))

    def autosave_restored(self, source: str, saved_at: float | None) -> None:
        """Note that --autosave has chosen the state that the ranks resume from. `source` names it in words."""
        self._from_autosave = source
        if saved_at is not None:
            self._reporter.record(Restored(generation=self._plan.generation, source=line(source), saved_at=saved_at))
        is_told_by_leader = self._plan.source and self._loads.read in ("", source)
        if not is_told_by_leader:
            self._tell_source(source)
        self._note(replace(self._loads, read=line(source)))

    def _tell_source(self, source: str) -> None:
        """Print what the ranks resume from, where the leader does not. Only the first node does so."""
        seat = self._me.member.seat
        if source != self._told_source and seat and seat.group_rank == 0:
            self._told_source = source
            self._reporter.say(f"resuming from {source}")

    def loaded(self, path: str) -> None:
        """Note that a rank has loaded this file, which may or may not belong to the agreed checkpoint."""
        self._saves.loaded(path)
        is_read = (name for name, paths in reversed(self._newest.items()) if any(lies_in(path, it) for it in paths))
        if name := next(is_read, None):
            self._note(replace(self._loads, read=line(name)))
        elif not self._loads.other or (path and self._loads.other == _NAMELESS):
            self._note(replace(self._loads, other=line(path) or _NAMELESS))
        self._look_for_reads()

    def _look_for_reads(self) -> None:
        """Note any read of the checkpoint that the kernel has seen.

        The kernel does not say who read the file, and it may have been an uploader. So the read counts as a resume only
        if a rank has reported loading something, or if the ranks have no hook.
        """
        seen = (name for name, watch in self._reads.items() if watch.has_seen_a_read())
        self._read_by_somebody = self._read_by_somebody or next(seen, "")
        if self._read_by_somebody and (self._loads.other or not self.has_hook):
            self._note(replace(self._loads, read=line(self._read_by_somebody)))

    def stop_watching_reads(self) -> None:
        """Stop asking the kernel. Call this before ftrun reads those files itself, or that would look like a resume."""
        self._look_for_reads()
        for watch in self._reads.values():
            watch.close()

    def check(self) -> None:
        """Bring the report up to date, and tell `Saves` once it is known whether the script has resumed."""
        self._look_for_reads()
        now, pulses = time.monotonic(), [rank.pulse for rank in self._ranks if rank.pulse]
        if any(pulse.under_way for pulse in pulses):
            self._under_way_at = self._under_way_at or now
        is_saving = self._saves.has_begun_a_save
        has_collectives_only = self._under_way_at is not None and now - self._under_way_at > TRAINING_S
        has_trained = self.steps >= TRAINING_STEPS or has_collectives_only
        is_blind = not all(pulse.sees_loads for pulse in pulses) or any(it.is_blind for it in self._reads.values())
        is_blind |= len(pulses) < len(self._ranks) and (is_saving or now - self._began > _NO_HOOK_AFTER_S)
        is_blind |= bool(self._read_by_somebody) or (self._may_be_fetching and not has_trained)
        self._note(replace(self._loads, training=self._loads.training or has_trained or is_saving, blind=is_blind))
        # A script that trains before --autosave has given it anything has resumed from its own save after all.
        if self._has_autosave and may_give_way(self._current()) and (self._from_autosave or has_trained):
            self._tell_source(self._from_autosave or self._current().loaded)
        if not self._has_told_folder and (self.has_read or self._current().resumed == "read"):
            self._has_told_folder = True
            self.stop_watching_reads()
            self._saves.resumed(True)
        elif self._current().resumed == "no" and not self._has_started_over:
            self._has_started_over = True
            self._saves.resumed(False)

    def _note(self, loads: Loads) -> None:
        """Report these loads to the leader. Once the checkpoint has been read, the report no longer changes."""
        if not self.has_read:
            self._loads = loads
            if self._plan.source and loads != Loads() and self._me.member.generation == self._plan.generation:
                self._me.report(LoadsSeen(loads))

    async def before(self, rank: Rank, change: Changing) -> None:
        """Hold the rank back if it is about to destroy a save, until it is known whether any rank has loaded anything.

        If none has, the job is ended meanwhile.
        """
        self._steps[rank.spec.rank] = change.steps
        self._may_be_fetching |= change.has_fetched and not change.steps
        self.check()
        if self._plan.generation and self._plan.source and not self._has_told_folder:
            await self._hold(change)
        if any(lies_in(path, change.path) for paths in self._newest.values() for path in paths):
            self.stop_watching_reads()

    async def _hold(self, change: Changing) -> None:
        """Delay a change that would destroy an earlier generation's save, until the leader has judged the resume."""
        name = await self._saves.earlier_work_at(change)
        # Before it trains, a script may clear older files away and still resume. Only the newest save is then guarded.
        if name is None or not (self._loads.training or name in map(os.path.basename, self._newest)):
            return
        self._note(replace(self._loads, held=line(name)))
        deadline = time.monotonic() + _HOLD_S
        while not self.has_read and time.monotonic() < deadline:
            plan = self._current()
            is_to_be_stopped = plan.resumed == "no" and plan.config.max_restarts is None
            if not is_to_be_stopped and (plan.resumed or plan.phase != "running"):
                break
            await asyncio.sleep(0.01)
            self._look_for_reads()
        self.check()

    def judge(self, completed: Completed) -> None:
        """Warn if the script's first save does not lie beyond the checkpoint that it was to resume from."""
        save, start, plan = completed.checkpoint, self._plan.checkpoint, self._current()
        if self._is_judged or start is None or plan.resumed == "no" or completed.is_late:
            return
        is_same_name = save.name == start.name
        is_alike = is_same_name or save.series == start.series
        if not is_alike or (is_same_name and completed.steps_before < TRAINING_STEPS):
            return  # some scripts save again at once
        is_rehearsal, is_comparable = plan.rehearsed == plan.generation, bool(save.order and start.order)
        # It has saved the same numbered name again, or a save with the same counters in it.
        is_stuck = (is_same_name and not save.stamp) or (save.mark is not None and save.mark == start.mark)
        self._is_judged = True
        if (is_stuck or (is_comparable and save.order < start.order)) and self._plan.snapshot is None:
            what = f"the script was to resume from {start.name}, but then saved {save.name}, which is no further on"
            advice = "have it restore its step and epoch as well as its weights" if plan.resumed == "read" else ADVICE
            self._reporter.say(f"{'rehearsal failed' if is_rehearsal else 'WARNING'}: {what}; {advice}")
        elif is_rehearsal and is_comparable and save.order > start.order:
            then = f"save it again, at step {save.step} after {start.step}" if is_same_name else save.name
            self._reporter.say(self._rehearsal.verdict(f"the script came back at {plan.source}, and went on to {then}"))
        else:
            self._is_judged = False
            self.conclude()

    def conclude(self) -> None:
        """Give the result of a rehearsal that no later save has decided."""
        plan = self._current()
        if plan.rehearsed == self._plan.generation and not self._is_judged and plan.resumed != "no":
            is_read = self.has_read or plan.resumed == "read"
            passed = self._rehearsal.verdict(f"the script read {plan.source}")
            unseen = f"no rank was seen to read {plan.source or 'the save, which ftrun cannot find on disk'}"
            self._reporter.say(passed if is_read else f"rehearsal undecided: {unseen}")
        self._is_judged = True

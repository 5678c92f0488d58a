"""Seeing whether this node's ranks load the checkpoint, and holding back a rank that would destroy it unread."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from ftrun.agent.checkpoints.saves import Saves
from ftrun.agent.context import AgentContext
from ftrun.checkpoint.follow import Completed
from ftrun.checkpoint.inspect.choice import is_resumable
from ftrun.checkpoint.inspect.contents import holds_state
from ftrun.checkpoint.reads import ReadWatch
from ftrun.journal.events import Restored
from ftrun.node.processes.channel import Answer, Intent, answer
from ftrun.node.processes.rank import Rank
from ftrun.rendezvous.protocol.events import LoadsSeen
from ftrun.rendezvous.protocol.records import Loads, Plan, line
from ftrun.rendezvous.protocol.resuming import ADVICE

TRAINING_STEPS, TRAINING_S = 3, 10.0  # the time is for a script that shows collectives but no optimizer
_HOLD_S = 20.0  # less than a rank's own patience
_NO_HOOK_AFTER_S = 1.0
_MAX_WATCHED = 256
_NAMELESS = "some other state"


class ResumeWatch:
    """For one generation. Make it before the ranks start."""

    def __init__(self, context: AgentContext, plan: Plan, saves: Saves, ranks: Sequence[Rank]) -> None:
        self._plan, self._saves, self._ranks = plan, saves, ranks
        self._me, self._reporter, self._current_plan = context.me, context.reporter, context.current_plan
        self._began = time.monotonic()
        self._under_way_at: float | None = None
        self._loads = Loads()
        self._steps: dict[int, int] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_judged = self._has_told_folder = self._may_be_fetching = False
        self._read_by_somebody = ""
        self._agreed, self._newest = self._files()
        self._reads = {name: ReadWatch(paths[:_MAX_WATCHED]) for name, paths in self._newest.items()}

    def _files(self) -> tuple[str, dict[str, list[str]]]:
        """Where the agreed checkpoint is, and the state files of all that a script may take for the newest."""
        follower, checkpoint = self._saves.main, self._plan.checkpoint
        if follower is None or checkpoint is None:
            return "", {}
        agreed, survey = str(follower.folder.resume_path(checkpoint.name)), follower.folder.last_survey
        newest = {checkpoint.name: [agreed]}
        chosen = [it.verdict for it in (survey.whole if survey else ()) if it.verdict and it.name == checkpoint.name]
        judges = survey.look.judges if survey else ()
        others = [
            top
            for judge in judges
            for top in follower.tops
            if top.candidate in judge.series.candidates
            and not any(it.candidate in judge.series.candidates for it in chosen)
            and (top.is_ours or top.candidate.main.name.is_last)
            and is_resumable(judge, True, False)
        ]
        for verdict in (*chosen, *others):
            found = verdict.found
            paths = [found.paths[name] for name in found.files if holds_state(found.inner(name))]
            newest[checkpoint.name if verdict in chosen else verdict.candidate.name] = paths or [*found.paths.values()]
        return agreed, newest

    def _current(self) -> Plan:
        return self._current_plan() or self._plan

    @property
    def steps(self) -> int:
        """Of the slowest rank that shows any."""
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
        """By a Checkpointer; from memory, without a name."""
        if not name or (self._plan.checkpoint and name == self._plan.checkpoint.name):
            self._note(replace(self._loads, read=line(name or self._plan.source)))
        else:
            self._note(replace(self._loads, other=line(name)))

    def autosave_restored(self, source: str, saved_at: float | None) -> None:
        seat = self._me.member.seat
        if saved_at is not None:
            self._reporter.record(Restored(generation=self._plan.generation, source=line(source), saved_at=saved_at))
        is_told_by_leader = self._plan.source and self._loads.read in ("", source)
        if not is_told_by_leader and seat and seat.group_rank == 0:
            self._reporter.say(f"resuming from {source}")
        self._note(replace(self._loads, read=line(source)))

    def loaded(self, path: str) -> None:
        if name := next((name for name, paths in self._newest.items() if path in paths), None):
            self._note(replace(self._loads, read=line(name)))
        elif not self._loads.other or (path and self._loads.other == _NAMELESS):
            self._note(replace(self._loads, other=line(path) or _NAMELESS))
        self._look_for_reads()

    def _look_for_reads(self) -> None:
        """The kernel does not say who read a file. It may have been an uploader, unless a rank has loaded something."""
        seen = (name for name, watch in self._reads.items() if watch.has_seen_a_read())
        self._read_by_somebody = self._read_by_somebody or next(seen, "")
        if self._read_by_somebody and (self._loads.other or not self.has_hook):
            self._note(replace(self._loads, read=line(self._read_by_somebody)))

    def stop_watching_reads(self) -> None:
        """Before ftrun reads those files itself."""
        self._look_for_reads()
        for watch in self._reads.values():
            watch.close()

    def check(self) -> None:
        self._look_for_reads()
        now, pulses = time.monotonic(), [rank.pulse for rank in self._ranks if rank.pulse]
        if any(pulse.under_way for pulse in pulses):
            self._under_way_at = self._under_way_at or now
        is_saving = any(follower.has_begun_a_save for follower in self._saves.folders.followers)
        has_collectives_only = self._under_way_at is not None and now - self._under_way_at > TRAINING_S
        has_trained = self.steps >= TRAINING_STEPS or has_collectives_only
        self._saves.folders.has_trained |= has_trained
        is_blind = not all(pulse.sees_loads for pulse in pulses) or any(it.is_blind for it in self._reads.values())
        is_blind |= len(pulses) < len(self._ranks) and (is_saving or now - self._began > _NO_HOOK_AFTER_S)
        is_blind |= bool(self._read_by_somebody) or (self._may_be_fetching and not has_trained)
        self._note(replace(self._loads, training=self._loads.training or has_trained or is_saving, blind=is_blind))
        if not self._has_told_folder and (self.has_read or self._current().resumed == "read"):
            self._has_told_folder = True
            self.stop_watching_reads()
            for follower in self._saves.folders.followers:
                follower.resumed()

    def _note(self, loads: Loads) -> None:
        """Once the checkpoint has been read, nothing else matters."""
        if not self.has_read:
            self._loads = loads
            if self._plan.source and loads != Loads() and self._me.member.generation == self._plan.generation:
                self._me.report(LoadsSeen(loads))

    def answer(self, rank: Rank, intent: Intent) -> None:
        self._steps[rank.spec.rank] = intent.steps
        self._may_be_fetching |= intent.has_fetched and not intent.steps
        task = asyncio.create_task(self._answer(rank, intent))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, rank: Rank, intent: Intent) -> None:
        reply = Answer()
        try:
            with suppress(OSError):
                self.check()
                if self._plan.generation and self._plan.source and not self._has_told_folder:
                    await self._hold(intent)
                if intent.path == self._agreed or any(intent.path in paths for paths in self._newest.values()):
                    self.stop_watching_reads()
                reply = await self._saves.announce(intent, rank.spec.rank)
        except Exception as error:  # a fault in watching a save must not keep it from being made
            self._reporter.say_once(f"internal error in following a save, please report it: {error!r}")
        finally:
            answer(intent, reply)

    async def _hold(self, intent: Intent) -> None:
        """Until it is known whether any rank has loaded anything. If none has, the job is ended meanwhile."""
        name = await self._saves.earlier_work_at(intent)
        if name is None or not (self._loads.training or name in self._newest):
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

    def judge(self, save: Completed) -> None:
        """The first save of a script that has resumed lies beyond what it read."""
        checkpoint, plan = self._plan.checkpoint, self._current()
        if self._is_judged or checkpoint is None or plan.resumed == "no" or save.is_late:
            return
        is_comparable = bool(save.order and checkpoint.order) and save.series == checkpoint.series
        is_rehearsal = plan.rehearsed == plan.generation
        if save.series != checkpoint.series or (save.order == checkpoint.order and save.steps_before < TRAINING_STEPS):
            return  # some scripts save again at once
        is_behind = is_comparable and (
            save.order < checkpoint.order or (save.order == checkpoint.order and not checkpoint.stamp)
        )
        self._is_judged = True
        if is_behind and self._plan.snapshot is None:
            what = f"the script saved {save.name} after {checkpoint.name}, so it did not go on from there"
            advice = "see that it restores its step and epoch" if plan.resumed == "read" else ADVICE
            self._reporter.say(f"{'rehearsal failed' if is_rehearsal else 'WARNING'}: {what}; {advice}")
        elif is_rehearsal and is_comparable and save.order > checkpoint.order:
            then = save.name if save.is_numbered else f"save it again, at {save.order[-1]} after {checkpoint.order[-1]}"
            self._reporter.say(f"rehearsal passed: the script came back at {plan.source}, and went on to {then}")
        else:
            self._is_judged = False
            self.conclude()

    def conclude(self) -> None:
        """A rehearsal that no later save has decided."""
        plan = self._current()
        if plan.rehearsed == self._plan.generation and not self._is_judged and plan.resumed != "no":
            is_read = self.has_read or plan.resumed == "read"
            passed = f"rehearsal passed: the script read {plan.source}"
            self._reporter.say(passed if is_read else f"rehearsal undecided: no rank was seen to read {plan.source}")
        self._is_judged = True

    def close(self) -> None:
        """Once the ranks are gone."""
        self.stop_watching_reads()
        for task in self._tasks:
            task.cancel()

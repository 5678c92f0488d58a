"""Following the progress of this node's ranks, and describing them when they stand still."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections import deque
from collections.abc import Collection, Sequence
from typing import Literal

from msgspec.structs import replace

from ftrun.agent.context import AgentContext
from ftrun.journal.control_files import TimeSpent
from ftrun.node.processes import tree
from ftrun.node.processes.channel import Blocked, Group, Pulse, Question, Saving
from ftrun.node.processes.rank import Rank
from ftrun.rendezvous.protocol.records import Plan, Position, RankState, Stall, line
from ftrun.text import printable

START_UP_FACTOR = 5
AUTO_MARGIN = 10
PACE_SAMPLES, _STEP_TIME_PULSES = 40, 120
_SILENT_PROBE_S = _INSPECT_EVERY_S = 2.0


class _Track:
    """What `Progress` remembers of one rank from one pulse to the next."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.place: object = ((), 0, 0, 0)
        self.blocked: tuple[Blocked, ...] = ()
        self.inspected_at: float | None = None  # since it last moved
        self.world_entered = 0
        self.quiet_until = self.heard_at = 0.0
        self.held = False  # by a stop signal or a debugger
        self.stopped_since: float | None = None
        self.samples = self.samples_waiting = 0  # lately
        self.all_samples = self.all_samples_waiting = 0


class Progress:
    """Tells from the ranks' pulses whether they are moving, and how long they may stand still.

    A rank has moved when its count of collectives, heartbeats or steps has changed. `ProgressMonitor` asks this class,
    and does the reporting.
    """

    def __init__(self, context: AgentContext, plan: Plan) -> None:
        self._now, self._world_size = context.clock.now, plan.world_size
        self._hang_timeout_s, self._deadlines = context.settings.hang_timeout_s, context.settings.deadlines
        self._tracks: list[_Track] = []
        self._moved_at = self._world_moved_at = self._now()
        self._world_gaps_s: deque[float] = deque(maxlen=9)
        self._pace_window = PACE_SAMPLES
        self._is_resumed, self._current_plan = plan.checkpoint is not None and plan.generation > 0, context.current_plan
        self.under_way = False
        self.longest_pause_s = plan.budget.longest_pause_s
        self.moved_at_wall: float | None = None
        self.waiting_percent: tuple[int, ...] = ()
        self.waiting_samples = 0
        self._steps: deque[tuple[float, int]] = deque(maxlen=_STEP_TIME_PULSES)  # when the first rank had made so many

    def follow(self, ranks: Sequence[Rank]) -> None:
        self._tracks = [_Track(rank) for rank in ranks]

    def excuse(self) -> None:
        """Start the count of quiet time again, because the ranks have had no chance to move until now."""
        self._moved_at = self._now()

    def longest_pause_to_allow_s(self, after_hang: bool) -> float:
        """The longest healthy pause, from which --hang-timeout=auto sets the next generation's limit.

        What was taken for a hang may have been a pause longer than any so far, so the next generation gets twice the
        time.
        """
        doubled_s = 2 * self.quiet_s / AUTO_MARGIN if after_hang and self._hang_timeout_s == "auto" else 0.0
        return max(self.longest_pause_s, doubled_s)

    def hear(self, rank: Rank, pulse: Pulse) -> None:
        track = self._tracks[rank.spec.local_rank]
        now = track.heard_at = self._now()
        track.quiet_until = now + pulse.quiet_s if pulse.quiet_s else track.quiet_until
        place = (pulse.groups, pulse.completed, pulse.beats, pulse.steps)
        if place != track.place:
            if self.under_way and not track.quiet_until:
                self.longest_pause_s = max(self.longest_pause_s, now - self._moved_at)
            track.place, track.blocked, track.quiet_until = place, (), track.quiet_until if pulse.quiet_s else 0.0
            self._moved_at, self.moved_at_wall, track.inspected_at = now, time.time(), None
            self.under_way |= pulse.under_way
            self._note_world(track, pulse, now)
        if pulse.blocked is not None and (pulse.blocked or not track.rank.raised):
            track.blocked = pulse.blocked
        if pulse.under_way and now - self._moved_at < self._deadlines.suspicious_s:
            self._note_pace(track, pulse)

    def _note_world(self, track: _Track, pulse: Pulse, now: float) -> None:
        """Note when the first rank enters a collective of the whole world, and the gaps between those."""
        entered = sum(group.entered for group in pulse.groups if group.size == self._world_size)
        if entered != track.world_entered and track is self._tracks[0]:
            if pulse.under_way and track.world_entered:
                self._world_gaps_s.append(now - self._world_moved_at)
            self._world_moved_at = now
        track.world_entered = entered

    def _note_pace(self, track: _Track, pulse: Pulse) -> None:
        """Sample whether the rank is waiting in a collective, for finding slow ranks."""
        track.samples += 1
        track.samples_waiting += pulse.waiting
        track.all_samples, track.all_samples_waiting = track.all_samples + 1, track.all_samples_waiting + pulse.waiting
        if track is self._tracks[0] and (not self._steps or pulse.ticks != self._steps[-1][1]):
            if self._steps and pulse.ticks < self._steps[-1][1]:  # a wrapper script has started its next Python
                self._steps.clear()
            self._steps.append((self._now(), pulse.ticks))
        if all(track.samples >= self._pace_window for track in self._tracks):
            self.waiting_percent = tuple(100 * track.samples_waiting // track.samples for track in self._tracks)
            self.waiting_samples = self._pace_window
            self._pace_window *= 2  # ever rarer, so that a healthy job's traffic dies away
            for other in self._tracks:
                other.samples = other.samples_waiting = 0

    @property
    def quiet_s(self) -> float:
        return self._now() - self._moved_at

    @property
    def pulses(self) -> list[Pulse]:
        return [track.rank.pulse for track in self._tracks if track.rank.pulse]

    @property
    def step(self) -> int | None:
        return max((pulse.step for pulse in self.pulses if pulse.step is not None), default=None)

    @property
    def spent(self) -> TimeSpent:
        seen = [Saving(), *(pulse.saving for pulse in self.pulses)]
        return TimeSpent(
            saving_s=max(saving.saving_s for saving in seen),
            loading_s=max(saving.loading_s for saving in seen),
            skipping_s=max(saving.skipping_s for saving in seen),
            step_s=(steps[-1][0] - steps[0][0]) / (steps[-1][1] - steps[0][1]) if len(steps := self._steps) > 1 else 0,
            waiting_percent={
                track.rank.spec.rank: 100 * track.all_samples_waiting // track.all_samples
                for track in self._tracks
                if track.all_samples and self._world_size > 1
            },
        )

    @property
    def visible(self) -> bool:
        """Whether the ranks have shown anything to tell progress by, such as a process group or a heartbeat."""
        return any(pulse.groups or pulse.beats or pulse.joining for pulse in self.pulses)

    def world_advancing(self, at_least_s: float) -> bool:
        """Whether the whole world's collectives still go on, which shows that every node's ranks are alive."""
        if not self._world_gaps_s or all(track.rank.status is not None for track in self._tracks):
            return False
        return self._now() - self._world_moved_at < max(at_least_s, 3 * statistics.median(self._world_gaps_s))

    def allowance_s(self) -> float | None:
        """How long nothing may happen under --hang-timeout."""
        timeout_s = self._hang_timeout_s
        if timeout_s == "auto":
            has_saved = self._is_resumed or bool((plan := self._current_plan()) and plan.has_saved)
            least_s = self._deadlines.auto_s if has_saved else self._deadlines.auto_until_first_save_s
            timeout_s = max(AUTO_MARGIN * self.longest_pause_s, least_s)
        if timeout_s is None or self.under_way:
            return timeout_s
        return max(START_UP_FACTOR * timeout_s, self._deadlines.start_up_s)

    def overdue(self) -> bool:
        """Whether the ranks show their progress, and have made none for longer than --hang-timeout allows."""
        return self.visible and self._past_allowance()

    def blank(self) -> bool:
        """Whether --hang-timeout has passed, but the ranks have shown nothing to tell progress by."""
        return not self.visible and self._past_allowance()

    def _past_allowance(self) -> bool:
        if (allowance_s := self.allowance_s()) is None:
            return False
        return self._now() - max(self._moved_at, *(track.quiet_until for track in self._tracks)) > allowance_s

    def suspicious(self) -> bool:
        """Whether the ranks have stood still for long enough to be worth a closer look."""
        usual_s = statistics.median(self._world_gaps_s) if self._world_gaps_s else 0.0
        return self.visible and self.quiet_s > min(
            max(self._deadlines.suspicious_s, 3 * usual_s), self._deadlines.proof_s
        )

    async def inspect(self, timeout_s: float, peer_failed: bool = False) -> None:
        """Learn which collective each rank is in, where that is not known yet."""
        unknown = [
            track
            for track in self._tracks
            if track.rank.pulse and not track.rank.raised
            if not track.blocked or any(wait.on_gpu == "queued" for wait in track.blocked)  # it may have started since
        ]
        await asyncio.gather(
            *(track.rank.ask(timeout_s, Question(inspect=True, peer_failed=peer_failed)) for track in unknown)
        )

    async def keep_inspecting(self) -> None:
        """Ask the ranks where they wait: once in each standstill, and again whenever that may have changed.

        The counters may miss a wait or its end, but each question costs the rank up to 0.1 s.
        """

        def is_due(track: _Track) -> bool:
            pulse = track.rank.pulse
            if pulse is None or track.rank.raised:
                return False
            if track.inspected_at is None:  # it has not been asked in this standstill
                return True
            # The rank's counters and its last answer disagree on whether it waits in a collective.
            may_have_changed = pulse.pending != bool(track.blocked)
            return may_have_changed and self._now() - track.inspected_at >= _INSPECT_EVERY_S

        async def inspect(track: _Track) -> None:
            if await track.rank.ask(0.5, Question(inspect=True)):
                track.inspected_at = self._now()

        await asyncio.gather(*map(inspect, filter(is_due, self._tracks)))

    def failing_ranks(self) -> list[Rank]:
        """The ranks that are inside destroy_process_group while an exception is on its way out."""
        ranks = (track.rank for track in self._tracks if not track.rank.raised)
        return [rank for rank in ranks if rank.pulse and rank.pulse.closing and rank.pulse.in_flight]

    def is_awaited(self, rank: Rank) -> bool:
        """Whether another rank of this node waits for this one, in a collective that it has not entered.

        A send or a receive may be waiting for any rank, so it counts only when no rank in the world is at work.
        """
        entered = {group.name: group.entered for group in (rank.pulse.groups if rank.pulse else ())}
        waits = [wait for track in self._tracks if track.rank is not rank for wait in track.blocked]
        idle = sum(bool(track.blocked or (track.rank.pulse and track.rank.pulse.closing)) for track in self._tracks)
        is_all_idle = idle == self._world_size and self.quiet_s >= self._deadlines.suspicious_s
        shared = (wait for wait in waits if wait.group in entered)
        return any(is_all_idle if wait.is_p2p else entered[wait.group] < wait.sequence for wait in shared)

    def stall(self, failed: Collection[int] = ()) -> Stall:
        """Describe where each of this node's ranks stands, for the leader to judge."""
        done = all(track.rank.status == 0 for track in self._tracks)
        return Stall(
            ranks=tuple(self._state(track, track.rank.spec.rank in failed) for track in self._tracks),
            long=done or self.quiet_s >= self._deadlines.proof_s,
            overdue=(done and self._hang_timeout_s is not None) or self.overdue(),
            blank=self.blank(),
            quiet_s=self.quiet_s,
        )

    def _state(self, track: _Track, failed: bool) -> RankState:
        rank, now = track.rank, self._now()
        status = tree.status_of(rank.child.pid) if rank.status is None else {}
        stopped = status.get("State", "").startswith("T")
        track.stopped_since = (track.stopped_since or now) if stopped else None
        condition: Literal["running", "stopped", "debugged", "left", "failed"] = "running"
        is_on_its_way_out = rank.pulse and (rank.pulse.left or (rank.pulse.closing and not track.blocked))
        if failed or rank.raised or rank.status:
            condition = "failed"
        elif rank.status == 0 or (is_on_its_way_out and self.quiet_s >= self._deadlines.proof_s):
            # It has exited, or its script has ended and it has been stuck on its way out for long.
            condition = "left"
        elif status.get("TracerPid", "0") != "0" or (rank.pulse and rank.pulse.debugged):
            condition = "debugged"
        elif stopped:
            condition = "stopped"
        was_held, track.held = track.held, condition in ("stopped", "debugged")
        if was_held and not track.held:
            self._moved_at = now  # it has had no chance to make progress yet
        # Waiting in a collective releases the GIL, so a probe that has fallen silent is in something else.
        current = condition == "failed" or now - track.heard_at < _SILENT_PROBE_S
        blocked = {wait.group: wait for wait in track.blocked or _died_in(rank) if current}
        groups = rank.pulse.groups if rank.pulse else ()
        positions = tuple(_position(group, blocked.get(group.name)) for group in groups)
        long_s = self._deadlines.proof_s - self._deadlines.suspicious_s  # it is not looked at any sooner
        stopped_long = track.stopped_since is not None and now - track.stopped_since >= long_s
        return RankState(
            rank=rank.spec.rank,
            condition=condition,
            stopped_long=stopped_long,
            leaving=rank.leaving or (condition == "left" and rank.status is None),
            joining=bool(rank.pulse and rank.pulse.joining),
            positions=positions,
            in_flight=line(printable(rank.pulse.in_flight)) if rank.pulse and not rank.raised else "",
        )


def _died_in(rank: Rank) -> tuple[Blocked, ...]:
    """The collective in which a rank was waiting when NCCL's watchdog ended it, if that can be told.

    The newer NCCL back end aborts a rank as soon as it times out, which may be before we have asked where it waits. Its
    last pulse still shows that a collective was unfinished. With a single group, that can only be the last one.
    """
    pulse = rank.pulse
    if not (rank.watchdog and rank.watchdog.is_timeout and pulse and pulse.pending and len(pulse.groups) == 1):
        return ()
    return (Blocked(group=pulse.groups[0].name, sequence=pulse.groups[0].entered, operation="a collective"),)


def _position(group: Group, wait: Blocked | None) -> Position:
    position = Position(group=group.name, size=group.size, entered=group.entered)
    if wait is None:
        return position
    return replace(position, waiting_in=wait.operation, sequence=wait.sequence, is_p2p=wait.is_p2p, on_gpu=wait.on_gpu)

"""Merging the journals of a job's agents, and the store's view if there is one, into one summary."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ftrun.ctl.summary import Failure, GenerationSummary, JobSummary, NodeRanks, NodeSummary, SavedCheckpoint
from ftrun.journal import control_files, events
from ftrun.journal.reader import read_journal
from ftrun.node.processes.identity import known_dead
from ftrun.rendezvous.protocol import policy
from ftrun.rendezvous.protocol.records import REQUESTED, Benched, Cause, Departure, Member, Plan, Seat, SuspectNode
from ftrun.words import plural

SILENT_AFTER_S = 90.0  # NFS may show a file a minute late
_CERTAINTY = ("", "no", "unsure", "read")  # a script may load late
_PHASE_ORDER = {"running": 0, "stopping": 1, "gathering": 2}


@dataclass(frozen=True)
class Live:
    """What the store shows now."""

    plan: Plan
    members: Mapping[str, Member]
    roster: Mapping[str, Seat]


@dataclass
class _Agent:
    """What has been read of one agent."""

    name: str
    folder: Path | None = None
    heard_at: float = 0.0
    alive: bool = False
    exit: events.Exited | None = None


@dataclass
class _Generation:
    """What has been read of one generation. `told` is the part that goes into the summary."""

    told: GenerationSummary
    nodes: int
    resumes_work_of: float | None = None
    cause: tuple[tuple[int, int], float, Cause] | None = None  # with the place of its plan, and when that came
    tracebacks: dict[int | None, str] = field(default_factory=dict)  # by rank
    recovery_s: dict[str, float] = field(default_factory=dict)  # of the recovery that led to it
    node_wait_s: float = 0.0
    restored: events.Restored | None = None
    spent: list[control_files.TimeSpent] = field(default_factory=list)
    waiting_percent: dict[int, int] = field(default_factory=dict)
    warm: set[tuple[str, object]] = field(default_factory=set)  # members, each with a local rank


def tell(folders: Sequence[Path], live: Live | None = None, run_id: str = "") -> JobSummary:
    """Summarise a job from its agents' log folders, and from what its store shows now."""
    history = _History(run_id)
    for folder in folders:
        history.read(folder)
    if live:
        history.see(live)
    return history.summary()


def _place_of(plan: Plan) -> tuple[int, int]:
    """A sort key for plans, which needs no comparing of the clocks of the nodes that heard them."""
    return plan.generation, _PHASE_ORDER.get(plan.phase, 3)


class _History:
    """Collects what each journal says with `read`, and what the store says with `see`, and then makes the summary."""

    def __init__(self, run_id: str) -> None:
        self._summary = JobSummary(run_id=run_id, as_of=time.time())
        self._agents: dict[str, _Agent] = {}
        self._generations: dict[int, _Generation] = {}
        self._plan: tuple[tuple[int, int], float, Plan] | None = None
        self._saved: events.CheckpointSeen | None = None

    def read(self, folder: Path) -> None:
        summary, member, agent = self._summary, str(folder), _Agent(folder.name, folder)
        for event in read_journal(folder, summary.gaps):
            agent.heard_at = event.at
            if isinstance(event, events.Started):
                member, agent.name = event.member, event.node
                summary.run_id, summary.command, summary.slurm_job = event.run_id, event.command, event.scheduler_job
                summary.started_at = min(summary.started_at or event.at, event.at)
            elif isinstance(event, events.Exited):
                agent.exit = event
            else:
                self._hear(event, member)
        if not agent.heard_at:
            summary.gaps.append(f"{folder} holds no event that can be read")
            return
        state = control_files.read_state(folder)
        if state:
            agent.heard_at = max(agent.heard_at, state.at)
            self._progress(state.generation, state.moved_at, state.step, state.spent)
        recent = summary.as_of - agent.heard_at < SILENT_AFTER_S + (state.period_s if state else 0)
        agent.alive = recent and not agent.exit and not known_dead(member)
        self._agents[member] = agent

    def see(self, live: Live) -> None:
        self._hear_plan(live.plan, self._summary.as_of, newest=True)
        for name, member in live.members.items():
            if member.job == live.plan.job:
                self._agents.setdefault(name, _Agent(member.node))
        for name, seat in live.roster.items():
            self._agents.setdefault(name, _Agent(seat.node))
            self._seat(live.plan.generation, seat)
        for name, agent in self._agents.items():
            agent.alive = name in live.members

    def _hear(self, event: events.Event, member: str) -> None:
        generation = self._generations.get(getattr(event, "generation", -1))
        match event:
            case events.Planned():
                self._hear_plan(event.plan, event.at)
            case events.CheckpointSeen() if self._saved is None or event.at >= self._saved.at:
                self._saved = event
            case events.Progressed():
                self._progress(event.generation, event.moved_at, event.step, event.spent)
            case events.Restored() if generation:
                generation.restored = event
            case events.Launched() if generation:
                generation.resumes_work_of = generation.resumes_work_of or event.resumes_work_of
                self._seat(event.generation, event.seat)
            case events.Failed() if generation and not event.cause.secondary:
                generation.tracebacks[event.cause.rank] = event.cause.detail
            case events.StandbyChanged(state="woken") if generation:
                generation.warm.add((member, event.local_rank))
            case events.StandbyChanged(state="cold") if generation:
                generation.warm.discard((member, event.local_rank))
            case events.FirstStep() if generation:
                generation.told.first_step_at = max(generation.told.first_step_at or 0, event.step_at)
            case events.Recovered() if generation:
                if sum(event.stages().values()) > sum(generation.recovery_s.values()):
                    generation.recovery_s, generation.node_wait_s = event.stages(), event.node_wait_s or 0.0

    def _hear_plan(self, plan: Plan, at: float, newest: bool = False) -> None:
        place = _place_of(plan)
        if self._plan is None or newest or (place, at) >= self._plan[:2]:
            self._plan = place, at, plan
        if plan.generation < 0:
            return
        generation = self._generations.get(plan.generation)
        if generation is None:
            source = plan.source or None
            told = GenerationSummary(
                number=plan.generation, started_at=at, world_size=plan.world_size, resumed_from=source
            )
            generation = self._generations[plan.generation] = _Generation(told, plan.nodes)
        told = generation.told
        told.started_at = min(told.started_at, at)
        if _CERTAINTY.index(plan.resumed) > _CERTAINTY.index(told.resumed):
            told.resumed, told.resumed_from = plan.resumed, plan.loaded if plan.resumed == "read" else None
        if plan.phase != "running":
            told.ended_at = min(told.ended_at or at, at)
            # The cause is final once the plan has left `stopping`; a later verdict does not replace it.
            if plan.cause and (generation.cause is None or generation.cause[0][1] < min(place[1], 2)):
                generation.cause = place, told.ended_at, plan.cause

    def _seat(self, number: int, seat: Seat) -> None:
        places = self._generations[number].told.places if number in self._generations else []
        if all(place.member != seat.member for place in places):
            places.append(NodeRanks(member=seat.member, node=seat.node, first_rank=seat.first_rank, ranks=seat.nproc))

    def _progress(self, number: int, moved_at: float | None, step: int | None, spent: control_files.TimeSpent) -> None:
        summary = self._summary
        if number in self._generations and (spent.saving_s or spent.loading_s or spent.skipping_s):
            self._generations[number].spent.append(spent)
        if number in self._generations:
            self._generations[number].waiting_percent |= spent.waiting_percent
        if moved_at and spent.step_s and 0 in (spent.waiting_percent or [0]):  # by the node of rank 0
            summary.step_times = sorted({**dict(summary.step_times), moved_at: spent.step_s}.items())
        if moved_at and number in self._generations:
            told = self._generations[number].told
            if moved_at >= (told.last_progress_at or 0):
                told.last_progress_at, told.step = moved_at, step
            if moved_at >= (summary.last_progress_at or 0):
                summary.last_progress_at, summary.step = moved_at, step

    def summary(self) -> JobSummary:
        summary = self._summary
        generations = [self._generations[number] for number in sorted(self._generations)]
        summary.generations = [generation.told for generation in generations]
        for generation in generations:
            generation.told.warm_ranks = len(generation.warm)
            generation.told.places.sort(key=lambda place: place.first_rank)
            if restored := generation.restored:
                generation.told.resumed, generation.told.resumed_from = "read", restored.source
                generation.resumes_work_of = restored.saved_at
        self._tell_state()
        summary.waiting_percent = next((it.waiting_percent for it in reversed(generations) if it.waiting_percent), {})
        if spent := [generation.spent for generation in generations if generation.spent]:
            summary.saving_s = sum(max(node.saving_s for node in nodes) for nodes in spent)
            summary.loading_s = sum(max(node.loading_s for node in nodes) for nodes in spent)
            summary.skipping_s = sum(max(node.skipping_s for node in nodes) for nodes in spent)
        lost_s = self._tell_goodput(generations)
        summary.failures = [
            self._failure(generation, lost_s.get(generation.told.number))
            for generation in generations
            if generation.cause
        ]
        summary.nodes = self._nodes(generations)
        unseen = (
            generations[-1].nodes - sum(bool(n.ranks and n.log_folder) for n in summary.nodes) if generations else 0
        )
        if missing := max(unseen, sum(not node.log_folder for node in summary.nodes)):
            summary.gaps.append(f"the journal of {plural(missing, 'node')} is not in reach; use a shared --log-dir")
        return summary

    def _tell_state(self) -> None:
        summary, agents = self._summary, list(self._agents.values())
        heard_at = max((agent.heard_at for agent in agents), default=0.0)
        if self._plan:
            _, at, plan = self._plan
            summary.phase, summary.world_size, summary.restarts = plan.phase, plan.world_size, plan.budget.restarts
            summary.generation = plan.generation if plan.generation >= 0 else None
            summary.min_nodes, summary.max_nodes = plan.config.min_nodes, plan.config.max_nodes
            summary.watches_checkpoints = plan.follows_saves or self._saved is not None
            fresh = self._saved.name if self._saved and self._saved.at >= self._launched_at(plan) else None
            summary.restarts_left = policy.restarts_left(plan, fresh)
            summary.reason = plan.note if plan.over else plan.waiting
            summary.stalled, summary.diagnosis = plan.stalled, plan.note if plan.stalled else ""
            summary.divergence = plan.divergence.summary if plan.divergence else ""
            summary.pending_request = plan.request.kind if plan.request else None
            summary.pending_node = (plan.request and plan.request.node) or None
            if self._saved:
                age_s = max(0.0, summary.as_of - self._saved.saved_at)
                summary.checkpoint = SavedCheckpoint(name=self._saved.name, saved_at=self._saved.saved_at, age_s=age_s)
                summary.checkpoint.folder = self._saved.folder or None
            elif plan.checkpoint:
                summary.checkpoint = SavedCheckpoint(name=plan.checkpoint.name)
            if plan.over:
                summary.exit_code, summary.ended_at = plan.exit_code, heard_at or at
                return
        if not agents:
            return
        if any(agent.alive for agent in agents):
            summary.phase = summary.phase if self._plan else "gathering"
            return
        exits = [agent.exit for agent in agents if agent.exit]
        summary.phase, summary.ended_at, summary.stalled = "unknown", heard_at or None, False
        summary.reason = "no agent is left, and none recorded a verdict: the job was killed, or its nodes are cut off"
        if exits and len(exits) == len(agents):
            last = max(exits, key=lambda event: event.at)
            summary.phase, summary.exit_code, summary.reason = (
                "stopped" if last.code > 128 else "failed",
                last.code,
                last.reason,
            )

    def _launched_at(self, plan: Plan) -> float:
        return self._generations[plan.generation].told.started_at if plan.generation >= 0 else 0.0

    def _tell_goodput(self, generations: Sequence[_Generation]) -> dict[int, float]:
        """Fill in how much training was kept, and return the seconds that each generation lost.

        A generation's training is kept up to the earliest moment that any later generation went back to.
        """
        summary, lost_s, kept_until = self._summary, {}, float("inf")
        knows_saves = summary.watches_checkpoints
        if summary.phase in ("failed", "stopped", "unknown") and knows_saves:
            kept_until = self._saved.saved_at if self._saved else 0.0
        for generation in reversed(generations):
            told = generation.told
            if told.first_step_at and told.last_progress_at:
                told.kept_s = max(0.0, min(told.last_progress_at, kept_until) - told.first_step_at)
                lost_s[told.number] = max(0.0, told.last_progress_at - told.first_step_at) - told.kept_s
            kept_until = min(kept_until, 0.0 if told.resumed == "no" else generation.resumes_work_of or 0.0)
            if told.resumed == "unsure":
                summary.gaps.append(f"generation {told.number} was not seen to resume; the figures assume that it did")
        if lost_s and summary.started_at:
            wall_s = (summary.ended_at or summary.as_of) - summary.started_at
            summary.goodput = min(
                1.0, sum(generation.told.kept_s or 0 for generation in generations) / max(wall_s, 1e-9)
            )
            summary.work_lost_s = sum(lost_s.values())
            if not knows_saves and len(generations) > 1:
                summary.gaps.append("no save was seen, so goodput counts every restart as starting from scratch")
        return lost_s

    def _failure(self, generation: _Generation, lost_s: float | None) -> Failure:
        assert generation.cause
        _, at, cause = generation.cause
        following = self._generations.get(generation.told.number + 1)
        recovered = following if following and following.told.resumed != "no" else None
        tracebacks = generation.tracebacks if cause.kind in ("crash", "timeout", "node_unfit") else {}
        return Failure(
            generation=generation.told.number,
            at=at,
            kind=cause.kind,
            summary=cause.summary,
            rank=cause.rank,
            node=cause.node or None,
            traceback=cause.detail or tracebacks.get(cause.rank) or next(iter(tracebacks.values()), ""),
            diagnosis=cause.diagnosis,
            work_lost_s=lost_s,
            recovery_s=recovered.recovery_s if recovered else {},
            node_wait_s=recovered.node_wait_s if recovered else 0.0,
        )

    def _nodes(self, generations: Sequence[_Generation]) -> list[NodeSummary]:
        plan = self._plan[2] if self._plan else None
        causes = {generation.told.number: generation.cause[2] for generation in generations if generation.cause}
        blamed = Counter(cause.member for cause in causes.values() if cause.kind not in REQUESTED)
        lost = {cause.member: number for number, cause in causes.items() if cause.kind == "node_lost"}
        places = {place.member: place for place in generations[-1].told.places} if generations else {}
        absentees: list[Benched | SuspectNode | Departure] = []
        if plan:
            absentees += [
                *plan.blame.benched,
                *(it for it in plan.suspects if it.member not in places),
                *plan.departures,
            ]
        out = {absentee.member: absentee for absentee in absentees}
        for named in [*(causes[number] for number in lost.values()), *absentees]:
            self._agents.setdefault(named.member, _Agent(named.node))
        nodes = []
        for member, agent in self._agents.items():
            node = NodeSummary(member=member, name=agent.name, state="spare", failures=blamed[member])
            node.log_folder = str(agent.folder) if agent.folder else None
            if place := places.get(member):
                node.state, node.first_rank, node.ranks = "active", place.first_rank, place.ranks
            if left_out := out.get(member):
                voluntary = isinstance(left_out, Departure) and left_out.kind in REQUESTED
                node.state, node.reason = "left" if voluntary else "excluded", left_out.reason
            elif member in lost and not place and not agent.exit and (not agent.alive or self._went_quiet(agent)):
                # It was blamed as lost, and has not been heard from since.
                node.state, node.reason = "lost", f"in generation {lost[member]}"
            elif agent.exit:
                node.state, node.reason = "exited", "" if plan and plan.over else agent.exit.reason
            elif not agent.alive:
                node.state, node.reason = "silent", "its journal breaks off" if agent.folder else "it has no lease"
            nodes.append(node)
        return sorted(nodes, key=lambda node: (node.first_rank is None, node.first_rank, node.name))

    def _went_quiet(self, agent: _Agent) -> bool:
        """Has it said nothing since the last generation began?"""
        return agent.heard_at < self._summary.generations[-1].started_at and agent.folder is not None

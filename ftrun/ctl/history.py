"""Merging the journals of a job's agents, and the store's view if there is one, into its story."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ftrun.ctl import events
from ftrun.ctl.story import Failure, Generation, Node, Place, SavedCheckpoint, Story
from ftrun.journal import desk
from ftrun.launcher.stopwatch import STAGES
from ftrun.node.identity import known_dead
from ftrun.rendezvous import policy
from ftrun.rendezvous.records import REQUESTED, Benched, Cause, Departure, Member, Plan, Seat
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
    name: str
    folder: Path | None = None
    heard_at: float = 0.0
    alive: bool = False
    exit: events.Exited | None = None


@dataclass
class _Generation:
    told: Generation
    nodes: int
    resumes_work_of: float | None = None
    cause: tuple[tuple[int, int], float, Cause] | None = None  # with the place of its plan, and when that came
    tracebacks: dict[int | None, str] = field(default_factory=dict)  # by rank
    recovery_s: dict[str, float] = field(default_factory=dict)  # of the recovery that led to it


def tell(folders: Sequence[Path], live: Live | None = None, run_id: str = "") -> Story:
    history = _History(run_id)
    for folder in folders:
        history.read(folder)
    if live:
        history.see(live)
    return history.story()


def _place_of(plan: Plan) -> tuple[int, int]:
    """Orders plans without comparing the clocks of the nodes that heard them."""
    return plan.generation, _PHASE_ORDER.get(plan.phase, 3)


class _History:
    def __init__(self, run_id: str) -> None:
        self._story = Story(run_id=run_id, as_of=time.time())
        self._agents: dict[str, _Agent] = {}
        self._generations: dict[int, _Generation] = {}
        self._plan: tuple[tuple[int, int], float, Plan] | None = None
        self._saved: events.Saved | None = None

    def read(self, folder: Path) -> None:
        story, member, agent = self._story, str(folder), _Agent(folder.name, folder)
        for event in events.read_journal(folder, story.gaps):
            agent.heard_at = event.at
            if isinstance(event, events.Started):
                member, agent.name = event.member, event.node
                story.run_id, story.command, story.slurm_job = event.run_id, event.command, event.slurm_job
                story.started_at = min(story.started_at or event.at, event.at)
            elif isinstance(event, events.Exited):
                agent.exit = event
            else:
                self._hear(event)
        if not agent.heard_at:
            story.gaps.append(f"{folder} holds no event that can be read")
            return
        state = desk.read_state(folder)
        if state:
            agent.heard_at = max(agent.heard_at, state.at)
            self._progress(state.generation, state.moved_at, state.step)
        recent = story.as_of - agent.heard_at < SILENT_AFTER_S + (state.period_s if state else 0)
        agent.alive = recent and not agent.exit and not known_dead(member)
        self._agents[member] = agent

    def see(self, live: Live) -> None:
        self._hear_plan(live.plan, self._story.as_of, newest=True)
        for name, member in live.members.items():
            if member.job == live.plan.job:
                self._agents.setdefault(name, _Agent(member.node))
        for name, seat in live.roster.items():
            self._agents.setdefault(name, _Agent(seat.node))
            self._seat(live.plan.generation, seat)
        for name, agent in self._agents.items():
            agent.alive = name in live.members

    def _hear(self, event: events.Event) -> None:
        generation = self._generations.get(getattr(event, "generation", -1))
        match event:
            case events.Planned():
                self._hear_plan(event.plan, event.at)
            case events.Saved() if self._saved is None or event.at >= self._saved.at:
                self._saved = event
            case events.Progressed():
                self._progress(event.generation, event.moved_at, event.step)
            case events.Launched() if generation:
                generation.resumes_work_of = generation.resumes_work_of or event.resumes_work_of
                self._seat(event.generation, event.seat)
            case events.Failed() if generation and not event.cause.secondary:
                generation.tracebacks[event.cause.rank] = event.cause.detail
            case events.FirstStep() if generation:
                generation.told.first_step_at = max(generation.told.first_step_at or 0, event.step_at)
            case events.Recovered() if generation:
                stages = {name: s for name in STAGES if (s := getattr(event, f"{name}_s")) is not None}
                generation.recovery_s = max(generation.recovery_s, stages, key=lambda each: sum(each.values()))

    def _hear_plan(self, plan: Plan, at: float, newest: bool = False) -> None:
        place = _place_of(plan)
        if self._plan is None or newest or (place, at) >= self._plan[:2]:
            self._plan = place, at, plan
        if plan.generation < 0:
            return
        generation = self._generations.get(plan.generation)
        if generation is None:
            source = plan.source or None
            told = Generation(number=plan.generation, started_at=at, world_size=plan.world_size, resumed_from=source)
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
        if all(each.member != seat.member for each in places):
            places.append(Place(member=seat.member, node=seat.node, first_rank=seat.first_rank, ranks=seat.nproc))

    def _progress(self, number: int, moved_at: float | None, step: int | None) -> None:
        story = self._story
        if moved_at and number in self._generations:
            told = self._generations[number].told
            told.last_progress_at = max(told.last_progress_at or 0, moved_at)
            if moved_at >= (story.last_progress_at or 0):
                story.last_progress_at, story.step = moved_at, step

    def story(self) -> Story:
        story = self._story
        generations = [self._generations[number] for number in sorted(self._generations)]
        story.generations = [each.told for each in generations]
        for each in story.generations:
            each.places.sort(key=lambda place: place.first_rank)
        self._tell_state()
        lost_s = self._tell_goodput(generations)
        story.failures = [self._failure(each, lost_s.get(each.told.number)) for each in generations if each.cause]
        story.nodes = self._nodes(generations)
        unseen = generations[-1].nodes - sum(bool(n.ranks and n.log_folder) for n in story.nodes) if generations else 0
        if missing := max(unseen, sum(not each.log_folder for each in story.nodes)):
            story.gaps.append(f"the journal of {plural(missing, 'node')} is not in reach; use a shared --log-dir")
        return story

    def _tell_state(self) -> None:
        story, agents = self._story, list(self._agents.values())
        heard_at = max((each.heard_at for each in agents), default=0.0)
        if self._plan:
            _, at, plan = self._plan
            story.phase, story.world_size, story.restarts = plan.phase, plan.world_size, plan.budget.restarts
            story.generation = plan.generation if plan.generation >= 0 else None
            story.min_nodes, story.max_nodes = plan.shape.min_nodes, plan.shape.max_nodes
            story.watches_checkpoints = plan.follows_saves or self._saved is not None
            fresh = self._saved.name if self._saved and self._saved.at >= self._launched_at(plan) else None
            story.restarts_left = policy.restarts_left(plan, fresh)
            story.reason = plan.note if plan.over else plan.waiting
            story.pending_request = plan.request.kind if plan.request else None
            story.pending_node = (plan.request and plan.request.node) or None
            if self._saved:
                age_s = max(0.0, story.as_of - self._saved.saved_at)
                story.checkpoint = SavedCheckpoint(name=self._saved.name, saved_at=self._saved.saved_at, age_s=age_s)
                story.checkpoint.folder = self._saved.folder or None
            elif plan.checkpoint:
                story.checkpoint = SavedCheckpoint(name=plan.checkpoint.name)
            if plan.over:
                story.exit_code, story.ended_at = plan.exit_code, heard_at or at
                return
        if not agents:
            return
        if any(each.alive for each in agents):
            story.phase = story.phase if self._plan else "gathering"
            return
        exits = [each.exit for each in agents if each.exit]
        story.phase, story.ended_at = "unknown", heard_at or None
        story.reason = "no agent is left, and none recorded a verdict: the job was killed, or its nodes are cut off"
        if exits and len(exits) == len(agents):
            last = max(exits, key=lambda each: each.at)
            story.phase, story.exit_code, story.reason = (
                "stopped" if last.code > 128 else "failed",
                last.code,
                last.reason,
            )

    def _launched_at(self, plan: Plan) -> float:
        return self._generations[plan.generation].told.started_at if plan.generation >= 0 else 0.0

    def _tell_goodput(self, generations: Sequence[_Generation]) -> dict[int, float]:
        """Training is kept up to the earliest moment that any later generation went back to."""
        story, lost_s, kept_until = self._story, {}, float("inf")
        knows_saves = story.watches_checkpoints
        if story.phase in ("failed", "stopped", "unknown") and knows_saves:
            kept_until = self._saved.saved_at if self._saved else 0.0
        for each in reversed(generations):
            told = each.told
            if told.first_step_at and told.last_progress_at:
                told.kept_s = max(0.0, min(told.last_progress_at, kept_until) - told.first_step_at)
                lost_s[told.number] = max(0.0, told.last_progress_at - told.first_step_at) - told.kept_s
            kept_until = min(kept_until, 0.0 if told.resumed == "no" else each.resumes_work_of or 0.0)
            if told.resumed == "unsure":
                story.gaps.append(f"generation {told.number} was not seen to resume; the figures assume that it did")
        if lost_s and story.started_at:
            wall_s = (story.ended_at or story.as_of) - story.started_at
            story.goodput = min(1.0, sum(each.told.kept_s or 0 for each in generations) / max(wall_s, 1e-9))
            story.work_lost_s = sum(lost_s.values())
            if not knows_saves and len(generations) > 1:
                story.gaps.append("no save was seen, so goodput counts every restart as starting from scratch")
        return lost_s

    def _failure(self, generation: _Generation, lost_s: float | None) -> Failure:
        assert generation.cause
        _, at, cause = generation.cause
        following = self._generations.get(generation.told.number + 1)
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
            recovery_s=following.recovery_s if following and following.told.resumed != "no" else {},
        )

    def _nodes(self, generations: Sequence[_Generation]) -> list[Node]:
        plan = self._plan[2] if self._plan else None
        causes = {each.told.number: each.cause[2] for each in generations if each.cause}
        blamed = Counter(each.member for each in causes.values() if each.kind not in REQUESTED)
        lost = {each.member: number for number, each in causes.items() if each.kind == "node_lost"}
        absentees: list[Benched | Departure] = [*plan.blame.benched, *plan.departures] if plan else []
        out = {each.member: each for each in absentees}
        for member, name in [(m, causes[n].node) for m, n in lost.items()] + [
            (m, each.node) for m, each in out.items()
        ]:
            self._agents.setdefault(member, _Agent(name))
        places = {each.member: each for each in generations[-1].told.places} if generations else {}
        nodes = []
        for member, agent in self._agents.items():
            node = Node(member=member, name=agent.name, state="spare", failures=blamed[member])
            node.log_folder = str(agent.folder) if agent.folder else None
            if place := places.get(member):
                node.state, node.first_rank, node.ranks = "active", place.first_rank, place.ranks
            if left_out := out.get(member):
                voluntary = isinstance(left_out, Departure) and left_out.kind in REQUESTED
                node.state, node.reason = "left" if voluntary else "excluded", left_out.reason
            elif member in lost and not place and not agent.exit and (not agent.alive or self._went_quiet(agent)):
                node.state, node.reason = "lost", f"in generation {lost[member]}"
            elif agent.exit:
                node.state, node.reason = "exited", "" if plan and plan.over else agent.exit.reason
            elif not agent.alive:
                node.state, node.reason = "silent", "its journal breaks off" if agent.folder else "it has no lease"
            nodes.append(node)
        return sorted(nodes, key=lambda each: (each.first_rank is None, each.first_rank, each.name))

    def _went_quiet(self, agent: _Agent) -> bool:
        """Has it said nothing since the last generation began?"""
        return agent.heard_at < self._story.generations[-1].started_at and agent.folder is not None

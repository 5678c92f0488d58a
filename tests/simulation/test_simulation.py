import dataclasses
from pathlib import Path

import pytest
from msgspec.structs import replace

from ftrun.agent import loop
from ftrun.rendezvous.protocol import actions, events, states
from ftrun.rendezvous.protocol.decide import decide
from ftrun.rendezvous.protocol.records import JobConfig, Member, Plan
from simulation.judge import Violation
from simulation.schedules import from_seed, replayed

TRANSCRIPTS = sorted(Path(__file__).with_name("transcripts").glob("*.txt"))
# A host that dies leaves its work undone.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def test_every_invariant_holds_in_a_batch_of_schedules():
    simulations = (from_seed(seed).run() for seed in (*range(600), 30838, 31199, 54674))
    worlds, codes = [], set()
    for simulation in simulations:
        worlds += [(world.is_hung, world.plan.snapshot is not None) for world in simulation.judge.worlds.values()]
        codes |= {plan.exit_code for plan in simulation.judge.verdicts.values()}
    assert codes >= {0, 75, 143}
    assert all(map(any, zip(*worlds, strict=True))), "no schedule had a hang, or none resumed from memory"


def test_a_seed_replays_exactly():
    first, again = (from_seed(11, transcript=True).run().transcript for _ in range(2))
    assert first == again and any("FAULT" in row for row in first)


@pytest.mark.parametrize("path", TRANSCRIPTS, ids=lambda path: path.stem)
def test_a_transcript(path):
    """If the change is meant, `scripts/simulate --rewrite` brings them up to date."""
    assert replayed(path.read_text()) == path.read_text()


def test_a_move_that_the_tables_lack_raises():
    with pytest.raises(states.IllegalTransition, match="a plan that is succeeded cannot start"):
        states.advance(Plan(job="j", config=JobConfig(), phase="succeeded"), "start")
    with pytest.raises(states.IllegalTransition, match="a member that is working cannot take Ready"):
        states.apply(Member(id="a", node="a", address="", config=JobConfig(), stage="working"), events.Ready(port=1))


# The protocol is broken on purpose by lying to `decide`, or by changing what it has decided.


def seeing_members_as(change):
    def broken(view, me, observed, timing, *time):
        members = view.members and {name: change(member, view) for name, member in view.members.items()}
        return decide(dataclasses.replace(view, members=members), me, observed, timing, *time)

    return broken


def with_timing(**changes):
    def broken(view, me, observed, timing, *time):
        return decide(view, me, observed, dataclasses.replace(timing, **changes), *time)

    return broken


def writing(change):
    def broken(view, *rest):
        decision = decide(view, *rest)
        if isinstance(write := decision.for_plan, actions.WritePlan):
            write = dataclasses.replace(write, plan=change(write.plan))
        return dataclasses.replace(decision, for_plan=write)

    return broken


def keeping_old_ranks(view, me, *rest):
    decision = decide(view, me, *rest)
    is_overtaken = view.plan and view.plan.generation > me.generation and me.stage == "working"
    return dataclasses.replace(decision, for_node=actions.Idle("")) if is_overtaken else decision


def with_listing(member, **changes):
    return replace(member, listing=replace(member.listing, **changes)) if member.listing else member


def with_the_best_listing(member, view):
    listings = [other.listing.whole for other in view.members.values() if other.listing and other.listing.whole]
    return with_listing(member, whole=max(listings, key=lambda whole: whole[0].order, default=()))


def with_the_best_snapshots(member, view):
    return replace(member, snapshots=max(other.snapshots for other in view.members.values()))


def as_stopped(member, view):
    def stopped(state):
        is_awaited = not state.positions[0].waiting_in
        return replace(state, condition="stopped", stopped_long=True) if is_awaited else state

    stall = member.stall and replace(member.stall, ranks=tuple(map(stopped, member.stall.ranks)))
    return replace(member, stall=stall)


BREAKAGES = {
    "the next world does not wait for the last": (
        seeing_members_as(
            lambda it, view: replace(it, stage="ready", port=view.version) if it.stage == "clearing" else it
        ),
        "invariant 1",
    ),
    "a lost lease proves a dead node": (with_timing(node_timeout_s=0.01), "invariant [15]"),
    "one finished node is success": (
        seeing_members_as(
            lambda it, view: (
                replace(it, stage="finished") if any(m.stage == "finished" for m in view.members.values()) else it
            )
        ),
        "invariant 4",
    ),
    "a world that is cut off is presumed dead": (with_timing(join_timeout_s=5), "invariant [15]"),
    "the newest checkpoint is taken unseen": (seeing_members_as(with_the_best_listing), "does not see"),
    "torn checkpoints stay in sight": (seeing_members_as(lambda it, _: with_listing(it, torn="")), "would pick"),
    "one node's snapshot stands for all": (seeing_members_as(with_the_best_snapshots), "in memory"),
    "a lost node's copies are forgotten": (seeing_members_as(lambda it, _: replace(it, copies_of="")), "invariant 10"),
    "a long wait is a hang": (seeing_members_as(as_stopped), "taken for hung"),
    "every restart is charged to the script": (
        writing(lambda plan: replace(plan, budget=replace(plan.budget, restarts=max(plan.generation, 0)))),
        "the script was charged",
    ),
    "requests do not wait for a checkpoint": (
        writing(lambda plan: replace(plan, request=plan.request and replace(plan.request, after_checkpoint=False))),
        "did not wait",
    ),
    "old ranks outlive a newer plan": (keeping_old_ranks, "keeps its old ranks|never came to an end"),
    "too few nodes are waited for forever": (with_timing(join_timeout_s=1e9), "invariant 6"),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_broken_protocol_is_caught(name, monkeypatch):
    broken, violation = BREAKAGES[name]
    monkeypatch.setattr(loop, "decide", broken)
    with pytest.raises(Violation, match=violation):
        for seed in range(2000):
            from_seed(seed).run()

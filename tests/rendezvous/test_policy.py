"""Rules whose real waits are too long, or whose worlds too large, for an end-to-end test."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ftrun.agent.generation.progress import Progress
from ftrun.rendezvous.protocol import divergence, hangs, policy, root_cause, seating
from ftrun.rendezvous.protocol.actions import WritePlan
from ftrun.rendezvous.protocol.decide import decide
from ftrun.rendezvous.protocol.inputs import Observations, Timing, View
from ftrun.rendezvous.protocol.records import Budget, Cause, JobConfig, Member, Plan, Position, RankState, Stall
from ftrun.settings import Deadlines

PLAN = Plan(job="j", config=JobConfig(min_nodes=1, max_nodes=4, checkpoints=True), generation=0)
LOST = Cause(kind="node_lost", summary="lost")


def member(name, **fields):
    return Member(id=name, node=name, address=name, config=PLAN.config, **fields)


def progress_under(hang_timeout_s, now, plans=(PLAN,)):
    settings = SimpleNamespace(hang_timeout_s=hang_timeout_s, deadlines=Deadlines())
    return Progress(
        SimpleNamespace(settings=settings, clock=SimpleNamespace(now=now), current_plan=lambda: plans[-1]), plans[0]
    )


def test_lost_nodes_have_a_bound_of_their_own():
    plan, delays = PLAN, []
    for _ in range(10):
        ruling = policy.charge(plan, LOST, "none", [])
        assert not ruling.give_up and ruling.budget.restarts == 0
        plan = replace(plan, budget=ruling.budget)
        delays.append(policy.growth_delay_s(plan.budget, 5))
    assert delays == [5, 5, 30, 60, 120, 240, 480, 960, 1800, 1800]
    assert policy.charge(plan, LOST, "none", []).exit_code == 75
    assert not policy.charge(plan, LOST, "newer", []).give_up
    assert policy.charge(plan, LOST, "none", [member("a", ran_s=1800)]).budget.churn == 1


def test_the_longest_pause_outlives_its_generation_and_sets_the_auto_timeout():
    budget = policy.charge(
        replace(PLAN, budget=Budget(longest_pause_s=20)), LOST, "none", [member("a", longest_pause_s=45)]
    ).budget
    plans = [replace(PLAN, budget=budget)]
    progress = progress_under("auto", lambda: 0.0, plans)
    assert progress.allowance_s() == 5 * 600
    progress.under_way = True
    assert progress.allowance_s() == 600
    plans.append(replace(PLAN, has_saved=True))  # by another node
    assert progress.allowance_s() == 450


def test_the_diagnosis_of_512_ranks_fits_a_screen():
    def state(rank):
        waits = rank != 300
        position = Position(group="0", size=512, entered=9 + waits, waiting_in="all_reduce" * waits, sequence=10)
        return RankState(rank=rank, positions=(position,), stack=int(waits))

    stalls = (Stall(ranks=tuple(map(state, range(8 * n, 8 * n + 8))), stacks=("load()", "wait()")) for n in range(64))
    members = [member(f"n{n}", stall=stall) for n, stall in enumerate(stalls)]
    cause = root_cause.find(Cause(kind="timeout", summary="", member="n0", rank=0), members, [])
    assert (cause.rank, cause.member) == (300, "n37")
    assert cause.why == "the ranks that timed out or stood still were waiting for this one"
    assert cause.diagnosis.splitlines() == [
        "ranks 0-299, 301-511: waiting in all_reduce, collective 10 of group 0",
        "rank 300 (n37): never arrived",
        "    load()",
    ]


def test_a_rank_that_waits_in_another_group_is_not_the_culprit():
    def state(rank, **waiting_by_group):
        positions = (Position(group=name, size=2, waiting_in=call) for name, call in waiting_by_group.items())
        return RankState(rank=rank, positions=tuple(positions))

    stall = Stall(ranks=(state(0, a="barrier"), state(1, a="", b="broadcast"), state(2, b="")))
    assert root_cause.find(Cause(kind="hang", summary=""), [member("n", stall=stall)], []).rank == 2


def test_worlds_that_use_the_same_names_prove_no_hang():
    def finding(*ranks):
        states = (
            RankState(rank=rank, condition=condition, positions=(Position(group="0", size=2, **where),))
            for rank, (condition, where) in enumerate(ranks)
        )
        return hangs.judge([member("a", stall=Stall(ranks=tuple(states), long=True))])

    left, waiting = ("left", {"entered": 3}), ("running", {"entered": 9, "waiting_in": "barrier"})
    assert finding(left, waiting).rank == 0
    assert not isinstance(finding(left, left, waiting, ("running", {"entered": 8})), Cause)


def test_a_receive_is_proof_against_a_leaver_only_if_no_other_rank_may_be_at_work():
    def finding(*conditions):
        receiving = Position(group="0", size=3, waiting_in="recv", is_p2p=True, on_gpu="queued")
        where = {"running": receiving, "left": Position(group="0", size=3)}
        states = (RankState(rank=rank, condition=it, positions=(where[it],)) for rank, it in enumerate(conditions))
        return hangs.judge([member("a", stall=Stall(ranks=tuple(states), long=True))])

    assert not isinstance(finding("running", "running", "left"), Cause)
    assert finding("running", "left", "left").rank == 1


def test_nodes_are_ordered_as_people_count():
    assert [each.node for each in seating.choose([member("n10"), member("n2")], 2, {})] == ["n2", "n10"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.permutations(range(8)), st.sets(st.integers(0, 7)))
def test_survivors_keep_their_ranks_when_spares_fill_the_gaps(order, gone):
    before = seating.seats_of([member(f"n{n}", nproc=2) for n in order])
    pool = [member(f"n{n}", nproc=2) for n in range(16) if n not in gone]
    after = seating.seats_of(seating.choose(pool, 8, {seat.member: seat for seat in before}))
    assert {seat for seat in before if int(seat.member[1:]) not in gone} <= set(after)
    assert sorted(seat.first_rank for seat in after) == list(range(0, 16, 2))


def test_a_node_that_never_comes_to_join_is_a_hang_and_one_that_works_on_alone_is_not():
    now = [0.0]
    progress = progress_under(5.0, lambda: now[0])
    progress.follow([SimpleNamespace(pulse=None)])
    assert not progress.blank()
    now[0] = 301
    assert progress.blank() and not progress.overdue()
    silent = member("b", stall=Stall(ranks=(RankState(rank=1),), blank=True))

    def peer(**state):
        return member("a", stall=Stall(ranks=(RankState(rank=0, **state),), overdue=True))

    members = [peer(joining=True), silent]
    assert root_cause.find(hangs.judge(members), members, []).summary.startswith(
        "rank 1 (b) never arrived at init_process"
    )
    assert hangs.judge([peer(condition="left"), silent]) is None


def test_a_rank_that_stopped_before_its_first_report_is_proof_only_for_a_group_of_all():
    def finding(size):
        waiting = RankState(rank=0, positions=(Position(group="0", size=size, entered=9, waiting_in="all_reduce"),))
        others = RankState(rank=1, condition="stopped", stopped_long=True), RankState(rank=2)
        return hangs.judge([member("n", stall=Stall(ranks=(waiting, *others), long=True))])

    assert finding(size=3).rank == 1
    assert finding(size=2) is None


def test_a_leader_that_stops_the_world_for_a_lost_node_does_not_wait_for_it_twice():
    seats = {seat.member: seat for seat in seating.seats_of([member("a"), member("b")])}
    me = member("a", job="j", stage="working", generation=0, seat=seats["a"])
    plan, since = replace(PLAN, phase="running", nodes=2, roster="r"), {}

    def step(now):
        nonlocal plan, since
        view = View(plan=plan, remembered=plan, seat=me.seat, seat_known=True, members={"a": me}, roster=seats)
        decision = decide(view, me, Observations(), Timing(), now, since)
        since = decision.timers
        plan = decision.for_plan.plan if isinstance(decision.for_plan, WritePlan) else plan
        return plan.phase

    assert [step(now) for now in (0, 4, 4)] == ["running", "running", "stopping"]
    me = replace(me, stage="ready")
    assert step(4) == "gathering"


def test_a_rank_that_is_three_tenths_slower_is_named_and_one_that_is_a_tenth_slower_is_not():
    def named(slower_by):
        waits = round(100 * (1 - 1 / slower_by))
        seat = SimpleNamespace(first_rank=0)
        node = SimpleNamespace(node="a", seat=seat, waiting_percent=(waits, waits, 0, waits), waiting_samples=600)
        return hangs.slow_ranks([node])

    assert named(1.3).startswith("rank 2 (a): steadily slower") and not named(1.1)


def test_nan_that_was_first_seen_a_few_steps_late_is_the_same_when_its_exact_step_shows():
    def comes_back(first, second):
        return bool(divergence.repetition(replace(PLAN, budget=divergence.remember(PLAN, first, Budget())), second))

    exact = Cause(kind="crash", summary="NaN", not_finite=True, step=25)
    late = replace(exact, step=29, is_step_rough=True)
    assert comes_back(late, exact) and comes_back(exact, late)
    assert not comes_back(replace(late, is_step_rough=False), exact) and not comes_back(replace(late, step=99), exact)

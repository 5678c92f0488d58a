import pytest

from ftrun.rendezvous.protocol.actions import Idle, WritePlan
from ftrun.rendezvous.protocol.decide import decide
from ftrun.rendezvous.protocol.inputs import Observations, Timing, View
from ftrun.rendezvous.protocol.records import JobConfig, Member, Plan
from ftrun.rendezvous.protocol.seating import seats_of

PAIR = JobConfig(min_nodes=2, max_nodes=2)


@pytest.mark.parametrize("config", [PAIR, JobConfig()], ids=["the same options", "another"])
def test_a_newcomer_that_leads_believes_in_the_job_only_once_its_leases_have_been_renewed(config):
    old = [
        Member(id=name, node=name, address="", config=PAIR, job="old", stage="working", generation=0) for name in "ab"
    ]
    plan = Plan(job="old", config=PAIR, phase="running", generation=0, roster="r", nodes=2, world_size=2)
    me = Member(id="new", node="new", address="", config=config, knock=7)
    members, roster = {each.id: each for each in (*old, me)}, {seat.member: seat for seat in seats_of(old)}
    view = View(version=7, plan=plan, seat_known=True, members=members, roster=roster)
    at_once = decide(view, me, Observations(), Timing(), 0, {})
    assert isinstance(at_once.for_plan, Idle) and at_once.wake_at > Timing().lease_s
    answer = decide(view, me, Observations(), Timing(), at_once.wake_at, at_once.timers).for_plan
    assert isinstance(answer, WritePlan)
    assert (answer.plan.admissions, len(answer.plan.departures)) == ((1, 0) if config == PAIR else (0, 1))

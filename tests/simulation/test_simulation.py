import inspect
import textwrap

import pytest

from ftrun.rendezvous.protocol import admission, agreement, cluster, gathering, leader, policy
from ftrun.rendezvous.protocol import decide as protocol
from simulation.judge import Violation
from simulation.schedule import Simulation


def test_every_invariant_holds_in_a_batch_of_schedules():
    verdicts = [Simulation(seed).run().judge.verdicts for seed in range(2000)]
    assert {plan.exit_code for each in verdicts for plan in each.values()} >= {0, 75, 143}


def test_a_seed_replays_exactly():
    first, again = (Simulation(11, transcript=True).run().transcript for _ in range(2))
    assert first == again and any("FAULT" in row for row in first)


BREAKAGES = {
    "the next world does not wait for the last": (
        gathering.gather,
        '== ("ready", plan.generation)',
        "!= ()",
        leader._conclude,
        "busy = [",
        "busy = [] and [",
    ),
    "a lost lease proves a dead node": (
        cluster.ClusterView.lost,
        "s.timing.lease_grace_s",
        "0",
        cluster.ClusterView.steady,
        "return ",
        "return True or ",
    ),
    "one finished node is success": (leader._watch, "finished >= crowd.roster.keys()", "finished"),
    "a world that is cut off is presumed dead": (admission.await_old_world, "s.timing.join_timeout_s)", "5)"),
    "the newest checkpoint is taken unseen": (agreement.compare, "lagging = [", "lagging = [] and ["),
    "torn checkpoints stay in sight": (gathering._agree, "if not found.untidy", "if True"),
    "lost nodes are charged to the script": (policy.charge, "cause.kind in SCRIPT_FAULTS", "True"),
    "old ranks outlive a newer plan": (protocol._reason_to_clear, "if plan and (", "if False and ("),
    "too few nodes are waited for forever": (gathering._too_few, ", s.timing.join_timeout_s)", ", 1e9)"),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_broken_protocol_is_caught(name, monkeypatch):
    edits = BREAKAGES[name]
    for function, right, wrong in zip(edits[::3], edits[1::3], edits[2::3], strict=True):
        source, scope = textwrap.dedent(inspect.getsource(function)), dict(function.__globals__)
        assert right in source
        exec(source.replace(right, wrong, 1), scope)
        monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)
    with pytest.raises(Violation):
        for seed in range(2000):
            Simulation(seed).run()


def test_a_world_that_is_cut_off_as_it_writes_stopping_is_waited_for():
    simulation = Simulation(95040, transcript=True).run()
    story = "\n".join(simulation.transcript)
    assert story.index("writes: stopping, generation 0") < story.index("FAULT: every node with ranks is cut off")

"""Several nodes on a real etcd."""

import os
import signal

import pytest
from support.jobs import STEADY, alive, until

QUICK = "--node-timeout=5"


def start(job, etcd, nnodes, count, *args, script=STEADY, job_id="job"):
    return [job.start(*job.on(etcd, nnodes, job_id), *args, job.script(script)) for _ in range(count)]


def places(job, generation, size):
    return [note["node"] for note in job.started(generation, size)]


def finishes(job, nodes):
    job.touch("finish")
    assert [node.exit_code() for node in nodes] == [0] * len(nodes)


def test_a_crash_restarts_every_node_in_its_place(job, etcd):
    nodes = start(job, etcd, 3, 3, "--nproc-per-node=2")
    before = places(job, 0, size=6)
    job.touch("crash-0")
    assert places(job, 1, size=6) == before
    finishes(job, nodes)
    assert all("rank 1 (" in node.output for node in nodes)
    until(lambda: etcd.keys() == [], "the job's keys to go")


def test_nodes_may_differ_in_size_and_role(job, etcd):
    script = job.script("note('env', **{k: os.environ[k] for k in ('ROLE_RANK', 'ROLE_WORLD_SIZE', 'GROUP_RANK')})")
    for node_rank, (nproc, role) in reversed(list(enumerate([(1, "a"), (2, "b"), (2, "a")]))):
        job.start(*job.on(etcd, 3), f"--node-rank={node_rank}", f"--nproc-per-node={nproc}", f"--role={role}", script)
    assert [node.exit_code() for node in job.nodes] == [0, 0, 0]
    notes = sorted(job.notes("env"), key=lambda note: note["rank"])
    assert [n["GROUP_RANK"] + n["ROLE_RANK"] + n["ROLE_WORLD_SIZE"] for n in notes] == [
        "003",
        "102",
        "112",
        "213",
        "223",
    ]


def test_every_agent_ends_on_the_same_cause(job, etcd):
    nodes = start(job, etcd, 3, 3, "--max-restarts=1", script="meet(); 1 / (RANK != 2); time.sleep(600)")
    assert [node.exit_code() for node in nodes] == [1, 1, 1]
    endings = {tuple(node.output.splitlines()[-5:]) for node in nodes}
    assert len(endings) == 1 and endings.pop()[-1] == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize("victim", [0, 1, 2])  # one of them leads, and one has rank 0
def test_the_rest_go_on_when_a_node_dies(job, etcd, victim):
    nodes = start(job, etcd, "2:3", 3, QUICK, "--max-restarts=0", "--rdzv-conf=last_call_timeout=100")
    before = places(job, 0, size=3)
    nodes.pop(victim).kill()
    assert places(job, 1, size=2) == [name for name in before if name != f"n{victim}"]
    finishes(job, nodes)
    assert "was lost" in nodes[0].output


def test_a_frozen_node_ends_its_old_ranks_and_joins_again(job, etcd):
    nodes = start(job, etcd, "1:2", 2, QUICK, "--rdzv-conf=last_call_timeout=100")
    old = job.started(0, size=2)[0]
    job.node(old["node"]).signal_all(signal.SIGSTOP)
    job.started(1, size=1)
    job.node(old["node"]).signal_all(signal.SIGCONT)
    job.started(2, size=2)
    assert not alive(old["pid"])
    finishes(job, nodes)


def test_too_few_nodes_end_the_job_with_75_and_a_list(job, etcd):
    survivor, victim = start(job, etcd, 2, 2, QUICK, "--rdzv-conf=join_timeout=15")
    job.started(0, size=2)
    victim.kill()
    assert survivor.exit_code() == 75
    assert f"sbatch --exclude={os.uname().nodename}" in survivor.output


def all_present(etcd, count):
    until(lambda: sum("/members/" in key for key in etcd.keys()) == count, "every member")  # noqa: SIM118


def outage(job, etcd):
    etcd.kill()
    for node in job.nodes:
        node.says("any ranks keep running")
    etcd.restart()


def wiped(job, etcd):
    etcd.wipe()


def leases_vanish(job, etcd):
    etcd.revoke_leases()


def suspension(job, etcd):
    for node in job.nodes:
        node.signal_all(signal.SIGSTOP)
    all_present(etcd, 0)
    for node in job.nodes:
        node.signal_all(signal.SIGCONT)


@pytest.mark.parametrize("trouble", [outage, wiped, leases_vanish, suspension])
def test_trouble_with_the_store_stops_nobody_and_costs_nothing(job, etcd, trouble):
    nodes = start(job, etcd, "2:3", 3, "--max-restarts=1", "--rdzv-conf=last_call_timeout=100")
    first = job.started(0, size=3)
    trouble(job, etcd)
    all_present(etcd, 3)
    assert all(alive(note["pid"]) for note in first)
    job.touch("crash-0")
    job.started(1, size=3)
    finishes(job, nodes)
    assert "exited with code 3" in nodes[0].output and job.generations() == 2


def test_the_job_outlives_etcds_leader(job, etcd_cluster):
    nodes = start(job, etcd_cluster, 2, 2)
    job.started(0, size=2)
    next(member for member in etcd_cluster.members if member.is_leader()).freeze()
    job.touch("crash-0")
    job.started(1, size=2)
    finishes(job, nodes)


def test_a_node_that_has_finished_is_called_back(job, etcd):
    nodes = start(job, etcd, 2, 2, script=f"    RANK or sys.exit()\n{STEADY}")
    early = job.started(0, size=2)[0]
    until(lambda: not alive(early["pid"]))
    job.touch("crash-0")
    job.started(1, size=2)
    assert [node.process.poll() for node in nodes] == [None, None]
    finishes(job, nodes)


def test_jobs_never_mix_and_an_id_can_be_used_again(job, etcd):
    script = "meet(); note('id', id=os.environ['TORCHELASTIC_RUN_ID'], port=os.environ['MASTER_PORT'])"
    for _ in range(2):
        nodes = [node for job_id in ("a", "a/members") for node in start(job, etcd, 2, 2, script=script, job_id=job_id)]
        assert [node.exit_code() for node in nodes] == [0] * 4
    assert len({(note["id"], note["port"]) for note in job.notes("id", generation=0)}) == 4


def test_the_id_of_a_killed_job_can_be_used_again_with_another_shape(job, etcd):
    old = start(job, etcd, 2, 2, QUICK)
    job.started(0, size=2)
    for node in old:
        node.signal_all(signal.SIGSTOP)
    job.close()
    job.touch("finish")
    finishes(job, start(job, etcd, 1, 1, QUICK))
    assert job.notes(size=1)[0]["generation"] == 0


def test_an_agent_of_another_shape_is_told_so_and_harms_nobody(job, etcd):
    nodes = start(job, etcd, 2, 1)
    nodes[0].says("1 of 2 have arrived")
    (odd,) = start(job, etcd, 3, 1)
    assert odd.exit_code() == 2 and "--nnodes=3 where the job has --nnodes=2" in odd.output
    finishes(job, nodes + start(job, etcd, 2, 1))


def test_sigterm_for_one_agent_ends_the_job_if_too_few_remain(job, etcd):
    nodes = start(job, etcd, 2, 2)
    job.started(0, size=2)
    nodes[1].process.terminate()
    assert [node.exit_code() for node in nodes] == [143, 143]
    assert job.generations() == 1


@pytest.mark.parametrize("leaver", [0, 1])
def test_sigterm_for_one_agent_lets_the_rest_go_on(job, etcd, leaver):
    nodes = start(job, etcd, "1:2", 2, "--max-restarts=0", "--node-timeout=600", "--rdzv-conf=last_call_timeout=100")
    job.started(0, size=2)
    nodes[leaver].process.terminate()
    assert nodes.pop(leaver).exit_code() == 143
    job.started(1, size=1)
    finishes(job, nodes)


def test_growing_waits_for_the_next_checkpoint(job, etcd):
    script = f"    if GENERATION == 0:\n        wait_for('save'); save('c/step-5.pt')\n{STEADY}"
    args = ("--checkpoint-dir=c", "--rdzv-conf=last_call_timeout=0")
    nodes = start(job, etcd, "1:2", 1, *args, script=script)
    job.started(0, size=1)
    nodes += start(job, etcd, "1:2", 1, *args, script=script)
    nodes[0].says("after the next checkpoint")
    job.touch("save")
    assert [note["resume"][-9:] for note in job.started(1, size=2)] == ["step-5.pt"] * 2
    finishes(job, nodes)


def test_the_world_stays_a_multiple_and_the_spare_gets_the_verdict(job, etcd):
    nodes = start(job, etcd, "2:4", 3, "--node-multiple=2")
    job.started(0, size=2)
    until(lambda: any("is a spare" in node.output for node in nodes))
    finishes(job, nodes)


def with_a_spare(job, etcd, fault):
    script = f"    wait_for('go')\n    if {fault}: sys.exit(9)\n{STEADY}"
    start(job, etcd, 2, 2, script=script)
    before = places(job, 0, size=2)
    start(job, etcd, 2, 1, script=script)[0].says("this node is a spare")
    job.touch("go")
    return before


def test_a_spare_replaces_a_node_that_fails_twice(job, etcd):
    before = with_a_spare(job, etcd, "NODE == 'n1'")
    job.until(lambda: job.notes(generation=2, node="n2") and job.notes(generation=2, node="n0"))
    assert places(job, 2, size=2) == [name.replace("n1", "n2") for name in before]
    finishes(job, job.nodes)


def test_a_fault_that_follows_the_rank_clears_the_node(job, etcd):
    with_a_spare(job, etcd, "RANK == 1")
    assert [node.exit_code() for node in job.nodes] == [1, 1, 1]
    assert "so it is the script's" in job.nodes[0].output and job.nodes[0].output.count("leaving") == 1


@pytest.mark.parametrize(
    ("check", "told"), [("echo no fabric; exit 4", "code 4: no fabric"), ("sleep 600", "more than")]
)
def test_a_failed_health_check_keeps_a_node_out(job, check, told):
    node = job.run(f"--health-check={check}", "--health-check-timeout=2", job.script(""), code=75)
    assert told in node.output and not job.notes() and not node.processes()


def test_a_bad_node_that_arrives_first_does_not_fail_the_job(job, etcd):
    options = *job.on(etcd, "1:2"), "--rdzv-conf=last_call_timeout=600"
    bad = job.start(*options, "--health-check=false", job.script(""))
    job.until(lambda: any(it["plan"].get("waiting") for it in job.journal("plan")), "it to wait for others")
    job.run(*options[:-1], job.script(""))
    assert (bad.exit_code(), places(job, 0, size=1)) == (75, ["n1"])
    assert "no node is left" not in bad.output


def test_a_killed_ftrun_is_replaced_and_does_not_stop_the_job(job, etcd):
    options = *job.on(etcd, 2), job.script(STEADY)
    staying, killed = job.start(*options), job.start(*options)
    job.started(0, size=2)
    killed.process.kill()
    staying.says("1 of 2 have arrived")
    job.start(*options)
    job.started(1, size=2)

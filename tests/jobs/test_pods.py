"""Kubernetes as ftrun meets it: a pod is a set of namespaces, with ftrun as its first process."""

import os
import pty
import signal
import subprocess
import sys

import pytest
from msgspec.structs import replace
from support.etcd import free_ports
from support.jobs import STEADY
from support.slurm import Namespace, need_namespaces

from ftrun.outcome import Outcome
from ftrun.rendezvous.protocol.actions import Idle, WritePlan
from ftrun.rendezvous.protocol.decide import decide
from ftrun.rendezvous.protocol.inputs import Observations, Timing, View
from ftrun.rendezvous.protocol.records import JobConfig, Member, Plan
from ftrun.rendezvous.protocol.seating import seats_of
from ftrun.schedulers import kubernetes

IN_POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
# With a /dev of its own, since the suite may run in a real pod.
FURNISH = """
    hostname $0; mkdir -p dev; touch termination-$0
    mount --rbind /dev dev; mount -t tmpfs none /dev
    ln -s "$PWD"/dev/* /dev; ln -sf "$PWD/termination-$0" /dev/termination-log
"""


def pod(job, host, *args, env=IN_POD, before=":", enter=(), own_pids=True):
    need_namespaces()
    pids = ("--pid", "--fork", "--mount-proc", "--kill-child") if own_pids else ()
    wrapper = *enter, "unshare", "--mount", "--uts", *pids, "sh", "-ec", f'{FURNISH}{before}; exec "$@"', host
    return job.start("--no-standby", *args, env=env, wrapper=wrapper)


def evict(node):
    os.kill(node.agent_pid, signal.SIGTERM)  # unshare's child is the pod's first process


def termination_log(job, host):
    return (job.home / f"termination-{host}").read_text()


def static(nodes=2, host="127.0.0.1"):
    """The options of each pod, by its index."""
    (port,) = free_ports(1)
    return lambda index: (f"--nnodes={nodes}", f"--master-addr={host}", f"--master-port={port}", f"--node-rank={index}")


def train(job, *nodes):
    """Waits until these nodes, and no others, run the newest ranks."""
    names = sorted(node.name for node in nodes)

    def is_so():
        assert [node.process.poll() for node in nodes] == [None] * len(nodes)
        return sorted(note["node"] for note in job.notes()[-len(nodes) :]) == names

    job.until(is_so, f"ranks on {names}")


def finish(job, *nodes):
    train(job, *nodes)
    job.touch("finish")
    assert [node.exit_code() for node in nodes] == [0] * len(nodes)


def evict_and_replace(job, options, index):
    script = job.script(STEADY)
    pods = [pod(job, f"job-{number}", *options(number), script) for number in range(2)]
    train(job, *pods)
    evict(pods[index])
    assert pods[index].exit_code() == 143
    assert "SIGTERM" in termination_log(job, f"job-{index}")
    pods[index] = pod(job, f"job-{index}", *options(index), script)
    finish(job, *pods)
    assert termination_log(job, f"job-{1 - index}") == ""


def test_deleting_a_pod_whose_ranks_have_finished_does_not_end_the_others(job):
    options, script = static(), job.script("meet(); RANK or wait_for('finish')")
    first, second = (pod(job, f"job-{number}", "--debug", *options(number), script) for number in range(2))
    second.says("this node is finished")
    evict(second)
    assert second.exit_code() == 0
    job.touch("finish")
    assert first.exit_code() == 0 and job.generations() == 1


def test_the_others_wait_for_an_evicted_pod(job, etcd):
    evict_and_replace(job, lambda _: job.on(etcd, 2), 1)


def test_the_others_wait_for_an_evicted_pod_that_hosted_the_rendezvous(job):
    evict_and_replace(job, static(), 0)


def test_a_host_that_comes_back_at_another_address_is_found(job):
    need_namespaces()
    network, options, script = Namespace(), static(host="job-0"), job.script(STEADY)

    def start(index):
        named = "mount --bind hosts /etc/hosts"
        return pod(job, f"job-{index}", *options(index), "--node-timeout=5", script, before=named, enter=network.enter)

    def place_host(address):
        network.ip(f"address add {address} dev lo")
        (job.home / "hosts").write_text(f"127.0.0.1 localhost\n{address} job-0\n")

    try:
        place_host("10.8.0.1")
        host, other = start(0), start(1)
        train(job, host, other)
        network.ip("address del 10.8.0.1/32 dev lo")  # so that nothing there refuses a connection
        host.kill()
        place_host("10.8.0.2")
        finish(job, start(0), other)
    finally:
        network.close()


def test_a_host_that_never_returns_is_a_failure_of_the_machines(job):
    options, script = static(), job.script(STEADY)
    host = pod(job, "job-0", *options(0), script)
    other = pod(job, "job-1", *options(1), "--rdzv-conf=join_timeout=2,read_timeout=100", script)
    train(job, host, other)
    host.kill()
    assert other.exit_code() == 75
    assert "no host appeared" in termination_log(job, "job-1")


def test_a_pod_that_never_returns_is_named_without_advice_for_slurm(job):
    options, script = static(), job.script(STEADY)
    host, other = (
        pod(job, f"job-{index}", *options(index), "--node-timeout=5", "--rdzv-conf=join_timeout=10", script)
        for index in range(2)
    )
    train(job, host, other)
    other.kill()
    assert host.exit_code() == 75
    assert "job-1: lost" in termination_log(job, "job-0") and "sbatch" not in host.output


def test_all_pods_that_restart_under_one_id_do_not_wait_out_the_join_timeout(job, etcd):
    options = *job.on(etcd, 2), "--node-timeout=5", job.script(STEADY)
    first = [pod(job, f"job-{index}", *options) for index in range(2)]
    train(job, *first)
    held = [os.open(f"/proc/{node.agent_pid}/ns/pid", os.O_RDONLY) for node in first]  # so that the new ones differ
    for node in first:
        node.kill()
    finish(job, *(pod(job, f"job-{index}", *options) for index in range(2)))
    for descriptor in held:
        os.close(descriptor)


def test_deleting_the_job_ends_a_pod_that_already_waits_for_its_host(job):
    options, script = static(3), job.script(STEADY)
    pods = [pod(job, f"job-{index}", *options(index), script) for index in range(3)]
    train(job, *pods)
    evict(pods[1]), evict(pods[0])
    pods[2].says("for that pod to return")
    evict(pods[2])
    assert [node.exit_code() for node in pods] == [143] * 3


def test_a_pod_that_is_deleted_while_ftrun_reads_its_options_ends(job):
    counter = job.home / "python"  # stands for torch, which takes seconds to count the devices
    counter.write_text("#!/bin/sh\ntouch counting; until [ -e counted ]; do sleep 0.05; done; echo 1\n")
    counter.chmod(0o755)
    env = {**IN_POD, "PYTHON_EXEC": str(counter), "CUDA_VISIBLE_DEVICES": ""}
    node = pod(job, "job-0", "--nproc-per-node=auto", "--no-python", "sleep", "infinity", env=env)
    job.until((job.home / "counting").exists)
    evict(node)
    job.touch("counted")
    assert node.exit_code() == 143


@pytest.mark.parametrize(("index", "is_one_pod"), [(0, True), (1, True), (1, False)], ids=["host", "other", "no-pods"])
def test_sigterm_for_an_agent_that_nobody_will_replace_stops_the_job(job, index, is_one_pod):
    options, script = static(), job.script(STEADY)
    where = {"own_pids": False} if is_one_pod else {"env": {}}
    nodes = [pod(job, "notebook", *options(number), script, **where) for number in range(2)]
    train(job, *nodes)
    nodes[index].process.terminate() if is_one_pod else evict(nodes[index])
    assert [node.exit_code() for node in nodes] == [143, 143]


def test_a_command_that_was_typed_into_a_pod_is_not_the_pod():
    ours, theirs = pty.openpty()
    ask = "import os; from ftrun.schedulers.detect import *; print(type(detect_scheduler(os.environ)).__name__)"
    command = "setsid", "--ctty", "--wait", sys.executable, "-c", ask
    answer = subprocess.check_output(command, stdin=theirs, env=IN_POD, text=True)
    os.close(ours), os.close(theirs)
    assert answer == "Scheduler\n"


def test_a_failing_script_ends_every_pod_with_1_and_its_cause(job):
    options, script = static(), job.script("meet(); 1 / (1 - RANK); wait_for('never')")
    pods = [pod(job, f"job-{index}", *options(index), "--max-restarts=0", script) for index in range(2)]
    assert [node.exit_code() for node in pods] == [1, 1]
    for index in range(2):
        assert "ZeroDivisionError" in termination_log(job, f"job-{index}")


def test_a_mistake_in_the_options_reaches_the_termination_log(job):
    assert pod(job, "job-0", "--node-timeout=soon", job.script("")).exit_code() == 2
    assert "--node-timeout" in termination_log(job, "job-0")


def test_a_long_termination_message_keeps_its_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "TERMINATION_LOG", log := tmp_path / "log")
    outcome = Outcome(exit_code=1, reason=f"first{'€' * 5000}last")
    kubernetes.Kubernetes().report(outcome)
    assert not log.exists()
    log.touch()
    kubernetes.Kubernetes().report(outcome)
    text = log.read_text(encoding="utf-8")
    assert log.stat().st_size <= 4096 and text.startswith("ftrun: first") and text.endswith("last\n")


def member(id_, config, **fields):
    """Its id begins with its machine's."""
    return Member(**{"id": id_, "node": "job-1", "address": "", "config": config, "returns": True, **fields})


@pytest.mark.parametrize(
    ("changes", "has_lapsed", "starts"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"returns": False}, True, False),
        ({"node": "job-2"}, True, False),
        ({"id": "old-2"}, True, False),
    ],
    ids=["replaced", "lease-alive", "not-kubernetes", "another-name", "same-pod"],
)
def test_a_name_alone_proves_no_death(changes, has_lapsed, starts):
    old = member("old-1", JobConfig(), job="old", stage="working", generation=0)
    me = member("new-1", JobConfig(), **changes)
    plan = Plan(job="old", config=JobConfig(), phase="running", generation=0, roster="r", nodes=1, world_size=1)
    members = {it.id: it for it in ([me] if has_lapsed else [old, me])}
    view = View(version=7, plan=plan, seat_known=True, members=members, roster={old.id: seats_of([old])[0]})
    assert isinstance(decide(view, me, Observations(), Timing(), 0, {}).for_plan, WritePlan) == starts


@pytest.mark.parametrize("returned_id", ["new-1", "old-2"], ids=["new-pid-namespace", "its-number-reused"])
def test_a_returned_pod_does_not_clash_with_its_former_self(returned_id):
    config = JobConfig(min_nodes=2, max_nodes=2, static=True)
    host = member("host-1", config, node="job-0", node_rank=0, job="it", stage="ready", serves_store=True)
    former, returned = (member(id_, config, node_rank=1, job="it", stage="ready") for id_ in ("old-1", returned_id))

    def step(members, now=0, timers=None):
        view = View(version=7, plan=Plan(job="it", config=config), members={it.id: it for it in members}, roster={})
        return decide(view, host, Observations(), Timing(), now, timers or {})

    waiting = step([host, former, returned])
    assert isinstance(waiting.for_plan, Idle) and waiting.wake_at > Timing().lease_s
    assert step([host, returned], 1, waiting.timers).for_plan.plan.phase == "running"
    assert step([host, former, returned], waiting.wake_at, waiting.timers).for_plan.plan.departures  # both are alive
    assert step([replace(it, returns=False) for it in (host, former, returned)]).for_plan.plan.departures


def test_ip_nonlocal_bind_makes_no_other_machines_address_ours():
    need_namespaces()
    set_up = """
        ip link set lo up; ip link add near up type veth peer name far; ip link set far up
        ip address add 10.8.0.1/24 dev near; echo 1 > /proc/sys/net/ipv4/ip_nonlocal_bind
    """
    own, others = ["10.8.0.1", "127.0.1.1"], ["10.8.0.2", "10.9.0.1"]
    if os.path.exists("/proc/sys/net/ipv6"):
        set_up += "ip address add fd00::1/64 dev near nodad; echo 1 > /proc/sys/net/ipv6/ip_nonlocal_bind\n"
        own, others = [*own, "fd00::1", "::1"], [*others, "fd00::2"]
    ask = "import sys; from ftrun.rendezvous.stores.tcp.sockets import *; print(*filter(None, (own_among([it]) "
    ask += "for it in sys.argv[1:])))"
    command = "unshare", "--net", "sh", "-ec", f'{set_up} exec "$@"', "sh", sys.executable, "-c", ask, *own, *others
    assert subprocess.check_output(command, text=True).split() == own


V1 = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("place", "files", "env", "is_heeded"),
    [
        ("0::/pod/it", {"pod/cpu.max": "150000 100000", "pod/it/cpu.max": "max 100000"}, IN_POD, True),
        ("1:cpu,cpuacct:/unseen/it", V1 | {"cpu/cpu.cfs_quota_us": 50000}, IN_POD, True),
        ("1:cpu,cpuacct:/", V1, IN_POD, None),
        ("0::/", {"cpu.max": "100000 100000"}, {}, False),
    ],
    ids=["v2", "v1", "no-limit", "no-pod"],
)
def test_one_rank_for_each_cpu_heeds_a_pods_limit(job, place, files, env, is_heeded):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("this needs two CPUs")
    for name, text in {"../place": place, **files}.items():
        (job.home / "cgroups" / name).parent.mkdir(parents=True, exist_ok=True)
        (job.home / "cgroups" / name).write_text(f"{text}\n")
    limited = "mount --bind cgroups /sys/fs/cgroup; mount --bind place /proc/1/cgroup"
    two = "taskset", "--cpu-list", f"{cpus[0]},{cpus[1]}"
    node = pod(job, "job-0", "--nproc-per-node=cpu", job.script(""), env=env, before=limited, enter=two)
    assert node.exit_code() == 0
    assert len(job.notes()) == (1 if is_heeded else 2)
    assert ("the CPU limit is" in node.output) == (is_heeded is not None)

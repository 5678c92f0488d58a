"""What is read from Slurm's variables, with no Slurm at hand."""

import os
import shutil
import subprocess
import sys

import pytest

from ftrun.errors import UsageError
from ftrun.launcher.options import cli
from ftrun.schedulers.slurm import control
from ftrun.schedulers.slurm.step import expand_hosts
from ftrun.schedulers.slurm.survival import fatal_flags

BATCH = {"SLURM_JOB_ID": "77", "SLURM_JOB_NUM_NODES": "4", "SLURM_NODEID": "0", "SLURM_PROCID": "0"}
STEP = BATCH | {
    "SLURM_STEP_ID": "2",
    "SLURM_STEP_NODELIST": "gpu[08-09,11]",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_NODEID": "1",
    "SLURMD_NODENAME": "gpu09",
    "SLURM_RESTART_COUNT": "5",
    "SLURM_GPUS_ON_NODE": "4",
}


def parse(words="", env=STEP, **more):
    return cli.parse([*words.split(), __file__], env | more)


def test_a_step_gives_the_nodes_the_order_the_id_and_the_gpus():
    settings = parse(OMP_NUM_THREADS="1")
    found = settings.rendezvous
    assert (found.min_nodes, found.max_nodes, found.node_rank, found.node_name) == (3, 3, 1, "gpu09")
    assert (found.job_id, settings.nproc, settings.notices) == ("slurm-77-5", 4, ())
    assert parse(CUDA_VISIBLE_DEVICES="0,1").nproc == 2
    assert parse(SLURM_GPUS_ON_NODE="", SLURM_STEP_GPUS="4,5,6").nproc == 3
    assert parse(SLURM_GPUS_ON_NODE="").nproc == parse("--nproc-per-node=1").nproc == 1


@pytest.mark.parametrize(
    ("words", "store"),
    [
        ("--standalone", "memory"),
        ("--nnodes=1", "memory"),
        ("--rdzv-backend=c10d", "memory"),
        ("--nnodes=3 --rdzv-backend=c10d --rdzv-endpoint=gpu08", "tcp"),
        ("--nnodes=3 --master-addr=gpu08 --node-rank=1", "tcp"),
    ],
)
def test_a_torchrun_command_line_keeps_its_meaning(words, store):
    settings = parse(words)
    assert (settings.rendezvous.meeting, settings.rendezvous.store, settings.nproc) == (None, store, 1)


def test_jobs_on_one_etcd_are_told_apart_by_slurm():
    settings = parse("--nnodes=3 --rdzv-backend=etcd --rdzv-endpoint=store")
    assert (settings.rendezvous.job_id, settings.rendezvous.node_rank, settings.notices) == ("slurm-77-5", 1, ())


@pytest.mark.parametrize(
    "shell",
    [BATCH, STEP | {"SLURM_STEP_ID": "4294967290"}],
    ids=["batch", "salloc"],
)
def test_a_shell_in_an_allocation_runs_one_node_and_mentions_srun(shell):
    settings = parse(env=shell)
    assert (settings.rendezvous.meeting, settings.rendezvous.max_nodes) == (None, 1)
    assert "put `srun --ntasks=4 --ntasks-per-node=1` before it" in settings.notices[0]
    assert parse(env=shell, SLURM_JOB_NUM_NODES="1").notices == ()


def test_several_tasks_on_a_node_are_fine_when_they_are_meant():
    assert "--ntasks-per-node=1" in parse("--nnodes=3 --master-addr=gpu08", SLURM_STEP_NUM_TASKS="12").notices[0]
    assert parse("--nnodes=12 --master-addr=gpu08", SLURM_STEP_NUM_TASKS="12").notices == ()


def test_a_loopback_endpoint_is_refused_on_another_machine(monkeypatch):
    monkeypatch.setattr(control, "address_of", lambda node: "192.0.2.1")
    with pytest.raises(UsageError, match=r"localhost, a loopback address, but the step has 3 nodes; name 192.0.2.1"):
        parse("--nnodes=3 --rdzv-backend=c10d --rdzv-endpoint=localhost")
    assert "a loopback address" in parse("--nnodes=3 --rdzv-backend=etcd").notices[0]
    first = {"SLURMD_NODENAME": "gpu08", "SLURM_NODEID": "0"}
    assert parse("--nnodes=3 --master-addr=localhost --node-rank=0", **first).notices == ()


@pytest.mark.parametrize(("name", "value"), [("SLURM_NODEID", "x"), ("SLURM_STEP_NODELIST", "n[a-b]")])
def test_an_odd_variable_is_named(name, value):
    with pytest.raises(UsageError, match=name):
        parse(**{name: value})


@pytest.mark.parametrize("hostlist", ["n1", "n[1,3],m", "a[008-011,9-10],b[1-2]", "r[1-2]n[01-02]", "ip-10-0-1-[9-11]"])
def test_host_lists_expand_as_scontrol_does(hostlist, tmp_path):
    if not shutil.which("scontrol"):
        pytest.skip("scontrol is not installed")
    (tmp_path / "conf").write_text("ClusterName=none\nSlurmctldHost=localhost\n")
    env = {**os.environ, "SLURM_CONF": str(tmp_path / "conf")}
    expected = subprocess.check_output(["scontrol", "show", "hostnames", hostlist], env=env, text=True)
    assert list(expand_hosts(hostlist)) == expected.split()


@pytest.mark.parametrize(
    ("words", "env", "configuration", "faults"),
    [
        ("-N3", {}, {}, ["no --no-kill"]),
        ("-k -K0 -W 0", {}, {"KillOnBadExit": "1", "WaitTime": "60"}, []),
        ("--no-kill", {}, {"KillOnBadExit": "1", "WaitTime": "60"}, ["--kill-on-bad-exit is on", "--wait is 60"]),
        ("--kill-on-bad-exit --wait=5", {"SLURM_NO_KILL": "1"}, {}, ["--kill-on-bad-exit is on", "--wait is 5"]),
        ("--no-kill=off", {"SLURM_KILL_BAD_EXIT": "1"}, {}, ["no --no-kill", "--kill-on-bad-exit is on"]),
    ],
)
def test_flags_that_let_one_node_end_the_step(words, env, configuration, faults):
    assert fatal_flags(words.split(), env, configuration) == faults


def test_a_job_outside_slurm_imports_none_of_its_machinery():
    code = "import sys, ftrun.launcher.main, ftrun.launcher.options.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ftrun.schedulers.slurm.meeting", "cryptography", "torch"} & set(modules)

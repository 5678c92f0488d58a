"""The step's own etcd. Slurm's variables are enough for it, with nodes that are loopback addresses."""

import os
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest
from support.jobs import STEADY, until

from ftrun.schedulers.slurm.etcd_calls import EtcdCalls
from ftrun.schedulers.slurm.etcd_member import _environment
from ftrun.schedulers.slurm.record import find_records


@pytest.fixture
def start(job):
    if not shutil.which("etcd"):
        pytest.skip("etcd is not on PATH")
    (job.home / "tmp").mkdir()
    put_on_path(job, "scontrol", "exit 1")
    job.env |= {"TMPDIR": str(job.home / "tmp"), "PATH": f"{job.home / 'bin'}:{job.env['PATH']}"}
    job.env |= {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0"}

    def start(nodes, index, *words, **env):
        step = {"SLURM_STEP_NODELIST": f"127.0.0.[{nodes}]", "SLURM_NODEID": str(index), **env}
        return job.start(*words, env=step)

    return start


def put_on_path(job, name, body):
    (job.home / "bin").mkdir(exist_ok=True)
    (job.home / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
    (job.home / "bin" / name).chmod(0o755)


def members(record, asked):
    """Those that have started."""
    calls = EtcdCalls(Path(record.cert_file), Path(record.key_file))
    listed = (calls.post(record.endpoints[asked], "cluster/member/list", {}) or {}).get("members", [])
    return {member["name"]: member["ID"] for member in listed if member.get("clientURLs")}


def etcd_of(node):
    return next((child for child in psutil.Process(node.process.pid).children() if child.name() == "etcd"), None)


def kill(node):
    for process in psutil.Process(node.process.pid).children(recursive=True):
        process.suspend()
    node.kill()  # its etcd has no mark, and dies with it


def test_no_other_program_gets_the_ports_of_members_that_are_slow_to_start(job, start):
    held_up = f'[ "$1" = --version ] || until [ -e {job.home}/tried ]; do touch {job.home}/held.$$; sleep 0.02; done'
    put_on_path(job, "etcd", f'{held_up}\nexec {shutil.which("etcd")} "$@"')
    nodes = [start("1-3", index, job.script("")) for index in range(3)]
    until(lambda: len(list(job.home.glob("held.*"))) == 3, "the members' processes")
    [record] = find_records(job.env)
    for endpoint in (*record.endpoints, *record.peers):
        with socket.socket() as other, pytest.raises(OSError, match="already in use"):
            other.bind(("", endpoint.port))
    job.touch("tried")
    assert [node.exit_code() for node in nodes] == [0, 0, 0]


def test_one_of_two_reserves_replaces_a_lost_member_and_the_job_outlives_the_next_loss(job, start):
    words = "--nnodes=2", "--node-timeout=5", "--no-standby", job.script(STEADY)
    nodes = [start("1-5", index, *words) for index in range(5)]
    job.started(0, 2)
    until(lambda: len(job.journal("agent")) == 5, "every agent")
    [record] = find_records(job.env)
    for child in psutil.Process(nodes[3].process.pid).children() + psutil.Process(nodes[4].process.pid).children():
        child.send_signal(signal.SIGUSR1)  # as a Slurm does that signals every process

    kill(nodes[0])
    job.started(1, 2)
    until(lambda: etcd_of(nodes[3]) or etcd_of(nodes[4]), "a reserve to start etcd")
    heir = 3 if etcd_of(nodes[3]) else 4
    until(lambda: set(members(record, heir)) == {"m1", "m2", f"m{heir}"}, "the new member")
    assert not etcd_of(nodes[7 - heir])
    assert f"127.0.0.{heir + 1} takes the place of a lost member" in nodes[heir].output

    kill(nodes[1])
    job.started(2, 2)
    job.touch("finish")
    assert [node.exit_code() for node in nodes[2:]] == [0, 0, 0]
    assert not list(job.home.glob("state/ftrun/.slurm/*"))


def test_a_node_that_is_put_back_takes_the_place_of_its_former_member(job, start):
    words = "--nnodes=3", "--node-timeout=5", "--no-standby", job.script(STEADY)
    nodes = [start("1-3", index, *words) for index in range(3)]
    job.started(0, 3)
    [record] = find_records(job.env)
    former = until(lambda: members(record, 0).get("m2"), "the third member")
    kill(nodes[2])
    nodes[2] = start("3", 0, *words, SLURM_STEP_ID="1")
    job.started(1, 3)
    until(lambda: etcd_of(nodes[2]), "its etcd")
    until(lambda: members(record, 2).get("m2", former) != former, "the new member")
    job.touch("finish")
    assert [node.exit_code() for node in nodes] == [0, 0, 0]
    assert not list(job.home.glob("state/ftrun/.slurm/*"))


@pytest.mark.parametrize(("version", "prefix"), [((3, 5), "ETCD_EXPERIMENTAL_"), ((3, 6), "ETCD_"), ((3, 7), "ETCD_")])
def test_each_version_gets_its_own_name_for_the_renamed_setting(version, prefix):
    names = [name for name in _environment(version) if "SAN_VERIFICATION" in name]
    assert names == [f"{prefix}PEER_SKIP_CLIENT_SAN_VERIFICATION"]

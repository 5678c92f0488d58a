"""Each check on a healthy and on a faulty machine: first alone, then among several nodes."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import torch
from support.etcd import Etcd
from support.ftctl import ftctl
from support.jobs import PATIENCE_S
from support.slurm import Namespace, need_namespaces

from ftrun.ctl.doctor.peers import LostTouch, PeerGroup, Roster
from ftrun.node.json_line import JsonConnection

DOCTOR = sys.executable, "-m", "ftrun.ctl", "doctor"
PATIENT = f"--timeout={PATIENCE_S}"


def findings_in(output):
    told = json.loads(output)
    assert all(finding["fix"] for finding in told["findings"] if finding["level"] in ("warn", "fail"))
    assert told["ok"] == (not at_level("fail", told["findings"]))
    return told["findings"]


def at_level(level, findings):
    return [finding for finding in findings if finding["level"] == level]


def examine(job, check, *args, wrapper=()):
    """One check's findings, as `level: summary`."""
    command = [*wrapper, *DOCTOR, "--json", f"--only={check}", PATIENT, *args]
    done = subprocess.run(command, cwd=job.home, env=job.env, capture_output=True, text=True)
    assert not done.stderr
    findings = findings_in(done.stdout)
    assert done.returncode == bool(at_level("fail", findings))
    return "\n".join(f"{finding['level']}: {finding['summary']}" for finding in findings if finding["check"] == check)


def after_mounting(words):
    need_namespaces()
    return "unshare", "--mount", "sh", "-c", f'mount {words} && exec "$@"', "sh"


def test_etcd_whole_short_of_a_member_and_without_a_quorum(job, etcd_cluster):
    def levels():
        found = examine(job, "etcd", f"--rdzv-endpoint={etcd_cluster.address}")
        return [row.partition(":")[0] for row in found.splitlines()], found

    assert levels()[0] == ["ok"] * 3 and not etcd_cluster.keys()
    first, second = (member for member in etcd_cluster.members if not member.is_leader())
    first.kill()
    found, text = levels()
    assert sorted(found) == ["ok", "ok", "warn"] and f"warn: etcd at {first.endpoint} cannot be reached" in text
    second.kill()
    assert levels()[0] == ["fail"] * 3


def test_it_checks_what_the_job_s_own_options_name(job, etcd):
    options = f'rdzv-endpoint = "{etcd.address}"\ncheckpoint-dir = "out"\nnnodes = 4\n'
    (job.home / "pyproject.toml").write_text(f"[tool.ftrun]\n{options}")
    (job.home / "job.toml").write_text('rdzv-backend = "etcd"')
    assert examine(job, "etcd").startswith("skip")  # that endpoint is a TCPStore's
    assert examine(job, "etcd", "--config=job.toml").startswith(f"ok: etcd at {etcd.address}")
    assert "out is not there yet" in examine(job, "folder") and not (job.home / "out").exists()


def test_gpus_free_held_and_lost(job, fake_gpus):
    job.env |= fake_gpus.env
    assert examine(job, "gpus") == "ok: 2 GPUs, sound and free"
    fake_gpus.use(0, 3072, {os.getpid(): 3072})
    fake_gpus.lose(1)
    held, lost = examine(job, "gpus").splitlines()
    assert held.startswith(f"warn: GPU 0: 3.0 GiB is held by pid {os.getpid()} (")
    assert lost.startswith("fail: GPU 1 has fallen off the bus")


def test_checkpoints_whole_and_torn_are_told_and_left_as_they_are(job):
    assert examine(job, "checkpoints").startswith("skip")
    job.run(job.script("save('c/step-1.pt'); save('c/step-2.pt'); os.truncate('c/step-2.pt', 500)"))
    before = {path: path.read_bytes() for path in (job.home / "c").iterdir()}
    whole, torn = examine(job, "checkpoints", "--checkpoint_dir=c").splitlines()
    assert whole.startswith("ok: a job would resume from step-1.pt") and torn.startswith(
        "warn: step-2.pt is not whole: "
    )
    assert examine(job, "folder", "--checkpoint-dir=c").startswith("ok")
    assert {path: path.read_bytes() for path in (job.home / "c").iterdir()} == before


def test_a_folder_that_cannot_be_written(job):
    (job.home / "c").mkdir()
    found = examine(job, "folder", "--checkpoint-dir=c", wrapper=after_mounting("-t tmpfs -o ro none c"))
    assert found.startswith("fail") and "Read-only file system" in found


def test_stack_dumps_that_work_and_that_do_not(job):
    assert examine(job, "stacks").startswith("ok")
    hidden = job.home / "python"  # py-spy finds no Python in the shell that stays its parent
    hidden.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit\n')
    hidden.chmod(0o755)
    job.env["PYTHON_EXEC"] = str(hidden)
    assert examine(job, "stacks").startswith("warn: py-spy cannot read a rank")


@pytest.mark.parametrize(("size", "level"), [("2g", "ok"), ("64m", "warn"), ("1m", "fail")])
def test_shared_memory(job, size, level):
    assert examine(job, "shm", wrapper=after_mounting(f"-t tmpfs -o size={size} none /dev/shm")).startswith(level)


def test_a_python_without_torch_is_told_with_what_to_do(job):
    (job.home / "torch.py").write_text("raise ImportError('libcudnn \\x1b]0;x\\x07 is missing')")
    shown = ftctl(job, "doctor", "--only=all-reduce", PATIENT, code=1)
    assert "cannot use torch: ImportError: libcudnn \\x1b]0;x\\x07 is missing\n" in shown and "-> mend torch" in shown


def test_bad_options(job):
    assert "expected one of" in ftctl(job, "doctor", "--only=gpu", code=2)
    assert "give --rdzv-endpoint and --rdzv-id" in ftctl(job, "doctor", "--nnodes=2", code=2)


def test_the_doctors_go_on_without_a_silent_node_but_not_without_the_first():
    roster = Roster(["n1", "n2", "n3"], ["127.0.0.1"] * 3)
    (to_second, from_second), (to_third, from_third) = socket.socketpair(), socket.socketpair()
    with to_second, from_second, to_third, from_third, ThreadPoolExecutor() as pool:
        first = PeerGroup(roster, 0, [JsonConnection(to_second), JsonConnection(to_third)])
        second = PeerGroup(roster, 1, [JsonConnection(from_second)])
        from_third.close()
        heard = pool.submit(second.everyones, str, lambda: "b", PATIENCE_S)
        assert first.everyones(str, lambda: "a", PATIENCE_S) == heard.result() == ["a", "b", None]
        to_second.close()
        with pytest.raises(LostTouch):
            second.everyones(str, lambda: "b", PATIENCE_S)


def under_srun(job, slurm, *args, on_n2=":", tasks=3):
    """The exit code, and the findings, which srun's output must hold once."""
    task = "unshare", "--mount", "sh", "-c", f'[ "$SLURMD_NODENAME" != n2 ] || {{ {on_n2}; }}; exec "$@"', "sh"
    output = job.home / "srun.out"
    words = "srun", "--nodes=3", f"--ntasks={tasks}", f"--error={job.home}/srun.err", *task, *DOCTOR, "--json", *args
    code = slurm.spawn(*words, output=output, env=job.env, cwd=job.home).wait(2 * PATIENCE_S)
    (told,) = (row for row in output.read_text().splitlines() if not row.startswith("srun: "))
    return code, findings_in(told)


@pytest.mark.xdist_group("slurm")
def test_three_healthy_nodes_under_srun(job, slurm):
    code, findings = under_srun(job, slurm, "--checkpoint-dir=.", PATIENT, tasks=6)
    passed = {finding["check"]: finding for finding in at_level("ok", findings)}
    assert code == 0 and all(passed[name]["nodes"] == ["n1", "n2", "n3"] for name in ("etcd", "folder", "all-reduce"))
    assert passed["all-reduce"]["summary"].startswith("3 ranks got the right sum")
    assert not list(job.home.glob(".ftctl*"))


@pytest.mark.xdist_group("slurm")
@pytest.mark.skipif(bool(torch.version.cuda), reason="a CUDA build would try to compute on the fake GPUs")
def test_the_odd_node_is_named_under_srun(job, slurm, fake_gpus):
    """n2 lacks the shared folder, a GPU, and the network interface."""
    (job.home / "c").mkdir()
    job.env |= fake_gpus.env
    faults = "mount -t tmpfs none c; export CUDA_VISIBLE_DEVICES=0 GLOO_SOCKET_IFNAME=absent0"
    code, findings = under_srun(job, slurm, "--checkpoint-dir=c", "--only=gpus,folder,all-reduce", on_n2=faults)
    trouble = [(finding["check"], finding["nodes"]) for finding in findings if finding["level"] != "ok"]
    assert code == 1 and trouble == [("gpus", ["n2"]), ("folder", ["n2"]), ("all-reduce", ["n2"])]
    assert "absent0" in at_level("fail", findings)[-1]["summary"] and findings[-1]["nodes"] == ["n1", "n3"]


@pytest.mark.xdist_group("slurm")
def test_a_node_that_never_comes_is_named(job, slurm):
    code, findings = under_srun(job, slurm, "--only=shm", "--timeout=15", on_n2="exit")
    assert code == 1 and [(finding["check"], finding["nodes"]) for finding in at_level("fail", findings)] == [
        ("nodes", ["n2"])
    ]


def test_a_node_whose_switch_port_drops_large_packets_is_named(job, tmp_path):
    """It reaches etcd and the others, and works alone: only an all-reduce with others shows the fault."""
    need_namespaces()
    with ExitStack() as stack:
        switch, *nodes = (stack.enter_context(closing(Namespace())) for _ in range(4))
        switch.ip("link add name switch mtu 16000 up type bridge")
        switch.ip("address add 10.0.0.9/24 dev switch")
        for number, node in enumerate(nodes, start=1):
            switch.ip(f"link add name port{number} type veth peer name wire netns {node.pid}")
            switch.ip(f"link set port{number} master switch mtu {4000 if number == 3 else 16000} up")
            node.ip("link set wire mtu 16000 gso_max_segs 1 up")
            node.ip(f"address add 10.0.0.{number}/24 dev wire")
        etcd = stack.enter_context(Etcd(tmp_path / "etcd", host="10.0.0.9", wrapper=switch.enter))
        meeting = "--nnodes=3", f"--rdzv-endpoint={etcd.address}", "--rdzv-id=job", "--only=all-reduce", "--timeout=15"
        doctors = []
        for number, node in enumerate(nodes, start=1):
            named = "unshare", "--uts", "sh", "-c", f'hostname n{number} && exec "$@"', "sh"
            command, env = [*node.enter, *named, *DOCTOR, "--json", *meeting], job.env | {"GLOO_SOCKET_IFNAME": "wire"}
            doctors.append(
                stack.enter_context(subprocess.Popen(command, cwd=job.home, env=env, stdout=subprocess.PIPE))
            )
        for doctor in doctors:
            (failure,) = at_level("fail", findings_in(doctor.stdout.read()))
            assert doctor.wait() == 1 and failure["nodes"] == ["n3"] and "which works with others" in failure["summary"]


def test_it_says_what_a_torch_without_some_private_part_costs(job):
    (job.home / "sitecustomize.py").write_text(
        "import sys\nif 'PARTS' in sys.orig_argv[-1]:\n    import torch\n    del torch._foreach_norm\n"
    )
    job.env["PYTHONPATH"] = str(job.home)
    assert examine(job, "torch").endswith("ftrun cannot notice weights that turn to NaN")

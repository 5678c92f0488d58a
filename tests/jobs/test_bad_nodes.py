"""Links, mounts, --node-check, and what later jobs remember."""

import json
import os
import subprocess
import time

import pytest
from support.fake_gpus import FakeGpus
from support.ftctl import ftctl, status
from support.jobs import STEADY

from ftrun.journal.bad_nodes import KEPT_DAYS, BadNodes

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="giving each node a host name needs root")


def start(job, name, *args, before=":", **options):
    wrapper = "unshare", "--uts", "--mount", "sh", "-c", f'hostname {name[0]} && {before} && exec "$@"', "sh"
    return job.start(*args, name=name, wrapper=wrapper, **options)


def seated(job, generation, size):
    return [note["node"] for note in job.started(generation, size)]


def listed(job):
    return {it["node"]: it["reason"] for it in json.loads(ftctl(job, "bad-nodes", "--json"))["nodes"]}


def test_a_node_whose_nvlink_is_down_stays_out_until_it_is_up(job, etcd, fake_gpus):
    fake_gpus.set(0, links=4, links_down=0b1000)
    args = *job.on(etcd, "1:2"), "--rdzv-conf=last_call_timeout=100", job.script(STEADY)
    first, _ = start(job, "a", *args), start(job, "b", *args, env=fake_gpus.env)
    assert seated(job, 0, 2) == ["a", "b"]
    fake_gpus.set(0, links_down=0b1010)
    job.touch("crash-0")
    assert seated(job, 1, 1) == ["a"]
    why = "NVLink 1 of GPU 0 was up when the job began, and is down"
    first.says(f"node b is at fault: {why}")
    assert job.until(lambda: listed(job)) == {"b": why}
    assert [(node["name"], node["state"]) for node in status(job)["nodes"]] == [("a", "active"), ("b", "excluded")]
    fake_gpus.set(0, links_down=0b1000)
    assert seated(job, 2, 2) == ["a", "b"]


@pytest.mark.parametrize(("nnodes", "troubled", "marked"), [("2", "b", ["b"]), ("1:2", "ab", [])])
def test_nodes_stay_if_the_job_needs_them_or_all_have_the_trouble(job, etcd, tmp_path, nnodes, troubled, marked):
    gpus = FakeGpus(tmp_path / "gpus")
    gpus.set(0, links=1)
    args = *job.on(etcd, nnodes), "--rdzv-conf=last_call_timeout=100", job.script(STEADY)
    nodes = [start(job, name, *args, env=gpus.env if name in troubled else {}) for name in "ab"]
    job.started(0, 2)
    gpus.set(0, links_down=1)
    job.touch("crash-0")
    assert seated(job, 1, 2) == ["a", "b"]
    job.touch("finish")
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert "WARNING: on b, NVLink 0" in nodes[1].output and list(listed(job)) == marked


def test_a_spare_that_is_only_the_first_to_see_an_outage_is_not_remembered(job, etcd, fake_gpus):
    fake_gpus.set(0, links=1)
    args = *job.on(etcd, 2), job.script(STEADY)
    nodes = [start(job, name, *args, env=fake_gpus.env) for name in "ab"]
    job.started(0, 2)
    nodes.append(start(job, "c", *args, env=fake_gpus.env))
    nodes[2].says("this node is a spare")
    fake_gpus.set(0, links_down=1)
    nodes[2].says("node c is at fault")
    job.touch("crash-0")
    job.started(1, 2)
    job.touch("finish")
    assert [node.exit_code() for node in nodes] == [0, 0, 0] and listed(job) == {}


def test_a_spare_takes_over_at_once_from_a_node_whose_mount_has_gone(job, etcd):
    for name in ("disk", "the mount"):
        (job.home / name).mkdir()
    script = job.script(f"""
    RANK or GENERATION or (save("the mount/run/step-1.pt"), touch("saved"))
    {STEADY}""")
    args = *job.on(etcd, 2), "--checkpoint-dir=the mount/run", script
    nodes = [start(job, name, *args, before="mount --bind disk 'the mount'") for name in "ab"]
    job.started(0, 2)
    start(job, "c", *args, before="mount --bind disk 'the mount'").says("this node is a spare")
    job.until((job.home / "saved").exists)
    subprocess.run(["nsenter", "--mount", f"--target={nodes[1].process.pid}", "umount", "-l", job.home / "the mount"])
    job.touch("crash-0")
    assert seated(job, 1, 2) == ["a", "c"] and job.notes(generation=1)[0]["resume"].endswith("step-1.pt")
    assert f"node b is at fault: its checkpoint mount {job.home}/the mount is no longer mounted" in nodes[0].output
    assert "for the file system" not in nodes[0].output


def test_a_broken_gpu_is_remembered_and_the_next_job_prefers_other_nodes(job, etcd, fake_gpus):
    script = job.script(STEADY)
    node = start(job, "a0", script, env=fake_gpus.env)
    job.started(0, 1)
    fake_gpus.xid(0, 79)
    assert node.exit_code() == 75 and "Xid 79" in listed(job)["a"]
    (job.home / "notes.log").unlink()
    args = *job.on(etcd, 2), "--rdzv-conf=last_call_timeout=100", script
    start(job, "a", *args).says("other nodes are preferred to a: it was at fault in an earlier job (GPU 0")
    start(job, "b", *args)
    job.until(lambda: len(job.journal("agent")) == 3)
    start(job, "c", *args)
    assert seated(job, 0, 2) == ["b", "c"]


def test_a_scripts_bug_and_memory_that_it_leaves_mark_no_node(job, etcd, fake_gpus):
    script = job.script("meet(); NODE == 'b' and sys.exit(3); wait_for('finish')")
    nodes = [start(job, name, *job.on(etcd, "1:2"), "--rdzv-conf=last_call_timeout=100", script) for name in "ab"]
    nodes[0].says("leaving b out")
    job.touch("finish")
    assert [node.exit_code() for node in nodes] == [0, 0]
    (job.home / "notes.log").unlink()
    node = job.start("--gpu-release-timeout=0.1", job.script("wait_for('go'); sys.exit(3)"), env=fake_gpus.env)
    job.started(0, 1)
    fake_gpus.use(0, 5000)
    job.touch("go")
    assert node.exit_code() == 75 and listed(job) == {}


def test_the_list_is_for_exclude_and_forgets(job, monkeypatch):
    bad_nodes = BadNodes(job.env)
    for name in ("n1", "../n2", "n3"):
        bad_nodes.mark(name, "GPU 0 \x1b[2J is lost")
    (bad_nodes.folder / "torn.json").write_text('{"format":1,"no')
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() - KEPT_DAYS * 86400 - 60)
        bad_nodes.mark("n4", "long ago")
    assert "n1,n3\n" in (shown := ftctl(job, "bad-nodes", "--forget=../n2")) and "\x1b" not in shown
    assert list(listed(job)) == ["n1", "n3"]
    assert "n5 is not on the list" in ftctl(job, "bad-nodes", "--forget=n5", code=2)


WRONG_PRODUCTS = """
import os, sys
if sys.argv[0] == "-c":
    import torch
    def matmul(left, right, real=torch.matmul):
        product = real(left, right)
        product[3, 5] += os.path.exists("broken")
        return product
    torch.matmul = matmul
"""


def test_the_node_check_runs_first_and_after_a_failure_that_names_no_node(job, etcd):
    (job.home / "site").mkdir()
    (job.home / "site/sitecustomize.py").write_text(WRONG_PRODUCTS)
    script = job.script("""
    if RANK == 0 and GENERATION < 2:
        wait_for(f"fail-{GENERATION}")
        raise RuntimeError(["a bug", "gloo: Connection closed by peer [10.0.0.1]"][GENERATION])
    wait_for("finish")""")
    args = *job.on(etcd, "1:2"), "--node-check", "--rdzv-conf=last_call_timeout=100", script
    nodes = [start(job, "a", *args), start(job, "b", *args, env={"PYTHONPATH": str(job.home / "site")})]
    assert seated(job, 0, 2) == ["a", "b"]
    job.touch("broken")
    job.touch("fail-0")
    assert seated(job, 1, 2) == ["a", "b"]
    job.touch("fail-1")
    assert seated(job, 2, 1) == ["a"]
    job.touch("finish")
    assert [node.exit_code() for node in nodes] == [0, 0] and not any(node.processes() for node in nodes)
    assert (
        nodes[0].output.count("testing 2 nodes") == 2 and "node b is at fault: it computes wrongly" in nodes[0].output
    )
    assert list(listed(job)) == ["b"]


def test_a_node_whose_test_never_ends_is_named(job, etcd):
    (job.home / "site").mkdir()
    (job.home / "site/sitecustomize.py").write_text(
        WRONG_PRODUCTS.replace("product = real(left, right)", "os.kill(os.getpid(), 19)  # as if stuck in the driver")
    )
    args = *job.on(etcd, "2:3"), "--node-check", "--rdzv-conf=last_call_timeout=100", job.script(STEADY)
    first, _ = (start(job, name, *args) for name in "ac")
    start(job, "b", *args, env={"PYTHONPATH": str(job.home / "site")})
    first.says("node b is at fault")
    assert seated(job, 0, 2) == ["a", "c"]


def test_without_torch_the_node_check_says_so_and_the_job_runs(job, etcd):
    (job.home / "torch.py").write_text("raise ImportError('not here')")
    nodes = [job.start(*job.on(etcd, 2), "--node-check", job.script("")) for _ in range(2)]
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert "takes no part in --node-check" in nodes[0].output and "not here" in nodes[0].output

"""Another job under the same id, and a /proc that is another's."""

import os
from types import SimpleNamespace

import pytest
from support.jobs import STEADY, alive
from support.plain_scripts import plain, write
from support.slurm import need_namespaces

from ftrun.rendezvous.protocol import strangers
from ftrun.rendezvous.protocol.records import JobConfig, Member, Plan


def test_both_sides_say_that_their_scripts_differ_unless_their_roles_do_too(job, etcd):
    scripts = [job.script("", name=name) for name in ("alice.py", "bob.py")]
    for job_id, roles in (("mixed", "aa"), ("meant", "ab")):
        nodes = [job.start(*job.on(etcd, 2, job_id), f"--role={r}", s) for r, s in zip(roles, scripts, strict=True)]
        assert [node.exit_code() for node in nodes] == [0, 0]
        said = ["scripts differ (alice.py" in node.output and "bob.py" in node.output for node in nodes]
        assert said == [job_id == "mixed"] * 2


AS_BOB = "import pwd, types; pwd.getpwuid = lambda _: types.SimpleNamespace(pw_name='bob')"


@pytest.mark.parametrize("stranger", ["another user", "another script"])
def test_a_stranger_gets_no_seat_and_no_say(job, etcd, stranger):
    options, script = job.on(etcd, "1:2", "none"), job.script(STEADY)
    ours = job.start(*options, "--rdzv-conf=last_call_timeout=0", script)
    job.started(0, 1)
    if stranger == "another user":
        (job.home / "bob").mkdir()
        env = {"PYTHONPATH": os.path.dirname(job.script(AS_BOB, "bob/sitecustomize.py", prelude=""))}
        assert ", not to bob" in job.run(*options, script, env=env, code=2).output
        assert "that job belongs to" in job.run("stop", *options[2:], module="ftrun.ctl", env=env, code=2).output
    else:
        other = job.script(STEADY, "other.py")
        assert "it runs other.py" in job.run(*options, other, code=2).output
        assert len(job.notes()) == 1
        job.start(*options, "--role=evaluator", other)
        job.started(1, 2)
    job.touch("finish")
    assert ours.exit_code() == 0 and job.generations() == 1 + (stranger == "another script")


def test_a_stranger_with_later_checkpoints_neither_evicts_a_node_nor_chooses_the_checkpoint(job, etcd):
    write(job.home / "ours/epoch-2.pt", 2)
    for epoch in (2, 50, 51):
        write(job.home / f"theirs/epoch-{epoch}.pt", epoch)
    script = plain(job, STEADY)
    options = *job.on(etcd, 1), "--nproc-per-node=2"
    ours = job.start(*options, "--checkpoint-dir=ours", script)
    job.started(0, 2)
    job.start(*options, "--checkpoint-dir=theirs", script).says("this node is a spare")
    job.touch("crash-0")
    assert {(note["node"], note["resume"][-15:]) for note in job.started(1, 2)} == {(ours.name, "ours/epoch-2.pt")}
    assert len(list((job.home / "theirs").glob("*.pt"))) == 3


def test_a_stranger_that_was_seated_has_no_say_in_later_generations_either():
    config = JobConfig(max_nodes=2)
    ours, theirs = (Member(id=name, node=name, address="", config=config, script=name) for name in ("ours", "theirs"))
    cluster = SimpleNamespace(plan=Plan(job="j", config=config, founders=(ours.kind,)), roster={"ours", "theirs"})
    assert strangers.witnesses([ours, theirs], [ours, theirs], cluster) == [ours]
    assert strangers.witnesses([theirs], [theirs], cluster) == [theirs]


def test_nodes_may_reach_one_folder_by_different_paths(job, etcd):
    write(job.home / "a/epoch-2.pt", 2)
    (job.home / "b").symlink_to("a")
    script = plain(job, STEADY)
    options = *job.on(etcd, "1:2"), "--rdzv-conf=last_call_timeout=0"
    job.start(*options, "--checkpoint-dir=a", script)
    job.started(0, 1)
    job.start(*options, "--checkpoint-dir=b", script)
    assert [note["resume"][-12:] for note in job.started(1, 2)] == ["a/epoch-2.pt", "b/epoch-2.pt"]


def test_with_another_namespaces_proc_it_warns_and_still_ends_the_ranks(job):
    need_namespaces()
    script = job.script("""
        if GENERATION == 0:
            subprocess.Popen("read pid _ < /proc/self/stat; echo $pid > child-$RANK; exec sleep 600", shell=True)
            wait_for("child-0", "child-1")
            sys.exit(3) if RANK else time.sleep(600)
        wait_for("finish")
    """)
    node = job.start("--nproc-per-node=2", script, wrapper=("unshare", "--pid", "--fork", "--kill-child"))
    job.started(1, 2)
    job.until(lambda: not any(alive(int((job.home / f"child-{rank}").read_text())) for rank in (0, 1)))
    job.touch("finish")
    assert node.exit_code() == 0 and "/proc is of another pid namespace" in node.output

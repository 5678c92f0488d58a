import json
import os
import signal
import subprocess
import sys

import pytest
from support.browser import browse
from support.ftctl import ftctl, member_of, report, status
from support.jobs import STEADY
from support.torch_versions import needs_gloos_recorder


@needs_gloos_recorder
def test_status_and_report_give_a_crash_a_hang_and_a_lost_node_and_the_true_goodput(job, etcd):
    """Real gloo ranks, since only their collectives show which rank hangs."""
    script = job.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        resumed = os.environ["FTRUN_RESUME_FROM"]
        first = int(resumed.rpartition("-")[2][:-3]) if resumed else 0
        resumed and open(resumed, "rb").read()
        def read_a_dead_mount():
            time.sleep(600)
        for step in range(first + 1, 181):
            began = time.time()
            if step == first + 50 and (GENERATION, RANK) in ((0, 1), (1, 2)):
                read_a_dead_mount() if GENERATION else 1 / 0
            time.sleep(0.1)
            dist.all_reduce(torch.ones(1))
            if RANK == 0:
                note("step", step=step, took=time.time() - began)
                step % 20 or save(f"c/step-{step}.pt")
        dist.barrier()
        dist.destroy_process_group()
    """)
    options = *job.on(etcd, "2:3"), "--checkpoint-dir=c", "--hang-timeout=15", "--rdzv-conf=last_call_timeout=100"
    nodes = [job.start(*options, f"--node-rank={rank}", script) for rank in range(3)]
    job.until(lambda: job.notes("step", generation=2, step=110), patience_s=200)
    victim = member_of(nodes[2], status(job))
    nodes.pop().kill()
    assert [node.exit_code() for node in nodes] == [0, 0]

    story = status(job)
    crash, hang, loss = story["failures"]
    assert (crash["kind"], crash["rank"]) == ("crash", 1) and "ZeroDivisionError" in crash["traceback"]
    assert (hang["kind"], hang["rank"]) == ("hang", 2) and "read_a_dead_mount" in hang["diagnosis"]
    assert loss["kind"] == "node_lost" and "(rank 2) was lost" in loss["summary"]
    assert [each["member"] for each in story["nodes"] if each["state"] == "lost"] == [victim]
    assert (story["phase"], story["generation"], story["checkpoint"]["name"]) == ("succeeded", 3, "step-180.pt")
    kept = {note["step"]: note["took"] for note in job.notes("step")}
    goodput = pytest.approx(sum(kept.values()) / (story["ended_at"] - story["started_at"]), abs=0.02)
    assert story["goodput"] == goodput
    shown = ftctl(job, "status")
    assert all(each["summary"] in shown for each in story["failures"])

    page = browse(report(job))
    assert "The job succeeded, after 3 failures" in page.text()
    assert float(page.text("goodput").partition("%")[0]) / 100 == goodput
    crash, hang, loss = (page.text(f"generation-{number}") for number in range(3))
    assert crash.startswith("crash rank 1 ") and "else 1 / 0" in crash
    assert hang.startswith("hang ") and "· rank 2 ·" in hang and "read_a_dead_mount" in hang
    assert loss.startswith("lost node ") and "(rank 2) was lost" in loss
    assert all("of work lost" in each for each in (crash, hang, loss)) and "all 3" in page.text("recoveries")
    marks = {
        attributes["href"] for tag, attributes in page.elements if attributes.get("class") == "mark" and tag == "a"
    }
    assert marks == {"#generation-0", "#generation-1", "#generation-2"}


def test_a_job_is_found_in_every_way(job, etcd):
    options = *job.on(etcd, 1, "run1"), "--log-dir=logs", job.script(STEADY)
    job.start(*options, env={"SLURM_JOB_ID": "4711"})
    job.started(0, size=1)
    job.start(*options, env={"SLURM_JOB_ID": "4711"}).says("is a spare")
    through_etcd = f"--rdzv-endpoint={etcd.address}", "--rdzv-id=run1"
    for name in ((), ("4711",), ("run1",), ("logs",), (next((job.home / "logs").iterdir()),), through_etcd):
        story = status(job, *name)
        assert (story["phase"], [each["state"] for each in story["nodes"]]) == ("running", ["active", "spare"])
    job.env["XDG_STATE_HOME"] = str(job.home / "another login")
    story = status(job, *through_etcd)
    assert [each["state"] for each in story["nodes"]] == ["active", "spare"] and "not in reach" in story["gaps"][0]


def test_the_newest_job_from_this_folder_is_the_default(job):
    job.run("--rdzv-id=old", job.script(""))
    job.run("--rdzv-id=new", "--max-restarts=0", job.script("sys.exit(1)"), code=1)
    assert [status(job, *name)["phase"] for name in ((), ("old",))] == ["failed", "succeeded"]
    assert "no job was started from" in ftctl(job, "status", code=2, cwd=job.home.parent)
    assert "4711" in json.loads(ftctl(job, "status", "--json", "4711", code=2).splitlines()[0])["error"]


def test_a_job_that_was_killed_is_not_said_to_run(job):
    node = job.start(job.script(STEADY))
    job.until(lambda: job.journal("launched"))
    node.kill()
    assert status(job)["phase"] == "unknown"


def test_watch_follows_the_job_to_its_end(job):
    node = job.start(job.script(STEADY))
    job.until(lambda: job.journal("launched"))
    command = [sys.executable, "-m", "ftrun.ctl", "status", "--watch", "--json"]
    with subprocess.Popen(command, cwd=job.home, env=job.env, stdout=subprocess.PIPE) as watch:
        assert json.loads(watch.stdout.readline())["phase"] == "running"
        node.process.send_signal(signal.SIGTERM)
        assert json.loads(watch.stdout.readlines()[-1])["phase"] == "stopped"


def test_a_damaged_journal_gives_what_it_can_and_says_what_it_cannot(job):
    job.run(job.script("assert GENERATION, 'evil \\x1b]0;title\\x07 {0} %s'"))
    (path,) = job.home.glob("state/ftrun/*/journal.jsonl")
    newer = b'{"format": 2, "event": "plan", "at": 1, "plan": 7}\n'
    path.write_bytes(path.read_bytes() + b"\x00\xff\n" + newer + b'{"format":1,"at":17')
    shown = ftctl(job, "status")
    assert "succeeded" in shown and "evil \\x1b]0;title\\x07 {0} %s" in shown and "\x1b" not in shown
    for gap in ("1 line damaged and skipped", "1 line of the newer format 2", "1 line cut short"):
        assert gap in shown


def test_log_folders_are_closed_to_other_users(job):
    job.run("--log-dir=logs", job.script(""))
    (folder,) = (job.home / "logs").iterdir()
    assert os.stat(folder).st_mode & 0o077 == 0


@pytest.mark.parametrize("saves", [False, True])
def test_what_a_stopped_job_had_not_saved_is_lost(job, saves):
    script = job.script(f"""
        from ftrun.worker import heartbeat
        def stop(*_):
            time.sleep(0.1), {saves} and save("c/step-9.pt")
            time.sleep(2.5), sys.exit()  # it is slow to end, so its agent hears of the last steps after the save
        signal.signal(signal.SIGTERM, stop)
        for step in range(10**6):
            heartbeat(step); time.sleep(0.05)
    """)
    node = job.start("--checkpoint-dir=c", script)
    job.until(lambda: job.journal("first_step") and (status(job)["step"] or 0) > 20)
    node.process.terminate()
    assert node.exit_code() == 143
    story = status(job)
    assert (story["goodput"] > 0, story["work_lost_s"] > 0) == (saves, not saves)

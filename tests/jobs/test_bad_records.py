"""What is malformed, huge or from a newer ftrun is refused with a reason, and the job goes on."""

import base64
import json

import pytest
from support.jobs import STEADY


def put(etcd, key, value):
    etcd.call("kv/put", {"key": base64.b64encode(key.encode()).decode(), "value": base64.b64encode(value).decode()})


@pytest.mark.parametrize(
    ("value", "reason"),
    [(b"\xff{", "malformed"), (b"0" * 600_000, "over the limit"), (b'{"format": 2, "record": {}}', "has format 2")],
    ids=["malformed", "huge", "newer"],
)
def test_a_bad_member_or_plan_stops_no_rank(job, etcd, value, reason):
    node = job.start(*job.on(etcd, 1), job.script(STEADY))
    job.started(0, size=1)
    put(etcd, "/ftrun/job/members/odd", value)
    node.says("ignoring member odd")
    job.touch("finish")
    assert node.exit_code() == 0 and reason in node.output
    put(etcd, "/ftrun/job/head/plan", value)
    assert reason in job.run(*job.on(etcd, 1), job.script(""), code=2).output


def test_a_plan_cannot_point_outside_the_checkpoint_folder(job, etcd):
    job.touch("precious.pt")
    node = job.start(*job.on(etcd, 1), "--checkpoint-dir=saves", job.script(STEADY))
    job.started(0, size=1)
    plan = job.until(lambda: [each["plan"] for each in job.journal("plan") if each["plan"].get("roster")])[-1]
    forged = {**plan, "generation": 1, "checkpoint": {"name": "../precious.pt"}}
    put(etcd, "/ftrun/job/head/plan", json.dumps({"format": 1, "record": forged}).encode())
    assert node.exit_code() == 2 and "'../precious.pt' is not inside" in node.output
    assert (job.home / "precious.pt").exists() and job.generations() == 1 and not node.processes()


def test_a_bad_message_from_a_rank_is_ignored(job):
    script = job.script("""
        line = sys.modules["_ftrun_hook"].running_probe._agent
        for message in (b"{", b'{"type": "pulse", "groups": 3}', b"[" * 100_000, b'{"type": "raised"}'):
            os.set_blocking(line.fd, True)
            os.write(line.fd, message)
    """)
    assert "ignoring malformed messages from a rank" in job.run("--max-restarts=0", script).output


def test_an_agent_whose_own_record_is_unreadable_does_not_wait_for_ever(job):
    long_name = "import socket; socket.gethostname = lambda: 'n' * 300"
    (job.home / "sitecustomize.py").write_text(long_name)
    node = job.run("--rdzv-conf=join_timeout=1", job.script(""), code=75, env={"PYTHONPATH": str(job.home)})
    assert "no node can read what this one tells of itself" in node.output

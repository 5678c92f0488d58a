import pytest
from support.ftctl import ftctl, member_of, status
from support.jobs import STEADY

SAVING = f"    if GENERATION == RANK == 0:\n        wait_for('save'); save('c/step-7.pt')\n{STEADY}"


@pytest.fixture(params=["by its log folder", "through etcd"])
def target(request, etcd):
    return () if request.param == "by its log folder" else (f"--rdzv-endpoint={etcd.address}", "--rdzv-id=job")


def running(job, generation, size):
    job.started(generation, size)
    job.until(lambda: sum(1 for _ in job.journal("launched", generation=generation)) == size)


def test_restart_drain_and_stop(job, etcd, target):
    options = *job.on(etcd, "1:2"), "--max-restarts=0", "--rdzv-conf=last_call_timeout=100", job.script(STEADY)
    staying, leaving = job.start(*options), job.start(*options)
    running(job, 0, size=2)
    ftctl(job, "restart", *target)
    running(job, 1, size=2)
    drained = member_of(leaving, status(job))
    ftctl(job, "drain", drained, *target)
    assert leaving.exit_code() == 143
    running(job, 2, size=1)
    assert "it needs 1" in ftctl(job, "drain", member_of(staying, status(job)), *target, code=2)
    assert "not among" in ftctl(job, "drain", "nowhere", *target, code=2)
    assert "no --checkpoint-dir" in ftctl(job, "stop", "--after-checkpoint", *target, code=2)
    ftctl(job, "stop", *target)
    assert staying.exit_code() == 143 and job.generations() == 3
    assert "is not running" in ftctl(job, "restart", *target, code=2)
    assert [each["state"] for each in status(job)["nodes"] if each["member"] == drained] == ["left"]


@pytest.mark.parametrize("command", ["restart", "stop"])
def test_a_request_can_wait_for_the_next_checkpoint(job, command):
    node = job.start("--checkpoint-dir=c", job.script(SAVING))
    running(job, 0, size=1)
    ftctl(job, command, "--after-checkpoint")
    node.says("after the next checkpoint")
    job.until(lambda: status(job)["pending_request"] == command)
    if command == "stop":
        assert "`stop` is still pending" in ftctl(job, "restart", code=2)
    job.touch("save")
    if command == "stop":
        assert node.exit_code() == 143 and (job.home / "c/step-7.pt").exists()
    else:
        assert job.started(1, size=1)[0]["resume"].endswith("step-7.pt")

"""The job's verdict and the decision to requeue, with a stand-in for scontrol."""

import json
import os
import threading

import pytest

from ftrun.ctl.main import main as ftctl
from ftrun.launcher.options import cli
from ftrun.outcome import LastSave, Outcome
from ftrun.schedulers.slurm import control, job_files
from ftrun.schedulers.slurm.job_files import ExitNote, JobFiles
from ftrun.schedulers.slurm.requeue import Requeuer, runs_without_progress
from ftrun.schedulers.slurm.scheduler import Slurm

FAILED = Outcome(exit_code=75, is_verdict=True)
STOPPED = Outcome(exit_code=143, was_signalled=True)


@pytest.fixture
def slurm_job(monkeypatch):
    """Its fields, as scontrol shows them."""
    fields = {"JobId": "7", "JobState": "RUNNING", "Restarts": "0", "NumNodes": "3", "PreemptTime": "None"}
    fields |= {"TimeLimit": "04:00:00", "RunTime": "01:00:00"}
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.delenv("SLURM_RESTART_COUNT", raising=False)
    monkeypatch.setattr(control, "job", lambda _: dict(fields))
    monkeypatch.setattr(control, "requeue", lambda job, **_: fields.update(Restarts=str(int(job["Restarts"]) + 1)))
    return fields


def is_requeued(slurm_job, outcome):
    run = slurm_job["Restarts"]
    files = JobFiles(os.environ, "slurm", int(run))
    Requeuer("7", files, cli.parse([__file__], {}), node_index=0).ended(outcome)
    return slurm_job["Restarts"] != run


@pytest.mark.parametrize(
    ("outcome", "fields", "expected"),
    [
        (FAILED, {}, True),
        (FAILED, {"JobState": "COMPLETING", "Reason": "None"}, False),
        (Outcome(exit_code=75), {}, False),  # the other nodes may be training on
        (Outcome(exit_code=1, is_verdict=True), {"RunTime": "03:59:00"}, False),
        (Outcome(exit_code=143, is_verdict=True), {"RunTime": "03:59:00"}, False),  # ftctl stop
        (Outcome(is_verdict=True, was_signalled=True), {"JobState": "COMPLETING", "Reason": "TimeLimit"}, False),
        (STOPPED, {}, False),
        (STOPPED, {"TimeLimit": "UNLIMITED"}, False),
        (STOPPED, {"RunTime": "03:50:00"}, True),
        (STOPPED, {"TimeLimit": "00:10:00", "RunTime": "00:01:00"}, False),
        (STOPPED, {"TimeLimit": "00:01:00", "RunTime": "00:00:10"}, True),
        (STOPPED, {"JobState": "COMPLETING", "Reason": "None", "PreemptTime": "2026-01-01T00:00:00"}, False),
    ],
)
def test_what_is_requeued(slurm_job, outcome, fields, expected):
    slurm_job |= fields
    assert is_requeued(slurm_job, outcome) == expected


def test_a_job_that_gets_nowhere_is_requeued_three_times_unless_it_is_preempted(slurm_job, capfd):
    assert is_requeued(slurm_job, Outcome(exit_code=75, is_verdict=True, last_save=LastSave(position=(10,))))
    assert [is_requeued(slurm_job, FAILED) for _ in range(4)] == [True, True, True, False]
    assert "its last 4 runs saved no newer checkpoint" in capfd.readouterr().err
    slurm_job["PreemptTime"] = "2026-01-01T00:00:00"
    assert is_requeued(slurm_job, STOPPED)


def test_only_a_save_beyond_all_earlier_ones_is_progress():
    def idle_runs(*steps):
        return runs_without_progress([LastSave(position=(step,)) if step else None for step in steps])

    assert (idle_runs(10, 20), idle_runs(10, 10, None, 5), idle_runs(None, None, 10)) == (0, 3, 0)
    assert (runs_without_progress([LastSave()] * 20), runs_without_progress([LastSave()] * 24)) == (0, 4)
    assert runs_without_progress([LastSave(series=run, position=(10,)) for run in range(24)]) == 4
    assert idle_runs(*range(1, 50)) == 0


def test_the_verdict_is_that_of_the_last_step_whoever_left_when(slurm_job, capfd):
    def verdict():
        code = ftctl(["verdict"])
        return code, "".join(capfd.readouterr())

    files = JobFiles.of_job(os.environ)
    assert verdict()[0] == 2
    files.note_start(0)
    files.note_exit(0, "a", ExitNote(exit_code=75))
    files.note_exit(0, "b", ExitNote(exit_code=0, is_verdict=True))
    files.note_exit(0, "c", ExitNote(exit_code=143))
    assert verdict() == (0, "job 7 succeeded\n")
    files.note_start(1)
    assert verdict() == (75, "job 7 ended with exit code 75: no agent lived to tell how the job ended\n")
    files.note_exit(1, "a", ExitNote(exit_code=1, reason="it failed\nTraceback", is_verdict=True, may_requeue=True))
    assert verdict() == (1, "job 7 ended with exit code 1: it failed\n")
    assert ftctl(["verdict", "--json"]) == json.loads(capfd.readouterr().out)["exit_code"] == 1
    assert slurm_job["Restarts"] == "0"


@pytest.mark.parametrize(("left", "requeues"), [("a", "0"), ("ab", "1")])
def test_the_verdict_requeues_only_if_so_many_nodes_left_that_the_job_could_not_go_on(slurm_job, left, requeues):
    files = JobFiles.of_job(os.environ)
    files.note_start(0)
    for node in left:
        files.note_exit(0, node, ExitNote(exit_code=75, may_requeue=True, dispensable=1))
    assert (ftctl(["verdict"]), slurm_job["Restarts"]) == (75, requeues)


def test_the_verdict_requeues_a_job_whose_last_agent_was_killed(slurm_job):
    files = JobFiles.of_job(os.environ)
    files.note_start(0)
    files.note_exit(0, "a", ExitNote(exit_code=137, may_requeue=True, was_killed=True))
    assert (ftctl(["verdict"]), slurm_job["Restarts"]) == (137, "1")


def test_one_job_that_succeeds_does_not_hide_another_whose_agent_was_killed(slurm_job):
    for node, outcome in enumerate([Outcome(exit_code=137), Outcome(is_verdict=True)]):
        step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "a,b", "SLURM_NODEID": str(node)}
        Slurm(os.environ | step).run(cli.parse([__file__], {}), lambda _, outcome=outcome: outcome)
    assert ftctl(["verdict"]) == 137


def test_a_retry_in_the_batch_shell_gives_the_verdict(slurm_job):
    for outcome in FAILED, Outcome(is_verdict=True):
        Slurm(os.environ).run(cli.parse([__file__], {}), lambda _, outcome=outcome: outcome)
    assert ftctl(["verdict"]) == 0


def test_a_home_folder_that_hangs_holds_up_neither_launch_nor_exit(slurm_job, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(job_files, "ANSWER_S", 0.01)
    monkeypatch.setattr(JobFiles, "_write", lambda *_: answers.wait())
    try:
        assert Slurm(os.environ).run(cli.parse([__file__], {}), lambda _: FAILED) == FAILED
    finally:
        answers.set()


def test_there_is_no_verdict_outside_slurm(monkeypatch, capfd):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert ftctl(["verdict"]) == 2
    assert "belongs in a Slurm batch script" in capfd.readouterr().err


@pytest.mark.parametrize(("name", "position"), [("step-7.pt", (7,)), ("ckpt-20250101-120000.pt", ())])
def test_a_date_in_a_saves_name_is_no_position(job, name, position):
    script = job.script(f"save('out/{name}'); sys.exit(3)")
    job.run("--requeue", "--max-restarts=0", "--checkpoint-dir=out", script, code=1, env={"SLURM_JOB_ID": "7"})
    (saved,) = JobFiles.of_job(job.env | {"SLURM_JOB_ID": "7"}).last_saves()
    assert saved.position == position


def test_the_autosave_of_a_loop_that_never_saves_is_progress(job):
    script = job.script("""
        import torch
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for step in range(9):
            step == 1 and os._exit(3)
            weight.sum().backward(), optimizer.step()
    """)
    job.run("--requeue", "--autosave", "--max-restarts=0", script, code=1, env={"SLURM_JOB_ID": "7"})
    (saved,) = JobFiles.of_job(job.env | {"SLURM_JOB_ID": "7"}).last_saves()
    assert saved.position == (1,)

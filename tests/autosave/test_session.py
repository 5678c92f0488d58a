"""What the adapters share, under a framework of a few lines, whose ranks start several times as fast."""

import os
import re
import signal
import time

import pytest
from support.ftctl import ftctl, member_of, status
from support.jobs import PRELUDE
from support.slots import sealed_slots

from ftrun.snapshots.autosaves import Autosaves
from ftrun.snapshots.staging import own_checkpoints

TOY = (
    PRELUDE
    + """
import torch, torch.distributed as dist
from ftrun.worker.saving import pace
from ftrun.worker.saving.resuming import Named
from ftrun.worker.saving.attributes import Attributes
from ftrun.worker.saving.check import Subject
from ftrun.worker.saving.session import Session

dist.init_process_group("gloo")

def each_step():
    pace.steps_between = lambda *_: 1

def first_step_only():
    pace.steps_between = lambda *_: 10**9

def train(steps, on_step=lambda step, model: None, folder="out", named=None, **settings):
    model, step, has_finished = torch.nn.Linear(1, 1), 0, False
    model.weight.data.fill_(1 + torch.initial_seed() % 7 * (torch.initial_seed() < 9))
    session = Session.open(folder, dist.get_world_size())
    if path := session.resume(settings, [model], named) or session.instead_of(named and named.path):
        step, model.bias.data, model.weight.data = torch.load(f"{path}/rank-{RANK}.pt")
    else:
        model.bias.data.zero_()
    assert model.bias.item() == step * (RANK + 1)
    note("begin", step=step)

    def save(place):
        (place / f"checkpoint-{step}").mkdir(exist_ok=True)
        torch.save((step, model.bias.data, model.weight.data), place / f"checkpoint-{step}/rank-{RANK}.pt")
        return f"checkpoint-{step}"

    if os.path.exists("spoil") and RANK == 1 and GENERATION == 1:
        model.weight.data += 1
    for _ in range(2):  # as Trainer does when it tries a smaller batch
        session.begin(step, Subject(save, {"model": model}, [], Attributes({}, {}, int), is_sharded=True))
    session.restore()
    try:
        while step < steps:
            step += 1
            model.bias.data += RANK + 1
            dist.all_reduce(torch.ones(1))
            note("step", step=step)
            on_step(step, model)
            session.after_step(step)
        has_finished = True
    finally:
        session.close(step, has_finished)

def slowly(step, model):
    time.sleep(0.02)
"""
)


def toy(job, body):
    return job.script(body, prelude=TOY)


def steps(job, event="step"):
    return [note["step"] for note in job.notes(event, rank=0)]


def on_disk(job, folder="out"):
    return sorted(path.name for path in job.home.glob(f"{folder}/checkpoint-*"))


def test_no_step_is_trained_twice_through_a_restart_a_drain_and_a_signal_to_all(job, etcd):
    command = *job.on(etcd, 2), "--autosave", toy(job, "first_step_only(); train(10**9, slowly)")
    nodes = [job.start(*command) for _ in range(3)]

    def trains(generation):
        job.until(lambda: len(job.notes("step", generation=generation, rank=0)) > 3)

    trains(0)
    ftctl(job, "restart")
    trains(1)
    drained = job.node(job.notes(generation=1, rank=1)[0]["node"])
    ftctl(job, "drain", member_of(drained, status(job)))
    trains(2)
    for node in nodes:
        node.signal_all(signal.SIGTERM)
    assert [node.exit_code() for node in nodes] == [143] * 3
    assert steps(job) == list(range(1, len(steps(job)) + 1)) and on_disk(job) == [f"checkpoint-{steps(job)[-1]}"]


def test_ranks_that_get_sigterm_at_different_steps_save_together_and_then_hear_of_it(job):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: (note("told"), os._exit(3)))
        first_step_only()
        def on_step(step, model):
            slowly(step, model)
            if step == 50 + RANK and not GENERATION:
                os.kill(os.getpid(), signal.SIGTERM)
        train(100, on_step)
    """
    job.run("--autosave", "--nproc-per-node=2", toy(job, body))
    assert steps(job, "begin")[1] >= 50 and job.notes("told", rank=0) and len(steps(job)) == 100


def test_a_rank_that_hangs_just_before_a_snapshot_is_waited_for_no_longer_than_the_script_allows(job):
    body = """
        import datetime
        each_step()
        def on_step(step, model):
            if step == 3:
                dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
                time.sleep(600 * RANK)
        train(9, on_step)
    """
    output = job.run("--autosave", "--nproc-per-node=2", "--max-restarts=0", toy(job, body), code=1).output
    assert re.search("2000ms|Operation timed out", output) and on_disk(job) == ["checkpoint-2"]


def test_a_later_job_resumes_only_the_same_unfinished_run(job):
    body = """
        each_step()
        train(9, lambda step, _: step == 6 and os.path.exists("die") and os._exit(3), rate=os.environ["RATE"])
        if "--other" in sys.argv:
            train(6, named=Named("out/checkpoint-5", True, lambda: 5))
    """
    script = toy(job, body)
    job.touch("die")
    job.run("--autosave", "--max-restarts=0", script, env={"RATE": "1"}, code=1)
    (job.home / "die").unlink()
    output = job.run("--autosave", script, "--other", env={"RATE": "2"}).output
    assert (
        "checkpoint-5, an unfinished run with other settings and other arguments and another value of $RATE" in output
    )
    assert on_disk(job) == ["checkpoint-5"]
    assert "resuming from checkpoint-5" in job.run("--autosave", script, env={"RATE": "1"}).output
    assert steps(job, "begin") == [0, 0, 0, 5] and on_disk(job) == [] and not Autosaves(job.home / "out").notes()


def test_a_snapshot_goes_to_its_own_call_even_in_a_dated_folder(job):
    body = """
        each_step()
        train(5, lambda step, _: (step, GENERATION) == (3, 0) and os._exit(3), folder=f"out-{min(GENERATION, 1)}")
        train(9, lambda step, _: (step, GENERATION) == (8, 1) and os._exit(3))
    """
    job.run("--autosave", toy(job, body))
    assert steps(job, "begin") == [0, 2, 0, 0, 7]


def test_an_unreadable_checkpoint_of_the_scripts_is_passed_over_only_for_a_later_state(tmp_path):
    from ftrun.worker.saving.resuming import Named, _bar_of

    os.utime(tmp_path, (1000, 1000))
    assert _bar_of(Named(str(tmp_path), means_newest=True, step=lambda: 5)).is_passed_by(5, 1)  # ours is exact
    bar = _bar_of(Named(str(tmp_path), means_newest=True, step=lambda: None))
    assert bar.is_passed_by(5, saved_at=1001) and not bar.is_passed_by(5, saved_at=999)


def test_state_that_is_not_finite_never_replaces_state_that_is(job):
    body = """
        each_step()
        def on_step(step, model):
            model.weight.data /= step < 4 or bool(GENERATION)
            step == 7 and not GENERATION and os._exit(3)
        train(9, on_step)
    """
    output = job.run("--autosave", toy(job, body)).output
    assert steps(job, "begin") == [0, 3] and output.count("holds NaN or infinity") == 1


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("torch.save = None", "a save failed (TypeError"),
        ("import ftrun.worker.saving.image as it; it.available_bytes = lambda: 0", "too little free memory"),
    ],
)
def test_a_job_that_cannot_be_saved_says_so_once_and_trains_on(job, trouble, words):
    output = job.run("--autosave", toy(job, f"each_step(); {trouble}; train(5)")).output
    assert output.count(words) == 1 and steps(job) == [1, 2, 3, 4, 5] and job.generations() == 1


def test_before_the_time_limit_the_checkpointer_saves_to_disk_and_waits(job):
    script = job.script("""
        import torch
        from ftrun.worker import Checkpointer
        checkpointer = Checkpointer({"counts": {}}, "run")
        for step in range(checkpointer.restore() + 1, 10**9):
            note("step", step=step)
            time.sleep(0.02)
            checkpointer.step()
    """)
    scontrol = job.home / "scontrol"
    scontrol.write_text("#!/bin/sh\necho JobId=7 RunTime=23:59:52 TimeLimit=1-00:00:00\n")
    scontrol.chmod(0o755)
    node = job.start("--autosave", script, env={"SLURM_JOB_ID": "7", "PATH": f"{job.home}:{os.environ['PATH']}"})
    (saved,) = job.until(lambda: own_checkpoints(job.home / "run"))
    looked_at = time.time()
    job.until(lambda: (status(job)["last_progress_at"] or 0) > looked_at)  # the rank that waits has reported since
    node.kill()
    assert saved.step == steps(job)[-1] and "8 s are left of the time limit" in node.output


def test_a_lost_nodes_files_come_from_its_peer(job, etcd):
    body = """
        first_step_only()
        def on_step(step, model):
            if step == 2 and not GENERATION:
                wait_for("never")
        train(3, on_step, folder=f"out-{RANK}")  # rank 0's counts
    """
    command = *job.on(etcd, 2), "--autosave", "--node-timeout=3", toy(job, body)
    job.start(*command), job.start(*command)
    job.until(lambda: len(job.notes("step", step=2)) == 2)
    leader, other = (job.node(note["node"]) for note in job.started(0, 2))
    job.until(lambda: sealed_slots(leader) == 2)
    other.kill()
    assert (job.start(*command).exit_code(), leader.exit_code()) == (0, 0)
    assert steps(job, "begin") == [0, 1]


def test_a_resume_that_brings_other_state_back_is_not_trained_on(job):
    job.touch("spoil")
    body = "each_step(); train(5, lambda step, _: (GENERATION, step) == (0, 4) and os._exit(3))"
    output = job.run("--autosave", "--nproc-per-node=2", "--restart-delay=0", toy(job, body)).output
    assert "step 3 in memory has failed its check: the weights did not come back as saved" in output
    assert [(note["generation"], note["step"]) for note in job.notes("begin", rank=0)] == [(0, 0), (1, 3), (2, 0)]
    assert not job.notes("step", generation=1)


def test_a_save_that_fails_on_one_rank_does_not_hang_the_others(job):
    body = """
        import datetime, ftrun.worker.saving.saver as saver
        saver._AFTER_A_FAILURE = datetime.timedelta(seconds=1)
        torch.save = (lambda *_: dist.barrier()) if RANK else None
        each_step()
        train(3)
    """
    job.run("--autosave", "--nproc-per-node=2", toy(job, body))
    assert [note["step"] for note in job.notes("step", rank=0, generation=1)] == [1, 2, 3]


def test_another_seed_or_config_or_module_makes_another_run(job):
    body = """
        import helper
        torch.manual_seed(int(os.environ["SEED"])), open("conf.yaml").read()
        each_step()
        train(9, lambda step, _: step == 6 and os._exit(3))
    """
    script, said = toy(job, body), []
    for seed, text in (("1", "a = 1"), ("2", "a = 22")):
        (job.home / "conf.yaml").write_text(text), (job.home / "helper.py").write_text(text)
        said.append(job.run("--autosave", "--max-restarts=0", script, env={"SEED": seed}, code=1).output)
    assert "other code and other config files and another seed and other first weights" in said[1]
    assert steps(job, "begin") == [0, 0] and on_disk(job) == ["checkpoint-5", "checkpoint-5-v1"]

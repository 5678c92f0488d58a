"""--autosave with the real frameworks.

For a long sweep: AUTOSAVE_KILLS=8 AUTOSAVE_SEED=7 scripts/test tests/autosave -k kills --timeout=0
"""

import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support.ftctl import ftctl, report, status
from support.jobs import REPO, until

TRAINER, LIGHTNING = (Path(__file__).with_name(f"with_{name}.py") for name in ("trainer", "lightning"))
KILLS, SEED = int(os.environ.get("AUTOSAVE_KILLS", "1")), int(os.environ.get("AUTOSAVE_SEED", "0"))
VERSIONS = os.environ.get("AUTOSAVE_VERSIONS")  # of tests/versions/, in place of the newest
PLACES = ("save", "optimizer", "slot", "step")
SETUPS = {
    "trainer": (TRAINER, 2, {}),
    "trainer-lora": (TRAINER, 1 + (KILLS > 1), {"kind": "lora", "settings": {"dataloader_num_workers": 2}}),
    "trainer-experts": (TRAINER, 1, {"kind": "experts", "first_kill": 13}),
    "trainer-deepspeed": (TRAINER, 2, {"kind": "deepspeed"}),
    "lightning": (
        LIGHTNING,
        2,
        {"loader": {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}, "first_kill": 10},
    ),
}
if not VERSIONS:
    SETUPS["trainer-oldest"] = TRAINER, 2, {"versions": "oldest", "first_kill": 9}  # between steps that are short
    SETUPS["lightning-oldest"] = LIGHTNING, 1, {"versions": "oldest", "first_kill": 8}
else:
    del SETUPS["trainer-deepspeed"]  # the newest DeepSpeed is made for the newest transformers
if KILLS > 1:  # it shares all of ftrun's code with the row above, and takes the longest
    SETUPS["lightning-fsdp"] = LIGHTNING, 2, {"kind": "fsdp"}


def order(job, versions=VERSIONS, **orders):
    job.env["HF_HUB_OFFLINE"] = "1"
    if versions:
        folder = REPO / ".venv/frameworks" / versions
        assert folder.exists(), f"run scripts/setup-frameworks {versions}"
        job.env["PYTHONPATH"] = str(folder)
    (job.home / "orders").write_text(json.dumps(orders))


def steps(job, **matching):
    return [note["step"] for note in job.notes("step", rank=0, **matching)]


def assert_same_weights(job):
    ours, theirs = ({note["rank"]: note["digest"] for note in job.notes(kind)} for kind in ("weights", "reference"))
    assert ours and ours == theirs


@pytest.mark.parametrize("name", SETUPS)
def test_kills_at_seeded_points_end_with_the_same_weights(job, name):
    (script, ranks, orders), dice = SETUPS[name], random.Random(f"{SEED} {name}")
    fates = [
        {"step": step, "where": PLACES[(index + SEED + list(SETUPS).index(name)) % 4], "lines": dice.randint(1, 60)}
        for index, step in enumerate(sorted(dice.sample([2, 3, 4, 6, 7, 8, 9, 11, 12, 13], KILLS)))
    ]
    if KILLS == 1 and "first_kill" in orders:  # late in an epoch, and after its last validation
        fates[0] |= {"step": orders["first_kill"], "where": "step"}
    for fate in fates:  # Lightning's other ranks write nothing under DDP
        fate["rank"] = 0 if fate["where"] == "save" else dice.randrange(ranks)
    order(job, **orders, compare=True, snapshot_each_step=True, fates=dict(enumerate(fates)))
    node = job.start("--autosave", f"--nproc-per-node={ranks}", script)
    assert node.exit_code(300 + 60 * KILLS) == 0 and "ftrun: WARNING" not in node.output
    assert [steps(job, generation=index + 1)[0] for index in range(KILLS)] == [fate["step"] for fate in fates]
    assert_same_weights(job)
    assert "the schedule, the random state and the place in the data are as they were saved" in node.output
    assert [path.name for path in job.home.glob("out/**/*") if path.name != "checkpoints"] == []


def test_a_stopped_trainer_goes_on_in_the_next_job_and_the_scripts_saves_stay_its_own(job):
    settings = {"save_strategy": "steps", "save_steps": 4, "save_total_limit": 2, "max_steps": 10**6}
    order(job, kind="plain", settings=settings, pause_s=0.05)
    node = job.start("--autosave", TRAINER)
    job.until(lambda: len(steps(job)) >= 9)
    node.process.send_signal(signal.SIGTERM)
    assert node.exit_code() == 143
    last, saved = steps(job)[-1], [note["step"] for note in job.notes("on_save")]
    assert saved == list(range(4, last + 1, 4))
    names = {path.name for path in job.home.glob("out/checkpoint-*")}
    assert names == {f"checkpoint-{step}" for step in (*saved[-2:], last)}

    fates = {0: {"step": saved[-1] + 7, "where": "step"}, 1: {"step": saved[-1] + 11, "where": "step"}}
    resume = {1: "newest", 2: f"out/checkpoint-{saved[-1] + 4}"}
    order(job, kind="plain", settings=settings, pause_s=0.05, snapshot_each_step=True, fates=fates, resume=resume)
    node = job.start("--autosave", TRAINER)
    job.until(lambda: steps(job, generation=2))
    assert steps(job, generation=0) == list(range(1, saved[-1] + 8))
    assert f"checkpoint-{saved[-1]}" in job.notes("on_save", step=saved[-1] + 4)[0]["folder"]
    assert steps(job, generation=1)[0] == saved[-1] + 7  # later than the newest on disk, which it looked up
    assert steps(job, generation=2)[0] == saved[-1] + 5  # it named that one outright
    # The autosave took the place of the script's save, unless the stop fell on that very step.
    assert (f"resuming from checkpoint-{saved[-1]}\n" in node.output) == (last == saved[-1])
    assert f"the script asks for {resume[2]}, so it does not get step {saved[-1] + 10}" in node.output
    ftctl(job, "stop")
    assert node.exit_code() == 143 and (job.home / f"out/checkpoint-{steps(job)[-1]}/optimizer.pt").exists()
    story = status(job)
    assert story["step"] == steps(job)[-1] and min(story[f"{it}_s"] for it in ("saving", "loading", "skipping")) > 0
    assert story["generations"][1]["resumed_from"] == f"step {saved[-1] + 6} in memory"
    assert "skipping data" in ftctl(job, "status") and "skipping data" in report(job).read_text()


def test_lightning_keeps_its_best_model_and_its_autosave_loads_without_the_option(job):
    order(job, fates={0: {"step": 8, "where": "step"}}, snapshot_each_step=True, saves=True)
    job.run("--autosave", "--max-restarts=0", LIGHTNING, code=1)
    shutil.copy(job.home / "out/checkpoints/autosave-step=7.ckpt", job.home / "kept.ckpt")
    order(job, saves=True)
    job.run("--autosave", LIGHTNING)
    assert job.notes("best")[0]["path"].endswith("version_0/checkpoints/epoch=0-step=2.ckpt")
    assert steps(job) == [*range(1, 9), *range(8, 16)]
    (job.home / "notes.log").unlink()
    order(job, resume="kept.ckpt", pause_s=0.3)
    node = job.run(LIGHTNING)
    assert steps(job)[0] == 8 and node.output.count("this script uses Lightning; with --autosave") == 1


@pytest.mark.skipif(KILLS == 1, reason="takes four minutes; set AUTOSAVE_KILLS to 2 or more")
@pytest.mark.timeout(900)
def test_a_trainer_that_meets_slurms_time_limit_twice_trains_no_step_twice(job, slurm):
    order(job, pause_s=0.5, settings={"max_steps": 200})
    (job.home / "job.sbatch").write_text(
        f"#!/bin/bash\nsrun {sys.executable} -m ftrun --requeue --autosave --nproc-per-node=2 {TRAINER}\n"
    )
    slurm.ask(
        "sbatch", "--time=1", "--requeue", "--open-mode=append", "-o", "log", "job.sbatch", env=job.env, cwd=job.home
    )
    until(lambda: job.notes("weights"), "the end of the training", 800)
    output = (job.home / "log").read_text()
    assert output.count("DUE TO TIME LIMIT") >= 2 and output.count("are left of the time limit") >= 2
    assert steps(job) == list(range(1, 201))

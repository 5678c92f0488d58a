"""The Checkpointer in real jobs.

For a long sweep: CHECKPOINTER_KILLS=100 CHECKPOINTER_SEED=7 pytest tests/checkpointer -k sweep --timeout=0
"""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import REPO, Job, until

from ftrun.checkpoint.folder import CheckpointFolder

TRAINEE = Path(__file__).with_name("trainee.py")
KILLS, SEED = int(os.environ.get("CHECKPOINTER_KILLS", "4")), int(os.environ.get("CHECKPOINTER_SEED", "0"))
LINES_IN_A_SAVE = {"checkpoint/staging.py": 130, "worker/checkpointer.py": 100, "saving/image.py": 70, "/slot.py": 16}


def order(job, **orders):
    (job.home / "orders.json").write_text(json.dumps(orders))


def undisturbed(job, ranks, **orders):
    other = Job(job.home / "undisturbed")
    other.home.mkdir()
    order(other, **orders)
    try:
        other.run(f"--nproc-per-node={ranks}", TRAINEE)
    finally:
        other.close()
    return other


def starts(job):
    return [(each["size"], each["step"]) for each in job.notes(rank=0)]


def on_disk(job):
    survey = CheckpointFolder(job.home / "run").survey()
    assert not survey.torn
    return [each.name for each in survey.whole]


def assert_same_curve(job, reference):
    expected = {(each["rank"], each["step"]): (each["loss"], each["mean"]) for each in reference.notes("loss")}
    seen = job.notes("loss")
    assert {(each["rank"], each["step"]) for each in seen} == expected.keys()
    assert [(each["loss"], each["mean"]) for each in seen] == [expected[each["rank"], each["step"]] for each in seen]


def test_sweep_of_kills_over_ranks_and_agents(job, etcd):
    dice, steps = random.Random(SEED), 12 * KILLS + 4
    fates = {}
    for generation in range(KILLS):
        file = list(LINES_IN_A_SAVE)[(generation + generation // 12) % 4]
        victim = "agent" if generation % 3 == 0 and generation else "rank"
        lines = dice.randint(1, LINES_IN_A_SAVE[file])
        fates[generation] = {"rank": dice.randrange(2), "victim": victim, "file": file, "lines": lines}
    reference = undisturbed(job, 2, steps=steps)
    order(job, steps=steps, fates=fates, save_every_s=0)
    command = (*job.on(etcd, 2), "--checkpoint-dir=run", f"--max-restarts={KILLS}", TRAINEE)
    nodes = [job.start(*command), job.start(*command)]
    for generation in range(KILLS):
        kill = until(lambda: job.notes("kill", generation=generation), f"kill {generation}")[0]  # noqa: B023
        if kill["victim"] == "agent":
            assert job.node(kill["node"]).exit_code() == 137
            nodes = [each for each in nodes if each.name != kill["node"]] + [job.start(*command)]
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert_same_curve(job, reference)
    for generation, fate in fates.items():
        (resumed,) = {each["step"] for each in job.notes(generation=generation + 1)}
        reached = max(each["step"] for each in job.notes("loss", generation=generation))
        assert resumed > 0
        if fate["victim"] == "rank":  # at worst, the slot that was not being written to disk was being refilled
            assert resumed > job.notes(generation=generation)[0]["step"] and resumed >= reached - 3
    assert on_disk(job)[0].startswith(f"step-{steps}") and len(on_disk(job)) == 2
    assert not list(job.home.glob("run/.ftrun/set-aside-*"))


def test_fsdp_resumes_from_memory_and_four_ranks_as_three(job, etcd):
    orders = {"steps": 12, "same_at_any_size": True}
    reference = undisturbed(job, 1, **orders)
    order(job, **orders, fsdp=True, fates={0: {"crash_after": 4}, 1: {"pause_after": 8}})
    command = (*job.on(etcd, "1:2"), "--rdzv-conf=last_call_timeout=60", "--checkpoint-dir=run", TRAINEE)
    staying, leaving = job.start("--nproc-per-node=3", *command), job.start(*command)
    until(lambda: len(job.notes("paused")) == 4, "the pause")
    assert "step-8" not in on_disk(job)
    leaving.process.send_signal(signal.SIGTERM)
    assert (leaving.exit_code(), staying.exit_code()) == (143, 0)
    assert starts(job) == [(4, 0), (4, 4), (3, 8)]
    assert "resuming from step 4 in memory" in staying.output and "resuming from step-8" in staying.output
    for expected in reference.notes("loss"):
        losses = [each["loss"] for each in job.notes("loss", step=expected["step"])]
        assert sum(losses) / len(losses) == pytest.approx(expected["loss"], rel=1e-4)


def test_giving_up_and_sigterm_make_the_snapshot_durable(job):
    order(job, steps=9, fates={0: {"crash_after": 3}})
    job.run("--checkpoint-dir=run", "--max-restarts=0", TRAINEE, code=1)
    assert on_disk(job) == ["step-3"]
    order(job, steps=9, fates={0: {"pause_after": 5}})
    node = job.start("--checkpoint-dir=run", TRAINEE)
    until(lambda: job.notes("paused"), "the pause")
    node.process.send_signal(signal.SIGTERM)
    assert node.exit_code() == 143
    assert on_disk(job) == ["step-5", "step-3"] and starts(job) == [(1, 0), (1, 3)]


def test_the_example_runs_under_torchrun_and_goes_on_under_plain_python(job):
    example, common = REPO / "examples/train_with_checkpointer.py", {"cwd": job.home, "env": job.env, "text": True}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    assert "step 100:" in subprocess.check_output([*torchrun, "--nproc-per-node=2", example, "--steps=100"], **common)
    output = subprocess.check_output([sys.executable, example, "--steps=200"], **common)
    assert "step 100:" not in output and "step 200:" in output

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
from support.checkpoints import CheckpointFolder
from support.jobs import REPO, Job, until
from support.torch_versions import needs_torch

TRAINEE = Path(__file__).with_name("trainee.py")
KILLS, SEED = int(os.environ.get("CHECKPOINTER_KILLS", "4")), int(os.environ.get("CHECKPOINTER_SEED", "0"))
LINES_IN_A_SAVE = {
    "snapshots/staging.py": 130,
    "checkpointer/__init__.py": 100,
    "checkpointer/shard.py": 40,
    "/slot.py": 16,
}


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


@needs_torch((2, 7), "an older FSDP2 does not run on a CPU")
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


def test_an_export_in_its_folder_does_not_displace_the_snapshot_and_the_scripts_timeout_is_kept(job):
    script = job.script("""
        import datetime, torch, torch.distributed as dist
        from ftrun.worker import Checkpointer
        dist.init_process_group("gloo", timeout=datetime.timedelta(hours=4))
        checkpointer = Checkpointer({"model": torch.nn.Linear(1, 1)})
        timeout = checkpointer._peers._group._get_backend(torch.device("cpu")).options._timeout
        note("restored", step=checkpointer.restore(), hours=timeout.total_seconds() / 3600)
        if not GENERATION:
            for _ in range(20):
                time.sleep(0.1)
                checkpointer.step()
            RANK or save("run/model_step_1000.pt")
        dist.barrier()
        os._exit(0 if GENERATION else 1)
    """)
    job.run("--nproc-per-node=2", "--checkpoint-dir=run", script)
    (restored,) = job.notes("restored", generation=1, rank=0)
    assert restored["step"] > 0 and restored["hours"] == 4
    assert (job.home / "run/model_step_1000.pt").exists()


def test_a_folder_of_other_checkpoints_is_refused_once_and_stays_as_it_was(job):
    job.run(job.script("save('run/epoch-3.pt')"))
    script = job.script("from ftrun.worker import Checkpointer\nCheckpointer({'counts': {}}).restore()")
    output = job.run("--checkpoint-dir=run", script, code=1).output
    assert "was not written by a Checkpointer" in output and job.generations() == 1
    assert on_disk(job) == ["epoch-3.pt"]


def test_optimizer_state_that_differs_between_ranks_comes_back_to_each(job):
    script = job.script("""
        import torch, torch.distributed as dist
        from ftrun.worker import Checkpointer
        dist.init_process_group("gloo")
        model = torch.nn.Linear(1, 1, bias=False)
        model.weight.data.zero_()
        optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
        checkpointer = Checkpointer({"model": model, "optimizer": optimizer}, "out")
        if checkpointer.restore() == 0:
            model.weight.grad = torch.full((1, 1), RANK + 1.0)
            optimizer.step(), checkpointer.step(), checkpointer.save()
            dist.barrier()
            os._exit(1)
        note("momentum", value=optimizer.state[model.weight]["momentum_buffer"].item())
    """)
    job.run("--nproc-per-node=2", script)
    assert {note["rank"]: note["value"] for note in job.notes("momentum")} == {0: 1.0, 1: 2.0}
    node = job.run("--max-restarts=0", script, code=1)
    assert "each of 2 ranks saved its own optimizer.state.weight.momentum_buffer" in node.output

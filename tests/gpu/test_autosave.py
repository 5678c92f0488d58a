"""--autosave on a real GPU, whose kernels compute, run behind Python, and need not round twice in the same way."""

import json
from pathlib import Path

import pytest
from support.jobs import REPO

LOOPS, FRAMEWORKS = Path(__file__).with_name("loops.py"), REPO / "tests/autosave"
RESUMED = [
    "mixed_precision",
    "compiled",
    "compiled_into_graphs",
    "compiled_optimizer",
    "recurrent",
    "prefetched",
    "ahead_of_the_gpu",
]
DECLINED = {"captured": "CUDA graph", "recurrent_with_dropout": "cuDNN"}
KILLED_TWICE = {"KILL_AT": "11 19", "EVERY": "4"}


def train(job, kind, *options, module="ftrun", **env):
    """Returns each rank's result, the steps that were trained, and the output."""
    ranks = 2 if kind in ("ddp", "fsdp") else 1
    env["PYTHONPATH"] = f"{FRAMEWORKS}:{job.env.get('PYTHONPATH', '')}"
    output = job.run("--standalone", f"--nproc-per-node={ranks}", *options, LOOPS, kind, module=module, env=env).output
    steps = list(map(int, (job.home / "steps").read_text().split()))
    (job.home / "steps").unlink()
    return [(job.home / f"result-{rank}").read_text() for rank in range(ranks)], steps, output


def undisturbed(job, kind):
    return train(job, kind, module="torch.distributed.run")[0]


@pytest.mark.parametrize("kind", [*RESUMED, "ddp", "fsdp"])
def test_a_loop_ends_as_under_torchrun_after_two_kills(job, kind):
    expected = undisturbed(job, kind)
    results, steps, output = train(job, kind, "--autosave", **KILLED_TWICE)
    assert results == expected
    assert steps.count(1) == 1 and output.count("ftrun: checked") == 2 and "ftrun: WARNING" not in output


@pytest.mark.parametrize("kind", DECLINED)
def test_a_loop_that_cannot_be_resumed_is_left_as_it_is(job, kind):
    expected = undisturbed(job, kind)
    results, _, output = train(job, kind, "--autosave", EVERY="4")
    assert results == expected and DECLINED[kind] in output
    assert train(job, kind, "--autosave", **KILLED_TWICE)[0] == expected


@pytest.mark.parametrize("kind", ["noisy_images", "noisy_attention"])
def test_kernels_that_round_otherwise_raise_no_false_alarm(job, kind):
    _, steps, output = train(job, kind, "--autosave", "--max-restarts=4", KILL_AT="8 12 16 20", EVERY="4")
    assert steps.count(1) == 1 and output.count("came out as before") == 4 and "ftrun: WARNING" not in output


@pytest.mark.parametrize(
    ("script", "orders"),
    [
        ("trainer", {"kind": "plain", "settings": {"fp16": True}}),
        ("trainer", {"kind": "lora", "settings": {"bf16": True, "gradient_checkpointing": True}}),
        ("lightning", {"precision": "16-mixed"}),
    ],
    ids=["trainer-fp16", "trainer-lora-bf16", "lightning-16-mixed"],
)
def test_a_framework_ends_as_an_undisturbed_run(job, script, orders):
    fates = {0: {"step": 6, "where": "step"}, 1: {"step": 12, "where": "optimizer"}}
    orders = orders | {"on_gpu": True, "compare": True, "snapshot_each_step": True, "fates": fates}
    (job.home / "orders").write_text(json.dumps(orders))
    output = job.run("--autosave", FRAMEWORKS / f"with_{script}.py", env={"HF_HUB_OFFLINE": "1"}).output
    assert [job.notes("step", generation=generation)[0]["step"] for generation in (1, 2)] == [6, 12]
    assert job.notes("weights")[0]["digest"] == job.notes("reference")[0]["digest"] and "ftrun: WARNING" not in output

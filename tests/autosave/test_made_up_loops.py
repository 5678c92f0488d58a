"""Seeded scripts with loops of their own, each killed at some step. LOOP_SEEDS=0:200 makes more."""

import os
import random
import shutil
import sys
from pathlib import Path

import pytest

sys.path.insert(0, HERE := str(Path(__file__).parent))
import loop_maker

SEEDS = range(*map(int, os.environ.get("LOOP_SEEDS", "0:6").split(":")))


def results(job):
    return {path.name: path.read_text() for path in job.home.glob("result-*")}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_killed_loop_ends_as_an_undisturbed_one(job, seed):
    dice = random.Random(seed)
    (job.home / "train.py").write_text(loop_maker.make(seed))
    shutil.copy(Path(HERE, "loop_fate.py"), job.home)
    options = (
        "--no-standby",
        f"--nproc-per-node={dice.choice([1] * 6 + [2, 3])}",
        "--max-restarts=3",
        "--restart-delay=0",
        "train.py",
    )
    job.run("--no-hook", *options)
    undisturbed = results(job)
    for path in (*job.home.glob("result-*"), job.home / "steps"):
        path.unlink()
    fate = {"KILL_AT": str(kill := dice.randint(12, loop_maker.STEPS)), "EVERY": str(dice.randint(1, 3))}
    output = job.run("--autosave", *options, env=fate).output
    said = [row for row in output.splitlines() if "checked" in row or "--autosave" in row or "check:" in row]
    print(f"LOOP {seed} killed at {kill}, trained {len((job.home / 'steps').read_text().split())}: {said}")
    assert undisturbed and results(job) == undisturbed
    assert said and not list(job.home.glob(".ftrun-autosave"))

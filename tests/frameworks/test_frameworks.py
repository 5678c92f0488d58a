"""Real frameworks save after steps 2, 4, 6 and 8. Each is killed on the way to its third save or in the middle of it,
and goes on from its second."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from support.checkpoints import CheckpointFolder


class Framework(NamedTuple):
    ranks: int
    cut_file: str  # what a kill in the third save cuts short
    second: str
    third: str
    last: str
    offered: int = 3  # by a survey at the end: the last and two to fall back on, where the framework keeps them


FRAMEWORKS = {
    "trainer": Framework(2, "*/checkpoint-6/optimizer.pt", "checkpoint-4", "checkpoint-6", "checkpoint-8"),
    "accelerate": Framework(
        2, "*/checkpoint_2/random_states_1.pkl", "checkpoint_1", "checkpoint_2", "checkpoints/checkpoint_3"
    ),
    "accelerate_keeping_one": Framework(
        2, "*/checkpoint_2/optimizer.bin", "checkpoint_1", "checkpoint_2", "checkpoints/checkpoint_3", offered=1
    ),
    "deepspeed": Framework(2, "*/global_step6/*pp_rank_1_*", "global_step4", "global_step6", "global_step8"),
    "lightning": Framework(
        1, "*/epoch=2-step=6.ckpt", "epoch=1-step=4.ckpt", "epoch=2-step=6.ckpt", "epoch=3-step=8.ckpt"
    ),
    "dcp": Framework(2, "*/step-6/__1_0.distcp", "step-4", "step-6", "step-8"),
    "returnn": Framework(1, "*/epoch.003.opt.pt*", "epoch.002.pt", "epoch.003.pt", "epoch.004.pt"),
}


def train_through_a_crash(job, name, crash, folder_named):
    """Returns the names of what ftrun set aside."""
    framework = FRAMEWORKS[name]
    folder = job.home / "run"
    folder.mkdir()
    options = [f"--nproc-per-node={framework.ranks}", *[f"--checkpoint-dir={folder}"] * folder_named]
    # Lightning stages in TMPDIR, and writes in place only when that is another file system.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as staging:
        environment = {**crash, "CRASH_MARKERS": str(job.home), "HF_HUB_OFFLINE": "1", "TMPDIR": staging}
        output = job.run(*options, Path(__file__).with_name(f"with_{name}.py"), folder, env=environment).output
    assert list(dict.fromkeys(re.findall(r"starting after (\d+) steps", output))) == ["0", "4"], output
    assert "finished after 8 steps" in output
    assert not re.search(r"ftrun: WARNING", output), output
    survey = CheckpointFolder(folder).survey()
    assert (survey.whole[0].name, len(survey.whole), survey.torn) == (framework.last, framework.offered, [])
    moved = folder.glob("**/.ftrun*/set-aside-*/**/*.kept")
    return [path.name for path in moved if ".py." not in path.name]  # DeepSpeed copies its scripts with each save


@pytest.mark.parametrize(
    ("name", "folder"),
    [(name, "named") for name in FRAMEWORKS] + [(name, "learnt") for name in ("trainer", "accelerate_keeping_one")],
)
def test_killed_in_the_middle_of_a_save(job, name, folder):
    framework = FRAMEWORKS[name]
    set_aside = train_through_a_crash(job, name, {"CRASH_WRITING": framework.cut_file}, folder == "named")
    assert set_aside == [f"_{framework.third}.kept"]


@pytest.mark.parametrize(("name", "folder"), [("accelerate_keeping_one", "named"), ("deepspeed", "learnt")])
def test_killed_between_saves(job, name, folder):
    assert train_through_a_crash(job, name, {"CRASH_AFTER_STEP": "5"}, folder == "named") == []

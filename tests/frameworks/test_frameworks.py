"""Each real framework is killed in the middle of its third save under ftrun, and goes on from its second."""

import re
import tempfile
from pathlib import Path

import pytest

from ftrun.checkpoint.folder import CheckpointFolder

CASES = {  # ranks, the file that the crash cuts, the checkpoint that this tears, and the last one
    "trainer": (2, "*/checkpoint-6/optimizer.pt", "checkpoint-6", "checkpoint-8"),
    "accelerate": (2, "*/checkpoint_2/random_states_1.pkl", "checkpoint_2", "checkpoints/checkpoint_3"),
    "lightning": (1, "*/epoch=2-step=6.ckpt", "epoch=2-step=6.ckpt", "epoch=3-step=8.ckpt"),
    "dcp": (2, "*/step-6/__1_0.distcp", "step-6", "step-8"),
    "returnn": (1, "*/epoch.003.opt.pt*", "epoch.003.pt", "epoch.004.pt"),
}


@pytest.mark.parametrize("framework", CASES)
def test_killed_in_the_middle_of_a_save(job, tmp_path, framework):
    ranks, crash_writing, torn, last = CASES[framework]
    folder = tmp_path / "run"
    folder.mkdir()
    script = Path(__file__).with_name(f"with_{framework}.py")
    command = [f"--nproc-per-node={ranks}", f"--checkpoint-dir={folder}", script, folder]
    # Lightning stages in TMPDIR, and writes in place only when that is another file system.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as staging:
        environment = {
            "CRASH_WRITING": crash_writing,
            "CRASH_MARKER": str(tmp_path / "crashed"),
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": staging,
        }
        output = job.run(*command, env=environment).output
    assert list(dict.fromkeys(re.findall(r"starting after (\d+) steps", output))) == ["0", "4"], output
    assert "finished after 8 steps" in output
    assert [path.name for path in folder.glob(".ftrun/set-aside-*/**/*.kept")] == [f"_{torn}.kept"]
    survey = CheckpointFolder(folder).survey()
    resumable = 2 if framework == "returnn" else 4  # RETURNN deletes all but the last two optimizer files
    assert (survey.whole[0].name, len(survey.whole), survey.torn) == (last, resumable, ())

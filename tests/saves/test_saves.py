"""The agent's dealings with the folder."""

import asyncio
from unittest.mock import Mock

from support.plain_scripts import plain, write

from ftrun.agent.checkpoints.saves import Saves
from ftrun.rendezvous.protocol.records import Settlement


def test_a_settlement_that_raises_stays_open_but_not_for_ever(tmp_path):
    write(tmp_path / "out/ckpt-1.pt", 1)
    write(tmp_path / "out/ckpt-2.pt", 2, torn=True)
    (tmp_path / "out/.ftrun").symlink_to(tmp_path)  # so that nothing can be set aside

    async def settled_after_each_try():
        settings = Mock(
            checkpoint_dir=tmp_path / "out",
            checkpoint_pattern=None,
            resume_from="",
            command=Mock(target="a.py", args=()),
        )
        saves, numbers, plan = Saves(settings, Mock()), [], Mock(job="job", ledger=None)
        for _ in range(4):
            await saves.settle(Settlement(number=1, keep="ckpt-1.pt"))
            numbers.append((await saves.look(plan)).settled)
        return numbers

    assert asyncio.run(settled_after_each_try()) == [0, 0, 0, 1]


def test_following_the_advice_on_torn_checkpoints_starts_afresh(job):
    script = """
        if GENERATION == 0 and not os.path.exists("mended"):
            names = "my run [1]/ckpt_0001.pth", "my run [1]/ckpt_0002.pth"
            for step, name in enumerate(names):
                save_and_move_on(name, step)
            for name in names:
                os.truncate(name, 100)
            sys.exit(3)
    """
    node = job.run("--checkpoint-dir=my run [1]", plain(job, script), code=1)
    assert "--resume-from=none" in node.output
    job.touch("mended")
    job.run("--checkpoint-dir=my run [1]", "--resume-from=none", "job.py")
    assert job.notes()[-1]["resume"] == ""


def test_a_folder_one_level_too_high_is_not_taken_for_empty(job):
    write(job.home / "runs/baseline/ckpt_1.pt", 1)
    node = job.run("--checkpoint-dir=runs", job.script(""))
    assert "is recognised as a checkpoint (baseline)" in node.output
    assert job.notes()[-1]["resume"] is None

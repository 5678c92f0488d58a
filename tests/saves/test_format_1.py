"""Folders as release 93d981d left them. Its jobs wrote the samples, in which only the path has been changed."""

import os
import shutil

from support.jobs import REPO
from support.plain_scripts import plain, resumed, step_in


def as_left(job, sample):
    out = shutil.copytree(REPO / "tests/formats/1" / sample, job.home / "out")
    record = out / ".ftrun/saves.json"
    record.write_text(record.read_text().replace("/job/out", str(out)))
    for kept in out.glob(".ftrun/kept/*"):  # git keeps no times, but the name has it
        os.utime(kept, ns=(int(kept.stem.rpartition("-")[2]),) * 2)
    return out


def test_the_save_that_a_killed_job_was_overwriting_comes_back(job):
    as_left(job, "overwritten")
    job.run("--checkpoint-dir=out", plain(job, "resume()"))
    assert resumed(job) == [2]


def test_a_rollback_is_not_applied_again_and_can_be_undone(job):
    out = as_left(job, "rolled-back")
    job.run("--checkpoint-dir=out", "--resume-from=out/ckpt-10.pt", plain(job, "resume()"))
    assert resumed(job) == [15]
    job.run("checkpoints", "out", "--restore", module="ftrun.ctl")
    assert step_in(out / "ckpt-20.pt") == 20

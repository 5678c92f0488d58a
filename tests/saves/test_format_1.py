"""Folders as release 93d981d left them. Its jobs wrote the samples, in which only the path has been changed."""

import json
import os
import re
import shutil

from support.jobs import REPO
from support.plain_scripts import plain, resumed, step_in
from support.torch_versions import torch_version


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


def test_a_stopped_lightning_job_goes_on_from_its_autosave_as_an_undisturbed_one(job):
    shutil.copytree(REPO / "tests/formats/1/lightning", job.home, dirs_exist_ok=True)
    out, name = job.home / "checkpoints", "autosave-step=10.ckpt"
    record = out / f".ftrun/autosaves/{name}.json"
    record.write_text(record.read_text().replace("/job/out", str(out)))
    os.utime(out / name, (json.loads(record.read_text())["files"][name][1],) * 2)
    resumed, undisturbed = (job.run("--no-standby", *it, "train.py").output for it in (["--autosave"], []))
    assert re.findall(r"^step (\d+)", resumed, re.M) == [str(step) for step in range(10, 21)]
    if torch_version() == (2, 13):  # which made the sample; another trains on other random numbers from the start
        assert re.findall("^weights .*", resumed, re.M) == re.findall("^weights .*", undisturbed, re.M) != []

"""What a release has promised: its public names, and that what it stored still opens.

The samples in formats/ are never edited. A new format gets a folder of its own.
"""

import inspect
import shutil
from pathlib import Path

import pytest
import torch
from support.checkpoints import CheckpointFolder

import ftrun
import ftrun.launcher
import ftrun.worker
from ftrun import errors
from ftrun.ctl import history
from ftrun.launcher.options.table import OPTIONS
from ftrun.rendezvous.protocol.records import Member, Plan, Seat, decode
from ftrun.schedulers.slurm import record as slurm

SAMPLES = Path(__file__).parent / "formats/1"


def test_the_public_names():
    assert {"launch", "LaunchError"} == set(ftrun.__all__)
    assert {"Checkpointer", "heartbeat"} == set(ftrun.worker.__all__)
    assert {"LaunchConfig", "elastic_launch", "launch_agent"} == set(ftrun.launcher.__all__)
    assert (errors.EXIT_TRAINING_FAILED, errors.EXIT_USAGE, errors.EXIT_MACHINES_FAILED) == (1, 2, 75)


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (ftrun.launch, "target args options"),
        (ftrun.worker.heartbeat, "step quiet_s"),
        (ftrun.worker.Checkpointer, "state directory save_every_s keep"),
    ],
)
def test_the_public_signatures(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_the_options_beyond_torchruns():
    released = """checkpoint-dir checkpoint-pattern resume-arg max-restarts-without-progress gpu-release-timeout
        node-timeout node-multiple hang-timeout health-check health-check-timeout on-event no-standby metrics-addr
        config version"""
    assert set(released.split()) <= OPTIONS.keys()


def test_stored_records_open():
    plan = decode((SAMPLES / "plan.json").read_bytes(), Plan)
    assert (plan.phase, plan.generation, plan.budget.restarts, plan.checkpoint.name) == ("running", 1, 1, "step-3")
    member = decode((SAMPLES / "member.json").read_bytes(), Member)
    assert (member.job, member.stage, member.listing.whole[0].name) == (plan.job, "working", "step-3")
    assert decode((SAMPLES / "seat.json").read_bytes(), Seat) == member.seat


def test_a_stored_slurm_record_opens_and_a_newer_one_is_refused(tmp_path):
    sample = (SAMPLES / "slurm-step.json").read_bytes()
    slurm.write(tmp_path / "today", sample)
    record = slurm.read(tmp_path / "today", slurm.StepRecord)
    assert (record.job_id, record.store, str(record.endpoints[0])) == ("slurm-7-0", "tcp", "n1:20001")
    slurm.write(tmp_path / "later", sample.replace(b'"format":1', b'"format":2'))
    with pytest.raises(errors.UsageError, match="has format 2"):
        slurm.read(tmp_path / "later", slurm.StepRecord)


def test_a_stored_journal_opens():
    story = history.tell([SAMPLES])
    (failure,) = story.failures
    assert (story.phase, story.generation, story.gaps) == ("succeeded", 1, [])
    assert failure.rank == 0 and failure.traceback.rstrip().endswith("RuntimeError: a sample failure")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_stored_checkpoint_opens(tmp_path):
    folder = shutil.copytree(SAMPLES / "checkpoints", tmp_path / "checkpoints")
    assert [each.name for each in CheckpointFolder(folder).survey().whole] == ["step-3"]
    weights = torch.zeros(4)
    assert ftrun.worker.Checkpointer({"weights": weights}, folder).restore() == 3
    assert weights.tolist() == [3.0, 4.0, 5.0, 6.0]

"""Autosaves on disk: what is committed, and what may be deleted."""

import os
import shutil

import msgspec
import pytest
from msgspec.structs import replace
from support.jobs import REPO

from ftrun.snapshots import packing
from ftrun.snapshots.autosaves import Autosaves, Note, versions_of
from ftrun.snapshots.slot import HEADER_BYTES, Header, Run, Slot
from ftrun.snapshots.store import Part, write_newest

RUN = Run(job="j", call=0, folder="", script="s", arguments="a", settings="t", model="m")


def snapshot(step, rank=0, world_size=1, run=RUN, file=None):
    """Its file is made of some bytes, and of a blob that the last rank holds."""
    name, slot = f"checkpoint-{step}", Slot()
    files = {file or f"{name}/{rank}.pt": [(b"the ", "numbers")]}
    blobs = {"numbers": (0, 5)} if rank == world_size - 1 else {}
    manifest = msgspec.msgpack.encode(packing.Manifest(run=run, step=step, name=name, files=files, blobs=blobs))
    os.pwrite(slot.fd, b"state" + manifest, HEADER_BYTES)
    sizes = {"shard_bytes": 5, "metadata_bytes": len(manifest)}
    slot.seal(header := Header(id="a", step=step, rank=rank, world_size=world_size, keep=1, taken_at=0, **sizes))
    return slot, header


def save(root, step, keeps_older=False, **options):
    return Autosaves(root).add([snapshot(step, **options)], keeps_older)


def names(root):
    return sorted(path.name for path in root.glob("checkpoint-*"))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "out"


def test_a_save_appears_only_with_every_ranks_slot_and_a_later_job_can_complete_it(root, monkeypatch):
    assert save(root, 5, world_size=2) is None and names(root) == []
    with monkeypatch.context() as lagging:
        lagging.setattr("ftrun.snapshots.autosaves.names_in", lambda _: [])
        assert save(root, 5, rank=1, world_size=2) is None
    Autosaves(root).commit_what_is_whole()
    assert [(root / f"checkpoint-5/{rank}.pt").read_text() for rank in (0, 1)] == ["the state"] * 2
    assert sorted(os.listdir(root / ".ftrun/autosaves")) == ["checkpoint-5.json", "checkpoint-5.state"]


@pytest.mark.parametrize("their_step", [5, 6])
def test_a_writer_that_another_node_overtakes_reports_no_error(root, monkeypatch, their_step):
    run = replace(RUN, folder=str(root))

    def overtaken(layout, slots, draft):
        monkeypatch.undo()
        save(root, their_step, run=run)  # which clears the draft away
        draft.parent.mkdir()  # as this writer does for its next file
        (draft / "0.pt").touch()

    monkeypatch.setattr(packing.Layout, "write", overtaken)
    assert write_newest([Part([snapshot(5, run=run)])], None, "failure") is None
    assert names(root) == [f"checkpoint-{their_step}"]


def test_only_the_same_runs_untouched_autosaves_are_deleted(root):
    save(root, 1, run=replace(RUN, job="k", arguments="b"))
    (save(root, 2) / "0.pt").write_text("saved over by the script")
    (save(root, 3) / "scores.txt").touch()
    (root / "checkpoint-4").mkdir()
    (root / "checkpoint-4/0.pt").write_text("the script's")
    files = versions_of(root, "checkpoint-4")
    Autosaves(root).note_scripts_save(
        Note(run=RUN, world_size=1, step=4, name="checkpoint-4", is_ours=False, files=files)
    )
    save(root, 5)
    save(root, 6, run=replace(RUN, job="later"))
    assert names(root) == [f"checkpoint-{step}" for step in (1, 2, 3, 4, 6)]
    Autosaves(root).finish([RUN])
    assert names(root) == [f"checkpoint-{step}" for step in (1, 2, 3, 4)]


def test_the_state_that_a_job_failed_with_replaces_nothing(root):
    save(root, 1)
    save(root, 2, keeps_older=True)
    assert names(root) == ["checkpoint-1", "checkpoint-2"]


def test_another_runs_save_of_that_step_stays(root):
    (root / "checkpoint-5").mkdir(parents=True)
    assert save(root, 5).name == "checkpoint-5-v1" and os.listdir(root / "checkpoint-5") == []


def test_a_file_outside_the_save_is_refused(root):
    with pytest.raises(OSError, match="outside its folder"):
        save(root, 5, file="checkpoint-5/../elsewhere")


def test_the_released_note_opens(root):
    shutil.copytree(REPO / "tests/formats/1/autosaved", root)
    os.utime(root / "checkpoint-5/0.pt", (1_700_000_000, 1_700_000_000))
    assert [(note.run, note.step, note.is_ours) for note in Autosaves(root).notes()] == [(RUN, 5, True)]

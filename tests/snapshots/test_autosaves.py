"""Autosaves on disk: what is committed, and what may be deleted."""

import os
import shutil

import pytest
from msgspec.structs import replace
from support.jobs import REPO

from ftrun.snapshots import autosaves, packing
from ftrun.snapshots.autosaves import Autosaves, Note, versions_of
from ftrun.snapshots.slot import Header, Run, Slot
from ftrun.snapshots.store import Part, write_newest

RUN = Run(job="j", call=0, folder="", script="s", arguments="a", settings="t", model="m")


def snapshot(root, step, rank=0, world_size=1, run=RUN, file=None):
    name, scratch, slot = f"checkpoint-{step}", root.parent / "scratch", Slot()
    (scratch / name).mkdir(parents=True, exist_ok=True)
    (scratch / (file := file or f"{name}/{rank}.pt")).write_text("state")
    sizes = packing.pack(slot, scratch, packing.Manifest(run=run, step=step, name=name, files=[(file, 5)]))
    sized = dict(zip(("shard_bytes", "metadata_bytes"), sizes, strict=True))
    slot.seal(header := Header(id="a", step=step, rank=rank, world_size=world_size, keep=1, taken_at=0, **sized))
    return slot, header


def add(root, step, **options):
    slot, header = snapshot(root, step, **options)
    Autosaves(root).add_slot(slot, header)
    return Autosaves(root).folder_for(header)


def save(root, step, **options):
    return Autosaves(root).commit(add(root, step, **options))


def names(root):
    return sorted(path.name for path in root.glob("checkpoint-*"))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "out"


def test_a_save_appears_only_with_every_ranks_files_and_a_later_job_can_complete_it(root):
    assert save(root, 5, world_size=2) is None and names(root) == []
    add(root, 5, rank=1, world_size=2)
    Autosaves(root).commit_what_is_whole()
    assert sorted(os.listdir(root / "checkpoint-5")) == ["0.pt", "1.pt"]
    assert os.listdir(root / ".ftrun/autosaves") == ["checkpoint-5.json"]


@pytest.mark.parametrize("their_step", [5, 6])
def test_a_writer_that_another_node_overtakes_reports_no_error(root, monkeypatch, their_step):
    run = replace(RUN, folder=str(root))

    def overtaken(slot, manifest, draft, sync):
        monkeypatch.undo()
        save(root, their_step, run=run)  # which clears the draft away
        draft.parent.mkdir()  # as this writer does for its next file
        (draft / "0.pt").touch()

    monkeypatch.setattr(autosaves, "unpack", overtaken)
    assert write_newest([Part([snapshot(root, 5, run=run)])], None, "failure") is None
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
    Autosaves(root).commit(add(root, 2), keeps_older=True)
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

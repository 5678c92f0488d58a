import os
import shutil

import pytest
import torch
from support.checkpoints import cut, save, settle, torn, visible, whole

from ftrun.checkpoint import safe_copy
from ftrun.checkpoint.folder import CheckpointFolder


@pytest.fixture
def folder(tmp_path):
    folder = CheckpointFolder(tmp_path)
    folder.note_launch(1)
    return folder


def step_in(path):
    return torch.load(path)["global_step"]


@pytest.mark.parametrize("by_a_later_job", [False, True])
def test_a_snapshot_survives_a_death_mid_write(tmp_path, folder, by_a_later_job):
    stamps = []
    for step in (1, 2):
        save(tmp_path, "snapshot.pt", global_step=step)
        assert folder.safeguard() == CheckpointFolder(tmp_path).safeguard() == []
        stamps.append(folder.survey().whole[0].stamp)
    assert len(os.listdir(tmp_path / ".ftrun")) == 1
    save(tmp_path, "snapshot.pt", global_step=3)
    cut(tmp_path / "snapshot.pt")
    folder = CheckpointFolder(tmp_path) if by_a_later_job else folder
    folder.safeguard()
    [checkpoint] = folder.survey().whole
    assert (checkpoint.order, torn(folder)) == ((), ["snapshot.pt"])
    assert stamps[0] != checkpoint.stamp == stamps[1]
    settle(folder, tmp_path, "snapshot.pt")
    assert step_in(tmp_path / "snapshot.pt") == 2
    assert folder.survey().whole == (checkpoint,)


def test_the_stamp_is_the_same_for_a_copy_on_another_node(tmp_path):
    save(tmp_path, "a/snapshot.pt")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert len({CheckpointFolder(tmp_path / node).survey().whole[0].stamp for node in "ab"}) == 1


def test_a_copy_that_a_save_overtakes_is_dropped(tmp_path, folder, monkeypatch):
    save(tmp_path, "snapshot.pt", global_step=1)
    folder.safeguard()
    save(tmp_path, "snapshot.pt", global_step=2, longer=True)
    copy = shutil.copyfile
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", lambda source, target: (cut(source), copy(source, target)))
        folder.safeguard()
    settle(folder, tmp_path, "snapshot.pt")
    assert step_in(tmp_path / "snapshot.pt") == 1


def test_a_model_and_optimizer_from_different_saves_go_back_together(tmp_path, folder):
    save(tmp_path, "model.pt", "optimizer.pt", global_step=1)
    folder.safeguard()
    save(tmp_path, "model.pt", global_step=2, longer=True)
    folder.safeguard()
    assert torn(folder) == ["model.pt"]
    assert torn(CheckpointFolder(tmp_path)) == []  # at a first start, times alone move nothing
    settle(folder, tmp_path, "model.pt")
    assert step_in(tmp_path / "model.pt") == step_in(tmp_path / "optimizer.pt") == 1


def test_a_snapshot_over_the_limit_gets_one_notice(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(safe_copy, "MAX_BYTES", 100)
    save(tmp_path, "snapshot.pt")
    assert "too large" in folder.safeguard()[0]
    assert (folder.safeguard(), os.listdir(tmp_path)) == ([], ["snapshot.pt"])
    cut(tmp_path / "snapshot.pt")
    assert (whole(folder), folder.had_checkpoints()) == ([], True)


def test_a_snapshot_that_the_user_removed_does_not_come_back(tmp_path, folder):
    save(tmp_path, "snapshot.pt")
    folder.safeguard()
    (tmp_path / "snapshot.pt").unlink()
    later = CheckpointFolder(tmp_path)
    later.safeguard()
    (tmp_path / "snapshot.pt").touch()
    assert (whole(later), later.had_checkpoints()) == ([], False)


@pytest.mark.parametrize("state", ["torn", "behind", "of what is set aside"])
def test_last_ckpt_is_made_again_as_a_copy(tmp_path, folder, state):
    for step in (1, 2, 3):
        save(tmp_path, f"epoch={step}-step={step}.ckpt", "last.ckpt", global_step=step)
    assert (len(whole(folder)), torn(folder)) == (3, [])
    if state == "torn":
        cut(tmp_path / "last.ckpt")
    elif state == "behind":
        save(tmp_path, "last.ckpt", global_step=1)
    assert torn(folder) == ([] if state == "of what is set aside" else ["last.ckpt"])
    settle(folder, tmp_path, "epoch=2-step=2.ckpt")
    assert step_in(tmp_path / "last.ckpt") == 2
    save(tmp_path, "last.ckpt", global_step=9)
    assert step_in(tmp_path / "epoch=2-step=2.ckpt") == 2


def test_last_ckpt_is_the_newest_when_only_the_best_are_numbered(tmp_path, folder):
    save(tmp_path, "epoch=1-step=10.ckpt", global_step=10)
    orders = [folder.survey().whole[0].order]
    for step in (20, 30):
        save(tmp_path, "last.ckpt", global_step=step)
        assert whole(folder) == ["last.ckpt", "epoch=1-step=10.ckpt"]
        folder.safeguard()
        orders.append(folder.survey().whole[0].order)
    cut(tmp_path / "last.ckpt")
    settle(folder, tmp_path, "last.ckpt")
    assert step_in(tmp_path / "last.ckpt") == 30
    save(tmp_path, "epoch=4-step=40.ckpt", "last.ckpt", global_step=40)
    orders.append(folder.survey().whole[0].order)
    assert orders == sorted(set(orders))


def test_an_exported_model_is_not_resumed_from(tmp_path, folder):
    save(tmp_path, "pytorch_model.bin", "training_args.bin", "model_final.pt", "model-best.pt")
    assert (whole(folder), folder.settle(None), len(visible(tmp_path))) == ([], [], 4)
    assert "model-best.pt" in folder.survey().unrecognised


def test_a_file_that_was_written_once_does_not_hold_the_checkpoint_back(tmp_path, folder):
    def save_at(minute, name):
        save(tmp_path, name, global_step=minute)
        os.utime(tmp_path / name, (60 * minute, 60 * minute))
        folder.safeguard()

    save_at(1, "opt.pkl")
    for minute in range(1, 6):
        save_at(minute, "checkpoint.pt")
    elsewhere = CheckpointFolder(tmp_path)
    elsewhere.note_launch(1)
    save(tmp_path, "checkpoint.pt", global_step=6)
    os.utime(tmp_path / "checkpoint.pt", (360, 360))
    assert torn(folder) == torn(elsewhere) == []
    cut(tmp_path / "checkpoint.pt")
    settle(folder, tmp_path, "checkpoint.pt")
    assert step_in(tmp_path / "checkpoint.pt") == 5


@pytest.mark.parametrize(
    ("numbered", "last", "newest"),
    [
        ({}, {"epoch": 2}, "last.pt"),
        ({"epoch": 3, "step": 300}, {"step": 390}, "last.pt"),
        ({"epoch": 3}, {"epoch": 3, "step": 390}, "last.pt"),
        ({"cur_iter": 3}, {"cur_iter": 4}, "last.pt"),
        ({"epoch": 4}, {"epoch": 3, "step": 390}, "model_3.pt"),
    ],
)
def test_a_whole_state_is_never_replaced_by_another_kind_of_file(tmp_path, folder, numbered, last, newest):
    save(tmp_path, "model_3.pt", **numbered)
    save(tmp_path, "last.pt", **last)
    assert (whole(folder)[0], torn(folder), folder.settle(newest)) == (newest, [], [])


def test_a_torn_state_beside_exported_weights_comes_back_from_its_safe_copy(tmp_path, folder):
    save(tmp_path, "model_epoch_10.pt")
    folder.survey()
    save(tmp_path, "checkpoint.pt", global_step=14)
    folder.survey()
    folder.safeguard()
    cut(tmp_path / "checkpoint.pt")
    settle(folder, tmp_path, folder.survey().whole[0].name)
    assert step_in(tmp_path / "checkpoint.pt") == 14

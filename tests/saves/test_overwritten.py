"""One name, saved to again and again."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from support.checkpoints import CheckpointFolder, Training, cut, save, settle, torn, visible, whole


@pytest.fixture
def training(tmp_path):
    return Training(tmp_path)


def step_in(path):
    return torch.load(path)["global_step"]


@pytest.mark.parametrize("by_a_later_job", [False, True])
def test_a_snapshot_survives_a_death_mid_write_without_being_copied(tmp_path, training, by_a_later_job):
    stamps = []
    for step in (1, 2):
        training.save("snapshot.pt", global_step=step)
        stamps.append(training.folder.survey().whole[0].contents.digest)
    inode = (tmp_path / "snapshot.pt").stat().st_ino
    training.write("snapshot.pt", global_step=3)
    cut(tmp_path / "snapshot.pt")
    folder = training.next_job() if by_a_later_job else training.folder
    [action] = settle(folder, tmp_path, "snapshot.pt")
    assert stamps[0] != folder.survey().whole[0].contents.digest == stamps[1]
    assert (step_in(tmp_path / "snapshot.pt"), (tmp_path / "snapshot.pt").stat().st_ino) == (2, inode)
    assert "put back" in action and "WARNING" not in action


def test_nothing_is_kept_between_saves(tmp_path, training):
    for step in (1, 2, 3):
        training.save("snapshot.pt", global_step=step)
    assert all(name.endswith(".json") for name in os.listdir(tmp_path / ".ftrun"))


def test_the_stamp_is_the_same_for_a_copy_on_another_node(tmp_path):
    save(tmp_path, "a/snapshot.pt")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert len({CheckpointFolder(tmp_path / node).survey().whole[0].contents.digest for node in "ab"}) == 1


def test_a_model_and_optimizer_from_different_saves_go_back_together(tmp_path, training):
    training.save("model.pt", "optimizer.pt", global_step=1)
    training.write("model.pt", global_step=2)
    assert torn(training.folder) == ["model.pt"]
    settle(training.folder, tmp_path, "model.pt")
    assert step_in(tmp_path / "model.pt") == step_in(tmp_path / "optimizer.pt") == 1


def test_a_disk_without_room_gets_a_notice_and_no_silent_fresh_start(tmp_path, training, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    training.save("snapshot.pt")
    training.write("snapshot.pt")
    assert training.said == [f"there is no room to keep the last save in {tmp_path} while the next is written"]
    cut(tmp_path / "snapshot.pt")
    assert whole(training.folder) == []
    assert training.folder.survey().refusal.startswith("no whole checkpoint is left")


def test_a_snapshot_that_the_user_removed_does_not_come_back(tmp_path, training):
    training.save("snapshot.pt")
    training.write("snapshot.pt")
    later = training.next_job()
    (tmp_path / "snapshot.pt").unlink()
    assert (whole(later), later.survey().refusal, later.settle(None)) == ([], "", [])


def test_a_save_that_died_in_its_last_ckpt_is_undone_as_a_whole(tmp_path, training):
    for step in (1, 2):
        training.save(f"epoch={step}-step={step}.ckpt", "last.ckpt", global_step=step)
    training.write("epoch=3-step=3.ckpt", "last.ckpt", global_step=3)
    cut(tmp_path / "last.ckpt")
    settle(training.folder, tmp_path, "epoch=2-step=2.ckpt")
    assert step_in(tmp_path / "last.ckpt") == 2 and "epoch=3-step=3.ckpt" not in visible(tmp_path)


def test_a_found_last_ckpt_that_is_torn_is_made_again_as_a_copy(tmp_path):
    save(tmp_path, "epoch=3-step=3.ckpt", "last.ckpt", global_step=3)
    cut(tmp_path / "last.ckpt")
    CheckpointFolder(tmp_path).settle("epoch=3-step=3.ckpt")
    assert step_in(tmp_path / "last.ckpt") == 3
    save(tmp_path, "last.ckpt", global_step=9)
    assert step_in(tmp_path / "epoch=3-step=3.ckpt") == 3


def test_a_last_ckpt_that_the_user_rolled_back_is_followed(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path, f"epoch={step}-step={step}.ckpt", global_step=step)
    shutil.copyfile(tmp_path / "epoch=1-step=1.ckpt", tmp_path / "last.ckpt")
    folder = CheckpointFolder(tmp_path)
    assert (whole(folder)[0], torn(folder)) == ("last.ckpt", [])


def test_last_ckpt_is_the_newest_when_only_the_best_are_numbered(tmp_path, training):
    training.save("epoch=1-step=10.ckpt", global_step=10)
    for step in (20, 30):
        training.save("last.ckpt", global_step=step)
        assert whole(training.folder) == ["last.ckpt", "epoch=1-step=10.ckpt"]
    training.write("last.ckpt", global_step=40)
    cut(tmp_path / "last.ckpt")
    settle(training.folder, tmp_path, "last.ckpt")
    assert step_in(tmp_path / "last.ckpt") == 30


def test_an_exported_model_is_not_resumed_from(tmp_path):
    folder = CheckpointFolder(tmp_path)
    save(tmp_path, "pytorch_model.bin", "training_args.bin", "model_final.pt", "model-best.pt")
    assert (whole(folder), folder.settle(None), len(visible(tmp_path))) == ([], [], 4)
    assert folder.survey().unrecognised == ["pytorch_model.bin"]


def test_a_file_that_was_written_once_does_not_hold_the_checkpoint_back(tmp_path, training):
    training.save("opt.pkl", "checkpoint.pt", global_step=1)
    for step in (2, 3):
        training.save("checkpoint.pt", global_step=step)
    training.write("checkpoint.pt", global_step=4)
    assert torn(training.folder) == []
    cut(tmp_path / "checkpoint.pt")
    settle(training.folder, tmp_path, "checkpoint.pt")
    assert step_in(tmp_path / "checkpoint.pt") == 3


@pytest.mark.parametrize(
    ("numbered", "last"),
    [({}, {"epoch": 2}), ({"epoch": 3, "step": 300}, {"step": 390}), ({"epoch": 4}, {"epoch": 3, "step": 390})],
)
def test_a_whole_last_file_is_never_replaced(tmp_path, numbered, last):
    save(tmp_path, "model_3.pt", **numbered)
    save(tmp_path, "last.pt", **last)
    folder = CheckpointFolder(tmp_path)
    assert (whole(folder)[0], torn(folder), folder.settle("last.pt")) == ("last.pt", [], [])


def test_a_torn_state_beside_exported_weights_comes_back(tmp_path, training):
    training.save("model_epoch_10.pt")
    training.save("checkpoint.pt", global_step=14)
    training.write("checkpoint.pt", global_step=15)
    cut(tmp_path / "checkpoint.pt")
    settle(training.folder, tmp_path, "checkpoint.pt")
    assert step_in(tmp_path / "checkpoint.pt") == 14


def test_a_file_with_a_second_name_is_copied_so_that_both_names_get_the_next_save(tmp_path, training):
    training.save("snapshot.pt", global_step=1)
    os.link(tmp_path / "snapshot.pt", tmp_path / "served")
    training.write("snapshot.pt", global_step=2)
    assert step_in(tmp_path / "served") == 2
    cut(tmp_path / "snapshot.pt")
    settle(training.folder, tmp_path, "snapshot.pt")
    assert step_in(tmp_path / "snapshot.pt") == 1


def test_an_unrelated_file_does_not_make_up_for_a_missing_one(tmp_path, training):
    for step in (1, 2, 3):
        training.save("model.pt", "optim.pt", global_step=step)
    training.write("sample.png", "model.pt", global_step=4)
    settle(training.folder, tmp_path, "model.pt")
    assert (step_in(tmp_path / "model.pt"), step_in(tmp_path / "optim.pt")) == (3, 3)


def test_a_side_file_goes_back_too_in_the_first_save_after_a_restart(tmp_path, training):
    def note_progress(step):
        training.announce("write", "progress.txt")
        (tmp_path / "progress.txt").write_text(step * "x")

    for step in (1, 2):
        note_progress(step)
        training.save("last.pt", global_step=step)
    training.launch()
    note_progress(3)
    training.write("last.pt", global_step=3)
    cut(tmp_path / "last.pt")
    settle(training.folder, tmp_path, "last.pt")
    assert (step_in(tmp_path / "last.pt"), (tmp_path / "progress.txt").read_text()) == (2, "xx")


def test_a_score_that_another_rank_once_wrote_condemns_no_later_save(tmp_path):
    training = Training(tmp_path, world_size=2)
    training.announce("write", "eval_rank1.txt")
    (tmp_path / "eval_rank1.txt").write_text("0.9")
    for step in (1, 2, 3):
        training.save(f"ckpt_{step}.pt")
    assert (whole(training.folder)[0], torn(training.folder)) == ("ckpt_3.pt", [])


def test_a_save_may_have_more_shards_than_the_record_names(tmp_path, training):
    training.save(*(f"model-{number:05}-of-00020.pt" for number in range(1, 21)))
    assert (whole(training.folder), torn(training.folder)) == (["model-00001-of-00020.pt"], [])


@pytest.mark.parametrize("name", ["simclr_temp0.5_bs256/ckpt_{}.pt", "tmp.12345/ckpt_{}.pt", "ckpt_{}_part0.pt"])
def test_a_name_that_only_sounds_like_a_draft_is_none(tmp_path, training, name):
    for step in (1, 2):
        training.save(name.format(step))
    assert whole(training.folder)[0] == name.format(2)


def test_saves_stay_apart_when_steps_cease_to_show(tmp_path, training):
    training.write("epoch_1.pt", "epoch_2.pt", "epoch_3.pt")
    cut(tmp_path / "epoch_3.pt")
    settle(training.folder, tmp_path, "epoch_2.pt")
    assert (tmp_path / "epoch_1.pt").exists()


def test_a_folder_that_is_put_back_does_not_look_newer_than_the_save_after_it(tmp_path, training):
    for slot in "ab":
        training.save(f"{slot}/model.pt", f"{slot}/optimizer.pt")
    training.write("a/model.pt")
    settle(training.folder, tmp_path, "b")
    assert (tmp_path / "a").stat().st_mtime_ns <= (tmp_path / "a/optimizer.pt").stat().st_mtime_ns


@pytest.mark.parametrize("deleted", ["nothing", "its file", "all of it"])
def test_no_save_with_nan_is_left_by_a_kill_while_one_is_rotated_away(tmp_path, training, deleted):
    training.save("checkpoint-10/state.pt", global_step=10)
    training.is_finite = False
    for step in (15, 20, 25):
        training.save(f"checkpoint-{step}/state.pt", global_step=step)
    for rank in (0, 1):
        training.announce("delete", "checkpoint-15", rank)
    if deleted != "nothing":
        (tmp_path / "checkpoint-15/state.pt").unlink()
    if deleted == "all of it":
        (tmp_path / "checkpoint-15").rmdir()
    training.folder.follower.conclude(succeeded=False)
    training.folder.settle(None)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-10"]

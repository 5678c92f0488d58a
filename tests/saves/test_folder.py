import errno
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import CheckpointFolder, Training, contents, cut, save, settle, torn, visible, whole


@pytest.fixture
def root(tmp_path):
    (tmp_path / "my run [1]").mkdir()
    return tmp_path / "my run [1]"


@pytest.fixture
def folder(root):
    return CheckpointFolder(root, None)


@pytest.mark.parametrize(
    "names",
    [
        ("epoch-9.pt", "epoch-999.pt", "epoch-1000.pt"),
        ("ckpt_0009.pth", "ckpt_0010.pth", "ckpt_0011.pth"),
        ("9.pt", "10.pt", "11.pt"),
        ("checkpoint9.pth.tar", "checkpoint10.pth.tar", "checkpoint11.pth.tar"),
        ("gpt2_9.pt", "gpt2_10.pt", "gpt2_11.pt"),
        ("resnet50_e9_acc91.pt", "resnet50_e10_acc7.pt", "resnet50_e11_acc80.pt"),
        (
            "epoch=3-step=400-val_loss=0.92.ckpt",
            "epoch=3-step=500-val_loss=nan.ckpt",
            "epoch=4-step=600-val_loss=0.12.ckpt",
        ),
        ("epoch=1-step=9.ckpt", "epoch=1-step=9-v1.ckpt", "epoch=2-step=18.ckpt"),
        ("step900_epoch1.pt", "step5_epoch2.pt", "step6_epoch2.pt"),
        ("weights.09-0.95.pt", "weights.10-0.35.pt", "weights.11-0.75.pt"),
        (
            "llama-7b_20250101_120000_step9.pt",
            "llama-7b_20250101_130000_step10.pt",
            "llama-7b_20250102_110000_step11.pt",
        ),
        ("opt-125m_step_900.pt", "opt-125m_step_1k.pt", "opt-125m_step_2k.pt"),
        ("step_1k.pt", "step_1.5k.pt", "step_1M.pt"),
        ("ckpt_step9_tokens900.pt", "ckpt_step10_tokens1000.pt", "ckpt_step11_tokens1100.pt"),
        ("lora_rank16_step9.pt", "lora_rank16_step10.pt", "lora_rank16_step11.pt"),
        ("model_9.bin", "model_10.bin", "model_11.bin"),
        ("step-9/model.pt", "step-10/model.pt", "step-11/model.pt"),
        ("9/state/model.pt", "10/state/model.pt", "11/state/model.pt"),
    ],
    ids=lambda names: names[0],
)
def test_names_as_people_write_them(root, folder, names):
    save(root, *reversed(names))
    oldest, middle, newest = (name.split("/")[0] for name in names)
    assert whole(folder) == [newest, middle, oldest]
    cut(root / names[2])
    assert (whole(folder), torn(folder)) == ([middle, oldest], [newest])
    [action] = settle(folder, root, middle)
    assert newest in action
    assert visible(root) == sorted([oldest, middle])


def test_a_folder_that_does_not_exist_is_empty_and_stays_so(root):
    folder = CheckpointFolder(root / "later", None)
    assert (whole(folder), folder.settle(None), folder.survey().refusal) == ([], [], "")
    assert os.listdir(root) == []


@pytest.mark.parametrize("unreadable", ["", "step-2", "step-2/model.pt"])
def test_what_cannot_be_read_is_neither_absent_nor_torn(root, folder, monkeypatch, unreadable):
    def failing(call):  # permissions would not stop root
        def guarded(path, *arguments):
            if os.path.normpath(path) == str(root / unreadable):
                raise OSError(errno.EIO, "Input/output error", path)
            return call(path, *arguments)

        return guarded

    save(root, "step-1/model.pt", "step-2/model.pt")
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", failing(os.open))
        patch.setattr(os, "scandir", failing(os.scandir))
        for call in (folder.survey, lambda: folder.settle("step-1")):
            with pytest.raises(OSError, match="Input/output"):
                call()
    assert whole(folder) == ["step-2", "step-1"]


def test_files_that_are_no_checkpoints_are_never_touched(root, folder):
    save(root, "epoch-1.pt", "epoch-2.pt", "model-best.pt", "model.pt", "samples_9.pt", "vocab_50000.pt", "run_7/a.pt")
    cut(root / "samples_9.pt")
    for name in ("log_9.txt", "epoch-9.json", "train_9.bin", "step_9.bin", "epoch-9.pt.tmp", "epoch_9/plot.png"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("text")
    os.mkfifo(root / "pipe_9.pt")
    (root / ".step-9").mkdir()
    before = set(visible(root))
    assert (whole(folder), torn(folder)) == (["epoch-2.pt", "epoch-1.pt"], [])
    settle(folder, root, "epoch-1.pt", is_rejection=True)
    assert before - set(visible(root)) == {"epoch-2.pt"}


@pytest.mark.parametrize("data", [b"", b"\0" * 500])
def test_an_empty_member_of_the_series_is_torn(root, folder, data):
    save(root, "epoch-1.pt")
    (root / "epoch-2.pt").write_bytes(data)
    assert (whole(folder), torn(folder)) == (["epoch-1.pt"], ["epoch-2.pt"])


def test_what_is_set_aside_is_kept_each_time_and_out_of_sight(root, folder):
    save(root, "epoch-1.pt")
    for size in (900, 901):
        (root / "epoch-2.pt").write_bytes((root / "epoch-1.pt").read_bytes()[:size])
        settle(folder, root, "epoch-1.pt")
    assert {900, 901} <= {len(data) for data in contents(root)}
    assert [*root.rglob("*.pt")] == [*root.rglob("epoch-*")] == [root / "epoch-1.pt"]
    assert max(root.iterdir(), key=os.path.getmtime).name == "epoch-1.pt"


def test_of_what_was_found_only_the_newest_are_set_aside(root, folder):
    save(root, *(f"epoch-{n}.pt" for n in range(60)), "model-best.pt")
    for name in ("epoch-1.pt", "epoch-57.pt", "epoch-59.pt", "model-best.pt"):
        cut(root / name)
    before = set(visible(root))
    assert whole(folder) == ["epoch-58.pt", "epoch-56.pt", "epoch-55.pt"]
    settle(folder, root, "epoch-58.pt")
    assert before - set(visible(root)) == {"epoch-59.pt"}


def test_a_found_checkpoint_stays_though_another_node_does_not_see_it(root, folder):
    save(root, "epoch-1.pt", "epoch-2.pt")
    assert (folder.settle("epoch-1.pt"), visible(root)) == ([], ["epoch-1.pt", "epoch-2.pt"])


def test_a_save_of_this_job_that_another_node_does_not_see_is_set_aside(root):
    job = Training(root)
    job.save("epoch-1.pt")
    job.save("epoch-2.pt")
    [action] = settle(job.folder, root, "epoch-1.pt")
    assert "set aside epoch-2.pt (not every node sees it" in action


def test_what_this_job_wrote_outranks_what_it_found(root):
    save(root, "epoch-90.pt")
    job = Training(root)
    job.save("epoch-1.pt")
    assert (whole(job.folder), torn(job.folder)) == (["epoch-1.pt", "epoch-90.pt"], [])


def test_nothing_leads_out_of_the_folder(root, folder, tmp_path):
    save(tmp_path, "elsewhere/epoch-1.pt")
    (root / "checkpoints").symlink_to(tmp_path / "elsewhere")
    assert (folder.settle(None), folder.survey().unrecognised) == ([], ["checkpoints"])


def test_model_and_optimizer_in_separate_files(root):
    job = Training(root)
    folder = job.folder
    job.save("model_2.pt", "optimizer_2.pt")
    job.write("model_3.pt")
    assert (whole(folder), torn(folder)) == (["model_2.pt"], ["model_3.pt"])
    job.save("optimizer_3.pt")
    assert (whole(folder), torn(folder)) == (["model_3.pt", "model_2.pt"], [])
    cut(root / "optimizer_3.pt")
    settle(folder, root, "model_2.pt")
    assert visible(root) == ["model_2.pt", "optimizer_2.pt"]


def test_a_found_checkpoint_that_lacks_its_optimizer_is_neither_chosen_nor_moved(root, folder):
    save(root, "model_1.pt", "optimizer_1.pt", "model_2.pt", "optimizer_2.pt", "model_3.pt")
    assert (whole(folder), torn(folder)) == ([], [])
    assert "model_3.pt, may be incomplete: it lacks an optimizer; choose with --resume-from" in folder.survey().refusal


@pytest.mark.parametrize("names", [("resnet_epoch3.pt", "vit_epoch4.pt"), ("ckpt_a.pt", "ckpt_b.pt")])
def test_where_names_give_two_answers_none_is_chosen(root, folder, names):
    save(root, *names)
    assert whole(folder) == [] and all(word in folder.survey().refusal for word in (*names, "--checkpoint-pattern"))


def test_the_next_job_knows_in_which_save_the_last_one_died(root):
    job = Training(root)
    job.save("model_1.pt", "optimizer_1.pt")
    job.write("model_2.pt")
    later = job.next_job()
    assert (whole(later), torn(later)) == (["model_1.pt"], ["model_2.pt"])


def test_a_part_that_is_saved_only_now_and_then_is_optional(root):
    job = Training(root)
    job.save("model_1.pt")
    job.save("model_2.pt", "ema_2.pt")
    job.write("model_3.pt")
    assert (whole(job.folder)[0], torn(job.folder)) == ("model_3.pt", [])


def test_two_networks_saved_together(root):
    job = Training(root)
    job.save("G_1.pt", "D_1.pt")
    job.save("G_2.pt", "D_2.pt")
    job.write("G_3.pt")
    settle(job.folder, root, "G_2.pt")
    assert visible(root) == ["D_1.pt", "D_2.pt", "G_1.pt", "G_2.pt"]


def test_another_runs_series_is_left_alone(root):
    save(root, "seed1_epoch1.pt", "seed1_epoch9.pt")
    job = Training(root)
    job.save("seed2_epoch1.pt")
    job.save("seed2_epoch2.pt")
    assert whole(job.folder) == ["seed2_epoch2.pt", "seed2_epoch1.pt"]
    settle(job.folder, root, "seed2_epoch1.pt")
    assert visible(root) == ["seed1_epoch1.pt", "seed1_epoch9.pt", "seed2_epoch1.pt"]


@pytest.mark.parametrize("template", ["ckpt_{}_rank{}.pt", "step-{}/rank_{}.pt"])
def test_one_file_per_rank_across_worlds_of_different_sizes(root, template):
    def write(step, ranks):
        job.write(*(template.format(step, rank) for rank in ranks))
        return template.format(step, 0).split("/")[0]

    job = Training(root, world_size=3)
    first = write(1, range(3))
    job.train()
    job.launch(4)
    second = write(2, range(3))
    assert (whole(job.folder), torn(job.folder)) == ([first], [second])
    write(2, [3])
    assert whole(job.folder) == [second, first]
    job.launch(2)
    third = write(3, range(2))
    assert whole(job.folder) == whole(job.next_job()) == [third, second, first]


def test_a_script_that_always_saves_on_some_ranks_only(root):
    job = Training(root, world_size=4)
    job.save("ckpt_1_rank0.pt")
    job.write("ckpt_2_rank0.pt")
    assert (whole(job.folder), torn(job.folder)) == (["ckpt_2_rank0.pt", "ckpt_1_rank0.pt"], [])


def test_a_folder_that_lacks_what_the_others_have_is_torn_only_if_its_job_died_in_it(root, tmp_path):
    job = Training(root)
    job.save("step-1/model.pt", "step-1/optim.pt")
    job.write("step-2/model.pt")
    assert (whole(job.folder), torn(job.folder)) == (["step-1"], ["step-2"])
    shutil.copytree(root, tmp_path / "unseen", ignore=shutil.ignore_patterns(".ftrun"))
    assert torn(CheckpointFolder(tmp_path / "unseen")) == []


@pytest.mark.parametrize("progress", [None, "", '{"step": '])
def test_a_save_that_died_in_its_last_small_file_is_torn(root, progress):
    job = Training(root)
    for step, text in ((1, '{"step": 1}'), (2, progress)):
        job.train()
        job.write(f"step-{step}/model.pt")
        if text is not None:
            job.announce("write", f"step-{step}/progress.json")
            (root / f"step-{step}/progress.json").write_text(text)
    assert (whole(job.folder), torn(job.folder)) == (["step-1"], ["step-2"])


def test_a_score_that_follows_each_save_is_no_part_of_it(root):
    job = Training(root)
    job.write("step-1/model.pt")
    (root / "step-1/score.txt").write_text("0.9")
    os.utime(root / "step-1/score.txt", (time.time() + 60,) * 2)
    job.train()
    job.write("step-2/model.pt")
    assert (whole(job.folder), torn(job.folder)) == (["step-2", "step-1"], [])


def test_unknown_files_are_reported_and_a_pattern_takes_them(root, folder):
    for name in ("ckpt-9-af.msgpack", "ckpt-10-0c.msgpack", "notes.txt"):
        (root / name).write_text("data")
    (root / "ckpt-11-ee.msgpack").touch()
    survey = folder.survey()
    assert (survey.whole, survey.torn, len(survey.unrecognised)) == ([], [], 3)
    assert "notes.txt" not in survey.unrecognised
    by_pattern = CheckpointFolder(root, "ckpt-*.msgpack")
    assert (whole(by_pattern), torn(by_pattern)) == (
        ["ckpt-10-0c.msgpack", "ckpt-9-af.msgpack"],
        ["ckpt-11-ee.msgpack"],
    )
    settle(by_pattern, root, "ckpt-10-0c.msgpack")


def test_a_pattern_may_reach_into_folders(root, folder):
    old, new = (f"lightning_logs/version_{n}/checkpoints/epoch={n}-step={n}0.ckpt" for n in (1, 2))
    save(root, old, new)
    assert folder.survey().unrecognised == ["lightning_logs"]
    by_pattern = CheckpointFolder(root, "lightning_logs/*/checkpoints/*.ckpt")
    assert whole(by_pattern) == [new, old]
    settle(by_pattern, root, old, is_rejection=True)


@pytest.mark.parametrize("state", ["torn", "undecodable"])
def test_a_latest_link_is_made_again(root, folder, state):
    save(root, "epoch-1.pt", "epoch-2.pt")
    (root / "latest.pt").symlink_to("epoch-2.pt")
    assert torn(folder) == []
    if state == "torn":
        cut(root / "epoch-2.pt")
    settle(folder, root, "epoch-1.pt", is_rejection=state == "undecodable")
    assert os.readlink(root / "latest.pt") == "epoch-1.pt"


@pytest.mark.parametrize("is_link", [False, True])
def test_a_pointer_that_the_user_rolled_back_is_followed_and_never_moved_forward(root, folder, is_link):
    save(root, "epoch-1.pt", "epoch-2.pt", "epoch-3.pt")
    (root / "latest").symlink_to("epoch-2.pt") if is_link else (root / "latest").write_text("epoch-2.pt\n")
    assert (whole(folder), folder.settle("epoch-2.pt")) == (["epoch-2.pt", "epoch-1.pt"], [])


def test_a_pointer_to_something_else_is_left_alone(root, folder):
    save(root, "epoch-1.pt", "../base/epoch-5.pt")
    (root / "latest").symlink_to("../base/epoch-5.pt")
    (root / "latest.txt").write_text("loss was fine")
    assert (torn(folder), folder.settle("epoch-1.pt")) == ([], [])


def test_nodes_may_settle_one_folder_at_once(tmp_path):
    for attempt in range(10):
        root = tmp_path / str(attempt)
        for epoch in range(1, 4):
            save(root, f"model_{epoch}.pt", epoch=epoch)
        save(root, "last.pt", epoch=3)
        cut(root / "model_3.pt")
        cut(root / "last.pt")
        (root / "latest").write_text("model_3.pt")
        before, start = contents(root), threading.Barrier(4)

        def node(_, root=root, start=start):
            folder = CheckpointFolder(root)
            start.wait()
            folder.settle("model_2.pt")
            start.wait()  # as the leader waits for all nodes
            return whole(folder), torn(folder)

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(node, range(4))) == [(["model_2.pt", "model_1.pt"], [])] * 4
        assert before <= contents(root)
        assert visible(root) == ["last.pt", "latest", "model_1.pt", "model_2.pt"]
        assert (root / "latest").read_text() == "model_2.pt"
        assert (root / "last.pt").read_bytes() == (root / "model_2.pt").read_bytes()


@pytest.mark.parametrize("name", ["epoch-1.pt", "snapshot.pt", "checkpoint-5/model.pt"])
def test_a_job_that_dies_in_its_first_save_starts_from_zero_again_and_again(root, name):
    for _ in range(2):
        job = Training(root)
        job.write(name)
        cut(root / name)
        assert len(settle(job.folder, root, None)) == 1
        assert not job.folder.survey().refusal
        assert not job.next_job().survey().refusal


def test_losing_every_checkpoint_is_no_fresh_start(root, folder):
    save(root, "epoch-1.pt", "epoch-2.pt")
    assert not folder.survey().refusal
    cut(root / "epoch-1.pt")
    cut(root / "epoch-2.pt")
    assert folder.survey().refusal.startswith("no whole checkpoint is left, though there was one (epoch-2.pt: ")


@pytest.mark.parametrize("by_a_later_job", [False, True])
def test_the_last_save_comes_back_if_the_script_deleted_it_and_died_in_the_next(root, by_a_later_job):
    save(root, "epoch-0.pt")
    job = Training(root)
    job.save("epoch-1.pt")
    saved = (root / "epoch-1.pt").read_bytes()
    job.announce("delete", "epoch-1.pt")
    (root / "epoch-1.pt").unlink()
    job.write("epoch-2.pt")
    cut(root / "epoch-2.pt")
    settle(job.next_job() if by_a_later_job else job.folder, root, "epoch-1.pt")
    assert (visible(root), (root / "epoch-1.pt").read_bytes()) == (["epoch-0.pt", "epoch-1.pt"], saved)


def test_tensors_that_are_dumped_beside_the_checkpoints_are_not_taken_for_them(root, folder):
    save(root, "epoch-1.pt", "attention_step_900.pt", "step_900/features.pt")
    cut(root / "attention_step_900.pt")
    (root / "iter_900").mkdir()
    assert (whole(folder), torn(folder), folder.settle("epoch-1.pt")) == (["epoch-1.pt"], [], [])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "files",
    [
        ("epoch-{}.pt",),
        ("model_{}.pt", "optimizer_{}.pt", "scheduler_{}.pt"),
        ("ckpt_{}_rank0.pt", "ckpt_{}_rank1.pt", "ckpt_{}_rank2.pt"),
        (
            "step-{}/model.pt",
            "step-{}/optimizer.pt",
            "step-{}/rng_rank0.pt",
            "step-{}/rng_rank1.pt",
            "step-{}/rng_rank2.pt",
        ),
    ],
    ids=lambda files: files[0],
)
def test_a_death_at_any_point_of_a_save_leaves_the_one_before(root, files, seed):
    chance, job = random.Random(seed), Training(root, world_size=3)
    for step in range(1, 6):
        job.save(*(name.format(step) for name in files))
        begun = [name.format(step + 1) for name in chance.sample(files, chance.randint(1, len(files)))]
        job.write(*begun)
        if len(begun) == len(files) or chance.random() < 0.5:
            os.truncate(root / begun[-1], chance.randrange((root / begun[-1]).stat().st_size))
        newest = job.folder.survey().whole[0]
        assert newest.name == files[0].format(step).split("/")[0]
        settle(job.folder, root, newest.name)
        assert not any((root / name).exists() for name in begun)
        job.launch(3)


def test_names_that_cannot_be_ordered_are_reported_and_not_guessed_at(root, folder):
    save(root, "ckpt_epoch1.25.pt", "ckpt_epoch1.5.pt")
    assert (whole(folder), folder.survey().unrecognised) == ([], ["ckpt_epoch1.25.pt", "ckpt_epoch1.5.pt"])

"""Each layout's traps. tests/frameworks/ has the frameworks themselves; Megatron's follows its source."""

import json
import os
import re

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoints import CheckpointFolder, Training, cut, save, settle, torn, visible, whole
from support.torch_versions import needs_torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def folder(tmp_path):
    return CheckpointFolder(tmp_path)


def trainer(path, ranks=2, only_model=False):
    save(path, "training_args.bin")
    shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("ab", 1)}
    for name, shard in shards.items():
        safetensors.torch.save_file({name: torch.ones(9)}, path / shard)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    if not only_model:
        save(path, "optimizer.pt", "scheduler.pt", *(f"rng_state_{rank}.pth" for rank in range(ranks)))
    (path / "trainer_state.json").write_text(json.dumps({"global_step": 1, "log_history": []}))


def test_a_trainer_checkpoint_needs_each_of_its_files(tmp_path):
    trainer(tmp_path / "template")
    needed = {*os.listdir(tmp_path / "template")} - {
        "training_args.bin",
        "scheduler.pt",
        "model.safetensors.index.json",
    }
    for name in needed:
        for damage in (cut, os.unlink):
            root = tmp_path / f"{name}-{damage.__name__}"
            root.mkdir()
            job = Training(root, world_size=2)
            job.copy(tmp_path / "template", "checkpoint-9")
            job.train()
            job.copy(tmp_path / "template", "checkpoint-10")
            damage(root / "checkpoint-10" / name)
            assert (whole(job.folder), torn(job.folder)) == (["checkpoint-9"], ["checkpoint-10"]), root.name


def test_trainer_checkpoints_that_are_thinned_unfinished_or_only_the_model(tmp_path, folder):
    for step in (1, 2, 3, 4):
        trainer(tmp_path / f"checkpoint-{step}", ranks=step, only_model=step == 3)
    (tmp_path / "checkpoint-1/optimizer.pt").unlink()
    (tmp_path / "checkpoint-4/checkpoint-is-incomplete.txt").touch()
    assert (whole(folder), torn(folder)) == (["checkpoint-3", "checkpoint-2", "checkpoint-1"], ["checkpoint-4"])
    settle(folder, tmp_path, "checkpoint-3")
    assert visible(tmp_path) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]


def test_a_first_save_that_wrote_only_its_config_is_torn(tmp_path):
    job = Training(tmp_path)
    job.announce("write", "checkpoint-5/config.json")
    (tmp_path / "checkpoint-5/config.json").write_text("{}")
    settle(job.next_job(), tmp_path, None)
    assert visible(tmp_path) == []


def test_a_folder_in_a_foreign_format_is_not_torn(tmp_path, folder):
    (tmp_path / "checkpoint-5").mkdir()
    (tmp_path / "checkpoint-5/flax_model.msgpack").write_text("data")
    assert (torn(folder), folder.survey().unrecognised) == ([], ["checkpoint-5"])


@pytest.mark.parametrize("given", ["", "checkpoints"])
def test_accelerate_meets_nothing_of_ours_among_its_checkpoints(tmp_path, given):
    root, inner = tmp_path / "checkpoints", "" if given else "checkpoints/"
    root.mkdir()
    job = Training(tmp_path / given)
    job.save(f"{inner}checkpoint_0/optimizer.bin", f"{inner}checkpoint_0/random_states_0.pkl")
    job.write(f"{inner}checkpoint_1/optimizer.bin")
    folder = job.folder
    [name] = whole(folder)
    assert tmp_path / given / name == root / "checkpoint_0"
    settle(folder, tmp_path, name)
    assert visible(root) == ["checkpoint_0"]
    assert all(re.search("[0-9]", name) for name in os.listdir(root))


def save_dcp(path, **options):
    dcp.save({"a": torch.randn(99), "b": torch.randn(99)}, checkpoint_id=path, **options)


@pytest.mark.parametrize("file", [".metadata", "__0_0.distcp"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 99)])
def test_dcp_needs_its_metadata_and_shards(tmp_path, folder, file, damage):
    save_dcp(tmp_path / "step-1")
    save_dcp(tmp_path / "step-2")
    damage(tmp_path / "step-2" / file)
    assert (whole(folder), torn(folder)) == (["step-1"], ["step-2"])


@needs_torch((2, 9), "an older one cannot save so")
def test_dcp_without_collectives(tmp_path, folder):
    save_dcp(tmp_path / "step-1", use_collectives=False)
    assert whole(folder) == ["step-1"]


@pytest.mark.parametrize("name", ["step-1", "checkpoint"])
def test_an_interrupted_dcp_overwrite_is_undone_but_file_times_prove_nothing(tmp_path, name):
    save_dcp(tmp_path / name)
    os.utime(tmp_path / name / ".metadata", (1, 1))  # as a copy that took it first would leave it
    os.utime(tmp_path / name / "__0_0.distcp", (2, 2))
    shard = (tmp_path / name / "__0_0.distcp").read_bytes()
    job = Training(tmp_path)
    assert (whole(job.folder), torn(job.folder)) == ([name], [])
    save_dcp(tmp_path / ".next")
    (tmp_path / ".next/.metadata").unlink()
    job.copy(tmp_path / ".next", name)
    assert torn(job.folder) == [name]
    settle(job.folder, tmp_path, name)
    assert (tmp_path / name / "__0_0.distcp").read_bytes() == shard


def test_returnn_keeps_its_thinned_models(tmp_path):
    save(tmp_path, "epoch.001.pt", "epoch.002.pt")
    job = Training(tmp_path)
    job.save("epoch.003.pt", "epoch.003.opt.pt")
    job.write("epoch.004.pt")
    settle(job.folder, tmp_path, "epoch.003.pt")
    assert visible(tmp_path) == ["epoch.001.pt", "epoch.002.pt", "epoch.003.opt.pt", "epoch.003.pt"]


@pytest.mark.parametrize(("name", "config"), [("checkpoint-5", True), ("checkpoints/checkpoint_0", False)])
def test_a_frameworks_first_save_that_got_no_further_than_its_weights(tmp_path, name, config):
    (tmp_path / ".weights").mkdir()
    safetensors.torch.save_file({"a": torch.ones(9)}, tmp_path / ".weights/model.safetensors")
    if config:
        (tmp_path / ".weights/config.json").write_text("{}")
    (tmp_path / "checkpoints").mkdir()
    job = Training(tmp_path)
    job.copy(tmp_path / ".weights", name)
    assert (whole(job.folder), torn(job.folder), job.folder.survey().refusal) == ([], [name], "")


def deepspeed(tag, ranks):
    optimizers = (f"{tag}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(ranks))
    return f"{tag}/mp_rank_00_model_states.pt", *optimizers


@pytest.mark.parametrize("latest", ["global_step10", "global_step20", "global_s", ""])
@pytest.mark.parametrize("ranks", [0, 1])
def test_deepspeed(tmp_path, latest, ranks):
    job = Training(tmp_path, world_size=2)
    job.save(*deepspeed("global_step10", 2))
    job.write(*deepspeed("global_step20", ranks))
    (tmp_path / "latest").write_text(latest)
    assert torn(job.folder) == ["global_step20"]
    settle(job.folder, tmp_path, "global_step10")
    assert (tmp_path / "latest").read_text() == "global_step10"


def test_megatron_counts_only_what_its_tracker_has_reached(tmp_path, folder):
    tracker = tmp_path / "latest_checkpointed_iteration.txt"
    save(tmp_path, *(f"iter_00000{n}0/mp_rank_0{rank}/model_optim_rng.pt" for n in (1, 2, 3) for rank in (0, 1)))
    tracker.write_text("20\n")
    save(tmp_path, "latest_train_state.pt")
    assert (whole(folder), torn(folder)) == (["iter_0000020", "iter_0000010"], [])
    settle(folder, tmp_path, "iter_0000010", is_rejection=True)
    assert tracker.read_text() == "10"
    assert "latest_train_state.pt" not in visible(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        ("step_{}/model.bin", "step_{}/optimizer.bin"),
        ("epoch_{}/model.pt", "epoch_{}/training_args.bin", "epoch_{}/rng_state.pth"),
        ("checkpoint-{}/model.pt", "checkpoint-{}/optimizer.pt", "checkpoint-{}/scheduler.pt"),
    ],
)
def test_a_script_may_borrow_a_frameworks_file_names(tmp_path, folder, files):
    for step in (1, 2):
        save(tmp_path, *(name.format(step) for name in files))
        if files[0].startswith("checkpoint"):
            (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text("{}")
    assert (len(whole(folder)), torn(folder)) == (2, [])

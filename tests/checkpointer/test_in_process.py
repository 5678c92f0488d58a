"""The Checkpointer in one process with no agent, as under plain python."""

import collections
import errno
import os
import shutil
import subprocess
import sys
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoints import CheckpointFolder
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from ftrun.errors import UsageError
from ftrun.worker import Checkpointer
from ftrun.worker.saving import pace

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def trained(steps, width=5):
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + steps)
    for _ in range(steps):
        model(torch.randn(4, 3)).exp().sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def saved(state, folder, steps=1, **options):
    saver = Checkpointer(state, folder, **options)
    saver.restore()
    for _ in range(steps):
        saver.step()
    return saver, saver.save()


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".ftrun")


def test_importing_the_package_leaves_torch_alone():
    code = "import sys, ftrun.worker, ftrun.agent.checkpoints.snapshots; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("free_bytes", [2**40, 0])
def test_odd_state_comes_back_as_it_was(tmp_path, monkeypatch, capsys, free_bytes):
    monkeypatch.setattr("ftrun.worker.saving.image.available_bytes", lambda: free_bytes)
    tensors = {
        "half": torch.randn(3, 5).bfloat16().T,
        "flags": torch.tensor([True, False, True]),
        "complex": torch.randn(2, dtype=torch.cfloat).conj(),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "view": torch.arange(100.0)[10:20:3],
        "nested": [{3: torch.ones(2)}, (torch.zeros(1),)],
        "sparse": torch.eye(2).to_sparse(),
    }
    others = {1: {}, "counts": collections.Counter("aab"), "none": None}
    generator, bare = torch.Generator().manual_seed(5), torch.randn(4)
    saved({"tensors": tensors, "others": others, "generator": generator, "bare": bare}, tmp_path, steps=3)
    next_random = torch.rand(3)
    back = {"tensors": {}, "others": {"stale": 1}, "generator": torch.Generator(), "bare": torch.zeros(4)}
    assert Checkpointer(back, tmp_path).restore() == 3
    torch.testing.assert_close((back["tensors"], back["bare"]), (tensors, bare), rtol=0, atol=0)
    assert back["others"] == others and type(back["others"]["counts"]) is collections.Counter
    assert torch.equal(back["generator"].get_state(), generator.get_state())
    assert torch.equal(torch.rand(3), next_random)
    assert ("too little free memory" in capsys.readouterr().err) == (not free_bytes)


def test_plain_dcp_loads_it(tmp_path):
    state, fresh = trained(2), trained(0)
    _, path = saved(state, tmp_path, steps=2)
    loaded = dict(zip(state, get_state_dict(*fresh.values()), strict=True), step=0)
    dcp.load(loaded, checkpoint_id=path)
    model, optimizer = get_state_dict(*state.values())
    torch.testing.assert_close((loaded["model"], loaded["optimizer"]["state"]), (model, optimizer["state"]))
    assert (loaded["optimizer"]["param_groups"], loaded["step"]) == (optimizer["param_groups"], 2)
    assert b"ftrun.worker" not in b"".join(each.read_bytes() for each in path.iterdir())


def test_torchs_converter_reads_all_of_it(tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    state = trained(1)
    dcp_to_torch_save(saved(state, tmp_path / "run")[1], tmp_path / "all.pt")
    torch.testing.assert_close(torch.load(tmp_path / "all.pt")["model"], dict(state["model"].state_dict()))


def test_only_its_own_checkpoints_are_deleted(tmp_path):
    saver, first = saved(trained(1), tmp_path, keep=2)
    shutil.copytree(first, tmp_path / "step-0")
    shutil.copytree(first, tmp_path / "best")
    (tmp_path / "step-3").mkdir()
    for _ in range(3):
        saver.step()
        saver.save()
    assert names(tmp_path) == ["best", "step-0", "step-3", "step-3-v1", "step-4"]


def test_saving_a_step_again_replaces_it(tmp_path):
    notes = {"best": 1}
    saver, _ = saved({"notes": notes}, tmp_path)
    notes["best"] = 2
    saver.save()
    notes.clear()
    Checkpointer({"notes": notes}, tmp_path).restore()
    assert notes == {"best": 2}
    assert names(tmp_path) == [each.name for each in CheckpointFolder(tmp_path).survey().whole] == ["step-1-v1"]


def test_a_full_disk_warns_and_harms_nothing(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    saver, path = saved(trained(1), tmp_path, keep=1, save_every_s=0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        patch.setattr(pace, "steps_between", lambda *_: 1)
        for _ in range(3):
            saver.step()
        with pytest.raises(OSError, match=r"cannot save step 4 .* No space left"):
            saver.save()
    assert "WARNING: cannot save step 4" in capsys.readouterr().err
    assert names(tmp_path) == [path.name]
    assert [saver.save().name] == names(tmp_path) == ["step-4"]
    assert not list(tmp_path.glob(".ftrun/*/*"))


def test_mistakes_are_named(tmp_path):
    saved(trained(1), tmp_path)
    for attempt, message in [
        (lambda: Checkpointer(trained(0)), "give the Checkpointer a directory"),
        (lambda: Checkpointer(nn.Linear(1, 1), tmp_path), "a dict of what to save"),
        (lambda: Checkpointer({"epoch": 3}, tmp_path), "cannot restore 'epoch'"),
        (lambda: Checkpointer(trained(0), tmp_path, keep=0), "keep must be 1 or more"),
        (lambda: Checkpointer(trained(0), tmp_path / "step-1/.metadata/x"), "cannot write in"),
        (lambda: Checkpointer(trained(0), tmp_path).step(), r"restore\(\) before"),
        (lambda: Checkpointer({"ema": {}}, tmp_path).restore(), "has no 'ema'"),
        (lambda: Checkpointer(trained(0, width=6), tmp_path).restore(), r"model.0.weight was saved with shape \(5, 3"),
    ]:
        with pytest.raises(UsageError, match=message):
            attempt()


@pytest.mark.parametrize(
    ("cost_s", "step_s", "steps"), [(0.001, 0.1, 10), (0.03, 0.1, 26), (0.2, 0.125, 55), (0.2, 30, 1)]
)
def test_the_interval_follows_the_cost(cost_s, step_s, steps):
    assert pace.steps_between(cost_s, step_s, last_steps=10) == steps


def test_a_slow_first_snapshot_does_not_put_the_second_off():
    paced = pace.Pace(0)
    paced.end(1, [-0.6, 0.2])  # it cost three steps, which would take a hundred to earn
    assert paced.due_step == 14
    paced.end(14, [-0.59, 2.6])
    assert paced.due_step == 113


def test_neither_setting_up_nor_one_slow_snapshot_stretches_the_interval(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pace, "time", clock)
    paced, step, intervals = pace.Pace(0), 0, []
    for setup_s, copy_s in [(4, 0.125), (4, 0.125), (0, 8), (0, 0.125), (0, 8)]:
        steps = max(paced.due_step - step, 1)
        step, clock.now = step + steps, clock.now + steps
        paced.begin()
        with paced.setting_up():
            clock.now += setup_s
        clock.now += copy_s
        paced.end(step, paced.own_times())
        intervals.append(paced.due_step - step)
    assert intervals == [1, 5, 5, 5, 267]


def test_a_url_is_refused_as_the_folder():
    with pytest.raises(UsageError, match="cannot save to s3://bucket/run"):
        Checkpointer({"counts": {}}, "s3://bucket/run")


@pytest.mark.parametrize("stop", [2, 4, 6], ids=["in the first pass", "between passes", "in the second"])
def test_a_new_pass_over_a_loader_leaves_dropout_as_in_an_undisturbed_run(tmp_path, stop):
    def run(folder, last):
        torch.manual_seed(0)
        saver, masks = Checkpointer({"counts": {}}, tmp_path / folder), []
        step = saver.restore()
        while step < last:
            for _ in torch.utils.data.DataLoader(range(4), sampler=range(step % 4, 4)):
                masks.append(torch.rand(1).item())
                step += 1
                saver.step()
                if step == last:
                    break
        saver.save()
        return masks

    assert run("stopped", stop) + run("stopped", 8) == run("calm", 8)

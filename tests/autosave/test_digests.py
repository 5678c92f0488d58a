"""The digests by which a resume is checked, and the files that a snapshot stands for."""

import io
import zipfile

import pytest
import safetensors.torch
import torch

from ftrun.worker.saving.capture import capture
from ftrun.worker.saving.digests import read
from ftrun.worker.saving.randomness import has_hidden_generator


def checksum(tensor):
    return read({"it": tensor}).sums["it"]


@pytest.mark.parametrize("count", [1, 7, 502, 3000, 90_000, 1_200_000])
def test_any_changed_bit_and_any_swap_shows(count):
    torch.manual_seed(count)
    tensor = torch.randn(count)
    for place in torch.randint(4 * count, (20,)).tolist():
        changed = tensor.clone()
        changed.view(torch.uint8)[place] ^= 1 << place % 8
        assert checksum(changed) != checksum(tensor)
    assert checksum(torch.randperm(count + 9)) != checksum(torch.arange(count + 9))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8, torch.bool])
def test_a_checksum_does_not_depend_on_where_a_tensor_lies(dtype):
    view = (torch.rand(900, 3) * 9).to(dtype)[1:, 1:].T
    shifted = torch.cat([view.new_zeros(1), view.reshape(-1)])[1:]
    assert checksum(view) == checksum(view.contiguous()) == checksum(shifted)


def test_a_sum_that_overflows_is_not_taken_for_infinity():
    tensors = {"large": torch.full((9,), 6e4, dtype=torch.half), "bad": torch.ones(10**6), "mask": -torch.ones(1) / 0}
    tensors["bad"][777_777] = torch.nan
    assert read(tensors, must_be_finite={"large", "bad"}).not_finite == {"bad"}


def test_captured_files_load_as_the_real_ones_do(tmp_path):
    weight = torch.nn.Parameter(torch.randn(3, 4))
    plain = {"half": torch.randn(5).bfloat16(), "count": torch.tensor(3), "none": torch.ones(0)}
    state = {**plain, "weight": weight, "part": weight.data.T[1:], "sparse": torch.eye(2).to_sparse(), "rate": 0.1}

    def save():
        torch.save(state, tmp_path / "draft")
        (tmp_path / "draft").rename(tmp_path / "state.pt")
        safetensors.torch.save_file(plain, tmp_path / "plain.safetensors", metadata={"format": "pt"})

    files = capture(tmp_path, save)
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [0, 0]
    for name, contents in files.items():
        numbers = [b"" if it is None else bytes(it.reshape(-1).view(torch.uint8).tolist()) for _, it in contents]
        (tmp_path / name).write_bytes(b"".join(data + it for (data, _), it in zip(contents, numbers, strict=True)))
    torch.testing.assert_close(torch.load(tmp_path / "state.pt", weights_only=True, mmap=True), state, atol=0, rtol=0)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "plain.safetensors"), plain, atol=0, rtol=0)
    assert "archive/data.pkl" in zipfile.ZipFile(io.BytesIO((tmp_path / "state.pt").read_bytes())).namelist()


def test_recurrent_dropout_under_cudnn_is_hidden_state_unless_the_layer_is_frozen_and_evaluating(monkeypatch):
    layer = torch.nn.LSTM(2, 2, num_layers=2, dropout=0.5)
    assert not has_hidden_generator(layer)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)  # as for a weight on a GPU
    assert has_hidden_generator(layer) and has_hidden_generator(layer.eval())
    assert not has_hidden_generator(layer.requires_grad_(False))


def test_the_copies_of_tensors_that_are_not_contiguous_are_not_all_kept(monkeypatch):
    held_bytes, join = [], torch.cat

    def measuring(pieces):
        held_bytes.append(
            sum({it.untyped_storage().data_ptr(): it.untyped_storage().nbytes() for it in pieces}.values())
        )
        return join(pieces)

    monkeypatch.setattr(torch, "cat", measuring)
    tensors = {str(number): torch.randn(500, 500).T for number in range(10)}
    read(tensors)
    assert max(held_bytes) < 2 * tensors["0"].nbytes

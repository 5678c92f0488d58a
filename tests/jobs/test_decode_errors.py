import argparse
import os
import textwrap
import traceback
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.torch_versions import needs_torch

from ftrun.agent.generation.decode_errors import failed_to_decode

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STATE = {"weight": torch.ones(40, 40), "bias": torch.ones(40)}


def traceback_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except (Exception, dcp.CheckpointException):
        return traceback.format_exc()
    raise AssertionError("it did not fail")


def load_dcp(path, state=STATE):
    dcp.load({name: tensor.clone() for name, tensor in state.items()}, checkpoint_id=path)


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("size_bytes", [0, 10, 200, 5000])
def test_a_cut_torch_file(tmp_path, legacy, size_bytes, weights_only):
    torch.save(STATE, tmp_path / "a.pt", _use_new_zipfile_serialization=not legacy)
    os.truncate(tmp_path / "a.pt", size_bytes)
    text = traceback_of(torch.load, tmp_path / "a.pt", weights_only=weights_only)
    has_looked = "not in the zipfile format" not in text  # a newer torch refuses the old format without reading it
    assert failed_to_decode(text) == failed_to_decode(textwrap.indent(text, "[rank3]: ")) == has_looked, text


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("filler", [b"\0", b"\xff", b"x"])
def test_a_garbled_pickle_in_a_sound_archive(tmp_path, weights_only, filler):
    torch.save(STATE, tmp_path / "a.pt")
    pickled = zipfile.ZipFile(tmp_path / "a.pt").read("a/data.pkl")
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes().replace(pickled, filler * len(pickled)))
    assert failed_to_decode(traceback_of(torch.load, tmp_path / "a.pt", weights_only=weights_only))


def test_a_cut_safetensors_file(tmp_path):
    safetensors.torch.save_file(STATE, tmp_path / "a")
    for size_bytes in (999, 20, 3):
        os.truncate(tmp_path / "a", size_bytes)
        assert failed_to_decode(traceback_of(safetensors.torch.load_file, tmp_path / "a"))


@pytest.mark.parametrize("file", [".metadata", "__0_0.distcp"])
def test_a_cut_dcp_file(tmp_path, file):
    dcp.save(STATE, checkpoint_id=tmp_path)
    os.truncate(tmp_path / file, 300)
    text = traceback_of(load_dcp, tmp_path)
    if text.rstrip().endswith(("AssertionError", "AssertionError: metadata is None")):
        pytest.skip("this torch does not say why it could not read the metadata")
    assert failed_to_decode(text), text


def test_a_failure_that_a_framework_wraps_counts_and_one_that_the_script_handled_does_not(tmp_path):
    def load(handled):
        try:
            torch.load(tmp_path / "a.pt", weights_only=False)
        except EOFError as error:
            if handled:
                raise ValueError("a bug in the fallback")  # noqa: B904
            raise OSError("Unable to load weights") from error

    (tmp_path / "a.pt").touch()
    assert failed_to_decode(traceback_of(load, False))
    assert not failed_to_decode(traceback_of(load, True))


def test_failures_that_are_not_the_checkpoints_fault(tmp_path):
    def out_of_memory(storage, location):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def prompt():
        raise EOFError

    torch.save(STATE, tmp_path / "a.pt")
    torch.save(STATE, tmp_path / "protocol4.pt", pickle_protocol=4)
    torch.save(argparse.Namespace(), tmp_path / "args.pt")
    (tmp_path / "moved.pt").write_bytes((tmp_path / "args.pt").read_bytes().replace(b"argparse", b"argparsx"))
    dcp.save(STATE, checkpoint_id=tmp_path / "dcp")
    safetensors.torch.save_file(STATE, tmp_path / "a.safetensors")
    for text in (
        traceback_of(torch.load, tmp_path / "a.pt", map_location=out_of_memory),
        traceback_of(torch.load, tmp_path / "a.pt", map_location=lambda *_: torch.empty(1 << 60)),
        traceback_of(torch.load, tmp_path / "args.pt"),
        traceback_of(torch.load, tmp_path / "protocol4.pt"),
        traceback_of(torch.load, tmp_path / "moved.pt", weights_only=False),
        traceback_of(torch.load, tmp_path / "absent.pt"),
        traceback_of(torch.nn.Linear(2, 2).load_state_dict, STATE),
        traceback_of(safetensors.torch.load_model, torch.nn.Linear(2, 2), tmp_path / "a.safetensors"),
        traceback_of(load_dcp, tmp_path / "dcp", {"weight": torch.ones(2, 2)}),
        traceback_of(load_dcp, tmp_path / "dcp", {"other": torch.ones(2, 2)}),
        traceback_of(prompt),
        "PytorchStreamReader failed reading zip archive",
        "",
    ):
        assert not failed_to_decode(text), text


@needs_torch((2, 16), "an older one loads such a file")
def test_a_sound_file_in_the_old_format_is_not_taken_for_damaged(tmp_path):
    torch.save(STATE, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    assert not failed_to_decode(traceback_of(torch.load, tmp_path / "a.pt"))

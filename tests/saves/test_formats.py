import io
import os
import pickle
import subprocess
import sys
import zipfile

import pytest
import safetensors.torch
import torch
from support.checkpoints import CheckpointFolder, save, whole

from ftrun.saves.verify.formats import Kind, Reader

TENSORS = {"a": torch.ones(9), "b": torch.ones(5, dtype=torch.float64), "c": torch.ones(3, dtype=torch.bfloat16)}
SHARING = {**TENSORS, "view": TENSORS["a"][2:], "flags": torch.ones(7, dtype=torch.bool), "step": 300}
WRITERS = {
    "zip.pt": lambda path: torch.save(SHARING, path),
    "zip4.pt": lambda path: torch.save(SHARING, path, pickle_protocol=4),
    "legacy.pt": lambda path: torch.save(SHARING, path, _use_new_zipfile_serialization=False),
    "legacy4.pt": lambda path: torch.save(SHARING, path, pickle_protocol=4, _use_new_zipfile_serialization=False),
    "model.safetensors": lambda path: safetensors.torch.save_file(TENSORS, path, {"format": "pt"}),
    "pickled.pkl": lambda path: path.write_bytes(pickle.dumps({"step": list(range(40))})),
}


def content(path):
    return Reader().read(str(path)).content


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_whole_and_every_prefix_of_it_is_not(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert (content(path).kind, content(path).defect) == (Kind.TENSORS, None)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert content(path).defect, size


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("written", [0, 1, 11])
def test_an_interrupted_save_that_torch_closed_properly_is_torn(tmp_path, monkeypatch, protocol, written):
    class Interrupted(torch._C.PyTorchFileWriter):
        def write_record(self, name, *arguments):
            if name == f"data/{written}":
                raise KeyboardInterrupt
            super().write_record(name, *arguments)

    monkeypatch.setattr(torch._C, "PyTorchFileWriter", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        torch.save([torch.ones(3) for _ in range(12)], tmp_path / "a.pt", pickle_protocol=protocol)
    assert zipfile.is_zipfile(tmp_path / "a.pt")
    assert "before all of its tensors" in content(tmp_path / "a.pt").defect


def test_a_save_whose_pickling_failed_is_torn(tmp_path):
    with pytest.raises((AttributeError, pickle.PicklingError)):
        torch.save({"f": lambda: 0}, tmp_path / "a.pt")
    assert content(tmp_path / "a.pt").defect


def test_a_zip_inside_a_cut_file_does_not_pass_for_its_directory(tmp_path):
    inner = io.BytesIO()
    torch.save(TENSORS, inner)
    path = tmp_path / "a.pt"
    torch.save(torch.frombuffer(bytearray(inner.getvalue()), dtype=torch.uint8), path)
    os.truncate(path, path.read_bytes().index(inner.getvalue()) + len(inner.getvalue()))
    assert content(path).defect


@pytest.mark.parametrize("legacy", [False, True])
def test_the_tensors_are_not_read(tmp_path, legacy):
    def bytes_read():
        with open("/proc/thread-self/io") as file:
            return int(file.readline().split()[1])

    torch.save(torch.zeros(8 << 20), tmp_path / "snapshot.pt", _use_new_zipfile_serialization=not legacy)
    before = bytes_read()
    assert whole(CheckpointFolder(tmp_path)) == ["snapshot.pt"]
    assert bytes_read() - before < 2 << 20


def test_torch_is_never_imported(tmp_path):
    save(tmp_path, "epoch-1.pt")
    code = "import sys; from ftrun.saves import choose, folder, follow, judge, names; root = sys.argv[1]\n"
    code += "print(len(choose.Chooser(folder.Folder(root, names.Naming(root)), judge.Witnessed()).survey().whole),"
    code += "'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split() == ["1", "False"]

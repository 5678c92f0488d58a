"""Copying tensors into a slot, partly before it is known where they will go."""

import subprocess
import sys

import pytest
import torch

from ftrun.snapshots.slot import Header, Slot
from ftrun.worker.saving.image import CopiedAhead, Image, view

HEADER = Header(id="1", step=1, rank=0, world_size=1, shard_bytes=0, metadata_bytes=0, keep=1, taken_at=1)


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


def used_image():
    """It has had 4 numbers at offset 0, and 4 at offset 64."""
    image = Image(Slot())
    image.resize(256, None)
    with image.copying({0: torch.zeros(4), 64: torch.zeros(4)}, CopiedAhead()):
        image.slot.seal(HEADER)
    return image


def held(image, offset, count=4):
    return view(image._memory, offset, torch.float32, torch.Size([count])).tolist()


def test_a_tensor_like_the_last_is_copied_ahead_and_not_again():
    image, alike, longer = used_image(), torch.ones(4), torch.ones(5)
    with image.copying_ahead({0: alike, 64: longer}) as copied:
        assert image.slot.header() is None
    assert (held(image, 0), held(image, 64)) == ([1] * 4, [0] * 4)
    alike.numpy()[:] = 7  # which torch does not count as a change
    with image.copying({0: alike, 64: longer}, copied):
        pass
    assert (held(image, 0), held(image, 64, 5)) == ([1] * 4, [1] * 5)


def test_a_slot_keeps_its_snapshot_while_nothing_is_copied_ahead():
    image = used_image()
    with image.copying_ahead({0: torch.ones(5)}):
        assert image.slot.header() == HEADER


@pytest.mark.parametrize(
    "meanwhile",
    ["tensor.add_(1)", "tensor = tensor + 1", "image = used_image()", "image.release(); image.resize(512, None)"],
)
def test_what_was_copied_ahead_is_copied_again_after_a_change(meanwhile):
    names = {"image": used_image(), "tensor": torch.ones(4), "used_image": used_image}
    with names["image"].copying_ahead({0: names["tensor"]}) as copied:
        pass
    exec(meanwhile, names)
    with names["image"].copying({0: names["tensor"]}, copied):
        pass
    assert held(names["image"], 0) == names["tensor"].tolist()


def test_it_copies_ahead_in_inference_mode():
    tensor = torch.ones(4)
    with torch.inference_mode(), (image := used_image()).copying_ahead({0: tensor}):
        pass
    assert held(image, 0) == [1] * 4


def test_it_copies_ahead_while_python_exits():
    code = f"""if True:
        import atexit, runpy, torch
        torch.set_num_threads(1)
        tests = runpy.run_path({__file__!r})
        @atexit.register
        def save():
            with (image := tests["used_image"]()).copying_ahead({{0: torch.ones(4)}}):
                pass
            print(tests["held"](image, 0))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[1.0, 1.0, 1.0, 1.0]\n"

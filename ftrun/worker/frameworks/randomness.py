"""A rank's random state as bytes, which need no unpickling."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import msgspec
import torch

from ftrun.worker.checkpointer.state import random_state, set_random_state


def pack_random_state(gpus: list[torch.device], generators: Sequence[torch.Generator] = ()) -> bytes:
    own = [bytes(generator.get_state().tolist()) for generator in generators]
    return zlib.compress(msgspec.msgpack.encode([random_state(gpus), own]), 1)


def unpack_random_state(packed: bytes, gpus: list[torch.device], generators: Sequence[torch.Generator] = ()) -> None:
    state, own = msgspec.msgpack.decode(zlib.decompress(packed))
    version, words, gauss = state["python"]
    state["python"] = version, tuple(words), gauss
    if "numpy" in state:
        state["numpy"] = tuple(state["numpy"])
    set_random_state(state, gpus)
    for generator, saved in zip(generators, own, strict=False):
        generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))

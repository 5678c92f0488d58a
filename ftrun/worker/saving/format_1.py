"""The place in the data and the random state, from a Lightning autosave of format 1, which held them itself."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from ftrun.worker.saving import loaders, randomness
from ftrun.worker.saving.check import Saved
from ftrun.worker.saving.checkpointer.state import set_random_state

KEY = "ftrun_places"  # in the checkpoint: a place for each rank


def from_lightning(place: dict[str, Any], sources: Sequence[Any]) -> Saved:
    """It changes the random state, which the resume then sets anyway. No batch is jumped over."""
    holders: list[Any] = [*sources, *(getattr(loader, "sampler", None) for loader in sources)]
    generators = [it.generator for it in holders if isinstance(getattr(it, "generator", None), torch.Generator)]
    gpus = [torch.device("cuda", torch.cuda.current_device())] if randomness.gpu_generators() else []

    def take_on(moment: str) -> None:
        state, own = msgspec.msgpack.decode(zlib.decompress(bytes(place[moment].tolist())))
        version, words, gauss = state["python"]
        numpy = {"numpy": tuple(state["numpy"])} if "numpy" in state else {}
        set_random_state(state | numpy | {"python": (version, tuple(words), gauss)}, gpus)
        for generator, saved in zip(generators, own, strict=False):
            randomness.set_state(generator, saved)

    def states(moment: str, loader: Any) -> randomness.RandomState:
        take_on(moment)
        return randomness.get_states(loaders.generators_of(loader))

    plain = [loader for loader in sources if isinstance(loader, torch.utils.data.DataLoader)]
    had_workers = not place["is_first_iterator"]
    places = [{"loader": loaders.describe(it), "had_workers": it.persistent_workers and had_workers} for it in plain]
    if places:  # the other loaders begin right after the first
        places[0] |= {"at_start": states("at_iterator", plain[0]), "at_first_batch": states("at_first_fetch", plain[0])}
    take_on("now")
    return Saved(random=randomness.get_states([torch.cuda.default_generators[it.index] for it in gpus]), places=places)

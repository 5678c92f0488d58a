"""How each framework lays out one checkpoint. To add one, describe it and put it in LAYOUTS.

Every layout gets these checks for free: no file is cut, and no index names a missing shard.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class FrameworkLayout:
    """How one framework lays out a checkpoint. Each pattern must match the whole of a file's path inside it."""

    name: str
    recognised_by: str
    folder: str = ".*"  # the pattern of the folder's own name
    commit_marker: tuple[str, str] | None = None  # what the framework writes last: a pattern, and what to call it
    unfinished_if: str | None = None
    ends_with: tuple[str, str] | None = None  # the same, where an export or a thinned-out save may lack it too

    def matches(self, folder: str, files: Collection[str]) -> bool:
        return bool(re.fullmatch(self.folder, folder) and first_match(self.recognised_by, files))


_TRAINER_STATE = (r"trainer_state\.json", "trainer_state.json")
_RANDOM_STATES = (r"random_states_\d+\.pkl", "random_states_0.pkl")
_DCP_FILES = r"[^/]*__\d+_\d+\.distcp|(__\d+)?\.metadata(\.tmp)?"

LAYOUTS = (
    FrameworkLayout(
        "Hugging Face Trainer",
        recognised_by=r"trainer_state\.json|checkpoint-is-incomplete\.txt",
        unfinished_if=r"checkpoint-is-incomplete\.txt",
    ),
    FrameworkLayout("Accelerate", recognised_by=_RANDOM_STATES[0]),
    FrameworkLayout(
        "Accelerate",
        folder=r"checkpoint_\d+",
        recognised_by=r"(optimizer|scheduler|sampler)(_\d+)?\.bin|model(_\d+)?\.safetensors",
        ends_with=_RANDOM_STATES,
    ),
    FrameworkLayout("Lightning", folder=r".*\.ckpt", recognised_by=_DCP_FILES, commit_marker=(r"meta\.pt", "meta.pt")),
    FrameworkLayout(
        "OLMo-core",
        folder=r"step\d+",
        recognised_by=r"model_and_optim/.*",
        commit_marker=(r"\.metadata\.json", ".metadata.json"),
    ),
    FrameworkLayout("NeMo", recognised_by=r"weights/(common\.pt|metadata\.json|.*\.distcp)"),
    FrameworkLayout(
        "Megatron",
        recognised_by=r"mp_rank_[\d_]+(/.*)?|common\.pt",
        ends_with=(r"mp_rank_[\d_]+/model_(optim_)?rng\.pt|\.metadata", "model"),
    ),
    FrameworkLayout(
        "DeepSpeed",
        recognised_by=r"(checkpoint/)?[^/]*[_-](model|optim)_states\.pt",
        ends_with=(r".*_model_states\.pt", "model states"),
    ),
    FrameworkLayout("torch.distributed.checkpoint", recognised_by=_DCP_FILES, unfinished_if=r"(__\d+)?\.metadata\.tmp"),
    FrameworkLayout(
        "Hugging Face Trainer",
        folder=r"checkpoint-\d+",
        recognised_by=r"training_args\.bin|(adapter_)?config\.json|rng_state(_\d+)?\.pth",
        ends_with=_TRAINER_STATE,
    ),
)
# A save that has come as far as its optimizer is no export.
_TRAINER_IN_FULL = FrameworkLayout("Hugging Face Trainer", recognised_by=r"optimizer\.pt", commit_marker=_TRAINER_STATE)


def recognise(folder: str, files: Collection[str]) -> FrameworkLayout | None:
    layout = next((layout for layout in LAYOUTS if layout.matches(folder, files)), None)
    # A Trainer's folder without trainer_state.json may be an export. With optimizer.pt in it, it is a torn save.
    if layout is LAYOUTS[-1] and "training_args.bin" in files and _TRAINER_IN_FULL.matches(folder, files):
        return _TRAINER_IN_FULL
    return layout


def first_match(pattern: str, files: Collection[str]) -> str | None:
    return next(filter(re.compile(pattern).fullmatch, files), None)

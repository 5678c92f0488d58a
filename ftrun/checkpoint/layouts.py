"""How each framework lays out one checkpoint. To add one, describe it and put it in LAYOUTS.

Every layout gets these checks for free: no file is cut, no index names a missing shard, no rank's file is missing.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Patterns match the whole of a file's path inside the checkpoint's folder, or the name of a loose file."""

    name: str
    recognised_by: str
    suggested_by: tuple[str, str] | None = None  # a folder's name, and a file that tells only in such a folder
    needs: tuple[tuple[str, str], ...] = ()  # a pattern, and what to call it when nothing matches
    needs_if: tuple[tuple[str, str, str], ...] = ()  # the same, but only if something matches the first pattern
    unfinished_if: str | None = None
    committed_by: str | None = None  # a pointer that is written only once every rank has finished
    begins_as: str | None = None  # "FOLDER: FILES" of a first save that has written only sound weights so far
    thins_out: bool = False  # deletes parts of older checkpoints on purpose

    def matches(self, folder: str, files: Collection[str]) -> bool:
        if self.suggested_by and re.fullmatch(self.suggested_by[0], folder) and _first(self.suggested_by[1], files):
            return True
        return bool(_first(self.recognised_by, files))

    def lacks(self, files: Collection[str], optional: bool = True) -> str | None:
        if self.unfinished_if and (marker := _first(self.unfinished_if, files)):
            return f"it still has {marker}"
        wanted = [*self.needs, *(need[1:] for need in self.needs_if if optional and _first(need[0], files))]
        return next((f"it has no {what}" for pattern, what in wanted if not _first(pattern, files)), None)


_WEIGHTS = r"(.*/)?[^/]*(model|adapter)[^/]*\.(safetensors|bin|pt)|.*\.distcp"

TRAINER = Layout(
    "Hugging Face Trainer",
    recognised_by=r"trainer_state\.json|checkpoint-is-incomplete\.txt",
    suggested_by=(r"checkpoint-\d+", r"training_args\.bin|rng_state(_\d+)?\.pth"),
    needs=((r"trainer_state\.json", "trainer_state.json"), (_WEIGHTS, "weights")),
    needs_if=(  # save_only_model leaves out all of these together
        (r"scheduler\.pt|rng_state.*", r".*optim.*|global_step\d+/.*", "optimizer"),
        (r"scheduler\.pt", r"rng_state.*", "random state"),
    ),
    begins_as=r"(.*/)?checkpoint-\d+: (adapter_)?config\.json( \S+\.(safetensors|json))*",
    unfinished_if=r"checkpoint-is-incomplete\.txt",
)

ACCELERATE = Layout(
    "Accelerate",
    recognised_by=r"random_states_\d+\.pkl",
    suggested_by=(r"checkpoint_\d+", r"(optimizer|scheduler|sampler)(_\d+)?\.bin"),
    needs=((r"random_states_\d+\.pkl", "random_states_0.pkl"),),
    begins_as=r".*/checkpoints/checkpoint_\d+:( model(_\d+)?\.safetensors)+",
)

MEGATRON = Layout(
    "Megatron",
    recognised_by=r"mp_rank_[\d_]+(/.*)?|common\.pt",
    needs=((r"mp_rank_[\d_]+/model_(optim_)?rng\.pt|\.metadata", "model"),),
    committed_by="latest_checkpointed_iteration.txt",
)

DEEPSPEED = Layout(
    "DeepSpeed",
    recognised_by=r"[^/]*_(model|optim)_states\.pt",
    needs=((r".*_model_states\.pt", "model states"),),
)

DCP = Layout(
    "torch.distributed.checkpoint",
    recognised_by=r"__\d+_\d+\.distcp|(__\d+)?\.metadata(\.tmp)?",
    needs=((r"(__\d+)?\.metadata", ".metadata"),),
    unfinished_if=r"(__\d+)?\.metadata\.tmp",
)

RETURNN = Layout(
    "RETURNN",
    recognised_by=r".*\.\d{3,}\.opt\.pt(\.tmp_write)?",
    needs=((r".*\.opt\.pt", "optimizer file"), (r".*\.\d+\.pt", "model file")),
    thins_out=True,
)

# Lightning's epoch=E-step=S.ckpt needs no more than this, with last.ckpt as in pointers.py.
PLAIN_FILES = Layout("plain files", recognised_by=".*", thins_out=True)
PLAIN_FOLDER = Layout("plain folder", recognised_by=".*")

LAYOUTS = (TRAINER, ACCELERATE, MEGATRON, DEEPSPEED, DCP, RETURNN)


def recognise(folder: str, files: Collection[str]) -> Layout | None:
    return next((layout for layout in LAYOUTS if layout.matches(folder, files)), None)


def has_only_begun(folder: str, files: Collection[str]) -> bool:
    listing = f"{folder}: {' '.join(sorted(files))}"
    return any(layout.begins_as and re.fullmatch(layout.begins_as, listing) for layout in LAYOUTS)


def _first(pattern: str, files: Collection[str]) -> str | None:
    return next(filter(re.compile(pattern).fullmatch, files), None)

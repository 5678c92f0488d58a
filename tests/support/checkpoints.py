"""Checkpoints written by the real torch, and ways to damage them."""

from __future__ import annotations

import os
from pathlib import Path

import torch

from ftrun.checkpoint.folder import CheckpointFolder


def save(root: Path, *names: str, **state: object) -> None:
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save({**state, "weights": torch.randn(64), "bias": torch.randn(8)}, root / name)


def cut(path: Path) -> None:
    os.truncate(path, path.stat().st_size // 2)


def whole(folder: CheckpointFolder) -> list[str]:
    return [checkpoint.name for checkpoint in folder.survey().whole]


def torn(folder: CheckpointFolder) -> list[str]:
    return sorted(found.name for found in folder.survey().torn)


def visible(root: Path) -> list[str]:
    return sorted(name for name in os.listdir(root) if not name.startswith("."))


def contents(root: Path) -> set[bytes]:
    """Of every file, hidden ones too: to show that nothing was lost."""
    return {path.read_bytes() for path in root.rglob("*") if path.is_file()}


def settle(folder: CheckpointFolder, root: Path, keep: str | None) -> list[str]:
    """Settle, and check what settling always promises."""
    before = contents(root)
    actions = folder.settle(keep)
    assert before <= contents(root)
    assert torn(folder) == []
    assert whole(folder)[:1] == ([keep] if keep else [])
    assert folder.settle(keep) == []
    return actions

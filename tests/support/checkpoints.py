"""Checkpoints written by the real torch, and ways to damage them."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path

import torch

from ftrun.checkpoint.folder import CheckpointFolder
from ftrun.checkpoint.follow import Activity, Follower

NOTES = ("owner.json", "saves.json")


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
    """Of every file but ftrun's notes, hidden ones too: to show that nothing was lost."""
    return {path.read_bytes() for path in root.rglob("*") if path.is_file() and path.name not in NOTES}


def settle(folder: CheckpointFolder, root: Path, keep: str | None, is_rejection: bool = False) -> list[str]:
    """Settle, and check what settling always promises."""
    before = contents(root)
    actions = folder.settle(keep, is_rejection)
    assert before <= contents(root)
    assert torn(folder) == []
    assert whole(folder)[:1] == ([keep] if keep else [])
    assert folder.settle(keep) == []
    return actions


class Training:
    """A job in the test's own process. It tells the folder's follower what hooked ranks would tell their agent."""

    def __init__(self, root: Path, world_size: int = 1, pattern: str | None = None) -> None:
        self.root, self.folder, self.said = root, CheckpointFolder(root, pattern), []
        self.folder.job = uuid.uuid4().hex
        self.follower = Follower(self.folder, self.said.append)
        self._steps = 0
        self.launch(world_size)

    def launch(self, world_size: int = 1) -> None:
        self.folder.survey()
        self.follower.begin(self.follower.generation + 1, world_size, "", Activity(self._steps))

    def announce(self, action: str, name: str) -> None:
        path = self.root / name
        if self.follower.announce(action, name, path.is_dir(), 0, self._steps):
            path.unlink()  # as the hook does, so that the kept link alone has the old bytes

    def write(self, *names: str, **state: object) -> None:
        """Files of a save that stays under way."""
        for name in names:
            self.announce("truncate", name)
            save(self.root, name, **state)

    def copy(self, source: Path, name: str) -> None:
        """A folder that a framework wrote, as a save that stays under way."""
        for file in sorted(path for path in source.rglob("*") if path.is_file()):
            target = self.root / name / file.relative_to(source)
            self.announce("truncate", str(target.relative_to(self.root)))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)

    def train(self) -> None:
        for _ in range(3):
            self._steps += 1
            self.follower.observe(Activity(self._steps), fresh=True)

    def save(self, *names: str, **state: object) -> None:
        """A save that training moves on from."""
        self.write(*names, **state)
        self.train()

    def next_job(self) -> CheckpointFolder:
        """The folder as a later job finds it, after this one has failed."""
        self.follower.end(succeeded=False)
        return CheckpointFolder(self.root)

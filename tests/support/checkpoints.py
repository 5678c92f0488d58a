"""Checkpoints written by the real torch, and ways to damage them."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path

import torch

from ftrun.ledger import Change, merged
from ftrun.saves.choose import Chooser
from ftrun.saves.folder import Folder
from ftrun.saves.follow import Follower
from ftrun.saves.judge import Witnessed
from ftrun.saves.log import SaveLog
from ftrun.saves.names import Naming, parse
from ftrun.saves.settle import UNDECODABLE, Settler


class CheckpointFolder:
    """A --checkpoint-dir, as a job looks at it."""

    def __init__(self, root, pattern=None):
        self.naming = Naming(str(root), pattern or "")
        self.folder, self.job, self.known, self.follower = Folder(str(root), self.naming), uuid.uuid4().hex, (), None

    def chooser(self):
        shares, undo = (self.follower.shares, self.follower.undo) if self.follower else ((), None)
        return Chooser(self.folder, Witnessed(self.job, merged(self.known, shares), undo))

    def survey(self):
        if self.follower:
            self.follower.conclude(succeeded=False)
        return self.chooser().survey()

    def settle(self, keep, is_rejection=False):
        self.survey()
        why = UNDECODABLE if is_rejection else "not every node sees it"
        return list(Settler(self.folder, self.chooser).settle(keep, why))


def save(root: Path, *names: str, **state: object) -> None:
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save({**state, "weights": torch.randn(64), "bias": torch.randn(8)}, root / name)


def cut(path: Path) -> None:
    os.truncate(path, path.stat().st_size // 2)


def whole(folder: CheckpointFolder) -> list[str]:
    return [checkpoint.name for checkpoint in folder.survey().whole]


def torn(folder: CheckpointFolder) -> list[str]:
    survey = folder.survey()
    return sorted(
        [it.name for it in survey.torn] + [os.path.relpath(it.path, folder.folder.root) for it in survey.repairs]
    )


def visible(root: Path) -> list[str]:
    return sorted(name for name in os.listdir(root) if not name.startswith("."))


def contents(root: Path) -> set[bytes]:
    """Of every file but ftrun's notes, hidden ones too: to show that nothing was lost."""
    return {
        path.read_bytes()
        for path in root.rglob("*")
        if path.is_file() and not (path.parent.name == ".ftrun" and path.suffix == ".json")
    }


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
    """A job in the test's own process. It tells a follower what hooked ranks would tell their agent.

    A file with a rank in its name is written by that rank.
    """

    def __init__(self, root: Path, world_size: int = 1, pattern: str | None = None) -> None:
        self.root, self.folder, self.said = root, CheckpointFolder(root, pattern), []
        self._generation, self.is_finite = -1, True
        self.launch(world_size)

    def launch(self, world_size: int = 1) -> None:
        folder, self._tick, self._world_size = self.folder, 1, world_size
        survey = folder.survey()
        self._generation += 1
        folder.known = merged(folder.known, folder.follower.shares if folder.follower else ())
        folder.folder.fold_parts(folder.known)
        log = SaveLog(folder.job, self._generation, world_size, folder.naming, survey.ledger)
        for found in survey.whole[:1]:
            log.expect(found.path)
        folder.follower = Follower(log, folder.naming, survey.ledger, lambda _: folder.folder, self.said.append)

    def announce(self, action: str, name: str, rank: int = 0) -> None:
        path, rank = self.root / name, parse(name).rank or rank
        for parent in reversed([it for it in path.parents if not it.exists()]):
            self.folder.follower.hear(Change(action="make folder", path=str(parent)), rank)
            parent.mkdir()
        state = {"tick": self._tick, "is_finite": self.is_finite}
        change = Change(action=action, path=str(path), is_folder=path.is_dir(), exists=path.exists(), **state)
        if self.folder.follower.hear(change, rank):
            path.unlink()  # as the hook does, so that the kept link alone has the old bytes

    def write(self, *names: str, **state: object) -> None:
        """Files of a save that stays under way."""
        for name in names:
            self.announce("write", name)
            save(self.root, name, **state)

    def copy(self, source: Path, name: str) -> None:
        """A folder that a framework wrote, as a save that stays under way."""
        for file in sorted(path for path in source.rglob("*") if path.is_file()):
            self.announce("write", f"{name}/{file.relative_to(source)}")
            shutil.copyfile(file, self.root / name / file.relative_to(source))

    def train(self) -> None:
        self._tick += 3
        for rank in range(self._world_size):
            self.folder.follower.hear(Change(action="step"), rank)

    def save(self, *names: str, **state: object) -> None:
        """A save that training moves on from."""
        self.write(*names, **state)
        self.train()

    def next_job(self) -> CheckpointFolder:
        """The folder as a later job finds it, after this one has been killed."""
        self.folder.survey()
        self.folder.folder.ownership.release()
        return CheckpointFolder(self.root)

"""The folders in which this job saves: the one that the user named, or those that its ranks turn out to use.

Every call may block, and only one may run at a time.
"""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from ftrun.checkpoint import learn
from ftrun.checkpoint.folder import CheckpointFolder, Survey
from ftrun.checkpoint.follow import Activity, Follower
from ftrun.checkpoint.inspect.pointers import may_be_pointer
from ftrun.checkpoint.record import HOME, RECORD_FILE
from ftrun.node.processes.channel import Answer, Intent
from ftrun.rendezvous.protocol.records import Plan
from ftrun.settings import Settings

_MAX_LEARNT = 4
_BURST, _BURST_S = 24, 10.0  # so many saves in so short a time are outputs, unless they hold an optimizer
_MAX_FRUITLESS = 64  # files written to a folder without a checkpoint coming of them


class Folders:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._say, self._command = say, os.path.basename(settings.command.target)
        self.named: Follower | None = None
        if settings.checkpoint_dir:
            folder = CheckpointFolder(
                settings.checkpoint_dir,
                settings.checkpoint_pattern,
                resume_from=settings.resume_from,
                command=self._command,
            )
            self.named = Follower(folder, say)
        self.main = self.named  # the one whose saves are agreed on
        self.activity = Activity()
        self.has_trained = False
        self._learnt: dict[Path, Follower] = {}
        self._adopted: set[Path] = set()
        self._writes = Counter[Path]()
        self._recent: dict[
            str, dict[str, float]
        ] = {}  # when entries were first written, by their names less the digits
        self._plan: Plan | None = None

    @property
    def followers(self) -> list[Follower]:
        return [*([self.named] if self.named else []), *self._learnt.values()]

    def hear(self, plan: Plan) -> None:
        """Another node may have learnt the folder."""
        ledger = plan.ledger
        if ledger and not self.named and not (self.main and self.main.folder.ownership.held):
            self.main = self._learn(Path(ledger.folder), plan.job)
        for follower in self.followers:
            follower.folder.learn(plan.job, ledger if follower is self.main else None)

    def begin(self, plan: Plan) -> None:
        self._plan, self._recent = plan, {}
        for follower in self.followers:
            follower.folder.job = plan.job
            if follower is not self.main:
                follower.folder.last_survey = None
            self._begin(follower, plan)

    def _begin(self, follower: Follower, plan: Plan) -> None:
        agreed = plan.checkpoint.name if plan.checkpoint and follower is self.main else ""
        follower.protector.has_peers = plan.nodes > 1
        follower.begin(plan.generation, plan.world_size, agreed, self.activity)

    def _learn(self, root: Path, job: str) -> Follower:
        if root not in self._learnt:
            spent = [path for path, follower in self._learnt.items() if follower is not self.main]
            if len(self._learnt) >= _MAX_LEARNT:
                self._learnt.pop(min(spent, key=self._adopted.__contains__)).end(succeeded=True)
            self._learnt[root] = Follower(CheckpointFolder(root, is_named=False, command=self._command), self._say)
            self._learnt[root].folder.job = job
        return self._learnt[root]

    def _following(self, root: Path) -> Follower:
        assert self._plan
        follower = self._learn(root, self._plan.job)
        if follower.generation != self._plan.generation:
            self._begin(follower, self._plan)
        return follower

    def locate(self, path: str) -> tuple[Follower, str] | None:
        """The folder that this is in, and its path there."""
        for spelling in (path, os.path.realpath(path)):
            for follower in sorted(self.followers, key=lambda follower: -len(follower.folder.root.parts)):
                for root in (str(follower.folder.root), os.path.realpath(follower.folder.root)):
                    inside = spelling.removeprefix(os.path.join(root, ""))
                    if inside != spelling and (follower is self.named or self._is_its_own(follower, inside)):
                        return follower, inside
        return None

    @staticmethod
    def _is_its_own(follower: Follower, inside: str) -> bool:
        """A learnt folder may be the project's own, with the real checkpoints somewhere below it."""
        root = follower.folder.root
        return learn.folder_of(root / inside, is_dir=False) in (None, root) or "/" not in inside

    def earlier_work_at(self, intent: Intent) -> str | None:
        """The save of an earlier generation that this would destroy."""
        if intent.action in ("move", "list"):
            return None
        if found := self.locate(intent.path):
            return found[0].earlier_work_at(found[1])
        agreed = self._plan.checkpoint if self._plan and self._plan.generation else None
        if self.main and agreed and intent.action == "delete" and self.main.folder.root.is_relative_to(intent.path):
            return self.main.earlier_work_at(agreed.name)
        return None

    def announce(self, intent: Intent, rank: int) -> Answer:
        if intent.action == "list":
            self._make_way(intent.path)
            return Answer()
        found = self.locate(intent.path)
        if found is None and intent.action not in ("delete", "move"):
            if root := learn.folder_of(Path(intent.path), intent.is_dir):
                found = self._following(root), os.path.relpath(intent.path, root)
        if found is None:
            return Answer(ignore="name" if intent.action not in ("delete", "move") or not intent.is_dir else "")
        follower, inside = found
        root = follower.folder.root
        if not follower.concerns(inside, intent.is_dir):
            if may_be_pointer(inside):
                follower.folder.lister.expect(inside)
            return Answer(ignore="name")
        if self._is_output(follower, inside):
            return Answer(ignore="name")
        self._writes[root] += inside.count("/") == 0
        is_fruitless = follower is not self.named and not follower.has_begun_a_save and root not in self._adopted
        if is_fruitless and self._writes[root] > _MAX_FRUITLESS:
            return Answer(ignore="folder")
        inode = follower.announce(intent.action, inside, intent.is_dir, rank, intent.steps)
        return Answer(inode, watch=os.path.join(root, "") if follower.has_begun_a_save else "")

    def _make_way(self, path: str) -> None:
        """The script lists or removes this folder, and may trip over ftrun's own entry there."""
        follower = next((it for it in self.followers if it.folder.root.resolve() == Path(path).resolve()), None)
        if follower is None or follower.folder.lister.is_checkpointers:
            return
        folder = follower.folder
        folder.notes.in_folder = False
        follower.protector.leave_folder()
        if not (folder.root / HOME).exists():
            return
        if folder.ownership.confirm():
            folder.write_record()
        elif not folder.ownership.holder() and not folder.must_hold_record and folder.notes.find(RECORD_FILE):
            folder.notes.write(RECORD_FILE, folder.record)

    def _is_output(self, follower: Follower, inside: str) -> bool:
        """Activations and predictions may be named like checkpoints, but they come far more often."""
        entry, now = str(follower.folder.root / follower.folder.lister.entry_name(inside)), time.monotonic()
        recent = self._recent.setdefault(re.sub(r"rank[-_=]?\d+|\d+", "#", entry), {})
        if len(recent) < _BURST:
            recent.setdefault(re.sub(r"rank[-_=]?\d+", "", entry), now)
            for old in [old for old, at in recent.items() if at < now - _BURST_S]:
                del recent[old]
        return len(recent) >= _BURST and not follower.has_saved_an_optimizer

    def claim(self, root: Path, is_checkpointers: bool) -> str | None:
        """For a Checkpointer, or for --autosave. Returns whose the folder is, if not ours."""
        assert self._plan
        root.mkdir(parents=True, exist_ok=True)
        is_named = self.named is not None and os.path.realpath(root) == os.path.realpath(self.named.folder.root)
        follower = self.named if self.named and is_named else self._following(root)
        follower.folder.notes.in_folder |= is_checkpointers
        if rival := follower.folder.ownership.claim(self._plan.job, self._plan.generation):
            return str(rival)
        self.main = self.main or follower
        return None

    def choose_main(self) -> None:
        """Of the learnt folders, the one with the fullest training state, and then the latest."""
        surveys = {it: it.folder.survey(fresh=False, wait=False) for it in self._learnt.values() if it.has_saved}
        states = {it: survey for it, survey in surveys.items() if self._holds_state(survey)}
        self._adopted |= {follower.folder.root for follower in states}
        if not states:
            return
        best = max(states, key=lambda follower: _merit(states[follower]))
        if not self.named:
            self.main = best
        elif not self.named.has_saved and states[best].whole:
            where = f"in {best.folder.root}, and not in --checkpoint-dir ({self.named.folder.root})"
            self._say(f"WARNING: the script saves {where}; correct the option, or leave it out")

    def _holds_state(self, survey: Survey) -> bool:
        verdicts = [found.verdict for found in survey.whole[:1] if found.verdict]
        judges = survey.look.judges if not verdicts else ()
        verdicts += [it for judge in judges for it in judge.verdicts() if it.is_ours and not it.usable]
        return any(learn.is_training_state(it.usable or it.found, self.has_trained) for it in verdicts)


def _merit(survey: Survey) -> tuple[bool, bool, float]:
    top = survey.whole[0] if survey.whole else None
    has_optimizer = bool(top and top.verdict and (top.verdict.usable or top.verdict.found).has_optimizer)
    return top is not None, has_optimizer, top.saved_at if top else 0.0

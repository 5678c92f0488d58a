"""The folders in which this job saves: the one that the user named, or those that its ranks turn out to use.

Every call may block, and only one may run at a time.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ftrun.ledger import Change, Ledger, Save, merged
from ftrun.node import mounts
from ftrun.node.processes.channel import Answer
from ftrun.rendezvous.protocol.records import Plan
from ftrun.saves import checkpointers
from ftrun.saves.choose import Chooser, Survey
from ftrun.saves.files.first_alarm import FirstAlarm
from ftrun.saves.folder import Folder, LastFolder
from ftrun.saves.follow import Follower
from ftrun.saves.judge import Witnessed, paths_of
from ftrun.saves.log import SaveLog
from ftrun.saves.names import TENSOR_SUFFIXES, Naming, lies_in, parse
from ftrun.saves.settle import Settler
from ftrun.saves.verify.contents import files_in, version_of
from ftrun.settings import Settings
from ftrun.snapshots.slot import Claimant
from ftrun.words import size_in_words

_MAX_FOLDERS, _ROOM_IS_NEW_S = 8, 60.0
_NEARLY_FULL_BYTES = 64 << 20


class Folders:
    """The blocking half of `Saves`, which calls it on one thread.

    It owns a `Folder` for each place where the job saves, and a `Follower` for the current generation. It also
    remembers what earlier generations wrote, so that a script which starts over cannot destroy that.
    """

    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings, self._say = settings, say
        root = os.path.abspath(settings.checkpoint_dir) if settings.checkpoint_dir else ""
        self._naming = Naming(root, settings.checkpoint_pattern or "")
        self._folders: dict[str, Folder] = {}
        self.named = self._folder_at(root) if root else None
        self._last_folder = LastFolder(settings.command.target, *settings.command.args)
        self._job, self._has_lost_a_node = "", False
        self._planned = Ledger()  # as the plan has it
        self._claimed: Folder | None = None
        self.follower: Follower | None = None  # of the last generation that ran here
        self._earlier_entries: set[str] = set()  # that earlier generations have written
        self._earlier_ns = 0  # the newest of those
        self._torn_files: list[Path] = []  # that were set aside, and give way if the disk is full
        self._has_resumed, self._made_room_at = False, float("-inf")
        self._may_keep = self._is_alone = True
        self.first_alarm = FirstAlarm()
        self._being_written = ""  # the last file, unless training has gone on since

    @property
    def share(self) -> Ledger:
        """This node's share of the ledger, for the leader to add up.

        Unlike the rest of the class, this never blocks.
        """
        saves, claimed = self.follower.shares if self.follower else (), self._claimed
        saves = self.named.unlocated(saves) if self.named else saves
        return Ledger(
            saves=saves, claimed=claimed.root if claimed else "", floor_ns=claimed.first_ns or 0 if claimed else 0
        )

    @property
    def reads(self) -> int:
        """A count of the files read so far. While it grows, a slow mount is still answering."""
        own = self.follower.reader.reads if self.follower else 0
        return own + sum(folder.reader.reads for folder in list(self._folders.values()))

    @property
    def main(self) -> Folder | None:
        """The folder whose checkpoints the nodes agree on.

        That is --checkpoint-dir, or else the folder that ftrun's own saving code has claimed. Failing both, it is the
        folder of the fullest and then the latest save, or the one in which this command saved when it last ran.
        """
        if self.named or self._claimed:
            return self.named or self._claimed
        best = _fullest([save for save in self.known() if save.folder])
        root = best.folder if best else self._last_folder.root
        return self._folder_at(root) if root else None

    def open(self) -> None:
        if not self.named:
            self._last_folder.read()

    def hear(self, plan: Plan) -> None:
        """Take over what the plan says about the job's saves."""
        self._job, self._planned, self._has_lost_a_node = plan.job, plan.ledger or Ledger(), plan.lost_any
        if self._planned.claimed and not self._claimed:
            self._claimed = self._folder_at(self._planned.claimed)
            self._claimed.is_claimed, self._claimed.first_ns = True, self._planned.floor_ns

    def chooser(self, folder: Folder, fresh: bool = True) -> Chooser:
        undo = self.follower.undo if self.follower else None
        return Chooser(folder, Witnessed(self._job, self.known(), undo, self._has_lost_a_node), fresh)

    def settle(self, work: Callable[[Settler], list[str]]) -> list[str]:
        """Run `work` with a Settler for the main folder, and return its sentences for the user."""
        if (folder := self.main) is None:
            return []
        settler = Settler(folder, lambda: self.chooser(folder))
        try:
            return work(settler)
        finally:
            self._torn_files += settler.torn_files

    def begin(self, plan: Plan, is_first_node: bool, agreed: str) -> None:
        """Start following a new generation. `agreed` is the path of the checkpoint that it is to resume from."""
        self.hear(plan)
        known, folder = self.known(), self.main
        # Weights that a script converts or exports before its first step are written again at each start.
        trained = (save for save in known if save.tick or save.is_checkpoint or parse(save.name).is_extra)
        self._earlier_entries.update(path for save in trained for path in paths_of(save, all_entries=True))
        self._earlier_ns = max((save.modified_ns for save in known), default=0)
        if self.follower:
            self.follower.give_way()
        earlier = merged([*(folder.record().saves if folder else ()), *known])
        log = SaveLog(plan.job, plan.generation, plan.world_size, self._naming, earlier)
        # The plan names no save in a bucket, from which the script resumes by itself.
        uploaded = [save for save in known if save.is_remote and save.job == plan.job]
        log.first_step = plan.checkpoint.step if plan.checkpoint else uploaded[-1].step if uploaded else 0
        log.expect(agreed)
        follower = self.follower = Follower(log, self._naming, earlier, self._folder_at, self._say)
        follower.has_peers, follower.may_keep = plan.nodes > 1, self._may_keep
        follower.earlier_work, follower.first_alarm = self.is_earlier_work, self.first_alarm
        self._has_resumed, self._is_alone, self._being_written = False, plan.nodes == 1, ""
        if self._settings.autosave and plan.budget.own_raises:
            self.first_alarm.sound(path for save in known if save.entries for path in paths_of(save, all_entries=True))
        if not self._may_keep:
            self._drop_torn_files()
        mounts.await_forgotten(Path(save.folder, save.name) for save in known if save.entries and not save.is_settled)
        if folder and is_first_node and not folder.ownership.rival(plan.job, wait=False):
            folder.fold_parts(known, running=follower.part_prefix)
            if any(save.folder == folder.root for save in known):  # this fences the earlier generations off
                folder.ownership.claim(plan.job, plan.generation)

    def change(self, change: Change, rank: int) -> Answer:
        """Handle a rank's report of what it is about to do to a file, and return the answer for that rank."""
        assert self.follower
        follower, log = self.follower, self.follower.log
        if change.action in ("write", "update", "no room", "step"):
            self._being_written = change.path
        if change.action == "list":
            self._folder_at(change.path).make_way()
            follower.move_out_of(self._folder_at(change.path))
            return Answer()
        if change.action == "no room" and any([self._drop_torn_files(), follower.give_way(change.size_bytes)]):
            self._made_room_at = time.monotonic()
        if change.action in ("no room", "failed"):
            # Ranks hit a quota together, so the room that was made for the first serves the others too.
            return Answer(has_made_room=time.monotonic() < self._made_room_at + _ROOM_IS_NEW_S)
        folders = [folder for folder in self._folders.values() if lies_in(change.path, folder.root)]
        if any(folder.ownership.has_passed_on(log.job, log.generation) for folder in folders):
            return Answer(refused=True)
        if any(it.is_claimed and checkpointers.owns(it.root, change.path) for it in folders):
            return Answer()  # where there is no rename, a Checkpointer writes in place. It clears up after itself
        inode = follower.hear(change, rank)
        return Answer(inode, folders=tuple(self._folders))

    def lack_of_room(self) -> str:
        """Say which disk is full, for a rank that has failed for lack of room. Returns "" if it was not saving."""
        if not (folder := os.path.dirname(self._being_written)):
            return ""
        free_bytes = shutil.disk_usage(folder).free
        what = "disk" if free_bytes < _NEARLY_FULL_BYTES else "disk or your quota"
        return f"the {what} is full in {folder} ({size_in_words(free_bytes)} free on that file system)"

    def loaded(self, path: str) -> None:
        """Note that a rank has loaded this file.

        If it is part of an earlier save, steps now count on from that save's.
        """
        for save in self.follower.earlier if self.follower else ():
            if self.follower and any(lies_in(path, entry) for entry in paths_of(save, all_entries=True)):
                self.follower.log.first_step = save.step
                self._earlier_entries -= {entry for entry in self._earlier_entries if lies_in(path, entry)}
                self.follower.log.expect(os.path.join(save.folder, save.name))

    def is_earlier_work(self, path: str) -> bool:
        """Whether this is, or holds, training state of an earlier generation that the script has not resumed from."""
        if self._has_resumed or not any(
            lies_in(path, entry) or lies_in(entry, path) for entry in self._earlier_entries
        ):
            return False
        version = version_of(path)
        return version is not None and (os.path.isdir(path) or version[1] <= self._earlier_ns)

    def earlier_work_at(self, change: Change) -> str | None:
        """The name of an earlier generation's save that this change would destroy, if there is one."""
        is_loss = change.action in ("write", "update", "rename", "delete") and (
            change.is_folder or change.path.endswith(TENSOR_SUFFIXES)
        )
        if not (is_loss and self.is_earlier_work(change.path)):
            return None
        entries = sorted(it for it in self._earlier_entries if lies_in(change.path, it) or lies_in(it, change.path))
        return next(
            (os.path.basename(entry) for entry in entries if any(map(self.is_earlier_work, files_in(entry)))), None
        )

    def claim(self, root: Path, claimant: Claimant) -> str | None:
        """Claim a folder for a Checkpointer or for --autosave. If another job owns it, return that job in words."""
        assert self.follower
        root.mkdir(parents=True, exist_ok=True)
        is_named = self.named is not None and os.path.realpath(root) == os.path.realpath(self.named.root)
        folder = self.named if self.named and is_named else self._folder_at(str(root))
        folder.notes.in_folder |= claimant == "Checkpointer"
        if rival := folder.ownership.claim(self._job, self.follower.log.generation):
            return str(rival)
        folder.is_claimed = True
        if not (self.named or self._claimed or claimant == "own loop"):
            self.chooser(folder).survey(wait=False)  # which notes what is there already
            self._claimed = folder
        return None

    def poll(self) -> list[Save]:
        """Returns the saves that have been completed since the last call."""
        if self.follower:
            self.follower.poll()
        return self._take_completed()

    def conclude(self, succeeded: bool) -> list[Save]:
        if self.follower:
            self.follower.conclude(succeeded)
        return self._take_completed()

    def look_for_unreported(self, has_hook: bool) -> Survey | None:
        """Survey the folder for saves that no rank reports. Returns None if the ranks' reports are enough."""
        folder, follower = self.named or self._claimed, self.follower
        if not (folder and follower) or (any(it.is_checkpoint for it in follower.shares) and not folder.is_claimed):
            return None
        survey = self.chooser(folder, fresh=False).survey(wait=False)
        # Without a hook no write is reported, so the first save that shows up is our only cue to claim the folder.
        if not has_hook and not survey.rival and any(it.is_ours for it in survey.whole):
            folder.ownership.claim(self._job, follower.log.generation)
        return survey

    def resumed(self, has_resumed: bool) -> None:
        self._has_resumed = has_resumed
        if self.follower and not has_resumed:
            self.follower.log.first_step = 0

    def failed(self, is_for_space: bool) -> None:
        """Note that the generation has failed.

        After a failure for lack of room, old versions are never kept again: a quota shows in no other way.
        """
        self._may_keep &= not is_for_space
        if self.follower:
            self.follower.log.has_failed = True

    def close(self, succeeded: bool, are_all_ranks_gone: bool) -> Survey | None:
        """Tidy up and give up the folders. If the job did not succeed, return a last survey of the main one.

        Whatever is still to be undone is left for the next job.
        """
        try:
            survey = (
                self.chooser(folder, fresh=False).survey(wait=False)
                if not succeeded and (folder := self.main)
                else None
            )
            # The kept files and the parts can go only if nothing is left to undo, and no rank can still tear a save.
            if succeeded or (are_all_ranks_gone and survey and not survey.torn):
                if self.follower:
                    self.follower.give_way()
                is_done = self._is_alone and not (succeeded and self.follower and self.follower.log.not_finite)
                for owned in (it for it in self._folders.values() if it.ownership.confirm() and is_done):
                    owned.fold_parts(self.known())
            return survey
        finally:
            for each in self._folders.values():
                each.ownership.release()

    def _take_completed(self) -> list[Save]:
        if self.follower is None:
            return []
        completed, self.follower.completed = self.follower.completed, []
        if not self.named:
            best = _fullest(self.follower.shares)
            if best and best.is_checkpoint and completed:
                self._last_folder.write(best.folder)
            return completed
        root = self.named.root
        elsewhere = [save for save in completed if save.folder not in ("", root)]
        if elsewhere and not any(it.folder == root for it in self.known()):
            where = f"in {elsewhere[0].folder}, and not in --checkpoint-dir ({root})"
            self._say(f"WARNING: the script saves {where}; correct the option, or leave it out")
        return [save for save in completed if save not in elsewhere]

    def known(self) -> tuple[Save, ...]:
        """All saves that this node knows of: the plan's ledger, with this node's own share added."""
        planned = self.named.located(self._planned.saves) if self.named else self._planned.saves
        return merged(planned, self.follower.shares if self.follower else ())

    def _folder_at(self, root: str) -> Folder:
        if root not in self._folders:
            idle = [it for it in self._folders.values() if not (it.is_named or it.is_claimed)]
            if len(idle) >= _MAX_FOLDERS:
                self._folders.pop(idle[0].root).ownership.release()
            command, is_named = os.path.basename(self._settings.command.target), root == self._naming.root
            self._folders[root] = Folder(root, self._naming, command, self._settings.resume_from * is_named)
        return self._folders[root]

    def _drop_torn_files(self) -> bool:
        """Make room by deleting this job's torn saves and what FirstAlarm keeps. Returns whether there was any."""
        paths, self._torn_files = self._torn_files, []
        for path in paths:
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        return self.first_alarm.drop() or bool(paths)


def _fullest(saves: Sequence[Save]) -> Save | None:
    """The latest of the saves that hold the most: a checkpoint goes first, and then one with an optimizer."""
    return max(reversed(saves), key=lambda it: (it.is_checkpoint, "optimizer" in it.holds), default=None)

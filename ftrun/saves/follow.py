"""Following one generation's saves on one node: keeping what the ranks are about to destroy, and checking what they
have written. Every call may block, and only one may run at a time."""

from __future__ import annotations

import os
import shutil
import stat
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ftrun.ledger import NOT_FINITE, Action, Change, Content, Key, Save, merged, peers_of, shortfall
from ftrun.node import mounts
from ftrun.node.processes import identity
from ftrun.saves import names
from ftrun.saves.files import kept
from ftrun.saves.files.aside import Aside
from ftrun.saves.files.first_alarm import FirstAlarm
from ftrun.saves.folder import Folder, StoredPart, Undo
from ftrun.saves.log import MISSING, FileHistory, SaveLog, Window
from ftrun.saves.names import Naming
from ftrun.saves.verify.contents import defect_of, files_in, version_of
from ftrun.saves.verify.formats import Reader

QUIET_S = 2.0
_COPY_S = 15.0  # for all of a save's files; a rank waits for an answer only so long
_SMALL_BYTES = 1 << 20
_ROOM_MARGIN = 1.1


class Follower:
    """Does the work on files that goes with a SaveLog, which is pure.

    `folder_at` gives the Folder for a path. `earlier` are the saves that were known at the launch.
    """

    def __init__(
        self,
        log: SaveLog,
        naming: Naming,
        earlier: Sequence[Save],
        folder_at: Callable[[str], Folder],
        say: Callable[[str], None],
    ) -> None:
        self.log, self._naming, self.earlier, self._folder_at, self._say = log, naming, earlier, folder_at, say
        self.shares: tuple[Save, ...] = ()  # of this generation's saves
        self.completed: list[Save] = []  # for the caller to take
        self.has_peers = False  # other nodes may read the files
        self.may_keep = True
        self.has_kept_any = False
        self.earlier_work: Callable[[str], bool] = lambda _: False  # would a script that has started over destroy it?
        self.first_alarm = FirstAlarm()
        self.reader = Reader()
        self._settled: dict[Key, Save] = {}
        self._told: set[Key] = set()
        self._changed_at: dict[tuple[int, int], float] = {}  # of the windows that are yet to be looked at
        self._is_ours: dict[str, bool] = {}  # of the folders that this node has tried to claim
        self._asides: dict[str, Aside] = {}  # by folder
        self._copy_s, self._is_stale = 0.0, False
        self.part_prefix = f"{log.job}-{log.generation}-"

    @property
    def holds_room(self) -> bool:
        return any(file.kept for window in self.log.windows for file in window.files.values())

    @property
    def undo(self) -> Undo:
        log = self.log
        windows = (it for it in log.windows if it.is_needed or it in log.windows[-3:])
        return {(log.job, log.generation, it.tick, it.number): log.belonging_to(it) for it in windows}

    def hear(self, change: Change, rank: int) -> int | None:
        """Log a change that a rank is about to make, and keep what it would destroy.

        If the file was kept by a hard link, this returns its inode. The rank must then replace the file and not
        truncate it.
        """
        inodes: dict[str, int | None] = {}

        def before(window: Window) -> None:
            self._settle(self.log.ended())
            is_new = (window.tick, window.number) not in self._changed_at
            self._is_stale |= is_new
            # A faster rank may destroy a save before the others have moved on from it.
            for other in self.log.windows[: self.log.windows.index(window)]:
                if not other.is_settled and (is_new or change.path in other.files):
                    self._examine(other)
            self._changed_at[window.tick, window.number] = time.monotonic()
            inodes.update(self._protect(window, change))

        self.log.add(change, rank, before)
        self._settle(self.log.ended())
        if self._is_stale or inodes:
            self._share()
        return inodes.get(change.path)

    def poll(self) -> None:
        """Examine each save that has gone quiet.

        A save that no step follows is found to be complete only in this way.
        """
        for window in self.log.windows:
            if time.monotonic() < self._changed_at.get((window.tick, window.number), float("inf")) + QUIET_S:
                continue
            self._examine(window)
            save, ledger = self.log.save_of(window), merged(self.earlier, self.shares)
            if save is None or not (save.flaw and window.is_finite):
                del self._changed_at[window.tick, window.number]
                self._is_stale = True
            # No step will show that this save is over, so it counts as complete once it is quiet and lacks nothing.
            if save and (window.in_background or not window.tick) and not shortfall(save, ledger):
                self._tell(save)
                if peers_of(save, ledger) and not self.has_peers:
                    self._release([window])
        if self._changed_at or self._is_stale:
            self._share()

    def conclude(self, succeeded: bool) -> None:
        """Examine the saves that are still open, once the ranks are gone. After a success, they count as complete."""
        open_windows = [window for window in self.log.windows if not window.is_settled]
        for window in open_windows:
            self._examine(window)
        if succeeded:
            self.log.spare_finite_copies()
        self._settle([it for it in open_windows if it is not self.log.not_finite] if succeeded else self.log.ended())
        self._changed_at.clear()
        self._share()

    def give_way(self, wanted_bytes: int = 0) -> bool:
        """Delete all kept files, if that frees at least `wanted_bytes`. Returns whether it did."""
        files = [file for window in self.log.windows for file in window.files.values() if kept.is_in_keeping(file.kept)]
        if not files or sum((file.before or MISSING)[0] for file in files) < wanted_bytes:
            return False
        self._release(self.log.windows)
        return True

    def move_out_of(self, folder: Folder) -> None:
        for window in self.log.windows:
            for file in window.files.values():
                file.kept = folder.keeper.move_out(file.kept)
        self._share()

    def _settle(self, windows: Sequence[Window]) -> None:
        """Close these windows, which training has moved on from, and drop old versions that are now needless."""
        for window in windows:
            self._examine(window)
            self._changed_at.pop((window.tick, window.number), None)
            older = self.log.windows[: self.log.windows.index(window)]
            if save := self.log.settle(window):
                self._settled[save.key] = save
            if not (save and save.flaw):  # the script has survived a failed save, so the old files are still needed
                self._release([*older, window] if save and save.is_checkpoint else [window])
            if save and not save.flaw:
                self._tell(save)
            self._copy_s, self._is_stale = 0.0, True

    def _tell(self, save: Save) -> None:
        if save.key not in self._told and (save.is_checkpoint or save.is_remote):
            self._told.add(save.key)
            self.completed.append(save)

    def _examine(self, window: Window) -> None:
        """Read the files that were written in this window, and note their versions, defects and contents."""
        for path, file in self.log.on_disk(window).items():
            if names.is_log(path):
                continue
            if os.path.islink(path) and not file.holds:  # a pointer
                file.after = version_of(path)
                continue
            try:
                found = self.reader.read(path)
            except (FileNotFoundError, NotADirectoryError):
                file.note_missing()
                continue
            file.after, file.defect = found.version, defect_of(path, found)
            if path.endswith(names.TENSOR_SUFFIXES) and not file.holds:
                signs: dict[Content, bool] = {
                    "weights": found.content.has_weights and file.holds is None,
                    "optimizer": (found.content.has_optimizer and file.holds is None) or names.parse(path).is_optimizer,
                    "DCP shards": path.endswith(".distcp"),
                    "DCP metadata": path.endswith(".metadata"),
                }
                file.holds = frozenset(content for content, is_shown in signs.items() if is_shown) or file.holds

    def _share(self) -> None:
        """Bring `shares` up to date, and this node's part in each folder that it saves in."""
        self._is_stale, undo = False, self.undo
        under_way = (self.log.save_of(window) for window in self.log.windows if not window.is_settled)
        self.shares = merged((), (self._settled | {save.key: save for save in under_way if save}).values())
        keys, labels = {it.key for it in self.shares}, {it.label for it in self.shares if it.label}
        self._settled = {key: it for key, it in self._settled.items() if key in keys or it.label in labels}
        for root in {save.folder for save in self.shares if self._is_worth_a_part(save, undo)}:
            folder, saves = self._folder_at(root), [save for save in self.shares if save.folder == root]
            if not self._is_ours.get(root):
                self._claim(folder)
            if self._is_ours[root]:
                files = [(save.key, undo[save.key]) for save in saves if save.key in undo and not save.is_settled]
                folder.write_part(
                    self.part_prefix + identity.member_id() + ".json", StoredPart(saves=saves, undo=files)
                )

    def _is_worth_a_part(self, save: Save, undo: Undo) -> bool:
        """Whether to store a part for this save in its folder.

        A folder that the user has not named may be no more than a place for drafts, until a save there is whole.
        """
        has_kept = any(file.kept for file in undo.get(save.key, {}).values())
        is_known = save.folder == self._naming.root or any(it.folder == save.folder for it in self.earlier)
        return bool(save.folder) and (
            has_kept or (bool(save.entries) and is_known) or (save.is_checkpoint and save.key in self._told)
        )

    def _claim(self, folder: Folder) -> None:
        rival = None
        with suppress(OSError):
            rival = folder.ownership.claim(self.log.job, self.log.generation, wait=folder.root not in self._is_ours)
        self._is_ours[folder.root] = rival is None
        if rival:
            self._say(f"WARNING: this job saves in {folder.root}, which belongs to {rival}")

    def _release(self, windows: Sequence[Window]) -> None:
        """Delete the old versions that were kept for these windows."""
        for file in (file for window in windows for file in window.files.values()):
            kept.drop(file.kept)
            file.kept = ""

    def _protect(self, window: Window, change: Change) -> dict[str, int | None]:
        """Back up the files that a rank is about to overwrite, delete or rename, as long as the disk has room.

        Returns each path that it tried to back up. The value is the file's inode if the backup is a hard link to a file
        that is written in place, so that the rank must replace that file first.
        """
        # The script's own write comes first. If earlier backups leave no room for it, they are dropped.
        if change.size_bytes and change.path and self.holds_room and not _has_room(change.path, change.size_bytes):
            self._lack_room(change.path)
        # A deletion before this save's first write may be meant to make room for the save, and a backup would undo
        # that. A deletion after the save has no such purpose.
        is_write = change.action in ("write", "update")
        save_has_begun = any(file.writers for file in window.files.values())
        needs_room = is_write or not save_has_begun
        inodes: dict[str, int | None] = {}
        backup_bytes = 0
        for path in self._at_risk(change):
            file = window.files.get(path, FileHistory())
            if file.writers or file.before or not (version := version_of(path)):
                continue  # only what was there before this save is an old version
            window.files[path], file.before = file, version
            if change.action != "rename":
                size_bytes, _modified_ns = version
                backup_bytes += size_bytes
            if self.may_keep and needs_room and not _has_room(path, max(backup_bytes, change.size_bytes)):
                self._lack_room(path)
                break
            if self.may_keep:
                inodes[path] = self._keep(path, file, change.action, window.is_finite)
                self.has_kept_any |= bool(file.kept)
        return inodes

    def _at_risk(self, change: Change) -> list[str]:
        """The files that the change overwrites, deletes or renames, as far as they may be needed again."""
        paths, log = [], self.log
        gone = {"delete": change.path, "rename": change.source}.get(change.action)
        checkpoints = [save for save in (*self.earlier, *self.shares) if save.is_checkpoint and save.is_settled]
        checkpoints = [save for save in checkpoints if save.flaw != NOT_FINITE]
        holds_a_folder = gone and any(names.lies_in(save.folder, gone) for save in checkpoints[-1:])
        if gone and not log.is_draft(gone) and (holds_a_folder or log.is_like_a_save(gone) or self.earlier_work(gone)):
            # Of the saves that the script clears away, only the last is worth its room.
            older_ns = checkpoints[-2].modified_ns if len(checkpoints) > 1 else 0
            for path in files_in(gone, depth=2 * names.DEEPEST):
                is_recent = log.is_like_a_save(path) and (version_of(path) or MISSING)[1] > older_ns
                paths += [path] * (is_recent or self.earlier_work(path) or self.first_alarm.covers(path))
        is_overwrite = change.action in ("write", "update", "rename") and not (
            change.is_folder or log.is_draft(change.path)
        )
        is_state = change.holds or change.path.endswith(names.SURE_SUFFIXES) or self._naming.names_state(change.path)
        return paths + [change.path] * bool(
            change.exists and is_overwrite and (is_state or log.is_like_a_save(change.path))
        )

    def _keep(self, path: str, file: FileHistory, action: Action, is_finite: bool) -> int | None:
        """Keep the old version of one file, by a link or else by a copy.

        Returns its inode if the rank must replace it.
        """
        assert file.before
        folders = [
            save.folder for save in (*self.earlier, *self.shares) if save.entries and names.lies_in(path, save.folder)
        ]
        folder = self._folder_at(folders[-1] if folders else self._naming.folder_of(self._naming.entry_of(path)))
        status, is_in_place = os.lstat(path), action in ("write", "update")
        if is_in_place and not stat.S_ISREG(status.st_mode):
            return None
        is_small = status.st_size <= _SMALL_BYTES and not path.endswith(names.TENSOR_SUFFIXES)
        # The name must keep its file if the script counts on that, or if other nodes may go on seeing the old one.
        must_stay = action == "update" or is_small or status.st_nlink > 1 or status.st_uid != os.geteuid()
        if not (is_in_place and (must_stay or (self.has_peers and mounts.is_remote(path)))):
            file.kept = folder.keeper.link(path, file.before)
        inode = status.st_ino if file.kept and is_in_place else None
        is_earlier_work, is_from_the_alarm = self.earlier_work(path), self.first_alarm.covers(path)
        is_for_good = is_earlier_work or is_from_the_alarm or not is_finite
        # There is no link, so copy the file. For a mere deletion that is worth it only if the file is kept for good.
        if not file.kept and (is_in_place or action == "rename" or is_for_good):
            began = time.monotonic()
            file.kept = folder.keeper.copy(path, file.before, deadline=began + _COPY_S - self._copy_s)
            self._copy_s += time.monotonic() - began
            if not file.kept:
                self.may_keep = False
                self._say(f"the last save in {folder.root} cannot be linked or copied in time, so it is not kept")
        if file.kept and is_for_good:
            aside, name = self._asides.setdefault(folder.root, folder.aside()), os.path.relpath(path, folder.root)
            file.kept = str(aside.take_in(name, Path(file.kept)))
            aside.close()
            entry = os.path.relpath(self._naming.entry_of(path), folder.root)
            if not is_finite:
                self._say(f"kept {entry} from before the weights turned to NaN, in {aside.place} (as _NAME.kept)")
            elif is_earlier_work:
                self._say(f"kept the earlier {entry}, which the script did not resume from, in {aside.place}")
            else:
                self.first_alarm.note_kept(path, file.kept)
        return inode

    def _lack_room(self, path: str) -> None:
        self.give_way()
        self._say(f"there is no room to keep the last save in {os.path.dirname(path)} while the next is written")


def _has_room(path: str, size_bytes: int) -> bool:
    with suppress(FileNotFoundError):
        return shutil.disk_usage(os.path.dirname(path)).free >= _ROOM_MARGIN * size_bytes
    return True

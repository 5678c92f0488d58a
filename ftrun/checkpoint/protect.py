"""Seeing to it that the last complete save of each series outlives whatever the script does next."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal

from ftrun.checkpoint.folder import CheckpointFolder, order_of
from ftrun.checkpoint.inspect.contents import Contents, holds_state, versions_of
from ftrun.checkpoint.inspect.safe_versions import locate_set
from ftrun.checkpoint.inspect.series import kind_of
from ftrun.checkpoint.mounts import is_remote
from ftrun.checkpoint.record import FileSet

Action = Literal["truncate", "modify", "replace", "delete", "move"]
_MAX_SETS = 12


def file_set(found: Contents) -> FileSet:
    others = {name: path for name, path in found.paths.items() if name not in found.files}
    return FileSet(
        entries={entry.path: entry.is_dir for entry in found.candidate.entries},
        series=kind_of(found.candidate.main),
        order=order_of(found),
        saved_at=found.saved_at,
        files=versions_of(others) | found.versions,
    )


class Protector:
    def __init__(self, folder: CheckpointFolder, say: Callable[[str], None]) -> None:
        self._folder, self._kept, self._say = folder, folder.kept, say
        self.has_peers = False  # other nodes may read the files
        self.is_off = self.has_copied_found = self._has_left_folder = False
        self.to_copy: list[FileSet] = []
        self._can_link: bool | None = None
        self._has_room: dict[str, bool] = {}  # asked once for each save, before any of it is written

    @property
    def _sets(self) -> list[FileSet]:
        return self._folder.record.sets

    def holding(self, path: str) -> list[FileSet]:
        """The complete saves that have this file, or files in this folder."""
        inside = f"{path}/"
        return [
            saved
            for saved in self._sets
            if not saved.superseded and (path in saved.files or any(name.startswith(inside) for name in saved.files))
        ]

    def start_from(self, complete: Iterable[Contents], unread: str) -> None:
        """At a launch. `unread` is the save that a restarted script is meant to load."""
        sets = [file_set(found) for found in complete]
        for saved in sets:
            saved.unread = unread in saved.entries
        names = {saved.name for saved in sets}
        earlier = [saved for saved in self._sets if saved.unread and saved.name != unread and saved not in sets]
        copies = [saved for saved in self._sets if saved.superseded and saved.name in names]
        for saved in self._sets:
            is_followed = any(other.series == saved.series and other.order >= saved.order for other in sets)
            if saved.deleted and not (is_followed or saved.unread):
                with suppress(OSError):  # another node was first
                    self._set_aside(saved, "which the script deleted before it died")
        self._folder.record.sets = (sets + earlier + copies)[:_MAX_SETS]
        self._has_room.clear()

    def before_loss(self, path: str, action: Action) -> int | None:
        """The script is about to do this. Returns the inode of a file that the rank should replace, not truncate."""
        inode, inside, in_place = None, f"{path}/", action in ("truncate", "modify")
        for saved in self.holding(path):
            files = {name: version for name, version in saved.files.items() if name == path or name.startswith(inside)}
            is_state = any(name in saved.entries or holds_state(name) for name in files)
            saved.deleted |= is_state and action in ("delete", "move")
            if not self._may_keep(saved):
                continue
            if action != "modify" and self._links(path if path in files else next(iter(files)), in_place):
                inodes = [self._kept.link(name, in_place, version) for name, version in files.items()]
                inode = inodes[0] if in_place else None
                if inode or not in_place:
                    continue
            if in_place or saved.unread:
                self._kept.copy(files)  # where links are no use, it is there already, unless the save was found
        return inode

    def before_unowned_loss(self, path: str, action: Action) -> int | None:
        """On a node that does not keep the record, and so cannot tell which version is part of a complete save."""
        in_place = action == "truncate"
        if self.is_off or action not in ("truncate", "replace") or not (self._folder.root / path).is_file():
            return None
        if not self._links(path, in_place) or not self._kept.has_room([path], 2):
            return None
        inode = self._kept.link(path, in_place)
        return inode if in_place else None

    def leave_folder(self) -> None:
        if not self._has_left_folder:
            self._has_left_folder, self._can_link = True, None
            self.is_off |= not self._kept.leave_folder()

    def add_unread(self, found: Contents) -> None:
        """An older save of this job, which a script that may have started over is about to destroy."""
        saved = file_set(found)
        saved.unread = True
        self._sets.append(saved)

    def completed(self, found: Contents, was_announced: bool) -> None:
        new = file_set(found)
        kinds = {kind_of(entry) for entry in found.candidate.entries}
        needs_copy = not found.candidate.order and not (was_announced and self._links(next(iter(new.files)), True))
        sets = [new]
        for saved in self._sets:
            if saved.series not in kinds:
                sets.append(saved)
            elif saved.unread and not new.order > saved.order > ():
                sets += [] if self._set_aside(saved) else [saved]
            elif needs_copy and not any(it.superseded for it in sets) and locate_set(self._folder.root, saved):
                saved.superseded = True
                sets.append(saved)
        self._folder.record.sets = sets[:_MAX_SETS]
        self._has_room.pop(new.name, None)
        self._kept.drop_first_format_copies(new)
        self._kept.prune(self._sets)
        if needs_copy:
            self._want_copy(new)

    def copy_found(self) -> None:
        """For ranks that announce nothing."""
        for saved in self._sets:
            if not self._folder.lister.describe(saved.name, False).name.order and not saved.superseded:
                self.has_copied_found = True
                self._want_copy(saved)

    def _want_copy(self, saved: FileSet) -> None:
        self.to_copy = [other for other in self.to_copy if other.name != saved.name]
        if self._may_keep(saved, times=2):
            self.to_copy.append(saved)

    def copy(self, saved: FileSet) -> None:
        """Unlike the rest, this may run beside other calls."""
        self._kept.copy(saved.files)

    def copied(self, saved: FileSet) -> None:
        if saved in self._sets and versions_of(self._paths(saved)) == saved.files:
            self.drop(lambda other: other.superseded and other.name == saved.name)

    def drop(self, is_needless: Callable[[FileSet], bool]) -> None:
        self._folder.record.sets = [saved for saved in self._sets if not is_needless(saved)]
        self._kept.prune(self._sets)

    def job_succeeded(self) -> None:
        for saved in self._sets:
            if saved.unread:
                self._set_aside(saved)
        self._folder.record.sets = [saved for saved in self._sets if versions_of(self._paths(saved)) == saved.files]
        self._kept.prune(())

    def _set_aside(self, saved: FileSet, which: str = "which the script did not resume from") -> bool:
        aside = self._folder.aside()
        if is_moved := self._kept.set_aside(saved, aside):
            self._say(f"kept the earlier {saved.name}, {which}, in {aside.place}")
        aside.close()
        return is_moved

    def _paths(self, saved: FileSet) -> dict[str, str]:
        return {name: os.path.join(self._folder.root, name) for name in saved.files}

    def _links(self, name: str, in_place: bool) -> bool:
        if in_place and self.has_peers and is_remote(self._folder.root):
            return False
        if self._can_link is None:
            self._can_link = self._kept.can_link(name)
        return self._can_link

    def _may_keep(self, saved: FileSet, times: int = 1) -> bool:
        if saved.name not in self._has_room:
            self._has_room[saved.name] = not self.is_off and self._kept.has_room(saved.files, times)
        if not self._has_room[saved.name]:
            lack = "no place outside the folder, which the script lists," if self._has_left_folder else "no room"
            self._say(f"there is {lack} to keep the last save in {self._folder.root} while the next is written")
        return self._has_room[saved.name]

"""What is done to a folder so that a script finds the agreed save. Nothing is deleted: it is set aside.

Every repair is safe for several nodes to make at once, and does nothing if it has been made.
"""

from __future__ import annotations

import fcntl
import functools
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ftrun.ledger import NOT_FINITE, Save
from ftrun.node import mounts
from ftrun.saves import names
from ftrun.saves.discover import MEGATRONS_STATE, Found
from ftrun.saves.files.aside import Aside, copy_durably, identity
from ftrun.saves.files.kept import is_in_keeping
from ftrun.saves.files.restore import list_set_aside
from ftrun.saves.log import FileHistory
from ftrun.saves.verify.contents import Contents, files_in, scan_dir, unfinished_mark, version_of
from ftrun.words import duration


@dataclass(frozen=True)
class Torn:
    """A save that fell short, with what happened to each path in it. `earlier` are the checkpoints before it."""

    save: Save
    reason: str
    files: dict[str, FileHistory]
    earlier: Sequence[Save]

    @property
    def name(self) -> str:
        return self.save.name or os.path.relpath(next(iter(self.files), self.save.folder), self.save.folder)

    @property
    def restores(self) -> bool:
        """Whether to put back what this save deleted.

        An older save comes back only if it was deleted to make way for this one. A script may also just delete what it
        is done with.
        """
        # A save was due if as many steps have passed since the last as passed between the two before.
        ticks = [0, *(it.tick for it in self.earlier if it.key[:2] == self.save.key[:2])]
        is_due = len(ticks) > 1 and 0 < ticks[-1] - ticks[-2] == self.save.tick - ticks[-1]
        has_begun = self.save.work > 0 or any(it.writers or os.path.lexists(path) for path, it in self.files.items())
        return is_due or has_begun or any(map(_is_partly_deleted, self.files))


@dataclass(frozen=True)
class Repair:
    """One change to a folder: set a path aside, make it a copy of `target`, or make a pointer name `target`."""

    action: Literal["set aside", "copy", "point"]
    path: str
    reason: str
    target: str = ""  # what it is to name, or to be a copy of


def is_pending(torn: Torn) -> bool:
    """Whether anything of this torn save is still to be undone."""
    return any(_to_set_aside(torn)) or any(_to_put_back(torn))


def spoilt_by(torn: Torn) -> list[str]:
    """The paths that still hold something of this torn save."""
    return [
        *_to_set_aside(torn),
        *(path for path, it in torn.files.items() if it.before and version_of(path) != it.before),
    ]


def undo(torn: Torn, aside: Aside) -> Iterator[str]:
    """Set aside what a torn save added, and put back what it replaced. Yields sentences on what this node did."""
    added = list(_to_set_aside(torn))
    is_moved = [aside.move(_name(path, aside)) for path in added]
    restores, ages_ns = torn.restores, []
    for path, file in list(_to_put_back(torn)):
        name = _name(path, aside)
        with suppress(FileNotFoundError):  # another node was first
            if not restores:
                aside.take_in(name, Path(file.kept))
                yield f"kept {name}, which the script deleted before it died, in {aside.place}"
            elif aside.replace(name, identity(Path(path)), functools.partial(_link, file.kept)):
                ages_ns.append(time.time_ns() - (saved_ns := os.lstat(path).st_mtime_ns))
                for folder in (it for it in names.parents(path) if names.lies_in(os.path.dirname(it), str(aside.root))):
                    with suppress(OSError):  # a script may resume from whichever folder changed last
                        os.utime(folder, ns=(saved_ns, saved_ns))
    emptied = {os.path.join(torn.save.folder, name) for name in torn.save.entries[:1]}
    if torn.reason == NOT_FINITE:  # the record names only the last few of those saves
        emptied |= {folder for folder in map(os.path.dirname, (*added, *torn.files)) if names.parse(folder).order}
    for folder in sorted(emptied - {torn.save.folder}, reverse=True):
        with suppress(OSError):
            os.rmdir(folder)  # only if nothing is left in it
    put_back = f"put back the save of {duration(max(min(ages_ns), 0) / 1e9)} ago" if ages_ns else ""
    if any(is_moved) or (put_back and aside.moved):
        why = torn.reason if torn.reason == NOT_FINITE else f"torn: {torn.reason}"
        yield f"set aside {torn.name} ({why}) in {aside.place}{put_back and f', and {put_back}'}"
    elif put_back:
        yield f"{put_back}, which the script had deleted to make way for the next"


def _to_set_aside(torn: Torn) -> Iterator[str]:
    """Yield the paths that the save has added.

    A file that it overwrote, with no old version kept, stays for the next look to judge.
    """
    save, older_ns = torn.save, max((it.modified_ns for it in torn.earlier), default=0)
    entries = [os.path.join(save.folder, name) for name in save.entries]
    if save.is_new_folder and os.path.lexists(entries[0]):
        yield entries[0]
        yield from filter(os.path.lexists, [unfinished_mark(entries[0])])
    elif save.is_reused and os.path.isdir(entries[0]):  # a draft in there would mark the old save as unfinished
        yield from filter(names.is_draft, files_in(entries[0]))
    if torn.reason == NOT_FINITE:  # it may be several saves
        reused = [path for path, file in torn.files.items() if file.before]
        yield from (it for it in entries[1:] if os.path.isdir(it) and not any(names.lies_in(old, it) for old in reused))
    # Of a lost node's files, the ledger may be all that is known.
    files = {path: FileHistory() for path in entries if not save.is_reused and os.path.isfile(path)} | torn.files
    for path, file in files.items():
        is_added = not (file.before or names.is_draft(path)) and names.lies_in(path, save.folder)
        goes_with_the_folder = save.is_new_folder and names.lies_in(path, entries[0])
        version = version_of(path) if is_added and not goes_with_the_folder else None
        if version and (file.writers or version[1] > older_ns):
            yield path


def _to_put_back(torn: Torn) -> Iterator[tuple[str, FileHistory]]:
    """Yield the files whose old version is kept, and is no longer the one in place."""
    for path, file in torn.files.items():
        if file.kept and version_of(file.kept) == file.before != version_of(path):
            if torn.restores or is_in_keeping(file.kept):
                yield path, file


def _is_partly_deleted(path: str) -> bool:
    """Whether another file with the same number is still there. If so, the script died while deleting a save."""
    order, beside = names.parse(path).order, scan_dir(os.path.dirname(path))
    return bool(order) and any(
        it.name.endswith(names.SUFFIXES) and names.parse(it.path).order == order for it in beside
    )


def _name(path: str, aside: Aside) -> str:
    return os.path.relpath(path, aside.root)


def withdrawing(found: Contents, reason: str, keep: Contents | None) -> list[Repair]:
    """The repairs that take a checkpoint out of the script's way, sparing the files of `keep`.

    A script may start from zero if last.ckpt is missing, so that file is replaced by a copy of `keep` where possible.
    """
    main = found.entries[0]
    # Both are single files, so one can stand in for the other if their formats are the same.
    if keep and names.parse(main).is_last and [*found.paths] == [main] and [*keep.paths] == [*keep.entries[:1]]:
        if os.path.splitext(main)[1] == os.path.splitext(keep.entries[0])[1]:
            return [Repair("copy", main, reason, keep.entries[0])]
    paths = (
        *found.entries,
        unfinished_mark(main),
        *[os.path.join(os.path.dirname(main), MEGATRONS_STATE)] * ("/iter_" in main),
    )
    return [
        Repair("set aside", path, reason)
        for path in paths
        if os.path.lexists(path) and not (keep and path in keep.entries)
    ]


def for_pointers(root: str, found: Found, newest: Contents | None) -> Iterator[Repair]:
    """Yield a repair for each pointer that is cut short or names what was set aside. It is made to name `newest`."""
    present = [entry for series in found.series for entries in series for entry in entries]
    for pointer in (it for it in found.pointers if not any(map(it.names_it, present))):
        moved = [item.name for item in list_set_aside(Path(root))]
        meant = [it for it in (*newest.entries, *moved) if names.parse(it).order] if newest else []
        if any(map(pointer.names_it, moved)):
            reason = f"it names {pointer.target}, which is set aside"
        elif any(map(pointer.is_cut_from, meant)):
            reason = "it is cut short" if pointer.target else "it is empty"
        else:
            continue
        target = pointer.target_for(newest.entries[0]) if newest else ""
        yield Repair("point" if newest else "set aside", pointer.path, reason, target)


def carry_out(repairs: Sequence[Repair], aside: Aside) -> Iterator[str]:
    """Make the repairs. Yields a sentence for each that this node has made, and not another node."""
    seen = {repair.path: identity(Path(repair.path)) for repair in repairs}
    for repair in repairs:
        name = _name(repair.path, aside)
        said = f"set aside {name} ({repair.reason}) in {aside.place}"
        if repair.action == "point":
            if aside.replace(name, seen[repair.path], functools.partial(_point, repair.path, repair.target)):
                yield f"{said}, and made it name {repair.target}"
        elif repair.action == "copy":
            # Not a link: the script's next save would write through it, into the numbered checkpoint.
            if aside.replace(name, seen[repair.path], functools.partial(copy_durably, repair.target)):
                yield f"{said}, and made it again from {_name(repair.target, aside)}"
        elif aside.move(name):
            yield said


def is_being_written(path: str) -> bool:
    """Whether any process on this machine has the file open for writing, such as a job under another launcher.

    The kernel refuses a read lease on such a file.
    """
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a writer that comes now must not kill us
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return not mounts.is_remote(path)  # NFS refuses for reasons of its own
        finally:
            os.close(descriptor)
    return False


def _point(pointer: str, target: str, staged: Path) -> None:
    if os.path.islink(pointer):
        staged.symlink_to(target)
    else:
        staged.write_bytes(os.fsencode(target))


def _link(source: str, staged: Path) -> None:
    try:
        os.link(source, staged, follow_symlinks=False)
    except FileNotFoundError:
        raise
    except OSError:  # a file system without hard links
        copy_durably(source, staged)

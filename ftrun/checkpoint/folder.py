"""One node's view of --checkpoint-dir. Every call may block, and only one may run at a time."""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path, PurePosixPath

from ftrun.checkpoint import overwritten
from ftrun.checkpoint.aside import HOME, Aside, backdate, make_home
from ftrun.checkpoint.judge import WHOLE_WANTED
from ftrun.checkpoint.safe_copy import SafeCopy
from ftrun.checkpoint.scan import Scan, Scanner
from ftrun.checkpoint.settle import Settlement, lag, pointer_defect
from ftrun.checkpoint.survey import Checkpoint, Survey, Torn
from ftrun.errors import UsageError

# An attribute of the folder rather than a file in it, which a script's listdir() would meet in a healthy run.
_HELD_WHOLE_ATTRIBUTE = "user.ftrun.held-whole"
_ALL_LOST_FILE = "all-checkpoints-were-torn"
_NUMBERED_HOME = f"{HOME}-0"
_MAX_PASSES = 64


class CheckpointFolder:
    def __init__(self, path: str | os.PathLike[str], pattern: str | None = None) -> None:
        if pattern and (pattern.startswith("/") or not set(PurePosixPath(pattern).parts) or ".." in pattern.split("/")):
            raise UsageError(
                f"--checkpoint-pattern {pattern!r} must name something inside --checkpoint-dir: 'run-*.pt'"
            )
        self._root = Path(path).absolute()
        self._safe_copy = SafeCopy(self._root)
        self._scanner = Scanner(str(self._root), pattern or None, self._safe_copy)
        self._last: Scan | None = None
        self._saw_whole = False
        self._marked = False
        self._notices: set[str] = set()

    def note_launch(self, world_size: int) -> None:
        """What appears from now on was written by this job, by a world of this size."""
        self._scanner.judge.world_size = world_size

    def resume_path(self, name: str) -> Path:
        if name.startswith("/") or ".." in name.split("/"):
            raise UsageError(f"the checkpoint {name!r} is not inside {self._root}")
        return self._root / name

    def survey(self) -> Survey:
        """Changes nothing. Raises OSError if it cannot look."""
        scan = self._scan()
        numbered = scan.numbered.whole[:WHOLE_WANTED]
        newest = numbered[0] if numbered else None
        whole = [Checkpoint(found.candidate.name, found.candidate.order, "", found.saved_at) for found in numbered]
        torn = [Torn(found.candidate.name, reason) for found, reason in scan.torn]
        if rolling := scan.overwritten:
            name = rolling.found.candidate.name
            if defect := rolling.defect or lag(rolling, newest):
                torn.append(Torn(name, defect))
            if usable := rolling.usable:
                order = (*newest.candidate.order, *usable.counters) if newest else ()
                with contextlib.suppress(FileNotFoundError):
                    whole.insert(0, Checkpoint(name, order, overwritten.stamp(usable, rolling.paths), usable.saved_at))
        for pointer in scan.pointers:
            if defect := pointer_defect(pointer, newest):
                torn.append(Torn(pointer.entry.path, defect))
        return Survey(tuple(whole), tuple(torn), scan.unrecognised)

    def settle(self, keep: str | None) -> list[str]:
        """Set aside what is torn or newer than `keep`, and mend the pointers. No rank may be running anywhere.

        Raises FileNotFoundError, having moved nothing, if `keep` is not whole here.
        """
        scan = self._scan(keep or "")
        if keep is not None and keep not in _whole_names(scan):
            raise FileNotFoundError(errno.ENOENT, "the agreed checkpoint is not whole here", f"{self._root}/{keep}")
        home = self._home(scan, keep)
        aside = Aside(self._root, home)
        if keep is None and not scan.is_empty and (scan.has_whole or self._shows_loss(scan)):
            make_home(self._root, home)
            (home / _ALL_LOST_FILE).touch()
        actions: list[str] = []
        try:
            for _ in range(_MAX_PASSES):  # each pass brings older checkpoints into view
                done = list(Settlement(self._root, scan, keep, aside).carry_out())
                actions += done
                scan = self._scan(keep or "")
                if not (done or scan.torn) or (keep is not None and keep not in _whole_names(scan)):
                    break
        finally:
            aside.close()
        return actions

    def safeguard(self) -> list[str]:
        """Keep the safe copy of an overwritten checkpoint up to date. Returns each notice once."""
        try:
            notice = self._safeguard()
        except OSError as error:
            notice = f"cannot keep a safe copy in {self._root}: {error.strerror}"
        if not notice or notice in self._notices:
            return []
        self._notices.add(notice)
        return [notice]

    def had_checkpoints(self) -> bool:
        """None is whole now, but some were once."""
        scan = self._scan()
        if scan.has_whole:
            return False
        noted = any((self._root / home / _ALL_LOST_FILE).exists() for home in (HOME, _NUMBERED_HOME))
        return noted or self._shows_loss(scan)

    def _scan(self, reach: str = "") -> Scan:
        scan = self._last = self._scanner.scan(reach)
        self._saw_whole |= scan.has_whole
        return scan

    def _shows_loss(self, scan: Scan) -> bool:
        if self._saw_whole or len({candidate.order for candidate in scan.numbered.candidates}) > 1:
            return True
        if not scan.torn and not scan.overwritten:  # emptied on purpose, to start afresh
            return False
        torn = [found.candidate for found, _ in scan.torn]
        names_an_earlier_one = any(p.target and not any(map(p.names_it, torn)) for p in scan.pointers)
        with contextlib.suppress(OSError):
            return names_an_earlier_one or bool(os.getxattr(self._root, _HELD_WHOLE_ATTRIBUTE))
        return False

    def _safeguard(self) -> str | None:
        scan = self._last
        if not scan or scan.overwritten or not scan.numbered.whole:  # else the surveys tell all that is needed
            scan = self._scan()
        if scan.has_whole and not self._marked:
            self._marked = True
            self._mark_as_holding_whole()
        elif scan.is_empty and not self._saw_whole:
            with contextlib.suppress(OSError):
                os.removexattr(self._root, _HELD_WHOLE_ATTRIBUTE)
            self._safe_copy.discard()
        rolling = scan.overwritten
        if rolling and rolling.usable and not rolling.defect:
            return self._safe_copy.update(rolling.usable)
        return None

    def _mark_as_holding_whole(self) -> None:
        with contextlib.suppress(OSError):  # not every file system has attributes
            os.setxattr(self._root, _HELD_WHOLE_ATTRIBUTE, b"1")
        with contextlib.suppress(OSError):
            (self._root / HOME / _ALL_LOST_FILE).unlink()
            backdate(self._root / HOME)

    def _home(self, scan: Scan, keep: str | None) -> Path:
        """Accelerate sorts everything in its checkpoints/ by number, and fails on a name without one."""
        main = scan.numbered.candidates[0].main if scan.numbered.candidates else None
        if self._root.name == "checkpoints" and main and main.is_dir and main.name.series == "checkpoint_#":
            is_folder = keep and (self._root / keep).is_dir() and not (self._root / keep).is_symlink()
            return self._root / keep / HOME if keep and is_folder else self._root / _NUMBERED_HOME
        return self._root / HOME


def _whole_names(scan: Scan) -> list[str]:
    rolling = [scan.overwritten.found] if scan.overwritten and scan.overwritten.usable else []
    return [found.candidate.name for found in (*rolling, *scan.numbered.whole)]

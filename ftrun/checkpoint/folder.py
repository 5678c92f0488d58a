"""One node's view of --checkpoint-dir. Every call may block, and only one may run at a time."""

from __future__ import annotations

import contextlib
import errno
import os
import zlib
from pathlib import Path, PurePosixPath

from ftrun.checkpoint import names, overwritten
from ftrun.checkpoint.aside import HOME, NUMBERED_HOME, Aside
from ftrun.checkpoint.history import History
from ftrun.checkpoint.inspection import Inspection
from ftrun.checkpoint.judge import WHOLE_WANTED
from ftrun.checkpoint.safe_copy import SafeCopy
from ftrun.checkpoint.scan import Scan, Scanner
from ftrun.checkpoint.settle import SettlingPass, lag, pointer_defect
from ftrun.checkpoint.survey import Survey, Torn, Whole
from ftrun.errors import UsageError

_MAX_PASSES = 64


class CheckpointFolder:
    def __init__(self, path: str | os.PathLike[str], pattern: str | None = None) -> None:
        if pattern and (pattern.startswith("/") or not set(PurePosixPath(pattern).parts) or ".." in pattern.split("/")):
            raise UsageError(
                f"--checkpoint-pattern {pattern!r} must name something inside --checkpoint-dir: 'run-*.pt'"
            )
        self._root, self._pattern = Path(path).absolute(), pattern
        self._safe_copy = SafeCopy(self._root)
        self._scanner = Scanner(str(self._root), pattern or None, self._safe_copy)
        self._last: Scan | None = None
        self._history = History(self._root)
        self._notices: set[str] = set()
        self._half: Inspection | None = None  # a save that has reached only some of the files so far

    def note_launch(self, world_size: int) -> None:
        """What appears from now on was written by this job, by a world of this size."""
        self._scanner.judge.world_size = world_size
        self._half = None

    def resume_path(self, name: str) -> Path:
        if name.startswith("/") or ".." in name.split("/"):
            raise UsageError(f"the checkpoint {name!r} is not inside {self._root}")
        return self._root / name

    def survey(self) -> Survey:
        """Changes nothing. Raises OSError if it cannot look."""
        scan = self._scan()
        numbered = scan.numbered.whole[:WHOLE_WANTED]
        newest = numbered[0] if numbered else None
        series = zlib.crc32(os.fsencode(newest.candidate.main.name.series)) if newest and not self._pattern else 0
        whole = [Whole(each.candidate.name, each.candidate.order, "", each.saved_at, series) for each in numbered]
        torn = [Torn(found.candidate.name, reason) for found, reason in scan.torn]
        if rolling := scan.overwritten:
            name = rolling.found.candidate.name
            if defect := rolling.defect or lag(rolling, newest):
                torn.append(Torn(name, defect))
            if usable := rolling.usable:
                order = (*newest.candidate.order, *usable.counters) if newest else ()
                with contextlib.suppress(FileNotFoundError):
                    stamp = overwritten.stamp(usable, rolling.paths)
                    whole.insert(0, Whole(name, order, stamp, usable.saved_at, series))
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
        if keep is None and not scan.is_empty and self._shows_loss(scan):
            lost = {part for found in scan.broken for part in found.parts if scan.numbered.thinned}
            self._history.record_loss(home, (part for part in lost if names.parse(part).is_optimizer))
        actions: list[str] = []
        try:
            for _ in range(_MAX_PASSES):  # each pass brings older checkpoints into view
                done = list(SettlingPass(self._root, scan, keep, aside).carry_out())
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
        """None is whole now, but some were once. To start afresh, the user removes the folder's .ftrun/ too."""
        scan = self._scan()
        return not scan.whole and (self._history.recorded_loss() is not None or self._shows_loss(scan))

    def _scan(self, reach: str = "") -> Scan:
        self._scanner.judge.lost_parts = self._history.recorded_loss() or set()
        earlier, scan = self._last, self._scanner.scan(reach)
        self._last = scan
        if scan.is_checkpointers and earlier and not earlier.is_checkpointers:
            self._history = History(self._root)  # what it has seen so far were exports
        self._history.note(scan.whole, scan.broken)
        return scan

    def _shows_loss(self, scan: Scan) -> bool:
        if self._history.saw_whole or len({candidate.order for candidate in scan.numbered.candidates}) > 1:
            return True
        if not scan.broken:  # emptied on purpose, to start afresh
            return False
        torn = [found.candidate for found in scan.broken]
        names_an_earlier_one = any(p.target and not any(map(p.names_it, torn)) for p in scan.pointers)
        return names_an_earlier_one or self._history.earlier_job_saw_whole(scan.broken)

    def _safeguard(self) -> str | None:
        scan = self._last
        if not scan or scan.overwritten or not scan.numbered.whole:  # else the surveys tell all that is needed
            scan = self._scan()
        if scan.whole:
            self._history.publish()
        elif scan.is_empty and not self._history.saw_whole:
            self._history.start_afresh()
            self._safe_copy.discard()
        rolling = scan.overwritten
        earlier = self._half
        if rolling and (rolling.is_half or not rolling.defect):
            self._half = rolling.found if rolling.is_half else None
        if rolling and rolling.usable and not rolling.defect:
            return self._safe_copy.update(rolling.usable)
        if (
            rolling
            and rolling.usable
            and rolling.is_half
            and earlier
            and _saved_twice(rolling.usable, earlier, rolling.found)
        ):
            return self._safe_copy.update(rolling.found)  # so the script leaves the other files as they are
        return None

    def _home(self, scan: Scan, keep: str | None) -> Path:
        """Accelerate sorts everything in its checkpoints/ by number, and fails on a name without one."""
        main = scan.numbered.candidates[0].main if scan.numbered.candidates else None
        if self._root.name == "checkpoints" and main and main.is_dir and main.name.series == "checkpoint_#":
            is_folder = keep and (self._root / keep).is_dir() and not (self._root / keep).is_symlink()
            return self._root / keep / HOME if keep and is_folder else self._root / NUMBERED_HOME
        return self._root / HOME


def _saved_twice(*sightings: Inspection) -> bool:
    return any(len({each.versions.get(name) for each in sightings} - {None}) == 3 for name in sightings[0].versions)


def _whole_names(scan: Scan) -> list[str]:
    return [found.candidate.name for found in scan.whole]

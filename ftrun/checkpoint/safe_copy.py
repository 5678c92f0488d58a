"""A copy of the last whole version of a checkpoint that is overwritten in place."""

from __future__ import annotations

import hashlib
import os
import shutil
import time
from pathlib import Path

from ftrun.checkpoint.aside import HOME, backdate, copy_durably, identity, make_home, masked
from ftrun.checkpoint.inspection import Inspection
from ftrun.checkpoint.series import scan_dir

MAX_BYTES = 2 << 30
_COPY, _STAGING = "safe-copy-", "copying-"
_ABANDONED_AFTER_S = 60


class SafeCopy:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._home = root / HOME

    def files(self) -> dict[str, str]:
        """The full path of each copied file, by the original's name."""
        for folder in sorted(self._folders(_COPY), reverse=True):
            if files := {found.name[1:].removesuffix(".kept"): found.path for found in scan_dir(str(folder))}:
                return files
        return {}

    def update(self, whole: Inspection) -> str | None:
        """Returns a notice if there can be no copy."""
        name, versions = whole.candidate.name, whole.versions
        version = hashlib.sha256(repr(sorted(versions.items())).encode()).hexdigest()[:16]
        key = f"{max(modified_ns for _, modified_ns in versions.values()):020}-{version}"
        if (self._home / f"{_COPY}{key}").exists():
            return None
        size_bytes = sum(size for size, _ in versions.values())
        risk = "a crash while it is being saved would lose it: save under numbered names instead"
        if whole.candidate.main.is_dir:
            return f"{name} is a folder that is overwritten in place, and {risk}"
        if size_bytes > MAX_BYTES:
            return f"{name} is too large for a safe copy (over {MAX_BYTES / 2**30:g} GiB), and {risk}"
        if shutil.disk_usage(self._root).free < 3 * size_bytes:
            return f"there is no room for a safe copy of {name}, and {risk}"
        make_home(self._root, self._home)
        staging = self._home / f"{_STAGING}{key}"
        if self._claim(staging):
            try:
                self._copy(whole, staging, self._home / f"{_COPY}{key}")
            except FileNotFoundError:  # the script or another node has moved on
                pass
            finally:
                shutil.rmtree(staging, ignore_errors=True)
                backdate(self._home)
        return None

    def discard(self) -> None:
        for folder in self._folders(_COPY):
            shutil.rmtree(folder, ignore_errors=True)

    def _copy(self, whole: Inspection, staging: Path, final: Path) -> None:
        sources = [self._root / entry.path for entry in whole.candidate.entries]
        for source in sources:
            copy_durably(source, staging / masked(source.name))
        # Listed before the last check, so that a slow node never removes a newer copy than its own.
        outdated = [folder for folder in self._folders((_COPY, _STAGING)) if folder not in (staging, final)]
        if final.exists() or any((identity(path) or (0,))[1:] != whole.versions[path.name] for path in sources):
            return
        staging.rename(final)
        for folder in outdated:
            shutil.rmtree(folder, ignore_errors=True)

    @staticmethod
    def _claim(staging: Path) -> bool:
        try:
            staging.mkdir()
        except FileExistsError:
            try:
                touched = max(path.stat().st_ctime for path in (staging, *staging.iterdir()))
            except FileNotFoundError:
                return False
            if time.time() - touched > _ABANDONED_AFTER_S:
                shutil.rmtree(staging, ignore_errors=True)
            return False
        return True

    def _folders(self, prefix: str | tuple[str, ...]) -> list[Path]:
        if os.path.islink(self._home):
            return []
        return [Path(found.path) for found in scan_dir(str(self._home)) if found.name.startswith(prefix)]

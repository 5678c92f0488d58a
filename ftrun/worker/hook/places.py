"""Whose file a path names."""

from __future__ import annotations

import os
import sys

_PYTHONS = os.path.join(os.path.dirname(os.__file__), "")
_FTRUNS = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "")
_SYSTEMS = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/var/", "/usr/")


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_pythons_or_ours(path: str) -> bool:
    # The rank's path may lead to another copy of ftrun than the hook's.
    is_ours = path.startswith(_FTRUNS) or "/ftrun/worker/saving/" in path
    return is_ours or (path.startswith(_PYTHONS) and not is_installed(path))


class UsersFiles:
    """The user's own files, as opposed to the system's, and to what tools keep in folders such as ~/.cache."""

    def __init__(self) -> None:
        """Before the script runs."""
        folders = os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0] or "."))
        self._homes = tuple(os.path.join(folder, "") for folder in folders if folder != "/")
        # As in `a.yaml`, `--config=a.yaml` and argparse's `@a.txt`.
        self.named = {os.path.abspath(word.rpartition("=")[2].lstrip("@")) for word in sys.argv[1:]}

    def __contains__(self, path: str) -> bool:
        if is_installed(path) or is_pythons_or_ours(path) or "/__pycache__/" in path:
            return False
        home = next((home for home in self._homes if path.startswith(home)), "")
        is_hidden = "/." in os.path.dirname(path[max(len(home) - 1, 0) :])
        return path in self.named or not (is_hidden or (not home and path.startswith(_SYSTEMS)))

    def is_in_project(self, path: str) -> bool:
        return path.startswith(self._homes)

"""Telling the agent what this rank loads, and waiting for its answer before a save touches the disk."""

from __future__ import annotations

import os
import re
import socket
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import audits, libraries, saving
from .agent_socket import AgentSocket
from .descriptors import is_open_here

if TYPE_CHECKING:
    from .messages import FileAction

WATCH_VARIABLE = "_FTRUN_WATCH"  # --checkpoint-dir
_MAX_REMEMBERED, _MAX_LOADS = 4096, 64
_TENSORS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pkl", ".tar", ".distcp", ".metadata")
_CODE = (".py", ".pyc", ".so", ".yaml", ".yml", ".toml", ".log", ".lock")
_NOT_FILES = ("/dev/null", "/proc/", "/sys/")
_STATE = r"(?i)(ckpt|checkpoint|snapshot|resume|state|weights)[^/]*$|model[^/]*\.(pt|pth|bin|pkl|npz|npy|h5|joblib)$"
_NEW = ".ftrun-new-"
_VARYING = r"[0-9a-f]{8,}|\d+"


class FileWatch:
    def __init__(self, agent: AgentSocket) -> None:
        self._agent = agent
        self._watched = tuple(os.path.join(folder, "") for folder in [os.environ.pop(WATCH_VARIABLE, "")] if folder)
        self._expected = os.environ.get("FTRUN_RESUME_FROM", "")
        self._ignored: set[tuple[str, str]] = set()
        self._loads: set[str] = set()
        self._has_fetched = False

    def start(self) -> None:
        handlers: dict[str, Any] = {
            "open": self._open,
            "os.rename": self._rename,
            "os.remove": self._remove,
            "os.listdir": self._list,
            "os.scandir": saving.note_listing,
            "os.rmdir": self._remove_folder,
            "shutil.rmtree": self._remove_tree,
            "shutil.copyfile": self._copy,
            "socket.connect": self._connect,
            libraries.FIRST_STEP_EVENT: lambda: self._agent.send({"type": "stepped"}),
            libraries.WRITE_EVENT: self._write,
            libraries.LOAD_EVENT: self._load,
        }
        audits.listen(handlers)

    def _open(self, file: Any, _mode: object, flags: int) -> None:
        if isinstance(file, int) or flags & (os.O_APPEND | os.O_DIRECTORY):
            return
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self._announce("truncate" if flags & os.O_TRUNC else "modify", file)
        if self._expected and flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC:
            path = os.fsdecode(file)
            if not path.endswith(_CODE) and "site-packages" not in path and self._may_be_state(os.path.abspath(path)):
                self._load(path)

    def _may_be_state(self, path: str) -> bool:
        is_beside_it = path.endswith(_TENSORS) and path.startswith(os.path.join(os.path.dirname(self._expected), ""))
        return path == self._expected or is_beside_it or bool(re.search(_STATE, path) and not path.startswith("/sys"))

    def _copy(self, source: Any, _target: Any) -> None:
        self._has_fetched |= not os.fsdecode(source).endswith(_CODE)

    def _connect(self, link: socket.socket, _address: object) -> None:
        self._has_fetched |= link.family != socket.AF_UNIX

    def _write(self, file: Any) -> None:
        self._announce("truncate", file)

    def _load(self, file: Any) -> None:
        """Without a name, it is state from a buffer."""
        path = os.path.abspath(os.fsdecode(file)) if isinstance(file, (str, bytes, os.PathLike)) else ""
        is_new = path not in self._loads and (len(self._loads) < _MAX_LOADS or path.startswith(self._expected))
        if self._expected and is_new and self._agent.is_ours:
            self._loads.add(path)
            self._agent.send({"type": "loaded", "path": path})

    def _rename(self, source: Any, target: Any, *folder_fds: int) -> None:
        if (
            max(folder_fds, default=-1) < 0
            and "/.ftrun/" not in os.fsdecode(target)
            and _NEW not in os.fsdecode(source)
        ):
            is_dir = os.path.isdir(source)
            self._announce("move", source, is_dir)
            self._announce("replace", target, is_dir)

    def _remove(self, file: Any, folder_fd: int = -1) -> None:
        if folder_fd < 0:
            self._announce("delete", file)

    def _remove_tree(self, folder: Any, folder_fd: int | None = None) -> None:
        if folder_fd is None:
            self._announce("delete", folder, is_dir=True)

    def _remove_folder(self, folder: Any, folder_fd: int = -1) -> None:
        if folder_fd < 0 and os.path.join(os.path.abspath(os.fsdecode(folder)), "") in self._watched:
            self._announce("list", folder, is_dir=True)

    def _list(self, folder: Any) -> None:
        """The script's own listing may choke on ftrun's hidden folder. Libraries pick what they want from theirs."""
        saving.note_listing(folder)
        if self._watched and not isinstance(folder, int):
            frame = audits.caller()
            while frame.f_back and frame.f_globals.get("__name__", "").startswith("pathlib"):
                frame = frame.f_back
            is_own = not re.search("(site|dist)-packages|^<", frame.f_code.co_filename)
            if is_own and os.path.join(os.path.abspath(os.fsdecode(folder or ".")), "") in self._watched:
                self._announce("list", folder or ".", is_dir=True)

    def _announce(self, action: FileAction, file: Any, is_dir: bool = False) -> None:
        path = os.path.abspath(os.fsdecode(file))
        if not (is_dir or path.endswith(_TENSORS) or path.startswith(self._watched)):
            return
        if path.startswith(_NOT_FILES) or "/.ftrun" in path or "/__pycache__/" in path:
            return
        pattern = re.sub(_VARYING, "#", path)
        keys = {"name": (action, pattern), "folder": ("", os.path.dirname(pattern))}
        if not self._ignored.isdisjoint(keys.values()):
            return
        if action == "truncate" and is_open_here(path):
            action = "modify"  # the script expects to read the new bytes through that handle, so the file must stay
        answer = self._agent.ask(
            {
                "type": "intent",
                "action": action,
                "path": path,
                "is_dir": is_dir,
                "steps": libraries.steps,
                "has_fetched": self._has_fetched,
            }
        )
        if answer.get("ignore") and len(self._ignored) < _MAX_REMEMBERED:
            self._ignored.add(keys[answer["ignore"]])
        if answer.get("watch") and answer["watch"] not in self._watched:
            self._watched = (*self._watched[-7:], answer["watch"])
        if answer.get("inode"):
            _make_anew(path, answer["inode"])


def _make_anew(path: str, inode: int) -> None:
    """The agent has linked the old file to a safe place. Truncating a new one in its stead leaves that whole."""
    status = os.lstat(path)
    if status.st_ino != inode or not os.access(path, os.W_OK):
        return
    new = os.path.join(os.path.dirname(path), _NEW + os.urandom(6).hex())
    os.mknod(new, 0o600)
    try:
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
        os.chmod(new, status.st_mode & 0o7777)
        with suppress(OSError):  # access control lists are among them
            for attribute in os.listxattr(path):
                os.setxattr(new, attribute, os.getxattr(path, attribute))
        os.rename(new, path)  # other ranks may be looking, so the name is never missing
    except OSError:  # a mount without rename
        os.unlink(new)
        os.unlink(path)

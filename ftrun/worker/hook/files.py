"""Telling the agent what this rank is about to do to its files. `ftrun.saves` has what the agent makes of it.

The rank waits for an answer only where something may be destroyed, or where a save begins.
"""

from __future__ import annotations

import _thread
import errno
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import audits, finite, libraries, payload, saving, steps
from .agent_socket import AgentSocket
from .descriptors import is_open_here
from .places import is_installed, is_pythons_or_ours

if TYPE_CHECKING:
    from .messages import Action, Changing

WATCH_VARIABLE = "_FTRUN_WATCH"  # the checkpoint folder, if it is known
TENSORS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pkl", ".tar", ".distcp", ".metadata")
_NOT_FILES = ("/dev/null", "/dev/tty", "/dev/std", "/proc/", "/sys/")
_NEW = ".ftrun-new-"
_NO_DIGITS = str.maketrans("", "", "0123456789")
_ALIKE, _IN_A_FOLDER, _COUNTED_S = 32, 256, 10.0  # more files than that, in so short a time, are outputs
_SHARD_WEIGHT = 1 / 64
_ASK_EVERY_S, _LARGE_BYTES = 0.1, 1 << 20


class _Thread(_thread._local):
    """What each thread of the script is saving just now."""

    saving: payload.Payload | None = None  # what `torch.save` has in hand
    state: Any = None  # that object itself
    has_told = False  # of that file
    writes_state = False


class FileWatch:
    """Hears the audit events for writes, renames and deletions, and reports those that may concern a checkpoint."""

    def __init__(self, agent: AgentSocket) -> None:
        self._agent, self._thread, self._main = agent, _Thread(), (os.getpid(), _thread.get_ident())
        self._folders = set(filter(None, [os.environ.pop(WATCH_VARIABLE, "")]))  # in which ftrun may keep its notes
        self._counts: dict[bytes, float] = {}  # of recent files, by their names without digits
        self._counted_at: dict[bytes, int] = {}  # the tick of the last
        self._counted_since = self._asked_at = 0.0
        self._background_tick = 0
        self._background_names: set[str] = set()
        self._has_fetched = False

    def start(self) -> None:
        libraries.around_torch_save = self._save
        handlers: dict[str, Any] = {
            "open": self._open,
            "os.rename": self._rename,
            "os.remove": self._remove,
            "os.mkdir": self._make_folder,
            "os.link": self._link,
            "os.symlink": self._link,
            "os.listdir": self._list,
            "os.scandir": self._list,
            "pathlib.Path.glob": self._glob,
            "os.rmdir": lambda folder, folder_fd: self._make_way(folder) if folder_fd < 0 else None,
            "shutil.rmtree": self._remove_tree,
            "shutil.copyfile": self._copy,
            "socket.connect": self._connect,
            libraries.FIRST_STEP_EVENT: lambda: self._agent.send({"type": "stepped"}),
            libraries.WRITE_EVENT: lambda file, state: self._report("write", file, state=state),
        }
        audits.listen(handlers)

    def _save(self, save: Callable[[], Any], state: Any, file: Any) -> Any:
        """Around `torch.save`. If it fails for lack of room that ftrun's links take up, it is tried again."""
        is_path = isinstance(file, (str, os.PathLike))
        try:
            seen = payload.describe(state, sys.modules["torch"])
        except Exception:  # it may be anything, and torch says what is wrong with it
            seen = payload.Payload([], 0, None)
        self._thread.saving, self._thread.state, self._thread.has_told = seen, state, False
        try:
            if seen.holds and not is_path:
                name = getattr(file, "name", "")
                self._report("buffer", name if isinstance(name, str) and os.path.isfile(name) else "")
            try:
                return save()
            except (RuntimeError, OSError):
                if not (is_path and os.path.isfile(file) and self._ask_for_room(file, seen.size_bytes)):
                    raise
            return save()
        finally:
            self._thread.saving = self._thread.state = None

    def _ask_for_room(self, file: Any, size_bytes: int) -> bool:
        lacking = max(size_bytes - os.path.getsize(file), 0)
        change: Changing = {
            "type": "changing",
            "action": "no room" if _is_out_of_room(file) else "failed",
            "path": os.path.abspath(file),
            "size_bytes": lacking,
        }
        return self._agent.ask(change).get("has_made_room", False)

    def _open(self, file: Any, _mode: object, flags: int) -> None:
        is_write = flags & os.O_ACCMODE != os.O_RDONLY and not flags & (os.O_APPEND | os.O_DIRECTORY)
        if is_write and not isinstance(file, int):
            self._report("write" if flags & (os.O_TRUNC | os.O_EXCL) else "update", file)

    def _copy(self, source: Any, _target: Any) -> None:
        self._has_fetched |= not os.fsdecode(source).endswith((".py", ".yaml", ".yml", ".toml"))

    def _connect(self, link: socket.socket, _address: object) -> None:
        self._has_fetched |= link.family != socket.AF_UNIX

    def _rename(self, source: Any, target: Any, *folder_fds: int) -> None:
        if max(folder_fds) < 0 and _NEW not in os.fsdecode(source):
            self._report("rename", target, os.path.isdir(source), os.path.abspath(os.fsdecode(source)))

    def _link(self, _source: Any, target: Any, *folder_fds: int) -> None:
        if max(folder_fds) < 0 and not os.path.lexists(target):
            self._report("write", target)

    def _remove(self, file: Any, folder_fd: int) -> None:
        if folder_fd < 0 and os.path.lexists(file):
            self._report("delete", file)

    def _make_folder(self, folder: Any, _mode: int, folder_fd: int) -> None:
        if folder_fd < 0 and not os.path.lexists(folder):
            self._report("make folder", folder, is_folder=True)

    def _remove_tree(self, folder: Any, folder_fd: int | None = None) -> None:
        if folder_fd is None and os.path.isdir(folder):
            self._make_way(folder, with_parents=True)
            self._report("delete", folder, is_folder=True)

    def _list(self, folder: Any) -> None:
        """The script's own listing may choke on ftrun's hidden folder. Libraries pick what they want from theirs."""
        saving.note_listing(folder)
        if self._folders and not isinstance(folder, int):
            frame = audits.caller()
            frame = frame.f_back if frame.f_code.co_name == "iterdir" and frame.f_back else frame
            if _is_the_scripts(frame):
                self._make_way(folder or ".")

    def _glob(self, folder: Any, pattern: Any) -> None:
        """Unlike the shell's, pathlib's `*` matches hidden names."""
        frame = audits.caller().f_back
        if frame and _is_the_scripts(frame) and not str(pattern).strip("*/"):
            self._make_way(folder)

    def _make_way(self, folder: Any, with_parents: bool = False) -> None:
        path = os.path.abspath(os.fsdecode(folder))
        for ours in [it for it in self._folders if it == path or (with_parents and it.startswith(f"{path}/"))]:
            self._agent.ask({"type": "changing", "action": "list", "path": ours})

    def _report(self, action: Action, file: Any, is_folder: bool = False, source: str = "", state: Any = None) -> None:
        thread, name = self._thread, os.fsdecode(file)
        saving_now = thread.saving if action in ("write", "buffer") else None
        is_state = bool(saving_now and saving_now.holds) or name.endswith((".distcp", ".metadata"))
        if (saving_now and thread.has_told) or self._is_output(name, is_state):  # first, since it must be quick
            return
        path = os.path.abspath(name) if name else ""
        if path.startswith(_NOT_FILES) or "/.ftrun" in path or "/__pycache__" in path:
            return
        may_be_state = is_state or is_folder or path.endswith(TENSORS) or source.endswith(TENSORS)
        is_background = (os.getpid(), _thread.get_ident()) != self._main
        is_writing_state = may_be_state and not is_folder and action != "delete"
        thread.has_told, thread.writes_state = bool(saving_now), thread.writes_state or is_writing_state
        # Other threads write logs and the like all the time, whatever step the training is at.
        if is_background and not (may_be_state or thread.writes_state):
            return
        exists = bool(path) and os.path.lexists(path)
        if exists and action in ("write", "update") and not os.path.isfile(path):
            return  # a pipe or a device, or the folder by which `tempfile` announces a new file
        # The script may expect to read the new bytes through a handle that it has open, so that file must stay.
        action = "update" if action == "write" and exists and is_open_here(path) else action
        if may_be_state and not is_background and steps.ticks:
            finite.look_now()
        change = self._describe(action, path, is_background, may_be_state)
        change.update({"source": source, "is_folder": is_folder, "exists": exists})
        if saving_now:
            change.update({"holds": saving_now.holds, "size_bytes": saving_now.size_bytes, "best": saving_now.best})
            change["mark"] = change.get("mark") or saving_now.mark
        if not finite.is_finite and (state := thread.state if saving_now else state) is not None:
            with suppress(Exception):  # it may be anything
                change["writes_finite"] = payload.is_finite(state, sys.modules["torch"])
        if not is_background:
            steps.after_next = lambda: self._agent.tell({"type": "changing", "action": "step"})
        is_due = may_be_state and time.monotonic() > self._asked_at + _ASK_EVERY_S and action != "make folder"
        if exists or source or is_due or change.get("size_bytes", 0) > _LARGE_BYTES:
            self._ask(change)
        else:
            self._agent.tell(change)

    def _describe(self, action: Action, path: str, is_background: bool, may_be_state: bool) -> Changing:
        # A thread that only clears old saves away takes no part in any save.
        is_saver = is_background and (action != "delete" or self._thread.writes_state)
        tick = self._tick_of_background_save(action, path) if is_saver else steps.ticks
        step, behind = steps.overall_step() if may_be_state else None, steps.ticks - tick
        return {
            "type": "changing",
            "action": action,
            "path": path,
            "tick": tick,
            "steps": (steps.optimizer_steps or steps.ticks) - behind,
            "step": None if step is None else step - behind,
            "mark": steps.heartbeat_step,
            "uses_optimizer": bool(steps.optimizer_steps),
            "in_background": is_background,
            "has_fetched": self._has_fetched,
            "is_finite": finite.is_finite,
        }

    def _tick_of_background_save(self, action: Action, path: str) -> int:
        """Training goes on meanwhile. Failing a better sign, the next save begins when a name comes again."""
        if not steps.state_taken_at and action != "delete" and path.endswith(TENSORS):
            name = path.translate(_NO_DIGITS)
            if name in self._background_names or not self._background_names:
                self._background_tick, self._background_names = steps.ticks, set()
            self._background_names.add(name)
        return steps.state_taken_at or self._background_tick

    def _is_output(self, path: str, is_state: bool) -> bool:
        """Samples and predictions come far more often than saves do. Reporting them all would slow the script down."""
        if is_state or time.monotonic() > self._counted_since + _COUNTED_S:
            self._counts, self._counted_at, self._counted_since = {}, {}, time.monotonic()
        name = os.fsencode(path).translate(None, b"0123456789")
        weight = 1.0
        if steps.ticks and path.endswith(TENSORS) and ("-of-" in path or os.path.lexists(path)):
            # Many between two steps may be the shards of one save, and to miss some would hide that it is torn.
            weight = _SHARD_WEIGHT if self._counted_at.get(name) == steps.ticks else weight
            self._counted_at[name] = steps.ticks
        alike = self._counts[name] = self._counts.get(name, 0) + weight
        if alike > _ALIKE:
            return True
        folder = name.rpartition(b"/")[0] + b"/"
        in_folder = self._counts[folder] = self._counts.get(folder, 0) + weight
        return in_folder > _IN_A_FOLDER

    def _ask(self, change: Changing) -> None:
        answer = self._agent.ask(change)
        self._asked_at = time.monotonic()
        if answer.get("refused"):  # the job has gone on without this node, whose state is out of date
            os._exit(1)
        self._folders.update(answer.get("folders", ()))
        if inode := answer.get("inode"):
            _make_anew(change["path"], inode)


def _is_the_scripts(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not (is_installed(file) or is_pythons_or_ours(file) or file.startswith("<frozen"))


def _is_out_of_room(file: Any) -> bool:
    """torch does not say why a write has failed. The file is torn already, so one more write does no harm."""
    try:
        with open(os.open(file, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as torn:
            for _ in range(16):
                torn.write(bytes(1 << 16))
            os.fsync(torn.fileno())
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return False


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

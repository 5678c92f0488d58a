"""Telling the agent what defines this experiment: the code that the rank runs, and the settings that it reads.

The agent keeps them, so that a restart does not pick up an edit. See `ftrun.agent.reruns.experiment`.
"""

from __future__ import annotations

import os
import re
import stat
import sys
import zlib
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any, Literal

from . import audits, libraries
from .agent_socket import AgentSocket
from .places import UsersFiles, is_installed, is_pythons_or_ours

_SETTINGS = (".yaml", ".yml", ".toml", ".json", ".jsonc", ".json5", ".jsonnet", ".ini", ".cfg", ".conf", ".config",
             ".gin", ".env", ".py", ".sh", ".jinja", ".j2")  # fmt: skip
_WORDS = re.compile(r"(?i)param|conf|cfg|arg|opt|setting")  # in the name of a text file that holds settings
# These open a Python file to copy, show, import or digest it, and not to take settings from it.
_NOT_READERS = ("importlib", "_frozen_importlib", "shutil", "zipfile", "tarfile", "tokenize", "linecache", __package__,
                "ftrun.worker.")  # fmt: skip
_STARTING_PYTHON = ("popen_spawn_posix.py", "popen_forkserver.py", "popen_loky_posix.py")
_MAX_SETTINGS, _MAX_SETTINGS_BYTES, _MAX_WRITTEN, _LIBRARIES_AT_ONCE = 256, 1 << 20, 4096, 400

settings_read: dict[str, int] = {}  # checksums by path, but not of files that this rank has written
_libraries: list[str] = []  # installed files that were loaded since the last report


def report_libraries(agent: AgentSocket) -> None:
    """From the probe's thread, as they come by the thousand."""
    while paths := _libraries[:_LIBRARIES_AT_ONCE]:
        del _libraries[: len(paths)]
        agent.tell({"type": "libraries", "paths": paths})


class SourceWatch:
    """Reports each file of code or settings as the rank first uses it, and each such file that the rank rewrites.

    `pinned` are the files that this rank runs from the agent's copies, so the agent knows them already.
    """

    def __init__(self, agent: AgentSocket, users: UsersFiles, pinned: Collection[str]) -> None:
        self._agent, self._users, self._pinned = agent, users, pinned
        self._reports_libraries = os.environ.get("LOCAL_RANK") == "0"
        self._script = os.path.abspath(sys.argv[0])
        self._named = set(map(os.path.basename, users.named))
        self._code: set[str] = set()
        self._settings: set[str] = set()
        self._written: set[str] = set()
        self._made: set[str] = set()  # the same before training, with those that are new

    def start(self) -> None:
        audits.listen(
            {
                "exec": self._exec,
                "import": self._import,
                "open": self._open,
                "subprocess.Popen": self._start_program,
                "os.rename": self._rename,
                "os.remove": self._remove,
                "shutil.rmtree": self._write,
            }
        )

    def _exec(self, code: CodeType) -> None:
        if code.co_name != "<module>" or code.co_filename.startswith("<"):
            return
        path = os.path.abspath(code.co_filename)
        if path.endswith(_STARTING_PYTHON):
            self._agent.tell({"type": "noted", "what": "spawns"})
        if is_installed(path):
            self._note_library(path)
        elif is_pythons_or_ours(path) or path in self._pinned or path in self._code:
            return
        elif path == self._script or _is_import(audits.caller()):
            self._code.add(path)
            self._tell_of(path, "code")
        else:  # it is not imported but read and run, as by `runpy`, so no restart could be handed the first text
            self._read(path)

    def _import(self, _name: str, compiled_file: str | None, *_: object) -> None:
        if compiled_file and (is_installed(compiled_file) or self._users.is_in_project(compiled_file)):
            self._note_library(compiled_file)

    def _note_library(self, path: str) -> None:
        if self._reports_libraries:
            _libraries.append(path)

    def _open(self, file: Any, _mode: object, flags: int) -> None:
        if isinstance(file, int):
            return
        name = os.fsdecode(file)
        if flags & os.O_ACCMODE != os.O_RDONLY:
            if self._may_be_settings(name):
                self._write(name)
        elif not libraries.steps and self._may_be_settings(name):
            if not (name.endswith(".py") and audits.caller().f_globals.get("__name__", "").startswith(_NOT_READERS)):
                self._read(os.path.abspath(name))

    def _may_be_settings(self, name: str) -> bool:
        name = name.rpartition("/")[2]
        return name in self._named or name.endswith(_SETTINGS) or (name[-4:] == ".txt" and bool(_WORDS.search(name)))

    def _start_program(self, program: Any, words: Any, *_: object) -> None:
        """The child has no hook, so its script can be checked but not kept."""
        for word in map(os.fsdecode, (program, *words)):
            if os.path.basename(word) in ("pytest", "unittest"):
                sys.audit(libraries.TESTS_EVENT)
            if word.endswith((".py", ".sh")) and not libraries.steps:
                self._read(os.path.abspath(word))

    def _read(self, path: str) -> None:
        is_new = path not in self._settings and path not in self._code and path not in self._pinned
        if is_new and len(self._settings) < _MAX_SETTINGS and path in self._users:
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_SETTINGS_BYTES:
                self._settings.add(path)
                self._tell_of(path, "settings")

    def _tell_of(self, path: str, kind: Literal["code", "settings"]) -> None:
        with open(path, "rb") as file:
            data = file.read()
        if b"\0" not in data:  # weights that the command line names are no settings
            is_own = self._users.is_in_project(path)
            if kind == "settings" and path not in self._made:
                settings_read[path] = zlib.crc32(data)
            self._agent.tell({"type": "used", "path": path, "kind": kind, "crc": zlib.crc32(data), "is_own": is_own})

    def _rename(self, source: Any, target: Any, *folder_fds: int) -> None:
        if max(folder_fds) < 0:
            self._write(source)
            self._write(target, is_dir=os.path.isdir(source))

    def _remove(self, file: Any, folder_fd: int) -> None:
        if folder_fd < 0:  # otherwise the name is not relative to the working folder, as within `rmtree`
            self._write(file)

    def _write(self, file: Any, *_: object, is_dir: bool = False) -> None:
        """What the job changes itself, such as a file with its own progress, is no edit."""
        path = os.path.abspath(os.fsdecode(file))
        if path in self._written:
            return
        if len(self._written) >= _MAX_WRITTEN:
            self._written.clear()
        is_folder = is_dir or "." not in os.path.basename(path)
        may_be_read = is_folder or self._may_be_settings(path)
        if may_be_read and not libraries.steps and len(self._made) < _MAX_WRITTEN:
            self._made.add(path)
            settings_read.pop(path, None)
        if may_be_read and (is_dir or os.path.lexists(path)):
            self._written.add(path)
            self._agent.tell({"type": "rewrites", "path": path})


def _is_import(caller: FrameType) -> bool:
    is_dash_m = caller.f_back is not None and caller.f_back.f_code.co_name == "_run_module_as_main"
    return is_dash_m or caller.f_code.co_name == "_call_with_frames_removed"

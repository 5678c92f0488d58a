"""The files that the command line itself names."""

from __future__ import annotations

import os
import shutil
import zlib
from contextlib import suppress

from ftrun.agent.reruns.experiment import use_of
from ftrun.node.processes.channel import Used
from ftrun.settings import Command
from ftrun.text import printable

_READ_BY_PROGRAMS = (".py", ".sh", ".yaml", ".yml", ".toml")


def describe_script(command: Command) -> str:
    """The script's base name and a checksum of its text, by which nodes tell whether they run the same one.

    Two people's train.py must differ, and one script in two folders must not.
    """
    target = command.target
    files = {"module": [target.replace(".", os.sep) + ".py"], "program": [target, *command.args[:1]]}
    for path in filter(os.path.isfile, files.get(command.kind, [target])):
        with suppress(OSError), open(path, "rb") as script:
            return f"{printable(os.path.basename(path))[:100]} [{zlib.crc32(script.read(1 << 20)):08x}]"
    return printable(os.path.basename(target))[:100]


def named_files(command: Command, has_hook: bool) -> list[Used]:
    """The script and the settings files that the command line names. This blocks.

    They are noted without word from a rank, because a spare has run nothing and a shell has no hook.
    """
    is_program = command.kind == "program"
    script = {"module": command.target.replace(".", os.sep) + ".py", "program": shutil.which(command.target) or ""}
    uses = [use_of(script.get(command.kind, command.target), is_code=has_hook and not is_program)]
    if is_program or not has_hook:
        uses += [use_of(word, is_code=False) for word in command.args if word.endswith(_READ_BY_PROGRAMS)]
    return [use for use in uses if use]

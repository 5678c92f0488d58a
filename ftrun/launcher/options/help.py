"""What is made from the table of options: the help, and the shells' completion."""

from __future__ import annotations

import textwrap

from ftrun.launcher.options.option import Option
from ftrun.launcher.options.table import GROUPS, OPTIONS

USAGE = "ftrun [options] script.py [script arguments]"

_CLOSING = """\
Durations (T) read 90, 90s, 10m or 2h. Long options take - or _. Each can also be set as
FTRUN_NAME, in a --config file, or under [tool.ftrun] in ./pyproject.toml.

Examples:
  ftrun --nproc-per-node=gpu train.py
  ftrun --nproc-per-node=8 --checkpoint-dir=out --resume-arg='--resume {}' train.py
  ftrun --autosave --wrap accelerate launch train.py
  ftrun --nnodes=3:4 --nproc-per-node=gpu --rdzv-id=run7 \\
        --rdzv-backend=etcd --rdzv-endpoint=a:2379,b:2379,c:2379 train.py
"""
_HELP_WIDTH, _HELP_COLUMN = 100, 37


def help_text() -> str:
    lines = [f"usage: {USAGE}", "", "Runs a distributed PyTorch job as torchrun does, and restarts it when it fails."]
    for group in GROUPS:
        lines += ["", f"{group.title}:", *map(_help_entry, group.options)]
    return "\n".join([*lines, "", _CLOSING])


def _help_entry(option: Option[object]) -> str:
    flags = f"-{option.short}, --{option.name}" if option.short else f"--{option.name}"
    head = f"  {flags} {option.value or ''}".ljust(_HELP_COLUMN)
    return textwrap.fill(
        option.help, _HELP_WIDTH, initial_indent=head, subsequent_indent=" " * _HELP_COLUMN, break_on_hyphens=False
    )


def completion_scripts() -> dict[str, str]:
    flags = " ".join(f"--{name}" for name in OPTIONS)
    return {
        "bash": f"complete -o default -W '{flags}' ftrun",
        "zsh": f"#compdef ftrun\nif [[ $PREFIX == -* ]]; then compadd -- {flags}; else _files; fi",
        "tcsh": f"complete ftrun 'c/--/({' '.join(OPTIONS)})/'",
    }

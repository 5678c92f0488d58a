"""Splits the command line into ftrun's options and the script's own words.

argparse cannot do it: it looks past the script, and new options would make torchrun's abbreviations ambiguous.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from ftrun.errors import UsageError
from ftrun.launcher.options.option import Option, nearest
from ftrun.launcher.options.sources import OptionEntry
from ftrun.launcher.options.table import OPTIONS, RESUME_ARG, WRAP
from ftrun.launcher.options.values import quoted

_BY_LETTER = {option.short: option for option in OPTIONS.values() if option.short}


def split(argv: Sequence[str]) -> tuple[dict[str, OptionEntry], list[str]]:
    """Return ftrun's options by name, and the script with its arguments."""
    entries: dict[str, OptionEntry] = {}
    rest = deque(argv)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.popleft()
        if word == "--":
            return entries, list(rest)
        for option, attached in [_long(word)] if word.startswith("--") else _short(word):
            text = _value(option, attached, rest)
            if option.is_repeatable and option.name in entries:
                text = f"{entries[option.name].text},{text}"
            entries[option.name] = OptionEntry(text, option.flag)
    if len(rest) > 1 and rest[1] == "--" and WRAP.name not in entries:
        del rest[1]  # as torchrun does
    return entries, list(rest)


def _long(word: str) -> tuple[Option[object], str | None]:
    typed, equals, value = word[2:].partition("=")
    return _find(typed), value if equals else None


def _find(typed: str) -> Option[object]:
    """The option with this name or abbreviation. An abbreviation that works under torchrun keeps its meaning."""
    name = typed.replace("_", "-")
    if name in OPTIONS:
        return OPTIONS[name]
    matches = [option for option in OPTIONS.values() if option.name.startswith(name)]
    torchrun_matches = [
        option
        for option in matches
        if option.from_torchrun
        for spelling in {option.name, option.name.replace("-", "_")}
        if spelling.startswith(typed)
    ]
    older_matches = [option for option in torchrun_matches if not option.since_torch_2_14]
    for candidates in (older_matches, torchrun_matches, matches):
        if len(candidates) == 1:
            return candidates[0]
    if matches:
        names = ", ".join(option.flag for option in matches)
        raise UsageError(f"{quoted(f'--{typed}')} is ambiguous; write one of {names}")
    raise UsageError(
        f"unknown option {quoted(f'--{typed}')}; the nearest is --{nearest(name, OPTIONS)}, "
        "and the script's own options go after the script"
    )


def _short(word: str) -> list[tuple[Option[object], str | None]]:
    """Reads `-m`, `-r3`, `-r=3` and clusters such as `-mr3`."""
    found: list[tuple[Option[object], str | None]] = []
    for after, letter in enumerate(word[1:], start=2):
        option = _BY_LETTER.get(letter)
        if option is None:
            raise UsageError(f"unknown option {quoted(word)}; long options start with --, and ftrun --help lists them")
        if option.value is not None:
            return [*found, (option, word[after:].removeprefix("=") if word[after:] else None)]
        found.append((option, None))
    return found


def _value(option: Option[object], attached: str | None, rest: deque[str]) -> str:
    if attached is not None:
        return attached
    if option.value is None:
        return "1"
    # The value of --resume-arg is itself an option, of the script.
    if not rest or (rest[0].startswith("--") and " " not in rest[0] and option is not RESUME_ARG):
        raise UsageError(f"--{option.name} needs a value: --{option.name}={option.value}")
    return rest.popleft()

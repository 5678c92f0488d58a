"""What the user said about each option, and where, so that an error can point there."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from ftrun.errors import UsageError
from ftrun.launcher.options import values
from ftrun.launcher.options.table import OPTIONS

WORD_LISTS = ("resume-arg", "health-check", "on-event")
FILTER_LISTS = ("duplicate-stdout-filters", "duplicate-stderr-filters")

T = TypeVar("T")
D = TypeVar("D")


@dataclass(frozen=True)
class Entry:
    text: str
    origin: str  # `--nnodes`, `PET_NNODES`, `nnodes in job.toml`

    def read(self, reader: Callable[[str], T]) -> T:
        try:
            if "\0" in self.text:
                raise ValueError("text without a NUL character")
            return reader(self.text)
        except ValueError as expected:
            raise UsageError(f"{self.origin} is {quoted(self.text)}; expected {expected}") from None


class OptionValues:
    """Layers of entries by option name, the strongest first. An empty value stands for the default."""

    def __init__(self, *layers: Mapping[str, Entry]) -> None:
        merged = {name: entry for layer in reversed(layers) for name, entry in layer.items()}
        self._entries = {name: entry for name, entry in merged.items() if entry.text}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def read(self, name: str, reader: Callable[[str], T], default: D) -> T | D:
        return self._entries[name].read(reader) if name in self else default

    def switch(self, name: str) -> bool:
        return self.read(name, values.boolean, False)

    def origin(self, name: str) -> str:
        return self._entries[name].origin if name in self else f"--{name}"


def from_environment(environ: Mapping[str, str]) -> dict[str, Entry]:
    return {
        option.name: Entry(environ[variable], variable)
        for option in OPTIONS.values()
        for variable in reversed(option.variables)
        if environ.get(variable)
    }


def as_typed(name: str, value: object) -> str:
    """A value from Python or TOML as it would be typed on the command line."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}{'=' if name == 'rdzv-conf' else ':'}{each}" for key, each in value.items())
    if isinstance(value, list | tuple | set | frozenset):
        items = [str(item) for item in value]
        if name in WORD_LISTS:
            return shlex.join(items)
        if name in FILTER_LISTS:
            items = [item.replace(",", ",,") for item in items]
        return (":" if name == "nnodes" else ",").join(items)
    return str(int(value) if isinstance(value, bool) else value)


def quoted(text: str) -> str:
    """The user's text as part of a one-line message."""
    return repr(text if len(text) <= 200 else f"{text[:200]}...")

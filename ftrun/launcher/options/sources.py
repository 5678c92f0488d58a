"""What the user said about each option, and where, so that an error can point there."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from ftrun.errors import UsageError
from ftrun.launcher.options.option import Option
from ftrun.launcher.options.table import OPTIONS
from ftrun.launcher.options.values import quoted

T = TypeVar("T")
D = TypeVar("D")
Key = Option[object] | str  # a plain name, as of an entry in --rdzv-conf


@dataclass(frozen=True)
class OptionEntry:
    """The text that the user gave for one option, and where they gave it."""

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

    def __init__(self, *layers: Mapping[str, OptionEntry]) -> None:
        merged = {name: entry for layer in reversed(layers) for name, entry in layer.items()}
        self._entries = {name: entry for name, entry in merged.items() if entry.text}

    def __contains__(self, key: Key) -> bool:
        return _name(key) in self._entries

    def __getitem__(self, option: Option[T]) -> T:
        return self.get(option, option.default)

    def get(self, option: Option[T], default: D) -> T | D:
        """The option's value, with a default that depends on something else."""
        return self.read(option, option.reader, default)

    def read(self, key: Key, reader: Callable[[str], T], default: D) -> T | D:
        """A value as `reader` reads it.

        This is for a meaning that depends on other things, and for keys not in the table.
        """
        return self._entries[_name(key)].read(reader) if key in self else default

    def origin(self, key: Key) -> str:
        return self._entries[_name(key)].origin if key in self else f"--{_name(key)}"


def _name(key: Key) -> str:
    return key if isinstance(key, str) else key.name


def from_environment(environ: Mapping[str, str]) -> dict[str, OptionEntry]:
    return {
        option.name: OptionEntry(environ[variable], variable)
        for option in OPTIONS.values()
        for variable in reversed(option.variables)
        if environ.get(variable)
    }

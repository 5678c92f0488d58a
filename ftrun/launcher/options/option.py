"""What a row of the table of options holds."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Form:
    """How a list or a mapping, from Python or TOML, is typed on the command line, and which of them TOML may give."""

    join: Callable[[list[str]], str] = ",".join
    between_key_and_value: str = ":"
    toml_list: bool = False
    toml_table: bool = False

    def as_typed(self, value: object) -> str:
        if isinstance(value, Mapping):
            return ",".join(f"{key}{self.between_key_and_value}{item}" for key, item in value.items())
        if isinstance(value, list | tuple | set | frozenset):
            return self.join([str(item) for item in value])
        return str(int(value) if isinstance(value, bool) else value)


SINGLE = Form()
RANGE = Form(":".join)
COMMA_LIST = Form(toml_list=True)
TEXT_LIST = Form(lambda texts: ",".join(text.replace(",", ",,") for text in texts), toml_list=True)
SHELL_WORDS = Form(shlex.join, toml_list=True)
BY_RANK = Form(toml_table=True)
KEYS_AND_VALUES = Form(between_key_and_value="=", toml_list=True, toml_table=True)


@dataclass(frozen=True)
class Option(Generic[T_co]):
    """One option. `reader` turns its text into its value, and raises ValueError with what it expected instead."""

    name: str  # with hyphens, without the leading ones
    value: str | None  # what the help calls its value; None for a switch
    reader: Callable[[str], T_co]
    default: T_co
    help: str
    _: KW_ONLY
    field: str | None = None  # of Settings, which gets the value as it is
    form: Form = SINGLE
    is_repeatable: bool = False  # on the command line, where the values then make a comma list
    short: str | None = None
    from_torchrun: bool = False
    has_pet_variable: bool = True  # of torchrun's options, a few have none
    is_for_command_line: bool = False  # it starts no job of the usual kind, so no file or variable may set it
    since_torch_2_14: bool = False  # so it must not take an abbreviation away from one of torchrun's older options

    @property
    def flag(self) -> str:
        return f"--{self.name}"

    @property
    def variables(self) -> tuple[str, ...]:
        """The variables that set it, the strongest first."""
        if self.is_for_command_line:
            return ()
        stem = self.name.upper().replace("-", "_")
        return (f"FTRUN_{stem}", f"PET_{stem}") if self.from_torchrun and self.has_pet_variable else (f"FTRUN_{stem}",)


class OptionGroup:
    """The options under one heading of the help."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.options: list[Option[object]] = []

    def add(self, option: Option[T]) -> Option[T]:
        self.options.append(option)
        return option


def nearest(name: str, known: Iterable[str]) -> str:
    import difflib

    return difflib.get_close_matches(name[:100], list(known), n=1, cutoff=0)[0]

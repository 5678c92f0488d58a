"""Options from TOML: a --config file, and [tool.ftrun] of pyproject.toml."""

from __future__ import annotations

import codecs
import sys
from pathlib import Path
from typing import Any

from ftrun.errors import UsageError
from ftrun.launcher.options.option import Option, nearest
from ftrun.launcher.options.sources import OptionEntry
from ftrun.launcher.options.table import CONFIG, OPTIONS
from ftrun.launcher.options.values import quoted

MAX_FILE_BYTES = 1 << 20
_KEYS = [name for name, option in OPTIONS.items() if not option.is_for_command_line and option is not CONFIG]


def from_config(path: Path) -> dict[str, OptionEntry]:
    """Read a --config file. The options are at its top, or under [tool.ftrun] or [ftrun]."""
    try:
        document = _parse(_read(path), path)
    except OSError as error:
        raise UsageError(f"cannot read the --config file {quoted(str(path))}: {error.strerror}") from None
    section = _tool_section(document)
    if section is None:
        section = document.get("ftrun", document)
    if section is not document:
        for key in document:
            if key.replace("_", "-") in _KEYS:
                raise UsageError(f"{key} in {path} stands above the ftrun table; move it below the table's heading")
    return _entries(section, path)


def from_pyproject(path: Path) -> dict[str, OptionEntry]:
    """Read [tool.ftrun]. A pyproject.toml that does not mention ftrun is not parsed, so it may be broken."""
    try:
        text = _read(path) if path.is_file() else ""
    except OSError:
        return {}
    section = _tool_section(_parse(text, path)) if "ftrun" in text else None
    return {} if section is None else _entries(section, path)


def _read(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, too large for a file of options")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16", "replace") if is_utf16 else data.decode("utf-8-sig", "surrogateescape")


def _parse(text: str, path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        text.encode()
        return tomllib.loads(text)
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def _tool_section(document: dict[str, Any]) -> object:
    tool = document.get("tool")
    return tool.get("ftrun") if isinstance(tool, dict) else None


def _entries(section: object, path: Path) -> dict[str, OptionEntry]:
    if not isinstance(section, dict):
        raise UsageError(f"ftrun in {path} must be a table: write [tool.ftrun], and the options below it")
    entries = {}
    for key, value in section.items():
        name = key.replace("_", "-")
        if name not in _KEYS:
            raise UsageError(f"unknown key {quoted(key)} in {path}; the nearest is {nearest(name.lower(), _KEYS)}")
        if name in entries:
            raise UsageError(f"{name} is set twice in {path}, with - and with _; keep one")
        origin = f"{key} in {path}"
        _check_form(OPTIONS[name], value, origin)
        entries[name] = OptionEntry(OPTIONS[name].form.as_typed(value), origin)
    return entries


def _check_form(option: Option[object], value: object, origin: str) -> None:
    if isinstance(value, bool) and option.value is not None:
        raise UsageError(f"{origin} is not a switch; give it a value ({option.value}) or leave it out")
    items = [value]
    if isinstance(value, list) and option.form.toml_list:
        items = value
    elif isinstance(value, dict) and option.form.toml_table:
        items = list(value.values())
    if not all(isinstance(item, str | int | float) for item in items):
        raise UsageError(f"{origin} must be a string or a number; write it in quotes, as on the command line")

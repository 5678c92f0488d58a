"""Readers of option values. Each takes text, and raises ValueError with what it expected instead."""

from __future__ import annotations

import math
import os
import re
import shlex
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ftrun.rendezvous.stores.contract import Endpoint

MAX_COUNT = 2**31 - 1  # these two keep a value within what a record can carry
MAX_NAME_CHARS = 200
_SECONDS_BY_UNIT = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
LONGEST_DURATION_S = 3650 * 86400.0
_DURATION = re.compile(r"(\d+\.?\d*(?:e[-+]?\d{1,3})?|\.\d+)\s*(ms|s|m|h|d|)")
_ENDPOINT = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|(?P<name>[\w.-]*))(?::(?P<port>\d{1,5}))?", re.A)


def _integer(text: str, least: int, most: float, expected: str) -> int:
    try:
        number = int(text)
    except ValueError:
        raise ValueError(expected) from None
    if not least <= number <= most:
        raise ValueError(expected)
    return number


def count(text: str) -> int:
    return _integer(text, 0, MAX_COUNT, f"a whole number from 0 to {MAX_COUNT}")


def cap(text: str) -> int:
    """A limit, cut down to MAX_COUNT. People write sys.maxsize to mean no limit."""
    return min(_integer(text, 0, math.inf, "a whole number, 0 or more"), MAX_COUNT)


def positive_count(text: str) -> int:
    return _integer(text, 1, MAX_COUNT, f"a whole number from 1 to {MAX_COUNT}")


def port(text: str) -> int:
    return _integer(text, 0, 65535, "a port from 0 to 65535")


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word in ("true", "t", "yes", "y", "on"):
        return True
    if word in ("false", "f", "no", "n", "off"):
        return False
    return bool(_integer(word, 0, 2**31, "1 or 0, true or false"))


def duration_s(text: str) -> float:
    match = _DURATION.fullmatch(text.strip().lower())
    if not match:
        raise ValueError("a duration such as 90, 90s, 10m or 2h")
    seconds = float(match[1]) * _SECONDS_BY_UNIT[match[2]]
    if seconds > LONGEST_DURATION_S:
        raise ValueError("a duration of ten years at most")
    return seconds


def positive_duration_s(text: str) -> float:
    seconds = duration_s(text)
    if seconds == 0:
        raise ValueError("a duration above zero")
    return seconds


def hang_timeout_s(text: str) -> float | Literal["auto"] | None:
    word = text.strip().lower()
    if word == "auto":
        return "auto"
    if word == "off":
        return None
    try:
        return duration_s(word) or None
    except ValueError:
        raise ValueError("auto, off, or a duration such as 90s or 10m") from None


def name(text: str) -> str:
    if len(text) > MAX_NAME_CHARS or not text.isprintable():
        raise ValueError(f"at most {MAX_NAME_CHARS} printable characters")
    return text


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text

    return read


def node_range(text: str) -> tuple[int, int]:
    expected = "N or MIN:MAX, with 0 < MIN <= MAX"
    bounds = [_integer(part, 1, MAX_COUNT, expected) for part in text.split(":")]
    if len(bounds) > 2 or bounds[0] > bounds[-1]:
        raise ValueError(expected)
    return bounds[0], bounds[-1]


def endpoint(text: str, default_port: int | None, default_host: str = "localhost") -> Endpoint:
    match = _ENDPOINT.fullmatch(text.strip())
    if not match or (match["port"] is None and default_port is None):
        raise ValueError("HOST:PORT, with an IPv6 address in brackets")
    found = match["v6"] or match["name"] or default_host
    if len(found) > 254 or not all(0 < len(label) < 64 for label in found.removesuffix(".").split(".")):
        raise ValueError("a valid host name")
    return Endpoint(found, port(match["port"] or str(default_port)))


def host(text: str) -> str:
    """A name or an address. IPv6 may come with or without its brackets."""
    bare_v6 = text.count(":") > 1 and not text.startswith("[")
    try:
        return endpoint(f"[{text}]:0" if bare_v6 else f"{text}:0", None).host
    except ValueError:
        raise ValueError("a host name or an address, without a port") from None


def listening_address(text: str) -> Endpoint:
    return endpoint(text, None, default_host="0.0.0.0")


def streams(text: str) -> int | dict[int, int]:
    expected = "0 (none), 1 (stdout), 2 (stderr), 3 (both), or LOCAL_RANK:VALUE pairs such as 0:1,1:3"
    if ":" not in text:
        return _integer(text, 0, 3, expected)
    pairs = (pair.partition(":") for pair in text.split(","))
    return {_integer(rank, 0, 2**31, expected): _integer(bits, 0, 3, expected) for rank, _, bits in pairs}


def local_ranks(text: str) -> frozenset[int]:
    return frozenset(_integer(rank, 0, 2**31, "local ranks such as 0,1,2") for rank in text.split(","))


def substrings(text: str) -> tuple[str, ...]:
    """A comma list in which `,,` is a comma of the text."""
    return tuple(item.replace("\0", ",") for item in text.replace(",,", "\0").split(","))


def modules(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(",") if name.strip())
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError("names as they follow `import`, such as timm or sklearn")
    return names


def signal_names(text: str) -> tuple[str, ...]:
    names = (item.strip().upper() for item in text.split(","))
    return tuple(dict.fromkeys(name if name.startswith("SIG") else f"SIG{name}" for name in names if name))


def is_catchable(signal_name: str) -> bool:
    return signal_name in signal.Signals.__members__ and signal_name not in ("SIGKILL", "SIGSTOP")


def words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError:
        raise ValueError("words as a shell would split them, with every quote closed") from None


def resume_template(text: str) -> tuple[str, ...]:
    """The words of --resume-arg, in which {} and {step} are the only placeholders.

    Braces around anything but a word are the script's own, as in JSON, and so is Hydra's `${name}`.
    """
    if set(re.findall(r"(?<!\$)\{(\w+)(:[^{}]*)?\}", text)) - {("step", "")}:
        raise ValueError("arguments whose only placeholders are {} for the path and {step} for the step")
    return words(text)


def pattern(text: str) -> str:
    if text.startswith("/") or ".." in text.split("/") or (text and not text.strip("./")):
        raise ValueError("a pattern for something inside --checkpoint-dir, such as 'run-*.pt'")
    return text


def path(text: str) -> Path:
    """A path, with `~` expanded. No shell has done that for one that follows `=`, or stands in a file."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        return Path(text)


def log_dir(text: str) -> Path:
    return Path(text) if text == os.devnull else _folder(text, os.W_OK, "written")


def checkpoint_dir(text: str) -> Path:
    if "://" in text:
        raise ValueError("a folder on a mounted file system, since ftrun cannot look into an object store")
    return _folder(text, os.R_OK, "read")


def resume_from(text: str) -> str:
    if "://" in text:
        raise ValueError("none, or a checkpoint on a mounted file system")
    return "none" if text.strip().lower() == "none" else os.path.abspath(path(text))


def _folder(text: str, access: int, verb: str) -> Path:
    """The absolute path of a folder with this access. It need not exist yet, if nothing stands in its way."""
    folder = Path(os.path.abspath(path(text)))
    existing = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    if not existing.is_dir():
        raise ValueError(f"a folder, but {quoted(str(existing))} is a file")
    needed = access if existing == folder or access == os.W_OK else 0
    if not os.access(existing, needed | os.X_OK):
        raise ValueError(f"a folder that can be {verb}, but permission on {quoted(str(existing))} is denied")
    return folder


def quoted(text: str) -> str:
    """The user's text as part of a one-line message."""
    return repr(text if len(text) <= 200 else f"{text[:200]}...")

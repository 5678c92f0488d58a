"""Error files in the format of torch.distributed.elastic's `@record`."""

from __future__ import annotations

import json
import os
from pathlib import Path

MAX_BYTES = 1 << 20


def read(path: Path) -> tuple[str, str]:
    """The exception and its traceback. Both are empty if the file is missing, half written or odd."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            message = json.loads(file.read(MAX_BYTES))["message"]
        if isinstance(message, str):
            return message, ""
        return str(message["message"]), str(message.get("extraInfo", {}).get("py_callstack", ""))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return "", ""


def write(path: Path, exception: str, traceback: str, at: float, exit_code: int | None = None) -> None:
    extra = {"py_callstack": traceback, "timestamp": str(int(at))}
    code = {} if exit_code is None else {"errorCode": exit_code}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"message": {"message": exception, "extraInfo": extra, **code}}))

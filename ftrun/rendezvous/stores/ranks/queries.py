"""The queries of torch's TCPStore, and whether the installed torch numbers them as we do."""

from __future__ import annotations

import importlib.util
import os
import re
from enum import IntEnum
from pathlib import Path

_HEADER = "include/torch/csrc/distributed/c10d/**/TCPStoreBackend.hpp"  # torch 2.14 has it in a subfolder
MAGIC = 0x3C85F7CE


class Query(IntEnum):
    VALIDATE = 0
    SET = 1
    COMPARE_SET = 2
    GET = 3
    ADD = 4
    CHECK = 5
    WAIT = 6
    GETNUMKEYS = 7
    DELETE_KEY = 8
    APPEND = 9
    MULTI_GET = 10
    MULTI_SET = 11
    CANCEL_WAIT = 12
    PING = 13
    QUEUE_PUSH = 14
    QUEUE_POP = 15
    QUEUE_LEN = 16
    LIST_KEYS = 17
    BARRIER = 18


def torch_is_known(folder: str | None) -> bool:
    """The torch in that folder, or else the one beside ftrun. Blocks, and does not import it.

    The protocol is private, but torch ships the header that declares it.
    """
    try:
        if folder is None and (spec := importlib.util.find_spec("torch")) and spec.origin:
            folder = os.path.dirname(spec.origin)
        return folder is not None and any(map(is_known, Path(folder).glob(_HEADER)))
    except (OSError, ValueError, ImportError):
        return False


def is_known(header: Path) -> bool:
    """An older torch may lack the last queries. One from before PING does not retry a connection that was closed."""
    text = re.sub(r"//.*", "", header.read_text())
    declared = re.search(r"enum class QueryType : uint8_t \{([^}]*)\}", text)
    names = declared[1].replace(",", " ").split() if declared else []
    is_prefix = names == [query.name for query in Query][: len(names)]
    return is_prefix and Query.PING.name in names and f"0x{MAGIC:X}" in text

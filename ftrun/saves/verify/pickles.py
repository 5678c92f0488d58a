"""Facts read from a pickle's bytes. Nothing is ever unpickled."""

from __future__ import annotations

import pickletools
import re
from collections import deque
from typing import BinaryIO, cast

_PUT = rb"(?:q.|r....|\x94)?"
_GET = rb"(?:h.|j....)"
_DEVICE = rb"(?:(?:X.\0\0\0|\x8c.)[a-z:0-9]+" + _PUT + b"|" + _GET + b")"
_ELEMENT_BYTES = {
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Float", "Int", "QInt32"), 4),
    **dict.fromkeys(("Double", "Long", "ComplexFloat"), 8),
    "ComplexDouble": 16,
}


def _string(text: str) -> bytes:
    length = re.escape(bytes([len(text)]))
    return b"(?:X" + length + rb"\0\0\0|\x8c" + length + b")" + text.encode() + _PUT


def _find(pickled: bytes, text: str, then: bytes) -> re.Match[bytes] | None:
    if text.encode() not in pickled:
        return None
    return re.search(_string(text) + then, pickled, re.DOTALL)


def refers_to_storage(pickled: bytes, key: int) -> bool:
    """Whether the pickle refers to the storage with this number.

    torch.save numbers storages from 0, and refers to one as ("storage", type, key, device, size).
    """
    return bool(_find(pickled, str(key), _DEVICE + rb"(?:K.|M..|J....|\x8a.{5,9})t" + _PUT + b"Q"))


def has_weights(pickled: bytes) -> bool:
    return any(word in pickled for word in (b"weight", b"state_dict", b"model"))


def has_optimizer(pickled: bytes) -> bool:
    return any(word in pickled for word in (b"param_groups", b"exp_avg", b"momentum_buffer"))


class _Bounded:
    """A file whose reads are capped at its size. A read reserves its memory first, and a damaged length may be huge."""

    def __init__(self, file: BinaryIO, size_bytes: int) -> None:
        self.readline = file.readline
        self.read = lambda count: file.read(min(count, size_bytes))


def legacy_size_bytes(file: BinaryIO, size_bytes: int) -> int:
    """How long a file in torch's legacy format must be: five pickles, then each storage after its 8-byte length.

    Raises ValueError if the pickles are cut.
    """
    storage_bytes: dict[object, int] = {}
    for _ in range(5):
        memo: dict[object, object] = {}
        recent: deque[object] = deque([None], maxlen=12)
        for opcode, argument, _position in pickletools.genops(cast(BinaryIO, _Bounded(file, size_bytes))):
            if opcode.name.endswith("PUT") or opcode.name == "MEMOIZE":
                memo[len(memo) if argument is None else argument] = recent[-1]
            elif opcode.name.endswith("GET"):
                recent.append(memo.get(argument))
            elif opcode.name == "STACK_GLOBAL" and len(recent) > 2:
                name = recent.pop()
                recent[-1] = name
            elif opcode.name == "BINPERSID":
                storage_bytes.update(_legacy_storage(list(recent)))
            elif opcode.name != "FRAME":
                recent.append(argument)
    return file.tell() + sum(8 + size for size in storage_bytes.values())


def _legacy_storage(values: list[object]) -> dict[object, int]:
    match values:
        case [*_, "storage", str(kind), key, _, int(elements), _, _]:
            element = re.split("[ .]", kind)[-1].removesuffix("Storage")
            return {key: elements * _ELEMENT_BYTES.get(element, 1)}
    return {}

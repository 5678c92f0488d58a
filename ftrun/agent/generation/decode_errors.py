"""Did a rank fail because a checkpoint's bytes could not be decoded?"""

from __future__ import annotations

import re

_PREFIX = re.compile(r"^\[(?:rank|default)\d+\]: ?", re.MULTILINE)
_FRAME = re.compile(r'\s+File "(.+)", line \d+, in (\S+)')
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(: |:?$)")

_TORCH_LOAD = re.compile(r"torch/serialization\.py:(load|_load|_legacy_load)$")
_DCP_READ = re.compile(r"torch/distributed/checkpoint/\w+\.py:(read_metadata|read_data)$")
_DECODING = re.compile(
    r"PytorchStreamReader failed|(_?pickle\.)?UnpicklingError|EOFError|UnicodeDecodeError|struct\.error|BadZipFile"
    r"|Invalid magic number|unexpected EOF|storage has wrong (byte )?size|record size \(\d+ bytes\) does not match"
    r"|Expected hasRecord\(|OSError: \[Errno 22\]"
)
_REFUSAL = re.compile(r"Unsupported (global|class)|safe_globals|Trying to (load unsupported|call)|(?i:memory|alloc)")
_GARBLED_PICKLE = re.compile(r"Unsupported operand (\d+)")
_REFUSED_OPCODES = {*b"01BC", *range(0x8B, 0x99)}  # a weights_only load may meet these in a sound file
_DCP_METADATA = re.compile(  # DCP keeps only the text of the error
    r"AssertionError: metadata is None;.* read failed: "
    r"(pickle data was truncated|Ran out of input|invalid load key|unpickling stack underflow|'utf-8' codec)"
)
_SAFETENSORS = re.compile(r"[\w.]*SafetensorError: .*(deserializing|[Hh]eader|MetadataIncomplete|InvalidOffset)")


def failed_to_decode(traceback_text: str) -> bool:
    """Whether the traceback shows a loader that failed on a file's bytes.

    This goes by the last exception, and by those that it was raised from or wraps.
    """
    for block in reversed(re.split(r"^.*Traceback \(most recent call last\):.*$", _clean(traceback_text), flags=re.M)):
        frames, message = _split(block)
        if _SAFETENSORS.match(message) or _DCP_METADATA.match(message):
            return True
        # torch 2.16 says this of a sound file in the old format too, but DCP never writes that format.
        if "not in the zipfile format" in message:
            return any(map(_DCP_READ.search, frames))
        if any(_TORCH_LOAD.search(frame) or _DCP_READ.search(frame) for frame in frames):
            return _is_decoding(message, frames[-1])
        if frames and not _may_wrap(traceback_text):
            return False
    return False


def _clean(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", _PREFIX.sub("", text))


def _may_wrap(text: str) -> bool:
    return "was the direct cause of the following exception" in text or "CheckpointException" in text


def _split(block: str) -> tuple[list[str], str]:
    """Split one traceback into its frames, each as "file:function", and the exception's message."""
    frames = []
    lines = block.splitlines()
    for index, line in enumerate(lines):
        if frame := _FRAME.match(line):
            frames.append(f"{frame[1]}:{frame[2]}")
        elif frames and _EXCEPTION.match(line):
            return frames, "\n".join(lines[index:])
    return frames, ""


def _is_decoding(message: str, innermost: str) -> bool:
    """Whether the loader's error means damaged bytes, and not a refusal to unpickle or a lack of memory."""
    if "Weights only load failed" in message:
        operand = _GARBLED_PICKLE.search(message)
        return bool(operand and int(operand[1]) not in _REFUSED_OPCODES)
    first_line = message.partition("\n")[0]
    if "_weights_only_unpickler.py" in innermost and first_line.startswith(("IndexError", "KeyError")):
        return True
    return bool(_DECODING.search(first_line)) and not _REFUSAL.search(first_line)

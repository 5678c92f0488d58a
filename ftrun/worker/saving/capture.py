"""Learning what files a framework would write, without its tensors being serialised or copied.

While the framework saves into an empty folder, `torch.save` and safetensors write nothing. Each call yields a
`Contents`: the bytes of that file, with a tensor in place of its numbers. Small files, and those of any other writer,
really are written, and are read back.
"""

from __future__ import annotations

import functools
import io
import json
import mmap
import os
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from ftrun.worker.saving.digests import has_plain_numbers

Contents = list[tuple[bytes, torch.Tensor | None]]  # some bytes, and then perhaps a tensor's numbers
_SAFETENSORS_WRITERS = {
    "safetensors.torch": "save_file",
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
}
_SMALL_BYTES, _ALIGNMENT_BYTES = 1 << 16, 64


def capture(folder: Path, save: Callable[[], object]) -> dict[str, Contents]:
    """By their paths from the folder."""
    intercepted: dict[int, Contents] = {}  # by the inode of an empty file, which the framework is free to rename

    def instead(describe: Callable[..., Contents], original: Callable[..., Any]) -> Callable[..., Any]:
        def write(state: Any, *arguments: Any, **options: Any) -> Any:
            file = arguments[0] if arguments else options.get("f", options.get("filename"))
            if not (isinstance(file, str | os.PathLike) and os.fspath(file).startswith(f"{folder}/")):
                return original(state, *arguments, **options)
            with open(file, "wb") as empty:
                intercepted[os.fstat(empty.fileno()).st_ino] = describe(state, options.get("metadata"))
            return None

        return write

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch, "save", instead(lambda state, _: as_torch_file(state), torch.save)))
        for module, name in _SAFETENSORS_WRITERS.items():
            if original := vars(sys.modules[module]).get(name) if sys.modules.get(module) else None:
                stack.enter_context(patch.object(sys.modules[module], name, instead(_as_safetensors, original)))
        save()
    paths = (os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names)
    return {path[len(str(folder)) + 1 :]: intercepted.get(os.stat(path).st_ino) or contents_of(path) for path in paths}


def contents_of(path: str) -> Contents:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size <= _SMALL_BYTES:
            return [(file.read(), None)]
        return [(b"", torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8))]


def _as_safetensors(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None) -> Contents:
    names = {dtype: name for name, dtype in sys.modules["safetensors.torch"]._TYPES.items()}
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    ordered, offset = sorted(tensors.items(), key=lambda pair: -pair[1].itemsize), 0  # so that each is aligned
    for key, tensor in ordered:
        offsets = [offset, offset := offset + tensor.nbytes]
        header[key] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [(struct.pack("<Q", len(text)) + text, None), *((b"", tensor.detach()) for _, tensor in ordered)]


def as_torch_file(state: Any) -> Contents:
    """What `torch.save` would write. That takes ten times as long, even when it is told to skip the numbers."""
    pickled = io.BytesIO()
    pickler = _TorchFilePickler(pickled)
    pickler.dump(state)
    # A pickle may be followed by anything. With some room to grow, the archive around it is the same each time.
    room = 1 << max(pickled.tell().bit_length(), 12)
    first, *heads, ending = _archive((room, *(tensor.nbytes for tensor in pickler.tensors)))
    records = zip(heads, pickler.tensors, strict=True)
    return [(first + pickled.getvalue().ljust(room, b"\0"), None), *records, (ending, None)]


class _Numbers(tuple[Any, ...]):
    """Stands for a storage, as `torch.load` expects to be told of one."""


class _TorchFilePickler(pickle.Pickler):
    """Writes the pickle that `torch.save` would, and collects the tensors instead of copying their numbers."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[torch.Tensor] = []
        self._places: dict[tuple[int, int], _Numbers] = {}
        self._no_hooks: OrderedDict[int, Any] = OrderedDict()

    def persistent_id(self, value: Any) -> Any:
        return (
            tuple(value) if type(value) is _Numbers else self._of_storage(value) if type(value) in _STORAGES else None
        )

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not (has_plain_numbers(value) and value.is_contiguous()) or vars(value):
            return NotImplemented  # torch reduces it to its storage
        numbers = self._hold(value.detach() if value.requires_grad else value, torch.UntypedStorage, value.nbytes)
        arguments = numbers, 0, tuple(value.shape), value.stride(), value.requires_grad, self._no_hooks, value.dtype
        return torch._utils._rebuild_tensor_v3, arguments

    def _of_storage(self, storage: Any) -> Any:
        untyped = getattr(storage, "_untyped_storage", storage)
        whole = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
        if untyped is storage:
            return tuple(self._hold(whole, torch.UntypedStorage, whole.nbytes))
        return tuple(self._hold(whole, getattr(torch, storage._pickle_storage_type()), storage._size()))

    def _hold(self, tensor: torch.Tensor, kind: type, count: int) -> _Numbers:
        place = tensor.data_ptr(), tensor.nbytes
        if place not in self._places or self._places[place][1] is not kind or not tensor.nbytes:
            location = "cpu" if tensor.is_cpu else str(tensor.device)
            self._places[place] = _Numbers(("storage", kind, str(len(self.tensors)), location, count))
            self.tensors.append(tensor)
        return self._places[place]


_STORAGES = frozenset([torch.storage.TypedStorage, torch.UntypedStorage])


class _Gaps(io.RawIOBase):
    """Collects an archive's own bytes, which stand between its records."""

    def __init__(self) -> None:
        self.pieces, self._position = [b""], 0

    def write(self, data: Any) -> int:
        self.pieces[-1] += data
        self._position += len(data)
        return len(data)

    def skip(self, size_bytes: int) -> None:
        self.pieces.append(b"")
        self._position += size_bytes

    def tell(self) -> int:
        return self._position


@functools.lru_cache(maxsize=16)
def _archive(sizes: tuple[int, ...]) -> list[bytes]:
    """The bytes before each record, and after the last. It has no checksums, as torch allows and does not look for."""
    gaps = _Gaps()
    with zipfile.ZipFile(gaps, "w") as archive:
        for name, size_bytes in zip(("data.pkl", *(f"data/{n}" for n in range(len(sizes) - 1))), sizes, strict=True):
            record = zipfile.ZipInfo(f"archive/{name}")
            record.file_size = record.compress_size = size_bytes
            record.CRC, record.header_offset = 0, gaps.tell()
            padding = -(gaps.tell() + len(record.FileHeader()) + 4) % _ALIGNMENT_BYTES
            record.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            gaps.write(record.FileHeader())
            gaps.skip(size_bytes)
            record.extra = b""
            archive.filelist.append(record)
        archive.start_dir = gaps.tell()
        archive.writestr("archive/byteorder", sys.byteorder)
        archive.writestr("archive/version", "3\n")
    return gaps.pieces

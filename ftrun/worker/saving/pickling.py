"""Pickling a script's objects, so that a restarted script gets them back as parts of what it has built again."""

from __future__ import annotations

import enum
import io
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ftrun.worker.saving.digests import has_plain_numbers

Packed = tuple[bytes, list[torch.Tensor]]  # a pickle, and the tensors that it refers to by their numbers
ATOMS = (int, float, complex, str, bytes, bool, type(None), range, torch.dtype, torch.device, torch.Size, enum.Enum)


class Unsavable(Exception):
    """Something has changed that no snapshot can hold. The message says what."""


class Packer:
    """Packs values that may refer to what the script's set-up has built.

    `paths` has the path of each such object by its id, and `find` leads from a path back to the object. `tensors` are
    the tensors among those objects, of which a new tensor may be a view.
    """

    def __init__(self, paths: Mapping[int, Any], find: Callable[[Any], Any], tensors: Sequence[torch.Tensor]) -> None:
        self.paths, self.find = paths, find
        self._devices = list(dict.fromkeys(tensor.device for tensor in tensors))
        self._owners = dict(filter(None, map(_as_owner, tensors)))

    def pack(self, value: Any) -> Packed:
        file = io.BytesIO()
        pickler = _Pickler(file, self)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
            raise Unsavable(f"cannot be saved ({error})") from None
        return file.getvalue(), pickler.tensors

    def unpack(self, packed: Packed) -> Any:
        return _Unpickler(packed, self).load()

    def own_device(self, device: torch.device) -> torch.device:
        """Where to put a tensor that was on that device. A restarted rank may have another GPU than before."""
        alike = [it for it in self._devices if it.type == device.type]
        return device if device in alike or not alike else alike[0]

    def owner_of(self, storage: tuple[int, torch.dtype]) -> torch.Tensor | None:
        """The set-up's tensor that fills this storage, unless it has been given other memory since."""
        owner = self._owners.get(storage)
        return owner if owner is not None and owner.data_ptr() == storage[0] else None


def _as_owner(tensor: torch.Tensor) -> tuple[tuple[int, torch.dtype], torch.Tensor] | None:
    """A tensor that fills its storage, by that storage. Other tensors there are views of it."""
    if has_plain_numbers(tensor) and tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes():
        return (tensor.data_ptr(), tensor.dtype), tensor
    return None


class _Pickler(pickle.Pickler):
    """Refers to the heap's objects by their paths, and sets tensors apart so that they are only copied."""

    def __init__(self, file: io.BytesIO, packer: Packer) -> None:
        super().__init__(file, protocol=5)
        self._packer = packer
        self.tensors: list[torch.Tensor] = []
        self._seen: dict[int, tuple[torch.Tensor, Any]] = {}
        self._owners: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS or kind is tuple:
            return None
        if id(value) in self._packer.paths:
            return "known", self._packer.paths[id(value)]
        if issubclass(kind, torch.Tensor):
            if id(value) not in self._seen:
                self._seen[id(value)] = value, self._of_tensor(value)
            return self._seen[id(value)][1]
        if kind is weakref.ref:
            return "weak", value()
        if issubclass(kind, torch.nn.parallel.DistributedDataParallel):
            raise Unsavable("is a DistributedDataParallel that was made while training")
        return None

    def _of_tensor(self, tensor: torch.Tensor) -> Any:
        if hasattr(tensor, "_local_tensor"):
            raise Unsavable("holds a DTensor that was made while training")
        if not has_plain_numbers(tensor):
            return None
        storage = tensor.untyped_storage().data_ptr(), tensor.dtype
        owner = self._packer.owner_of(storage)
        owner = self._owners.get(storage) if owner is None else owner
        if owner is not None:
            return "view", owner, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        if _as_owner(tensor):
            self._owners[storage] = tensor
        self.tensors.append(tensor.detach().contiguous())
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return "new", len(self.tensors) - 1, tensor.device, tensor.is_leaf and tensor.requires_grad, is_parameter


class _Unpickler(pickle.Unpickler):
    """Leads the references of `_Pickler` to this process's objects, and puts new tensors back on their devices."""

    def __init__(self, packed: Packed, packer: Packer) -> None:
        super().__init__(io.BytesIO(packed[0]))
        self._tensors, self._packer = packed[1], packer
        self._made: dict[int, torch.Tensor] = {}

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case "known", path:
                return self._packer.find(path)
            case "weak", target:
                return weakref.ref(set() if target is None else target)
            case "view", owner, shape, stride, offset:
                return owner.detach().as_strided(shape, stride, offset)
        _, number, device, requires_grad, is_parameter = reference
        if number not in self._made:
            tensor = self._tensors[number].to(self._packer.own_device(device), copy=True)
            made = torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
            self._made[number] = made
        return self._made[number]

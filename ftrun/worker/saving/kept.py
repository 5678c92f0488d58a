"""All that a script keeps in objects, as the engine wants it: tensors by name, and the rest packed."""

from __future__ import annotations

import io
import queue
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils import data

from ftrun.worker.saving import files, loaders, streams
from ftrun.worker.saving.digests import ODD, is_odd, local, read, shared_numbers
from ftrun.worker.saving.objects import MISSING, Heap, Path, is_array, words_for
from ftrun.worker.saving.pickling import Packed, Unsavable

Frames = Mapping[str, Mapping[str, Any]]
TOOL_PACKAGES = frozenset(
    """tqdm rich fastprogress wandb mlflow comet_ml neptune clearml aim swanlab trackio tensorboard tensorboardX loguru
    matplotlib psutil logging threading _thread concurrent multiprocessing contextlib subprocess socket tempfile
    _csv csv re _io ftrun""".split()  # noqa: SIM905
)
_STATE_OF_TORCH = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_DATA = (data.DataLoader, data.Dataset, data.Sampler)
_MAX_TENSORS_IN_ONE = 512  # more in one container are rows of data
_ITEMS_FOR_EACH_STEP = 256  # that a stream may have given at most


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


class Kept:
    """Saves and restores a script's objects, along with the positions of its iterators and of the files that it reads.

    A subclass says which attributes count as state. `steps` tells how far the training has come, or is to come.
    """

    def __init__(self, roots: Mapping[str, Any], steps: Callable[[], int]) -> None:
        self.steps = steps
        self.heap = Heap(roots, self)
        self.has_left_tools_out = False
        self.made_again: set[int] = set()  # the ids of new iterators that the way back to a snapshot would also make
        self._streams = {path: it for path, it in self.heap.objects.items() if _is_followed_stream(it)}
        self._files, self._queues = self.heap.of_type(io.IOBase), self.heap.of_type((queue.Queue, queue.SimpleQueue))
        self._positions = {path: self._position(path) for path in (*self._streams, *self._files)}
        self.may_jump = not any(map(streams.keeps_items, self._streams.values()))
        self.heap.always_save(lambda _name, value: bool(loaders.place_of(value)))
        self._tensors, self._rows = self._loose_tensors()
        self._first_marks = self._marks_of_rows()

    def attributes(self, value: Any) -> dict[str, Any] | None:
        raise NotImplementedError

    def frames(self) -> Frames:
        return {}

    def set_frames(self, values: Frames) -> None:
        pass

    def _loose_tensors(self) -> tuple[dict[str, torch.Tensor], dict[Path, torch.Tensor]]:
        """Finds the tensors and arrays that belong to no module. Returns those to copy, and the rest.

        Rows of data are too many to copy, and odd tensors cannot be. A change in one of those ends the snapshots.
        """
        heap, loose, rows = self.heap, {}, {}
        modules = [inner for module in heap.of_type(torch.nn.Module).values() for inner in module.modules()]
        owned = {id(it) for module in modules for it in (*module._parameters.values(), *module._buffers.values())}
        most = max(_MAX_TENSORS_IN_ONE, len(owned))  # an average of the weights has as many as the model
        for path, value in heap.objects.items():
            if id(value) in owned or (tensor := _as_tensor(value)) is None:
                continue
            if _is_among_many(heap, path, most) or is_odd(tensor):
                rows[path] = tensor
            elif not _is_expanded(tensor):
                loose[".".join(map(str, path))] = tensor
        return loose, rows

    def _marks_of_rows(self) -> dict[Path, int]:
        """A tensor's version misses a change through `.data` or NumPy, so it serves only where no checksum can."""
        plain = {path: local(it) for path, it in self._rows.items() if not (is_odd(it) or _is_expanded(it))}
        versions = {path: it._version for path, it in self._rows.items() if not it.is_inference()}
        return versions | read(plain).sums  # type: ignore[arg-type, return-value]

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self._tensors

    def _position(self, path: Path) -> Any:
        """Where an iterator or a file that the set-up has made now stands. None if that does not show."""
        value = self.heap.objects[path]
        with suppress(Unsavable, OSError, ValueError):
            if path in self._streams:
                return streams.position(value)
            if value.readable() and value.seekable():
                return files.position(value)
        return None

    def capture(self, checks_rows: bool = True) -> Packed:
        """Checking the rows of data reads them all, and need be done only once for each snapshot."""
        frames, moved = self.frames(), {}
        for path in self._queues:
            raise Unsavable(f"{words_for(path)} is a queue, so another thread may hold some state")
        for path, mark in self._marks_of_rows().items() if checks_rows else ():
            if mark != self._first_marks[path]:
                raise Unsavable(f"{words_for(path)} has changed, and is {ODD} or one of too many to follow")
        for path, first in self._positions.items():
            now = self._position(path)
            if (now != first or (now is None and path in self._streams)) and self.heap.is_in_place(path, frames):
                if now in (None, files.HIDDEN):
                    raise Unsavable(f"the position of {words_for(path)} does not show")
                moved[path] = streams.note(self._streams[path], self.heap.can_save) if path in self._streams else now
        return self.heap.capture(frames, moved)

    def restore(self, packed: Packed) -> None:
        self.set_frames(self.heap.restore(packed, self.frames(), self._catch_up))

    def _catch_up(self, moved: dict[Path, Any]) -> None:
        for path, wanted in moved.items():
            if isinstance(value := self.heap.find(path), io.IOBase):
                files.go_to(value, wanted)
            else:
                self.advance(value, wanted, repeats_passes=True)

    def advance(self, stream: Any, wanted: streams.Note, repeats_passes: bool) -> None:
        with loaders.skipping(self.may_jump and not streams.keeps_items(stream), repeats_passes):
            streams.catch_up(stream, wanted, _ITEMS_FOR_EACH_STEP * (self.steps() + 1))

    def is_tool(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, (io.IOBase, BaseException, types.ModuleType, types.TracebackType, *_DATA)):
            return True
        is_torchs_tool = package_of(kind) == "torch" and not issubclass(kind, _STATE_OF_TORCH)
        is_torchs_tool &= not kind.__module__.startswith("torch.distributions") and kind is not torch.Generator
        return is_torchs_tool or any(package_of(base) in TOOL_PACKAGES for base in kind.__mro__)

    def stand_in(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            return "function", value.__qualname__, value.__code__.co_firstlineno
        if isinstance(value, io.IOBase) and not value.closed and value.readable():
            raise Unsavable("a file that it is reading")
        if not hasattr(type(value), "__next__") or isinstance(value, io.IOBase) or _is_used_up(value):
            return ("tool",)
        source = _source_of(value)
        source = source if source is not None and self.heap.knows(source) else None
        if source is None and id(value) not in self.made_again:
            raise Unsavable(f"a {type(value).__name__} that it has made while training")
        return "stream", source, streams.note(value, self.heap.can_save)

    def bring_back(self, stand_in: Any, live: Any, is_variable: bool) -> Any:
        match stand_in:
            case "stream", source, wanted:
                passes = streams.passes_in(wanted[0])
                if source is not None and not all(map(loaders.was_under_way, passes)):
                    return live  # it is from an earlier turn's head, and has been replaced since
                if source is not None and not (
                    passes and streams.is_stream(live) and passes == streams.passes_in(streams.position(live))
                ):
                    with loaders.skipping(self.may_jump):
                        live = iter(source)
                if live is MISSING:
                    raise LookupError("an iterator is missing")
                self.advance(live, wanted, repeats_passes=source is None)
            case "function", name, line if not (live is MISSING and is_variable):
                if not isinstance(live, types.FunctionType) or self.stand_in(live) != stand_in:
                    raise LookupError(f"{name} of line {line} is missing")
            case _:
                self.has_left_tools_out = True
        return live


def _is_followed_stream(value: Any) -> bool:
    """A loader's own iterator is made anew instead, which can jump."""
    is_unknown = package_of(type(value)) in ("torch", "torchdata", "_csv") and hasattr(type(value), "__next__")
    return (streams.is_stream(value) or is_unknown) and not loaders.place_of(value)


def _is_used_up(value: Any) -> bool:
    return type(value) is types.GeneratorType and value.gi_frame is None


def _source_of(stream: Any) -> Any:
    """What `iter` made it from, where that shows."""
    if loaders.place_of(stream):
        return loaders.loader_of(stream)
    if type(stream) is types.GeneratorType and stream.gi_frame and stream.__name__ == "__iter__":
        return stream.gi_frame.f_locals.get("self")
    return None


def _as_tensor(value: Any) -> torch.Tensor | None:
    """One that has the value's own memory, if that holds numbers which may change."""
    if issubclass(type(value), torch.Tensor):
        return None if torch.nn.parameter.is_lazy(value) else value
    if is_array(value) and value.flags.writeable and not hasattr(value, "_mmap"):
        with suppress(TypeError, ValueError):  # it holds texts or objects
            return torch.from_numpy(value)
    return shared_numbers(value)


def _is_expanded(tensor: torch.Tensor) -> bool:
    """It repeats the numbers of another tensor, and cannot be written to."""
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _is_among_many(heap: Heap, path: Path, most: int) -> bool:
    holders = (heap.objects.get(path[:depth]) for depth in range(1, len(path)))
    return any(type(it) in (list, tuple, dict) and len(it) > most for it in holders)  # type: ignore[arg-type]

"""The state of a training under --autosave: naming it, taking its digests, and repairing it after a resume.

A framework's checkpoint may lack some of it, or load it wrongly. So each snapshot also describes every tensor, and says
where its bytes are. After the framework has loaded what it can, any tensor that differs is read again from there.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec
import torch

from ftrun.worker.saving import loaders, randomness
from ftrun.worker.saving.buckets import GradientOrder
from ftrun.worker.saving.digests import Reading, digest, has_plain_numbers, local, read
from ftrun.worker.saving.image import as_buffer
from ftrun.worker.saving.pickling import Packed, Unsavable
from ftrun.worker.saving.requests import hook

# A tensor's key begins with its kind.
WEIGHT, BUFFER, GRADIENT, MOMENT, OTHER = "weight", "buffer", "gradient", "optimizer", "other"
DATA = "the place in the data"
_MAX_UNSEEDED_BYTES = 64 << 20


class Objects(Protocol):
    """Whatever state is in neither a model nor an optimizer."""

    @property
    def has_left_tools_out(self) -> bool:
        """Of what it has restored, such as an open file."""

    def tensors(self) -> Mapping[str, torch.Tensor]: ...
    def capture(self) -> Packed: ...
    def restore(self, packed: Packed) -> None: ...


@dataclass(frozen=True)
class Subject:
    """What an adapter tells the engine about the training that it serves."""

    save: Callable[[Path], str]  # a checkpoint into that folder; returns the name of the file or folder that it made
    models: Mapping[str, torch.nn.Module]
    optimizers: Sequence[Any]
    objects: Objects
    schedules: Callable[[], Sequence[Any]] = tuple
    wrappers: Sequence[torch.nn.Module] = ()  # such as DDP, where that is not among the models
    # Into the checkpoint's folder, the files that `save` leaves out: those in which only the weights ever change.
    save_weights: Callable[[Path], None] | None = None
    is_sharded: bool = False  # the framework gathers or splits the state as it saves, so its files are copied whole
    has_collectives: bool = True  # its `save` may have some


class Described(msgspec.Struct, frozen=True, array_like=True):
    """One tensor, as it was at the snapshot."""

    blob: str  # empty if it was left out
    sum: int
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_on_cpu: bool


@dataclass
class Saved:
    """One rank's state, but for the numbers of its tensors. Autosaves store its fields, so never rename one."""

    random: randomness.RandomState = ()
    places: list[dict[str, Any]] = field(default_factory=list)
    dataset_changes: dict[int, int] = field(default_factory=dict)  # see `DatasetWatch`
    tensors: bytes = b""  # a Described for each key
    groups: list[list[dict[str, Any]]] = field(default_factory=list)  # of each optimizer, without the parameters
    plain_moments: dict[tuple[int, int, str], Any] = field(default_factory=dict)  # of its state, but no tensors
    schedules: list[Any] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    shared: dict[str, str] = field(default_factory=dict)  # for a tensor's key, that of another with the same memory
    evaluating: list[str] = field(default_factory=list)  # modules
    gradient_orders: list[list[int]] = field(default_factory=list)
    extra: Any = None  # the adapter's
    objects: Packed | None = None

    def as_file(self) -> dict[str, Any]:
        return {"state": pickle.dumps(vars(self) | {"objects": None}), "objects": self.objects}

    @classmethod
    def from_file(cls, file: Any) -> Saved:
        stored = torch.load(file, "cpu", weights_only=False)
        return cls(**pickle.loads(stored["state"]) | {"objects": stored["objects"]})


def kind_of(key: str) -> str:
    return key.partition("/")[0]


class LiveState:
    """Reads, describes and repairs the state that a `Subject` names, as it is in this process."""

    def __init__(self, subject: Subject, dataset_changes: Callable[[], dict[int, int]] = dict) -> None:
        self.subject, self._dataset_changes = subject, dataset_changes
        self._order = GradientOrder([*subject.models.values(), *subject.wrappers])
        self._first: dict[str, int] = {}  # the checksums of tensors that the set-up would make again, as it made them
        self._layers: set[str] = set()
        self._find_parts()
        self.excused: set[str] = set()  # they were not finite from the start, as a mask may be

    def note_start(self, saved: Saved | None) -> None:
        """Notes the state with which training begins, after any resume. What stays as it is now need not be copied."""
        tensors = self.tensors()
        reading = read(tensors, must_be_finite=tensors)
        held = {key for key, it in _described(saved).items() if it.blob} if saved else set()
        if not hook().is_set_up_seeded():  # so it would make other tensors. Large ones have come from a file, though.
            by_size = sorted(tensors, key=lambda key: tensors[key].nbytes)
            totals = itertools.accumulate(tensors[key].nbytes for key in by_size)
            held |= {key for key, total in zip(by_size, totals, strict=True) if total <= _MAX_UNSEEDED_BYTES}
        self._first = {key: total for key, total in reading.sums.items() if key not in held}
        self.excused, self._layers = reading.not_finite, self._names_of_weights()

    def _names_of_weights(self) -> set[str]:
        weights = {
            f"{path}/{name}": it for path, module in self._modules.items() for name, it in module._parameters.items()
        }
        hooked = (key for key, it in weights.items() if getattr(it, "_backward_hooks", None))
        return {f"the weight {key}" for key in weights} | {f"a hook on {key}" for key in hooked}

    def _find_parts(self) -> None:
        """Walks the models. That is slow, so the other methods go by what it found last."""
        models = self.subject.models.items()
        self._modules = {f"{name}/{path}": it for name, top in models for path, it in top.named_modules()}
        unique: dict[int, tuple[str, torch.nn.Parameter]] = {}
        for path, module in self._modules.items():
            for name, weight in module._parameters.items():
                if weight is not None and not torch.nn.parameter.is_lazy(weight):
                    unique.setdefault(id(weight), (f"{WEIGHT}/{path}/{name}", weight))
        self._weights = dict(unique.values())

    def _moments(self) -> dict[tuple[int, int, str], Any]:
        found = {}
        for number, optimizer in enumerate(self.subject.optimizers):
            states = getattr(optimizer, "state", {})
            for index, weight in enumerate(_parameters_of(optimizer)):
                if type(state := states.get(weight)) is dict:
                    found.update({(number, index, name): it for name, it in state.items()})
        return found

    def tensors(self) -> dict[str, torch.Tensor]:
        """All plain tensors of the state, by key. Of a sharded one, it gives the part that this rank holds."""
        self._find_parts()
        shards = ((key, local(it)) for key, it in self._originals().items() if isinstance(it, torch.Tensor))
        return {key: shard for key, shard in shards if has_plain_numbers(shard)}

    def _originals(self) -> dict[str, Any]:
        found: dict[str, Any] = dict(self._weights)
        for path, module in self._modules.items():
            found.update({f"{BUFFER}/{path}/{name}": it for name, it in module._buffers.items()})
        found.update({f"{MOMENT}/{number}/{index}/{name}": it for (number, index, name), it in self._moments().items()})
        if not self.subject.is_sharded:
            found.update({f"{GRADIENT}/{key}": weight.grad for key, weight in self._weights.items()})
        found.update({f"{OTHER}/{key}": tensor for key, tensor in self.subject.objects.tensors().items()})
        return found

    def read(self, tensors: Mapping[str, torch.Tensor]) -> Reading:
        trained = {key for key, weight in self._weights.items() if weight.requires_grad}
        return read(tensors, (trained | {key for key in tensors if kind_of(key) == MOMENT}) - self.excused)

    def must_hold(self, key: str, total: int) -> bool:
        """Whether a snapshot must copy this tensor. A restart makes some again, such as frozen weights."""
        if self.subject.is_sharded and kind_of(key) in (WEIGHT, MOMENT):
            return False
        if self._first.get(key) != total:
            self._first.pop(key, None)
        return key not in self._first or kind_of(key) in (MOMENT, GRADIENT)

    def ids_of_frozen_weights(self) -> set[int]:
        """Of those that a restart makes again, as `must_hold` last found."""
        return {id(it) for key, it in self._weights.items() if key in self._first and not it.requires_grad}

    def describe(self, tensors: Mapping[str, torch.Tensor], sums: Mapping[str, int], blobs: Mapping[str, str]) -> Saved:
        """Everything but the tensors' numbers. Raises Unsavable if no resume could bring the model back."""
        if new := self._names_of_weights() - self._layers:  # as by pruning
            raise Unsavable(f"the model has gained {min(new)}, which its set-up would not make")
        if hidden := next(filter(randomness.has_hidden_generator, self._modules.values()), None):
            raise Unsavable(
                f"cuDNN keeps the random state of the dropout in {hidden} to itself, so no resume could repeat it "
                "(torch.nn.Dropout between single layers can be saved)"
            )
        described = {
            key: Described(blobs.get(key, ""), sums[key], str(it.dtype), tuple(it.shape), it.stride(), it.is_cpu)
            for key, it in tensors.items()
        }
        return Saved(
            random=randomness.get_states(gpu_generators_of(tensors)),
            places=loaders.places(),
            dataset_changes=self._dataset_changes(),
            tensors=msgspec.msgpack.encode(described),
            groups=[list(map(_settings_of, _groups_of(optimizer))) for optimizer in self.subject.optimizers],
            plain_moments={key: it for key, it in self._moments().items() if not isinstance(it, torch.Tensor)},
            schedules=[schedule.state_dict() for schedule in self.subject.schedules()],
            frozen=[key for key, weight in self._weights.items() if not weight.requires_grad],
            shared={} if self.subject.is_sharded else _sharing_among(tensors),
            evaluating=[path for path, module in self._modules.items() if not module.training],
            gradient_orders=self._order.orders,
            objects=self.subject.objects.capture(),
        )

    def digests(self, sums: Mapping[str, int]) -> dict[str, int]:
        """One digest for each part of the state, under the words that name that part in a message."""

        def of(*kinds: str) -> int:  # a framework that shards an optimizer need not load its state in the same order
            return digest(sorted(total for key, total in sums.items() if total and kind_of(key) in kinds))

        groups = [group for optimizer in self.subject.optimizers for group in _groups_of(optimizer)]
        rates = [float(group.get("lr") or 0) for group in groups]
        return {
            "the weights": of(WEIGHT, BUFFER),
            "the optimizer's state": of(MOMENT),
            "the schedule": digest([rates, *(_numbers_in(it.state_dict()) for it in self.subject.schedules())]),
            "the random state": digest(randomness.get_state(torch.default_generator)),
        }

    @torch.no_grad()
    def repair(self, saved: Saved, find: Callable[[str], tuple[Path, int]]) -> dict[str, int]:
        """Reads each tensor that differs from the saved one again. `find` gives a blob's file and offset.

        Returns the checksums of all tensors, as they are afterwards.
        """
        self._order.repeat(saved.gradient_orders)
        self._find_parts()
        described, frozen = _described(saved), set(saved.frozen)
        for key, weight in self._weights.items():
            weight.requires_grad_(key not in frozen)
            weight.grad = weight.grad if f"{GRADIENT}/{key}" in described or self.subject.is_sharded else None
        tensors = self.tensors()
        sums = read(tensors).sums
        wrong = [key for key, it in described.items() if it.blob and not _is_like(tensors.get(key), sums.get(key), it)]
        others = (key for key in described.keys() & sums.keys() if kind_of(key) == OTHER)
        # A script that has loaded a checkpoint may keep its tensors, and has then loaded another one this time.
        changed = [] if hook().loaded_at else [key for key in others if sums[key] != described[key].sum]
        if left_out := set(changed) - set(wrong):
            raise LookupError(f"{min(left_out).partition('/')[2]} has other numbers")
        for key in wrong:
            numbers = _load(described[key], *find(described[key].blob))
            self._put(key, numbers, described[key].is_on_cpu, tensors.get(key))
        self._share_again(saved.shared)
        tensors = self.tensors()
        read_again = read({key: tensors[key] for key in wrong if key in tensors})
        return {key: sums.get(key, 0) for key in tensors} | read_again.sums

    def _share_again(self, shared: Mapping[str, str]) -> None:
        """After `teacher.data = student.data`, each step changes both."""
        originals = self._originals()
        groups = {first: [originals[first]] for first in shared.values()}
        for key, first in shared.items():
            groups[first].append(originals[key])
        for group in groups.values():
            leader = max(group, key=lambda it: it.requires_grad)  # an optimizer or a graph may know its address
            for tensor in group:
                if local(tensor).data_ptr() != local(leader).data_ptr():
                    tensor.data = leader.data

    def _put(self, key: str, saved: torch.Tensor, is_on_cpu: bool, live: Any) -> None:
        modules, weights = self._modules, self._weights
        kind, _, rest = key.partition("/")
        is_alike = live is not None and (live.dtype, live.shape) == (saved.dtype, saved.shape)
        if is_alike and (kind != MOMENT or live.stride() == saved.stride()):
            live.copy_(saved)
        elif kind == MOMENT:
            number, index, name = rest.split("/", 2)
            optimizer = self.subject.optimizers[int(number)]
            if int(index) >= len(_parameters_of(optimizer)):
                return  # a group that the script has added comes back with its objects, and another repair follows
            weight = _parameters_of(optimizer)[int(index)]
            optimizer.state[weight][name] = (
                saved if is_on_cpu and not saved.dim() else _placed(saved, weight, is_on_cpu)
            )
        elif kind == GRADIENT:
            weights[rest].grad = _placed(saved, weights[rest], is_on_cpu)
        elif kind == BUFFER:
            path, _, name = rest.rpartition("/")
            near = live if live is not None else next(modules[path].parameters(), next(iter(weights.values())))
            modules[path]._buffers[name] = saved if is_on_cpu else saved.to(near.device)
        else:
            raise LookupError(f"{rest} is missing, or has another shape")

    def restore_the_rest(self, saved: Saved) -> None:
        """Restores all but the tensors. It comes last, since the way to the place in the data draws random numbers."""
        subject, evaluating, tensors = self.subject, set(saved.evaluating), self.tensors()
        if saved.tensors:
            for path, module in self._modules.items():
                module.training = path not in evaluating
        for schedule, state in zip(subject.schedules(), saved.schedules, strict=False):
            if _numbers_in(schedule.state_dict()) != _numbers_in(state):
                schedule.load_state_dict(state)
        for optimizer, groups in zip(subject.optimizers, saved.groups, strict=False):
            for group, settings in zip(_groups_of(optimizer), groups, strict=False):
                # A rate that is a tensor may be part of a CUDA graph.
                rate = {"lr": group["lr"].fill_(settings["lr"])} if torch.is_tensor(group.get("lr")) else {}
                group.update(settings | rate)
        for (number, index, name), value in () if subject.is_sharded else saved.plain_moments.items():
            optimizer = subject.optimizers[number]
            optimizer.state[_parameters_of(optimizer)[index]][name] = value
        randomness.set_states(saved.random, gpu_generators_of(tensors))


def settings_digest(optimizers: Sequence[Any]) -> str:
    """A digest of the optimizers' kinds and settings. Take it before any state has been loaded into them."""
    groups = [(type(it).__name__, _numbers_in(_settings_of(group))) for it in optimizers for group in _groups_of(it)]
    return f"{digest(groups):08x}"


def _described(saved: Saved) -> dict[str, Described]:
    return msgspec.msgpack.decode(saved.tensors, type=dict[str, Described]) if saved.tensors else {}


def _sharing_among(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each tensor that lies just where an earlier one does, the key of that one."""
    firsts: dict[int, str] = {}
    shared = {}
    for key, tensor in tensors.items():
        if (first := firsts.setdefault(tensor.data_ptr(), key)) != key and tensor.numel():
            is_same = tensor.is_set_to(tensors[first]) and tensor.dtype == tensors[first].dtype
            shared.update({key: first} if is_same and kind_of(key) in (WEIGHT, BUFFER, OTHER) else {})
    return shared


def _groups_of(optimizer: Any) -> list[dict[str, Any]]:
    return list(getattr(optimizer, "param_groups", ()))


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in _groups_of(optimizer) for weight in group["params"]]


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """The settings in a parameter group, without the buffers that some optimizers also keep there."""
    rate = {"lr": float(group["lr"])} if torch.is_tensor(group.get("lr")) else {}
    return {name: it for name, it in group.items() if isinstance(it, int | float | str | tuple | None)} | rate


def _numbers_in(state: Any) -> list[tuple[str, Any]]:
    items = state.items() if isinstance(state, Mapping) else ()
    return sorted((str(name), it) for name, it in items if type(it) in (int, float) or name == "betas")


def gpu_generators_of(tensors: Mapping[str, torch.Tensor]) -> list[torch.Generator]:
    gpus = dict.fromkeys(tensor.device.index for tensor in tensors.values() if tensor.is_cuda)
    return [torch.cuda.default_generators[gpu] for gpu in gpus]


def _is_like(live: torch.Tensor | None, total: int | None, saved: Described) -> bool:
    return live is not None and (total, str(live.dtype), tuple(live.shape)) == (saved.sum, saved.dtype, saved.shape)


def _load(described: Described, path: Path, offset: int) -> torch.Tensor:
    dtype = getattr(torch, described.dtype.removeprefix("torch."))
    numbers = torch.empty(described.shape, dtype=dtype, device="cpu")
    with open(path, "rb") as file:
        file.seek(offset)
        if numbers.nbytes:
            file.readinto(as_buffer(numbers))
    if numbers.stride() == described.stride or 0 in described.stride:
        return numbers
    return torch.empty_strided(described.shape, described.stride, dtype=dtype, device="cpu").copy_(numbers)


def _placed(saved: torch.Tensor, weight: torch.Tensor, is_on_cpu: bool) -> torch.Tensor:
    """Puts a saved moment or gradient on its weight's device, and shards it like that weight."""
    if hasattr(weight, "_local_tensor") and saved.shape == local(weight).shape:
        sharded = torch.empty_like(weight, dtype=saved.dtype, requires_grad=False)
        local(sharded).copy_(saved)
        return sharded
    return saved if is_on_cpu else saved.to(weight.device)

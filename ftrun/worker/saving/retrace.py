"""Comparing the steps that are trained again after a resume with what they were the first time.

That catches state which nobody thought of saving. `ftrun.snapshots.steps` has the comparison.
"""

from __future__ import annotations

import functools
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ftrun.snapshots.steps import RANDOM, RATES, Step, differences
from ftrun.worker.hook import torch_parts
from ftrun.worker.saving import loaders, randomness
from ftrun.worker.saving.digests import digest, has_plain_numbers, local, spread

STEPS = 4  # after each snapshot
_PARAMETERS, _NUMBERS = 4, 8  # of the update that are kept


class Recorder:
    """Tells `on_step` of each of the next so many steps. The numbers of a GPU are told once they have arrived."""

    def __init__(self, on_step: Callable[[Step], None], steps: int = STEPS, waits: bool = False) -> None:
        _watch()
        self._on_step, self._left, self._waits = on_step, steps, waits
        self._losses: list[torch.Tensor] = []
        self._before: torch.Tensor | None = None
        self._on_their_way: deque[tuple[Step, torch.Tensor, Any]] = deque()
        self._moments: int | None = None
        self._batches_seen = loaders.last_batch[0]
        _recorders.append(self)

    def stop(self) -> None:
        _recorders[:] = [recorder for recorder in _recorders if recorder is not self]

    def note_loss(self, loss: Any) -> None:
        if self._left and isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(local(loss).float().sum())

    def before_step(self, optimizer: Any) -> None:
        self._before = _some_weights(optimizer) if self._left else None
        self._moments = _moments_digest(optimizer) if self._left and self._waits else None

    def after_step(self, optimizer: Any) -> None:
        if self._before is not None:
            self._send_for(optimizer, self._before)
            self._left, self._losses, self._before = self._left - 1, [], None
        while self._on_their_way and ((event := self._on_their_way[0][2]) is None or event.query()):
            step, numbers, _ = self._on_their_way.popleft()
            loss, *rest = numbers.tolist()
            weights, update = tuple(rest[: len(rest) // 2]), tuple(rest[len(rest) // 2 :])
            self._on_step(msgspec.structs.replace(step, loss=loss, weights=weights, update=update))
        if not (self._left or self._on_their_way):
            self.stop()

    def _send_for(self, optimizer: Any, before: torch.Tensor) -> None:
        loss = sum((it.to(before.device) for it in self._losses), before.new_zeros(1))
        numbers = torch.cat([loss, before, _some_weights(optimizer) - before])
        event = None
        if numbers.is_cuda:
            with torch.cuda.device(numbers.device):
                numbers, event = numbers.to("cpu", non_blocking=not self._waits), torch.cuda.Event()  # type: ignore[no-untyped-call]
                event.record()
                if self._waits:
                    event.synchronize()
        rates = [group.get("lr") for group in optimizer.param_groups]
        generators = (torch.default_generator, *randomness.gpu_generators())
        (count, samples), seen = loaders.last_batch, self._batches_seen
        self._batches_seen = count
        step = Step(
            moments=self._moments,
            samples=samples if count > seen else 0,
            rates=digest([float(rate) for rate in rates if isinstance(rate, int | float)]),
            random=sum(zlib.crc32(randomness.get_state(it)) for it in generators if _has_drawn(it)),
            on_gpu=event is not None,
        )
        self._on_their_way.append((step, numbers, event))


def _has_drawn(generator: torch.Generator) -> bool:
    """A rank may get another GPU after a restart, and has a generator for each that it can see."""
    return generator.device.type == "cpu" or generator.get_offset() > 0


def _some_parameters(optimizer: Any) -> list[torch.Tensor]:
    """Matrices from all over the model, where it has any."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    weights = [weight for weight in weights if weight.dim() > 1] or weights
    return weights[:: -max(1, len(weights) // _PARAMETERS)][:_PARAMETERS]


def _moments_digest(optimizer: Any) -> int:
    states = (optimizer.state.get(weight, {}) for weight in _some_parameters(optimizer))
    tensors = (local(it) for state in states for _, it in sorted(state.items()) if isinstance(it, torch.Tensor))
    return digest([spread(it, _NUMBERS).tolist() for it in tensors if has_plain_numbers(it)])


def _some_weights(optimizer: Any) -> torch.Tensor:
    chosen = map(local, _some_parameters(optimizer))
    numbers = [spread(it, _NUMBERS) for it in chosen if has_plain_numbers(it) and it.is_floating_point()]
    return torch.cat([it.to(numbers[0].device, torch.float32) for it in numbers]) if numbers else torch.zeros(0)


_recorders: list[Recorder] = []


def _is_recording() -> bool:
    """Not within a compiled step or a CUDA graph, of which the record would become a part."""
    return not torch.compiler.is_compiling() and bool(_recorders) and not is_capturing()


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]


@functools.cache
def _watch() -> None:
    def tell(method: Callable[[Recorder, Any], None], value: Any, *_: object) -> None:
        for recorder in list(_recorders) if _is_recording() else ():
            method(recorder, value)

    register_optimizer_step_pre_hook(functools.partial(tell, Recorder.before_step))
    register_optimizer_step_post_hook(functools.partial(tell, Recorder.after_step))
    backward = torch.Tensor.backward

    @functools.wraps(backward)
    def noting_backward(loss: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        tell(Recorder.note_loss, loss)
        return backward(loss, *arguments, **options)  # type: ignore[no-untyped-call]

    torch.Tensor.backward = noting_backward  # type: ignore[method-assign,assignment]


class Witness:
    """The steps that follow one snapshot. They are kept beside it, where they outlive the rank.

    `keep` stores them. With `first_run`, the steps are being trained again, and `on_difference` hears of what differs.
    Where a rank's loader cannot repeat its batches, it `has_other_samples`, and what follows from them is not compared.
    """

    def __init__(
        self,
        keep: Callable[[bytes], None],
        first_run: bytes = b"",
        on_difference: Callable[[int, list[str]], None] = lambda *_: None,
        has_other_samples: bool = False,
    ) -> None:
        self._has_other_samples = has_other_samples
        self._keep, self._on_difference = keep, on_difference
        self._first_run = msgspec.msgpack.decode(first_run, type=list[Step]) if first_run else []
        self._steps: list[Step] = []
        self._recorder = Recorder(self._hear, waits=bool(self._first_run))

    @property
    def to_compare(self) -> int:
        return len(self._first_run)

    @property
    def has_compared_all(self) -> bool:
        return len(self._steps) >= len(self._first_run)

    def stop(self) -> None:
        self._recorder.stop()

    def _hear(self, step: Step) -> None:
        number = len(self._steps)
        if number >= len(self._first_run):
            self._steps.append(msgspec.structs.replace(step, weights=()))
            self._keep(msgspec.msgpack.encode(self._steps))
            return
        self._steps.append(self._first_run[number])
        parts = differences(self._first_run[number], step, is_first=number == 0)
        if parts := [part for part in parts if part in (RATES, RANDOM) or not self._has_other_samples]:
            self._on_difference(number + 1, parts)


def rehearse(send: Callable[[str], None], steps: int) -> None:
    """Under --rehearse, the agent is told of each step, and compares those before its kill with the first after it."""
    if not torch_parts.lacks(torch_parts.SNAPSHOTS):
        loaders.watch()
    Recorder(lambda step: send(msgspec.msgpack.encode(step).hex()), steps, waits=True)

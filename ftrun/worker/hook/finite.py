"""Noticing when weights that were finite no longer are, or when a loss stays NaN under a GradScaler.

After a step, the norms of a few small weights are taken, and read once they have arrived from the GPU. NaN in one place
reaches all weights within a step or two. Before a save, all weights are looked at, so that no bad save passes.
"""

from __future__ import annotations

import atexit
import math
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import steps

_WATCHED, _NUMBERS_READ, _LOSSES_KEPT = 4, 32, 64
_RECOVERY_STEPS = 64  # between two looks at all weights, while some are not finite
_STRIDE, _SLOW_STEP_S = 4, 0.05  # after quicker steps than that, it looks only every so often, and at one weight
_QUICK_STEP_S = 0.025  # and after quicker ones than that, half as often
_STUCK_LOSSES = 8  # in a row, under a GradScaler

is_finite = True  # the weights of the optimizer that stepped last
# It is told what is not finite, by which step that was seen, and the step of this rank's first loss that was not.
on_alarm: Callable[[Any, int, int | None], None] = lambda *_: None  # noqa: E731
catch_up: Callable[[], None] = lambda: None  # noqa: E731  (on steps that no hook has told of)
# Each with the tick before it. They serve only to tell afterwards on which rank it began.
losses: deque[tuple[int, Any]] = deque(maxlen=_LOSSES_KEPT)


class _Later:
    """Whether some numbers are all finite, as soon as that can be told without waiting for a GPU."""

    def __init__(self, numbers: list[Any]) -> None:
        torch, self._event = sys.modules["torch"], None
        self._numbers = numbers
        if numbers[0].is_cuda:
            with torch.cuda.device(numbers[0].device):
                self._numbers = [torch.stack(numbers).to("cpu", non_blocking=True)]
                self._event = torch.cuda.current_stream().record_event()

    @property
    def has_arrived(self) -> bool:
        return self._event is None or bool(self._event.query())

    def are_finite(self) -> bool:
        return math.isfinite(sum(self._numbers[0].tolist() if self._event else map(float, self._numbers)))


class _Weights:
    """The watch on one optimizer's weights.

    Those that were not finite before its first step do not count. Nor does infinity in one that was never trained while
    it was finite: that is a mask, which the script has set up or unfrozen later.
    """

    def __init__(self, optimizer: Any, has_stepped: bool) -> None:
        self.optimizer = weakref.ref(optimizer)
        self._excused: set[int] = set()
        self._excused = {id(weight) for weight in self._not_finite() if not (has_stepped and _has_bad_gradient(weight))}
        self._were_finite: set[int] = set()  # after a step
        self.later: _Later | None = None
        self.is_finite, self.stepped_at = True, -1  # the tick
        self._looks, self._looked_at, self._stride, self.due_tick = 0, 0.0, 1, 0
        self._choose(self._all())

    def _choose(self, weights: list[Any]) -> None:
        """Picks the few small ones that are looked at between saves."""
        self.watched = sorted(weights, key=lambda weight: _shard(weight).numel())[:_WATCHED]
        self.watched = [weight for weight in self.watched if weight.device == self.watched[0].device]
        self._in_memory = {
            number: (weight.data_ptr(), _spread(weight.detach().view(-1)))
            for number, weight in enumerate(self.watched)
            if type(weight) is sys.modules["torch"].nn.Parameter and weight.is_cpu and weight.is_contiguous()
        }

    def _all(self) -> list[Any]:
        optimizer = self.optimizer()
        weights = (it for group in (optimizer.param_groups if optimizer else ()) for it in group["params"])
        trained = (it for it in weights if it.requires_grad and it.is_floating_point() and id(it) not in self._excused)
        return [weight for weight in trained if _shard(weight).numel()]

    def _not_finite(self) -> list[Any]:
        """A norm may overflow, so it only says where to look."""
        weights, by_device = self._all(), {}  # type: ignore[var-annotated]
        for weight, norm in zip(weights, _norms(weights)):  # noqa: B905
            by_device.setdefault(norm.device, []).append((weight, norm))
        suspects = []
        for pairs in by_device.values():
            norms = sys.modules["torch"].stack([norm for _, norm in pairs]).tolist()
            suspects += [weight for (weight, _), norm in zip(pairs, norms) if not math.isfinite(norm)]  # noqa: B905
        return [weight for weight in suspects if not bool(_shard(weight).cpu().isfinite().all())]

    def look_at_all(self) -> None:
        weights, bad = self._all(), self._not_finite()
        masks = {id(it) for it in bad if id(it) not in self._were_finite and not bool(_shard(it).isnan().any())}
        self._were_finite.update(id(it) for it in weights if id(it) not in masks)
        if any(id(weight) in masks for weight in self.watched):
            self._choose([weight for weight in weights if id(weight) not in masks] or weights)
        was_finite, self.is_finite, self.later = self.is_finite, all(id(it) in masks for it in bad), None
        if was_finite and not self.is_finite:
            on_alarm("weights", steps.ticks, _first_bad_loss())

    def look_at_some(self) -> None:
        now = time.monotonic()
        step_s = (now - self._looked_at) / self._stride
        has_time = step_s > _SLOW_STEP_S
        self._stride = 1 if has_time else _STRIDE if step_s > _QUICK_STEP_S else 2 * _STRIDE
        self._looks, self._looked_at, self.due_tick = self._looks + 1, now, steps.ticks + self._stride
        if not (self.watched and self.watched[self._looks % len(self.watched)].requires_grad):
            self._choose(self._all())  # the script has frozen some, as when it goes on from the head to the body
            if not self.watched:
                return
        in_turn = self.watched[self._looks % len(self.watched)]
        address, numbers = self._in_memory.get(self._looks % len(self.watched), (None, None))
        # On a CPU, reading a few numbers takes a tenth of the time of any operation. The weight may have moved, though.
        if not has_time and address and address == in_turn.data_ptr():
            are_finite = math.isfinite(sum(numbers.tolist()))
        else:
            self.later = self.later or _Later(_norms(self.watched) if has_time else [_shard(in_turn).data.sum()])
            if not self.later.has_arrived:
                return
            are_finite, self.later = self.later.are_finite(), None
        # One that is finite again may have been reloaded by the script, or may never have been the bad one.
        if are_finite != self.is_finite and (self.is_finite or self._looks * self._stride % _RECOVERY_STEPS == 0):
            self.look_at_all()


_weights: weakref.WeakKeyDictionary[Any, _Weights] = weakref.WeakKeyDictionary()
_looked_at_all = -1  # the tick
_scaled: list[_Later] = []
_bad_losses = _scalings = 0


def watch(optimizer: Any, has_stepped: bool = False) -> _Weights | None:
    """Call it before the optimizer's first step, if that can be seen coming."""
    with suppress(Exception):  # it may be any kind of optimizer
        if optimizer not in _weights:
            if not ((weights := _Weights(optimizer, has_stepped)).watched or has_stepped):
                return None  # all of them are frozen for now, as a GAN's may be
            _weights[optimizer] = weights
            atexit.unregister(look_now)
            atexit.register(look_now)
        return _weights[optimizer]
    return None


def after_step(optimizer: Any) -> int:
    """Returns the tick until which it has no need to hear of that optimizer's steps."""
    global is_finite
    if not (weights := watch(optimizer, has_stepped=True)):
        return 0
    is_first, weights.stepped_at = weights.stepped_at < 0, steps.ticks
    if steps.ticks >= weights.due_tick:
        try:
            if is_first:
                weights.look_at_all()
            weights.look_at_some()
        except Exception:  # the script's next call on the GPU says what is wrong, if anything is
            weights.due_tick = sys.maxsize
    is_finite = weights.is_finite
    return weights.due_tick


def look_now() -> None:
    """Before a save, and at the end. It waits for the GPU."""
    global is_finite, _looked_at_all
    catch_up()
    if (steps.ticks != _looked_at_all or not is_finite) and not hasattr(sys, "last_value"):
        _looked_at_all = steps.ticks
        with suppress(Exception):
            if leading := _weights.get(steps.leader()):
                others = (it for it in list(_weights.values()) if it is not leading and it.stepped_at == steps.ticks)
                for weights in (in_use := [leading, *others]):
                    weights.look_at_all()
                is_finite = all(weights.is_finite for weights in in_use)


def note_scaled_loss(arguments: tuple[Any, ...], _options: dict[str, Any]) -> None:
    """A GradScaler skips each such step, so the weights stay finite, and the training stands still."""
    global _bad_losses, _scalings
    scaler, loss, _scalings = arguments[0], arguments[-1], _scalings + 1
    if not (type(loss) is sys.modules["torch"].Tensor and scaler.is_enabled() and not loss.dim()):
        return
    if not _scaled and (_bad_losses or _scalings % _STRIDE == 0):
        _scaled.append(_Later([loss.detach()]))
    if _scaled and _scaled[0].has_arrived:
        _bad_losses = 0 if _scaled.pop().are_finite() else _bad_losses + 1
        if _bad_losses == _STUCK_LOSSES:
            on_alarm("loss", steps.ticks + 1, _first_bad_loss())


def _first_bad_loss() -> int | None:
    """Of those since the last that was finite."""
    first = None
    for tick, loss in [it for it in reversed(losses) if it[1].numel() == 1]:  # torch has refused any other
        if math.isfinite(float(loss)) and first is not None:
            break
        first = first if math.isfinite(float(loss)) else tick + 1
    return first


def _has_bad_gradient(weight: Any) -> bool:
    """A script that never calls `backward` is seen only after its first step, which may have spoilt this weight."""
    return weight.grad is not None and not bool(_shard(weight.grad).cpu().isfinite().all())


def _spread(numbers: Any) -> Any:
    """From all over it, since the first ones may be an embedding's padding row, which never changes."""
    return numbers[:: len(numbers) // _NUMBERS_READ + 1]


def _shard(weight: Any) -> Any:
    return getattr(weight, "_local_tensor", weight)


def _norms(weights: list[Any]) -> list[Any]:
    torch = sys.modules["torch"]
    with torch.no_grad():
        return list(torch._foreach_norm([_shard(weight) for weight in weights])) if weights else []

"""The state of random generators as bytes. It is taken for every batch, so it must be quick."""

from __future__ import annotations

import ctypes
import pickle
import random
import sys
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import torch

RandomState = tuple[bytes, ...]  # Python's, torch's, numpy's, and then that of each generator that was asked for
_MAX_LOOKED_AT = 200


def is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return issubclass(type(value), kinds) and type(value) is not random.SystemRandom


def generators_in(holders: Iterable[Any]) -> list[Any]:
    """Those that the holders, or the objects near them, keep in attributes."""
    found, waiting = {}, list(holders)
    for value in waiting:
        if is_generator(value):
            found[id(value)] = value
        elif len(waiting) < _MAX_LOOKED_AT and not isinstance(value, type | torch.Tensor | type(sys)):
            is_short_list = isinstance(value, list | tuple) and len(value) < _MAX_LOOKED_AT // 8
            inner = value if is_short_list else getattr(value, "__dict__", {}).values()
            waiting += [it for it in inner if is_generator(it) or hasattr(it, "__dict__") or type(it) is list]
    return list(found.values())


def gpu_generators() -> list[torch.Generator]:
    return list(torch.cuda.default_generators) if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]


def has_hidden_generator(layer: torch.nn.Module) -> bool:
    """cuDNN draws the dropout between recurrent layers from a generator of its own, which torch does not hand out."""
    has_dropout = isinstance(layer, torch.nn.RNNBase) and layer.dropout > 0 and layer.num_layers > 1
    if not has_dropout:
        return False
    weight = next(layer.parameters())
    may_draw = layer.training or weight.requires_grad  # a script may switch to eval() between its steps
    return may_draw and bool(torch.backends.cudnn.is_acceptable(weight))  # type: ignore[no-untyped-call]


def get_states(generators: Sequence[Any] = ()) -> RandomState:
    return tuple(b"" if it is None else get_state(it) for it in (*global_generators(), *generators))


def set_states(states: RandomState, generators: Sequence[Any] = ()) -> None:
    for generator, state in zip((*global_generators(), *generators), states, strict=False):
        if generator is not None and state:
            set_state(generator, state)


def global_generators() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy.random")
    return vars(random)["_inst"], torch.default_generator, numpy and numpy.mtrand._rand


def get_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return pickle.dumps((version, array("I", words).tobytes(), gauss))
    if hasattr(generator, "bit_generator"):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.get_state(legacy=False))


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        # Setting a GPU's generator, even to the state that it has, makes cuDNN seed its dropout anew.
        if get_state(generator) != state:
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        version, words, gauss = pickle.loads(state)
        generator.setstate((version, tuple(array("I", words)), gauss))
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = pickle.loads(state)
    else:
        generator.set_state(pickle.loads(state))

"""What makes two calls of train() or fit() the same run."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Subset

from ftrun.snapshots import autosaves
from ftrun.snapshots.slot import Run, Welcome
from ftrun.worker.hook.imports import namespace
from ftrun.worker.hook.places import is_installed, is_pythons_or_ours
from ftrun.worker.saving import digests
from ftrun.worker.saving.requests import hook
from ftrun.worker.saving.variables import settings_among

if TYPE_CHECKING:
    from ftrun.worker.saving.resuming import Named

_CONFIGS = (".yaml", ".yml", ".json", ".toml")
_MAX_CONFIG_BYTES = 1 << 20
_IN_WORDS = {
    "call": "another call in the script",
    "folder": "another folder",
    "script": "another text of the script",
    "arguments": "other arguments",
    "settings": "other settings",
    "model": "another model",
    "modules": "other code",
    "configs": "other config files",
    "seed": "another seed",
    "weights": "other first weights",
    "optimizer": "other settings of the optimizer",
    "layers": "other settings of the layers",
}


def describe(
    agent: Welcome,
    call: int,
    folder: Path,
    settings: Mapping[str, Any],
    models: Sequence[torch.nn.Module],
    named: Named | None,
    is_own_loop: bool,
) -> Run:
    """`named` is the checkpoint that the script asks for."""
    start = named.path if named and not named.means_newest else ""
    # A script that resumes may have loaded weights by now, and a later call has those that the earlier ones trained.
    has_first_weights = hook().is_set_up_seeded() and not (named or call or (is_own_loop and hook().loaded_at))
    sources = sys.modules.get("_ftrun_hook.sources")
    read = sources.settings_read.items() if sources else ()
    words = hook().command[1:] if is_own_loop else sys.argv[1:]
    configs = [_contents(word.rpartition("=")[2]) for word in words if word.endswith(_CONFIGS)]
    weights = [pair for model in models for pair in model.named_parameters() if not torch.nn.parameter.is_lazy(pair[1])]
    shapes = [(name, tuple(getattr(weight, "ds_shape", weight.shape))) for name, weight in weights]
    texts = sorted(map(_contents, _own_modules()))
    config_texts = [*configs, *(_contents(path) for path, _ in read), *map(os.fsencode, words)]
    variables = settings_among(hook().first_variables, texts + config_texts)
    layers = (it for model in models for it in model.modules() if type(it).__module__.startswith("torch.nn.modules"))
    return Run(
        job=agent.job,
        call=call,
        folder=str(folder),
        script=_digest(_contents(getattr(sys.modules["__main__"], "__file__", ""))),
        arguments=_digest((words, configs, agent.nodes, agent.start_from, start)),
        settings=_digest(_ordered(settings)),
        model=_digest(shapes),
        modules=_digest(texts),
        configs=_digest(sorted(crc for path, crc in read if not Path(os.path.realpath(path)).is_relative_to(folder))),
        seed=_digest(torch.initial_seed()) if hook().was_drawn_from_unseeded is not None else "",
        weights=_weights_digest([weight for _, weight in weights]) if has_first_weights else "",
        optimizer=agent.optimizer if call == 0 else "",
        layers=_digest([(type(it).__name__, it.extra_repr()) for it in layers]),
        variables={name: _digest(value) for name, value in variables.items()},
    )


def _weights_digest(weights: Sequence[torch.Tensor]) -> str:
    shards = filter(digests.has_plain_numbers, map(digests.local, weights))
    return _digest(sorted(digests.read({str(number): it for number, it in enumerate(shards)}).sums.values()))


def describe_data(dataset: Any) -> tuple[int, list[int]]:
    """Enough to tell the folds of a cross-validation apart."""
    with suppress(TypeError, NotImplementedError):
        return len(dataset), list(map(int, dataset.indices[:1000])) if isinstance(dataset, Subset) else []
    return 0, []


def differences(found: Run, ours: Run) -> str:
    return " and ".join(
        _IN_WORDS.get(field, f"another value of {field}") for field in autosaves.differences(found, ours)
    )


def _own_modules() -> set[str]:
    """The files of the modules that are neither Python's nor installed."""
    files = {namespace(module).get("__file__") or "" for module in list(sys.modules.values())}
    own = (file for file in files if not (is_installed(file) or is_pythons_or_ours(file)))
    return {file for file in own if file.endswith(".py") and "_remote_module_" not in file}  # torch generates that one


def _contents(path: str) -> bytes:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(_MAX_CONFIG_BYTES)
    return b""


def _ordered(value: Any) -> Any:
    """Sets come in another order in each process."""
    if isinstance(value, Mapping):
        return sorted((str(key), repr(_ordered(inner))) for key, inner in value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return [_ordered(inner) for inner in value] if isinstance(value, list | tuple) else value


def _digest(value: object) -> str:
    return hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", repr(value)).encode()).hexdigest()[:16]

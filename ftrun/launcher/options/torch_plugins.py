"""The options whose answer only torch has."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ftrun.settings import Logs

_COUNT = """
import sys, torch
kind = getattr(torch, "accelerator", torch.cuda) if sys.argv[1] == "auto" else torch.cuda
print(kind.device_count() if kind.is_available() else 0)
"""
_COUNT_TIMEOUT_S = 300


def accelerator_count(word: str, environ: Mapping[str, str]) -> int | None:
    """How many ranks torchrun would start for `gpu` or `auto`, or None without torch.

    It asks in a child process, since a driver cannot be unloaded.
    """
    command = [environ.get("PYTHON_EXEC", sys.executable), "-c", _COUNT, word]
    try:
        asked = subprocess.run(
            command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COUNT_TIMEOUT_S
        )
        return int(asked.stdout.split()[-1])
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        return None


def device_count(kind: str) -> int:
    """The devices of `xpu` or of a private-use backend; 0 if torch has no such backend."""
    try:
        import torch
    except ImportError:
        return 0
    if kind not in ("xpu", torch._C._get_privateuse1_backend_name()):
        return 0
    backend = getattr(torch, kind, None)
    return int(backend.device_count()) if backend and backend.is_available() else 0


def apply_logs_specs(name: str, logs: Logs) -> Logs:
    """Lets a `torchrun.logs_specs` plug-in choose the log folder."""
    from importlib import metadata

    plugins = metadata.entry_points(group="torchrun.logs_specs")
    if name not in plugins.names:
        raise ValueError(f"an installed torchrun.logs_specs plug-in: {', '.join(sorted({'default', *plugins.names}))}")
    try:
        from torch.distributed.elastic.multiprocessing import Std

        def as_std(bits: int | Mapping[int, int]) -> Std | dict[int, Std]:
            return Std(bits) if isinstance(bits, int) else {rank: Std(value) for rank, value in bits.items()}

        specs = plugins[name].load()(
            log_dir=None if logs.directory is None else str(logs.directory),
            redirects=as_std(logs.redirects),
            tee=as_std(logs.tee),
            local_ranks_filter=None if logs.console_ranks is None else set(logs.console_ranks),
        )
        return replace(logs, directory=Path(specs.root_log_dir))
    except Exception as error:
        raise ValueError(f"a plug-in that works, but it raised {error!r}") from None

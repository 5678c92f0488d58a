"""Names that look like checkpoints, for a folder in which none is recognised."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Sequence

from ftrun.checkpoint.inspect import names
from ftrun.checkpoint.inspect.listing import INNER_FOLDER, Entry
from ftrun.checkpoint.inspect.names import Likelihood

_MAX_HINTS, _MAX_TRIED, _MAX_PEEKED = 3, 64, 64
_HINT = re.compile(r"ckpt|checkpoint|snapshot|lightning_logs|\.(distcp|npz|h5|keras|msgpack|joblib|pt|pth|safetensors)")
_NO_HINT = (".txt", ".json", ".tmp", ".tmp_write", "-unfinished")


def unrecognised(root: str, entries: Sequence[Entry]) -> tuple[str, ...]:
    likeliest = sorted(entries, key=lambda entry: -entry.name.likelihood)[:_MAX_TRIED]
    return tuple(sorted(entry.path for entry in likeliest if _hints(root, entry))[:_MAX_HINTS])


def _hints(root: str, entry: Entry) -> bool:
    name = os.path.basename(entry.path).lower()
    if name.endswith(_NO_HINT) or (entry.path == INNER_FOLDER and not entry.is_link):
        return False
    sounds_right = bool(_HINT.search(name) or (entry.name.order and entry.name.likelihood > Likelihood.UNKNOWN))
    if not entry.is_dir:
        return sounds_right
    with contextlib.suppress(OSError), os.scandir(os.path.join(root, entry.path)) as found:
        inside = [names.parse(item.name) for item in itertools.islice(found, _MAX_PEEKED)]
        # As when --checkpoint-dir is one level too high.
        holds_some = any(
            n.likelihood is Likelihood.CHECKPOINT and n.series.endswith(names.SURE_SUFFIXES) for n in inside
        )
        return holds_some or (sounds_right and bool(inside))
    return False

"""From the path of a file that a rank writes to the folder that would hold its checkpoints."""

from __future__ import annotations

import re
from pathlib import Path

from ftrun.checkpoint.inspect import names
from ftrun.checkpoint.inspect.contents import TENSOR_SUFFIXES, Contents
from ftrun.checkpoint.inspect.listing import INNER_FOLDER, entry_at
from ftrun.checkpoint.inspect.names import Likelihood
from ftrun.checkpoint.inspect.series import may_be_checkpoint

_ONE_SAVE = re.compile(r"(checkpoint|ckpt|chkpt|snapshot|save|model|state)[-_]?\d{1,7}|.*\.ckpt|latest|last")
_CACHE = re.compile(r"(?i)(^|[._-])(cache|caches|__pycache__|torchinductor|triton|wandb|site-packages)($|[._-])")
_DRAFT = re.compile(r"(?i)^[._]?(tmp|temp|partial|staging)[-_.]|[-_.](tmp|temp|partial|incomplete)$|^\.")
_DEEPEST = 3  # a file lies no deeper than this in a save's folder


def folder_of(path: Path, is_dir: bool) -> Path | None:
    """None for what cannot be training state."""
    if not (is_dir or path.name.endswith(TENSOR_SUFFIXES)) or any(map(_CACHE.search, path.parts[-6:-1])):
        return None
    if any(_is_draft(parent.name) for parent in path.parents[:_DEEPEST]):
        return None  # the folder is learnt when the draft gets its real name
    saves = [place for place in [path] * is_dir + list(path.parents[:_DEEPEST]) if _is_one_save(place.name)]
    name = names.parse(path.name)
    is_a_save_itself = name.has_counter and not is_dir
    if saves and not is_a_save_itself:
        entry = saves[-1]
    elif path.name.endswith((".distcp", ".metadata")):
        entry = path.parent
    else:
        entry = path
    if not may_be_checkpoint(entry_at(entry.name, is_dir or entry != path)):
        return None
    is_accelerates = entry.parent.name == INNER_FOLDER and entry.name.startswith("checkpoint_") and entry != path
    return entry.parents[1] if is_accelerates else entry.parent


def _is_one_save(folder: str) -> bool:
    name = names.parse(folder)
    return (
        bool(_ONE_SAVE.fullmatch(folder.lower()))
        or (name.has_counter and name.likelihood is Likelihood.CHECKPOINT)
        or (name.has_counter and "=" in folder)
    )


def _is_draft(folder: str) -> bool:
    real_name = _DRAFT.sub("", folder)
    return real_name != folder and _is_one_save(real_name)


def is_training_state(contents: Contents, has_trained: bool) -> bool:
    """And not an output or a cache."""
    name = contents.candidate.main.name
    if contents.layout or contents.has_optimizer or name.is_resumable:
        return True
    return name.likelihood is Likelihood.CHECKPOINT and (has_trained or bool(contents.counters) or name.has_counter)

"""A checkpoint that is saved again and again under one name: snapshot.pt alone, or last.ckpt beside numbered ones."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable

from ftrun.checkpoint import names
from ftrun.checkpoint.formats import sample_digest
from ftrun.checkpoint.inspection import Inspection
from ftrun.checkpoint.names import Sound
from ftrun.checkpoint.series import Candidate, Entry, together

_LAST = re.compile(r"(?<![a-z])(last|latest)(?![a-z])")
_RESUMABLE = re.compile(r"snapshot|checkpoint|ckpt|chkpt|resume")
_SURELY_ONE_SAVE_NS = 10**9
_MODEL = re.compile(r"(model|state|weights|train(ing|er)?_state)([-_]rank[-_=]?\*)?\.(pt|pth)")


def is_last(entry: Entry) -> bool:
    return bool(_LAST.search(entry.name.series))


def is_resumable(entry: Entry) -> bool:
    """False for model.pt, which beside numbered checkpoints is an export."""
    return is_last(entry) or bool(_RESUMABLE.search(entry.name.series.removesuffix(".ckpt")))


def find_overwritten(entries: Iterable[Entry], by_pattern: bool) -> Candidate | None:
    unnumbered = [entry for entry in entries if not entry.name.order and not entry.is_link]
    if not by_pattern:
        unnumbered = [entry for entry in unnumbered if entry.name.sound is not Sound.OTHER]
        unnumbered = [entry for entry in unnumbered if entry.is_dir or entry.name.series.endswith(names.SUFFIXES)]
    mains = [entry for entry in unnumbered if not entry.name.is_optimizer and (by_pattern or _may_be_main(entry))]
    if not mains:
        return None
    main = min(mains, key=_precedence)
    if main.is_dir:
        return Candidate((main,))
    ranks = [entry for entry in mains if entry.name.series == main.name.series and entry.name.rank is not None]
    companions = [entry for entry in unnumbered if entry.name.is_companion and is_last(entry) == is_last(main)]
    return together([entry for entry in {main, *ranks, *companions} if not entry.is_dir])


def _may_be_main(entry: Entry) -> bool:
    if entry.is_dir:
        return is_resumable(entry) and not entry.name.series.endswith("s")  # checkpoints/ holds many
    return is_resumable(entry) or bool(_MODEL.fullmatch(entry.name.series)) or entry.path.endswith("model.ckpt")


def _precedence(entry: Entry) -> tuple[bool, bool, bool, bool, int, str]:
    name = entry.name
    return name.is_companion, entry.is_dir, not is_last(entry), not is_resumable(entry), -name.version, entry.path


def stamp(found: Inspection, paths: dict[str, str]) -> str:
    digest = hashlib.sha256()
    for name, file in sorted(found.files.items()):
        if not name.endswith(".metadata"):  # holds a random id
            digest.update((file.content.digest or sample_digest(paths[name], file.size_bytes)).encode())
    return digest.hexdigest()[:16]


def essential(candidate: Candidate) -> list[Entry]:
    return [entry for entry in candidate.entries if entry.name.is_optimizer or not entry.name.is_companion]


def half_overwritten(now: Inspection, before: Inspection) -> str | None:
    """Model and optimizer, or one file a rank, of which a save has reached only some."""
    old = before.versions
    files = [os.path.basename(entry.path) for entry in essential(now.candidate)]
    changed = [name for name in files if name in old and old[name] != now.versions[name]]
    for name in files if changed else ():
        then_ns, now_ns = old[changed[0]][1], now.versions[changed[0]][1]
        # One that was written long before the others, such as a run's options in opt.pkl, is no part of a save.
        if old.get(name) == now.versions[name] and then_ns - old[name][1] < max(
            _SURELY_ONE_SAVE_NS, (now_ns - then_ns) / 2
        ):
            return f"{name} is left from the save before"
    return None

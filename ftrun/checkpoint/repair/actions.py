"""Carrying out repairs. Nothing is deleted: whatever is replaced is set aside first."""

from __future__ import annotations

import fcntl
import functools
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ftrun.checkpoint.mounts import is_remote
from ftrun.checkpoint.repair.aside import Aside, copy_durably, identity
from ftrun.checkpoint.repair.plan import Repair


def carry_out(root: Path, repairs: Sequence[Repair], aside: Aside) -> Iterator[str]:
    """Yields a sentence for each that this node made; other nodes may be making them too."""
    seen = {name: identity(root / name) for repair in repairs for name in (repair.name, *repair.sources)}
    for repair in repairs:
        name, said = repair.name, f"set aside {repair.name} ({repair.reason}) in {aside.place}"
        if repair.action == "point":
            if aside.replace(name, seen[name], functools.partial(_point, root / name, repair.target)):
                yield f"{said}, and made it name {repair.target}"
        elif repair.action == "copy":
            # Not a link: the script's next save would write through it, into the numbered checkpoint.
            if aside.replace(name, seen[name], functools.partial(copy_durably, repair.sources[name])):
                yield f"{said}, and made it again from {repair.target}"
        elif repair.action == "put back":
            done = [aside.move(entry) for entry in repair.entries]
            for file, source in repair.sources.items():
                is_back = (seen[file] or ())[1:] == (identity(Path(source)) or (0,))[1:]
                done.append(not is_back and aside.replace(file, seen[file], functools.partial(_link, source)))
            if any(done):
                yield _put_back(repair, said if os.path.exists(aside.place) else "")
        elif moved := [entry for entry in repair.entries if aside.move(entry)]:
            more = f" and {len(moved) - 1} more of its files" if len(moved) > 1 else ""
            yield f"set aside {moved[0]}{more} ({repair.reason}) in {aside.place}"


def is_being_written(path: str) -> bool:
    """By any process on this machine: the kernel refuses a read lease then. Where it gives none at all, False."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a writer that comes now must not kill us
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return not is_remote(path)  # NFS refuses for reasons of its own
        finally:
            os.close(descriptor)
    return False


def _put_back(repair: Repair, said: str) -> str:
    sentence = f"{said}, and put back" if said else f"put back {repair.name} ({repair.reason}), which is"
    warning = "; WARNING: any saves after that one are lost, as there was no safe copy of them" * repair.is_stale
    return f"{sentence} {repair.target}{warning}"


def _point(pointer: Path, target: str, staged: Path) -> None:
    if pointer.is_symlink():
        staged.symlink_to(target)
    else:
        staged.write_bytes(os.fsencode(target))


def _link(source: str, staged: Path) -> None:
    try:
        os.link(source, staged)
    except FileNotFoundError:
        raise
    except OSError:  # a file system without hard links, or another one
        copy_durably(source, staged)

"""What the checks find, and how it is shown."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, TimeoutError
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ftrun.errors import FtrunError
from ftrun.text import printable
from ftrun.words import plural, some_of

CHECKS = ("nodes", "etcd", "gpus", "folder", "checkpoints", "stacks", "shm", "all-reduce")
Level = Literal["ok", "skip", "warn", "fail"]
_COLOURS = {"ok": 32, "skip": 2, "warn": 33, "fail": 31}


class Finding(Struct, frozen=True):
    check: str
    level: Level
    summary: str
    fix: str = ""
    nodes: tuple[str, ...] = ()


class Check:
    """Runs from now on, on a thread that nobody waits for beyond the deadline."""

    def __init__(self, name: str, look: Callable[[], Iterable[Finding]], timeout_s: float, fix: str) -> None:
        self._name, self._timeout_s, self._fix = name, timeout_s, fix
        self._deadline = time.monotonic() + timeout_s
        self._outcome: Future[list[Finding]] = Future()
        threading.Thread(target=self._run, args=[look], name=name, daemon=True).start()

    def _run(self, look: Callable[[], Iterable[Finding]]) -> None:
        try:
            self._outcome.set_result(list(look()))
        except Exception as error:  # one check's trouble must not cost the others' findings
            why = str(error) if isinstance(error, FtrunError) else f"the check broke off: {error}"
            self._outcome.set_result([Finding(self._name, "fail", why, self._fix)])

    def findings(self) -> list[Finding]:
        try:
            return self._outcome.result(max(0.0, self._deadline - time.monotonic()))
        except TimeoutError:
            return [Finding(self._name, "fail", f"no answer in {self._timeout_s:g} s", self._fix)]


def merge(findings: Iterable[Finding]) -> list[Finding]:
    """What several nodes found alike is told once."""
    alike: dict[Finding, list[str]] = {}
    for finding in findings:
        alike.setdefault(replace(finding, nodes=()), []).extend(finding.nodes)
    order = {name: index for index, name in enumerate(CHECKS)}
    merged = (replace(each, nodes=tuple(nodes)) for each, nodes in alike.items())
    return sorted(merged, key=lambda each: order.get(each.check, 0))


def render(findings: Sequence[Finding], colour: bool) -> str:
    several = len({node for finding in findings for node in finding.nodes}) > 1
    rows = []
    for finding in findings:
        level = f"\x1b[{_COLOURS[finding.level]}m{finding.level:<4}\x1b[0m" if colour else f"{finding.level:<4}"
        where = f"{some_of(finding.nodes)}: " if several and finding.nodes else ""
        rows.append(f"{level}  {_one_line(finding.check):<12} {_one_line(where + finding.summary)}")
        rows += [f"{'':19}-> {_one_line(finding.fix)}"] if finding.fix else []
    failures, warnings = (sum(finding.level == level for finding in findings) for level in ("fail", "warn"))
    verdict = plural(failures, "problem") if failures else "nothing that was checked would fail"
    return "\n".join([*rows, verdict + (f"; {plural(warnings, 'warning')}" if warnings else "")])


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")

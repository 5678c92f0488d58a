"""What the checks find, and how it is shown."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ftrun.errors import FtrunError
from ftrun.node.offloop import NoAnswer, OffLoop
from ftrun.text import printable
from ftrun.words import plural, some_of

CHECKS = ("nodes", "etcd", "gpus", "folder", "checkpoints", "torch", "stacks", "shm", "all-reduce")
Level = Literal["ok", "skip", "warn", "fail"]
_COLOURS = {"ok": 32, "skip": 2, "warn": 33, "fail": 31}


class Finding(Struct, frozen=True):
    """One line of the doctor's output, with what to do about it."""

    check: str
    level: Level
    summary: str
    fix: str = ""
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Check:
    """One of the doctor's checks, which runs on a thread of its own under a deadline."""

    name: str
    look: Callable[[], Iterable[Finding]]  # may block for ever
    fix: str  # if it does, or raises

    async def run(self, timeout_s: float) -> list[Finding]:
        try:
            return await OffLoop(self.name).call(lambda: list(self.look()), timeout_s)
        except NoAnswer:
            why = f"no answer in {timeout_s:g} s"
        except Exception as error:  # one check's trouble must not cost the others' findings
            why = str(error) if isinstance(error, FtrunError) else f"the check broke off: {error}"
        return [Finding(self.name, "fail", why, self.fix)]


def run_checks(checks: Iterable[Check], timeout_s: float) -> list[Finding]:
    """Run these checks all at once, and return their findings."""

    async def together() -> list[list[Finding]]:
        return await asyncio.gather(*(check.run(timeout_s) for check in checks))

    return [finding for findings in asyncio.run(together()) for finding in findings]


def merge(findings: Iterable[Finding]) -> list[Finding]:
    """Join the findings that several nodes have in common, and sort them by check."""
    alike: dict[Finding, list[str]] = {}
    for finding in findings:
        alike.setdefault(replace(finding, nodes=()), []).extend(finding.nodes)
    order = {name: index for index, name in enumerate(CHECKS)}
    merged = (replace(finding, nodes=tuple(nodes)) for finding, nodes in alike.items())
    return sorted(merged, key=lambda finding: order.get(finding.check, 0))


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

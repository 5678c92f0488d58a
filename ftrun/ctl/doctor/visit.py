"""One run of the doctor: every node examines itself, and the first puts the findings together."""

from __future__ import annotations

import os
import shutil
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from ftrun.ctl.doctor import all_reduce, machine, storage
from ftrun.ctl.doctor.all_reduce import Order, Outcome, Reducer
from ftrun.ctl.doctor.circle import Circle, Peer, meet_in_step, meet_on_etcd
from ftrun.ctl.doctor.findings import Check, Finding, merge
from ftrun.errors import FtrunError, UsageError
from ftrun.schedulers.slurm.meeting import ETCD_MEMBERS
from ftrun.schedulers.slurm.step import Step
from ftrun.settings import Rendezvous

_NODES_FIX = "see whether the node is up, has ftrun, and may open TCP connections to the others"
_IMPORT_TIMEOUTS = 4  # a first import of torch from a network file system is slow
_SLACK_S = 10.0


@dataclass(frozen=True)
class Wishes:
    checks: Collection[str]
    timeout_s: float
    checkpoint_dir: Path | None
    checkpoint_pattern: str | None
    etcd: Rendezvous | None
    step: Step | None
    nodes: int


class _Begin(Struct):
    marker: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]


class _Report(Struct):
    findings: list[Finding]
    reducer: Outcome | None


class _Next(Struct):
    """One more trial, or else the end."""

    order: Order | None = None
    findings: list[Finding] | None = None


class Visit:
    def __init__(self, wishes: Wishes) -> None:
        self._wishes, self._timeout_s = wishes, wishes.timeout_s
        self._python = shutil.which(os.environ.get("PYTHON_EXEC") or sys.executable) or ""
        if not self._python:
            raise UsageError("PYTHON_EXEC names no program; check it, or unset it")
        self._report_s = (_IMPORT_TIMEOUTS + 1) * self._timeout_s + _SLACK_S
        self._reducer: Reducer | None = None
        self._cleanup = ExitStack()
        self.told_by_another = False  # the first node has the same findings

    def run(self) -> list[Finding]:
        with self._cleanup:
            if "all-reduce" in self._wishes.checks:
                self._reducer = Reducer(self._python)
                self._cleanup.callback(self._reducer.close)
            circle, findings = self._meet()
            return self._follow(circle, circle.first) if circle.first else self._lead(circle, findings)

    def _meet(self) -> tuple[Circle, list[Finding]]:
        wishes = self._wishes
        name = wishes.step.node if wishes.step else socket.gethostname()
        try:
            if wishes.step and len(wishes.step.nodes) > 1:
                circle = meet_in_step(wishes.step, self._timeout_s)
            elif wishes.etcd and wishes.nodes > 1:
                circle = meet_on_etcd(wishes.etcd, wishes.nodes, self._timeout_s)
            else:
                return Circle(name), [Finding("nodes", "skip", "only this node is checked; srun checks them all")]
        except FtrunError as error:
            return Circle(name), [Finding("nodes", "fail", str(error), _NODES_FIX, (name,))]
        if circle.absent:
            summary = f"did not reach {name} in {self._timeout_s:g} s"
            return circle, [Finding("nodes", "fail", summary, _NODES_FIX, tuple(circle.absent))]
        return circle, [Finding("nodes", "ok", f"all {len(circle.others) + 1} nodes reach {name}")]

    def _lead(self, circle: Circle, findings: list[Finding]) -> list[Finding]:
        begin, deadline = _Begin(os.urandom(8).hex()), time.monotonic() + self._report_s
        for peer in circle.others:
            peer.line.send(begin)
        reports = [self._examine(circle, begin), *(peer.line.receive(_Report, deadline) for peer in circle.others)]
        names = [circle.name, *(peer.name for peer in circle.others)]
        for name, report in zip(names, reports, strict=True):
            found = report.findings if report else [Finding("nodes", "fail", "fell silent", _NODES_FIX)]
            findings += [replace(each, nodes=(name,)) for each in found]
        findings = list(_with_odd_gpu_counts(findings))
        ready = {node: report.reducer for node, report in enumerate(reports) if report and report.reducer}
        on_gpus = all(each.gpus for each in ready.values() if not each.error)
        findings += all_reduce.examine(
            names, ready, lambda groups: self._trial(circle, ready, groups, on_gpus), on_gpus
        )
        findings = merge(findings)
        for peer in circle.others:
            peer.line.send(_Next(findings=findings))
        return findings

    def _trial(
        self, circle: Circle, ready: dict[int, Outcome], groups: Sequence[Sequence[int]], on_gpus: bool
    ) -> dict[int, str]:
        orders = {}
        for group in map(sorted, groups):  # so that this node hosts its group, at the address that the others know
            ranks = [ready[node].gpus if on_gpus else 1 for node in group]
            host = circle.others[group[0] - 1].address if group[0] else ""
            for index, node in enumerate(group):
                orders[node] = Order(
                    host, ready[group[0]].port, sum(ranks[:index]), sum(ranks), on_gpus, self._timeout_s
                )
        for node, peer in enumerate(circle.others, start=1):
            peer.line.send(_Next(order=orders.get(node)))
        deadline, errors = time.monotonic() + self._timeout_s + _SLACK_S, {}
        for node in sorted(orders):
            if node:
                outcome = circle.others[node - 1].line.receive(Outcome, deadline)
            else:
                outcome = self._reducer.carry_out(replace(orders[0], host="127.0.0.1")) if self._reducer else None
            errors[node] = outcome.error if outcome else "it fell silent"
        return errors

    def _follow(self, circle: Circle, first: Peer) -> list[Finding]:
        line, own = first.line, list[Finding]()
        if begin := line.receive(_Begin, time.monotonic() + self._timeout_s + _SLACK_S):
            report = self._examine(circle, begin)
            line.send(report)
            own = report.findings
            while message := line.receive(_Next, time.monotonic() + self._report_s + _SLACK_S):
                if message.findings is not None:
                    self.told_by_another = True
                    return message.findings
                if (order := message.order) and self._reducer:
                    line.send(self._reducer.carry_out(replace(order, host=order.host or first.address)))
        lost = Finding("nodes", "fail", f"{circle.name} lost touch with {first.name}", _NODES_FIX)
        return [replace(each, nodes=(circle.name,)) for each in (lost, *own)]

    def _examine(self, circle: Circle, begin: _Begin) -> _Report:
        timeout_s, wanted = self._timeout_s, self._wishes.checks
        imported_by = time.monotonic() + _IMPORT_TIMEOUTS * timeout_s
        checks = [Check(name, look, timeout_s, fix) for name, look, fix in self._looks(circle, begin) if name in wanted]
        findings = [finding for check in checks for finding in check.findings()]
        # Only now, since the all-reduce's own ranks would show as holders of the GPUs.
        return _Report(findings, self._reducer.ready(imported_by, timeout_s) if self._reducer else None)

    def _looks(self, circle: Circle, begin: _Begin) -> Iterator[tuple[str, Callable[[], Iterable[Finding]], str]]:
        wishes, timeout_s, folder = self._wishes, self._timeout_s, self._wishes.checkpoint_dir
        yield "etcd", self._check_etcd, "check --rdzv-endpoint, --rdzv-conf and etcd's log"
        yield "gpus", machine.check_gpus, machine.GPU_FIX
        yield "stacks", lambda: machine.check_stacks(self._python, timeout_s), machine.STACKS_FIX
        yield "shm", machine.check_shm, machine.SHM_FIX
        if folder is None:
            yield "folder", lambda: [Finding("folder", "skip", "no --checkpoint-dir was given")], ""
            yield "checkpoints", lambda: [Finding("checkpoints", "skip", "no --checkpoint-dir was given")], ""
            return
        marker = storage.Marker(folder, begin.marker)
        self._cleanup.callback(lambda: Check("folder", marker.remove, timeout_s, "").findings())
        first = circle.first.name if circle.first else None
        yield "folder", lambda: marker.check(first, timeout_s / 2), storage.FOLDER_FIX
        if first is None:
            yield (
                "checkpoints",
                lambda: storage.check_checkpoints(folder, wishes.checkpoint_pattern),
                storage.FOLDER_FIX,
            )

    def _check_etcd(self) -> Iterable[Finding]:
        etcd, step = self._wishes.etcd, self._wishes.step
        if etcd:
            from ftrun.ctl.doctor.etcd import check_etcd

            return check_etcd(etcd, self._timeout_s)
        if not step or len(step.nodes) < ETCD_MEMBERS:
            return [Finding("etcd", "skip", "no --rdzv-endpoint was given")]
        if shutil.which("etcd"):
            return [Finding("etcd", "ok", "etcd is on PATH, for ftrun to start")]
        summary = "etcd is not on PATH, so a job here cannot outlive its first node"
        return [Finding("etcd", "warn", summary, "install etcd 3.4 or later, or give --rdzv-endpoint")]


def _with_odd_gpu_counts(findings: list[Finding]) -> Iterator[Finding]:
    """A GPU that has vanished leaves no trace on its own node."""
    counts = Counter(
        finding.summary for finding in findings if finding.check == "gpus" and finding.level in ("ok", "skip")
    )
    usual = max(counts, key=counts.__getitem__, default="")
    for finding in findings:
        odd = finding.check == "gpus" and finding.summary in counts and finding.summary != usual
        summary = f"{finding.summary}, unlike other nodes ({usual})"
        yield replace(finding, level="warn", summary=summary, fix=machine.GPU_FIX) if odd else finding

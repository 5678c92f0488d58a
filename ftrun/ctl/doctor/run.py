"""One run of the doctor: every node examines itself, and the first puts the findings together."""

from __future__ import annotations

import os
import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from ftrun.ctl.doctor import all_reduce, machine, storage
from ftrun.ctl.doctor.all_reduce import Readiness, Reducer
from ftrun.ctl.doctor.findings import Check, Finding, merge, run_checks
from ftrun.ctl.doctor.peers import DoctorPeer, PeerGroup
from ftrun.node.trials import messages
from ftrun.node.trials.messages import Order
from ftrun.schedulers.slurm.record import ETCD_MEMBERS
from ftrun.schedulers.slurm.step import SlurmStep
from ftrun.settings import Rendezvous

NODES_FIX = "see whether the node is up, has ftrun, and may open TCP connections to the others"
_IMPORT_TIMEOUTS = 4  # a first import of torch from a network file system is slow
_SLACK_S = 10.0


@dataclass(frozen=True)
class Wishes:
    """The doctor's settings."""

    checks: Collection[str]
    timeout_s: float
    checkpoint_dir: Path | None
    checkpoint_pattern: str | None
    etcd: Rendezvous | None
    step: SlurmStep | None
    nodes: int
    node: str  # this one's name
    python: str  # the ranks'


@dataclass(frozen=True)
class DoctorResult:
    findings: list[Finding]
    told_by_another: bool = False  # the first node has the same findings


class _Begin(Struct):
    """The first node's word to start the checks. `marker` names the file that proves the folder to be shared."""

    marker: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]


class _Report(Struct):
    """What a node sends to the first once it has examined itself."""

    findings: list[Finding]
    reducer: Readiness | None
    sound_gpus: int | None  # None if they were not checked, or something is wrong with them


class _Next(Struct):
    """The first node's next word: one more trial, or else the final findings."""

    order: Order | None = None
    findings: list[Finding] | None = None


class DoctorRun:
    """One node's part in a run. `known` is what has been found on this node already."""

    def __init__(self, wishes: Wishes, group: PeerGroup, known: list[Finding]) -> None:
        self._wishes, self._group, self._known, self._timeout_s = wishes, group, known, wishes.timeout_s
        self._report_s = (_IMPORT_TIMEOUTS + 1) * self._timeout_s + _SLACK_S
        self._reducer: Reducer | None = None
        self._sound_gpus: int | None = None
        self._cleanup = ExitStack()

    def run(self, attendance: list[Finding]) -> DoctorResult:
        with self._cleanup:
            if "all-reduce" in self._wishes.checks:
                self._reducer = Reducer(self._wishes.python)
                self._cleanup.callback(self._reducer.close)
            first = self._group.first
            return self._follow(first) if first else DoctorResult(self._lead(attendance))

    def _lead(self, findings: list[Finding]) -> list[Finding]:
        begin, deadline = _Begin(os.urandom(8).hex()), time.monotonic() + self._report_s
        for peer in self._group.others:
            peer.line.send(begin)
        reports = [self._examine(begin), *(peer.line.receive(_Report, deadline) for peer in self._group.others)]
        names = [self._group.name, *(peer.name for peer in self._group.others)]
        usual = _with_usual_gpu_count(reports)
        for name, report in zip(names, reports, strict=True):
            found = (
                _with_gpu_count_compared(report, usual)
                if report
                else [Finding("nodes", "fail", "fell silent", NODES_FIX)]
            )
            findings += [replace(finding, nodes=(name,)) for finding in found]
        ready = {node: report.reducer for node, report in enumerate(reports) if report and report.reducer}
        on_gpus = all(readiness.gpus for readiness in ready.values() if not readiness.error)
        findings += all_reduce.examine(names, ready, lambda groups: self._trial(ready, groups, on_gpus), on_gpus)
        findings = merge(findings)
        for peer in self._group.others:
            peer.line.send(_Next(findings=findings))
        return findings

    def _trial(
        self, ready: dict[int, Readiness], groups: Sequence[Sequence[int]], on_gpus: bool
    ) -> dict[int, messages.Result]:
        orders = {}
        for group in map(sorted, groups):  # so that this node hosts its group, at the address that the others know
            ranks = [ready[node].gpus if on_gpus else 1 for node in group]
            host = self._group.others[group[0] - 1].address if group[0] else ""
            for index, node in enumerate(group):
                orders[node] = Order(
                    host, ready[group[0]].port, sum(ranks[:index]), ranks[index], sum(ranks), on_gpus, self._timeout_s
                )
        for node, peer in enumerate(self._group.others, start=1):
            peer.line.send(_Next(order=orders.get(node)))
        deadline, results = time.monotonic() + self._timeout_s + _SLACK_S, {}
        for node in sorted(orders):
            if node:
                result = self._group.others[node - 1].line.receive(messages.Result, deadline)
            else:
                result = self._reducer.carry_out(replace(orders[0], host="127.0.0.1")) if self._reducer else None
            results[node] = result or messages.Result("it fell silent")
        return results

    def _follow(self, first: DoctorPeer) -> DoctorResult:
        line, own = first.line, list[Finding]()
        if begin := line.receive(_Begin, time.monotonic() + self._timeout_s + _SLACK_S):
            report = self._examine(begin)
            line.send(report)
            own = report.findings
            while message := line.receive(_Next, time.monotonic() + self._report_s + _SLACK_S):
                if message.findings is not None:
                    return DoctorResult(message.findings, told_by_another=True)
                if (order := message.order) and self._reducer:
                    line.send(self._reducer.carry_out(replace(order, host=order.host or first.address)))
        lost = Finding("nodes", "fail", f"{self._group.name} lost touch with {first.name}", NODES_FIX)
        return DoctorResult([replace(finding, nodes=(self._group.name,)) for finding in (lost, *own)])

    def _examine(self, begin: _Begin) -> _Report:
        timeout_s, wanted = self._timeout_s, self._wishes.checks
        imported_by = time.monotonic() + _IMPORT_TIMEOUTS * timeout_s
        findings = self._known + run_checks((check for check in self._checks(begin) if check.name in wanted), timeout_s)
        # Only now, since the all-reduce's own ranks would show as holders of the GPUs.
        return _Report(
            findings, self._reducer.ready(imported_by, timeout_s) if self._reducer else None, self._sound_gpus
        )

    def _checks(self, begin: _Begin) -> Iterator[Check]:
        wishes, timeout_s, folder = self._wishes, self._timeout_s, self._wishes.checkpoint_dir
        yield Check("gpus", lambda: machine.check_gpus(self._note_gpus), machine.GPU_FIX)
        yield Check("torch", lambda: machine.check_torch(wishes.python, timeout_s), machine.TORCH_FIX)
        yield Check("stacks", lambda: machine.check_stacks(wishes.python, timeout_s), machine.STACKS_FIX)
        yield Check("shm", machine.check_shm, machine.SHM_FIX)
        if folder is None:
            yield Check("folder", lambda: [Finding("folder", "skip", "no --checkpoint-dir was given")], "")
            yield Check("checkpoints", lambda: [Finding("checkpoints", "skip", "no --checkpoint-dir was given")], "")
            return
        marker = storage.Marker(folder, begin.marker)
        self._cleanup.callback(run_checks, [Check("folder", marker.remove, "")], timeout_s)
        first = self._group.first.name if self._group.first else None
        yield Check("folder", lambda: marker.check(first, timeout_s / 2), storage.FOLDER_FIX)
        if first is None:
            pattern = wishes.checkpoint_pattern
            yield Check("checkpoints", lambda: storage.check_checkpoints(folder, pattern), storage.FOLDER_FIX)

    def _note_gpus(self, count: int) -> None:
        self._sound_gpus = count


def examine_etcd(wishes: Wishes) -> list[Finding]:
    check = Check("etcd", lambda: _check_etcd(wishes), "check --rdzv-endpoint, --rdzv-conf and etcd's log")
    return run_checks([check], wishes.timeout_s) if "etcd" in wishes.checks else []


def _check_etcd(wishes: Wishes) -> Iterable[Finding]:
    if wishes.etcd:
        from ftrun.ctl.doctor.etcd import check_etcd

        return check_etcd(wishes.etcd, wishes.timeout_s)
    if not wishes.step or len(wishes.step.nodes) < ETCD_MEMBERS:
        return [Finding("etcd", "skip", "no --rdzv-endpoint was given")]
    if shutil.which("etcd"):
        return [Finding("etcd", "ok", "etcd is on PATH, for ftrun to start")]
    summary = "etcd is not on PATH, so a job here cannot outlive its first node"
    return [Finding("etcd", "warn", summary, "install etcd 3.4 or later, or give --rdzv-endpoint")]


def _with_usual_gpu_count(reports: Sequence[_Report | None]) -> _Report | None:
    counted = [report for report in reports if report and report.sound_gpus is not None]
    nodes_by_count = Counter(report.sound_gpus for report in counted)
    return max(counted, key=lambda report: nodes_by_count[report.sound_gpus], default=None)


def _with_gpu_count_compared(report: _Report, usual: _Report | None) -> list[Finding]:
    """A node's findings, with a warning if it has another number of GPUs than most nodes.

    A GPU that has vanished leaves no trace on its own node.
    """
    if usual is None or report.sound_gpus in (None, usual.sound_gpus):
        return report.findings
    elsewhere = "; ".join(finding.summary for finding in usual.findings if finding.check == "gpus")
    return [
        replace(
            finding, level="warn", summary=f"{finding.summary}, unlike other nodes ({elsewhere})", fix=machine.GPU_FIX
        )
        if finding.check == "gpus"
        else finding
        for finding in report.findings
    ]

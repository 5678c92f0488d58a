"""One run of the doctor: every node examines itself, and then they put their findings together."""

from __future__ import annotations

import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ftrun.ctl.doctor import machine, storage
from ftrun.ctl.doctor.all_reduce import Reducer
from ftrun.ctl.doctor.findings import Check, Finding, merge, run_checks
from ftrun.ctl.doctor.peers import SLACK_S, LostTouch, PeerGroup
from ftrun.rendezvous.protocol.records import TesterOffer
from ftrun.schedulers.slurm.record import ETCD_MEMBERS
from ftrun.schedulers.slurm.step import SlurmStep
from ftrun.settings import Rendezvous

NODES_FIX = "see whether the node is up, has ftrun, and may open TCP connections to the others"
_IMPORT_TIMEOUTS = 4  # a first import of torch from a network file system is slow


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


class _Report(Struct):
    """What a node has found out about itself."""

    findings: list[Finding]
    offer: TesterOffer | None = None  # None if it takes no part in the all-reduce
    sound_gpus: int | None = None  # None if they were not checked, or something is wrong with them


class DoctorRun:
    """One node's part in a run, which is the same on every node. `known` is what has been found on this one already."""

    def __init__(self, wishes: Wishes, peers: PeerGroup, known: list[Finding]) -> None:
        self._wishes, self._peers, self._own = wishes, peers, _Report(list(known))
        self._reducer: Reducer | None = None
        self._cleanup = ExitStack()

    def run(self, attendance: Finding) -> DoctorResult:
        wishes, peers = self._wishes, self._peers
        with self._cleanup:
            if "all-reduce" in wishes.checks:
                self._reducer = Reducer(wishes.python, peers, wishes.timeout_s)
                self._cleanup.callback(self._reducer.close)
            try:
                return DoctorResult(merge([attendance, *self._examine_all()]), told_by_another=peers.place > 0)
            except LostTouch:
                lost = Finding("nodes", "fail", f"{wishes.node} lost touch with {peers.roster.names[0]}", NODES_FIX)
                return DoctorResult([replace(it, nodes=(wishes.node,)) for it in (lost, *self._own.findings)])

    def _examine_all(self) -> Iterator[Finding]:
        within_s = (_IMPORT_TIMEOUTS + 1) * self._wishes.timeout_s + SLACK_S
        silent = _Report([Finding("nodes", "fail", "fell silent", NODES_FIX)])
        reports = [report or silent for report in self._peers.everyones(_Report, self._examine_this_node, within_s)]
        usual = _with_usual_gpu_count(reports)
        for name, report in zip(self._peers.roster.names, reports, strict=True):
            yield from (replace(finding, nodes=(name,)) for finding in _with_gpu_count_compared(report, usual))
        if self._reducer:
            yield from self._reducer.try_together({str(at): it.offer for at, it in enumerate(reports) if it.offer})

    def _examine_this_node(self) -> _Report:
        timeout_s, wanted = self._wishes.timeout_s, self._wishes.checks
        imported_by = time.monotonic() + _IMPORT_TIMEOUTS * timeout_s
        self._own.findings += run_checks((check for check in self._checks() if check.name in wanted), timeout_s)
        # The trial comes last, since its ranks would show as holders of the GPUs.
        alone = self._reducer.try_alone(imported_by) if self._reducer else None
        if isinstance(alone, Finding):
            self._own.findings.append(alone)
        else:
            self._own.offer = alone
        return self._own

    def _checks(self) -> Iterator[Check]:
        wishes, timeout_s, folder = self._wishes, self._wishes.timeout_s, self._wishes.checkpoint_dir
        yield Check("gpus", lambda: machine.check_gpus(self._note_gpus), machine.GPU_FIX)
        yield Check("torch", lambda: machine.check_torch(wishes.python, timeout_s), machine.TORCH_FIX)
        yield Check("stacks", lambda: machine.check_stacks(wishes.python, timeout_s), machine.STACKS_FIX)
        yield Check("shm", machine.check_shm, machine.SHM_FIX)
        if folder is None:
            yield Check("folder", lambda: [Finding("folder", "skip", "no --checkpoint-dir was given")], "")
            yield Check("checkpoints", lambda: [Finding("checkpoints", "skip", "no --checkpoint-dir was given")], "")
            return
        marker = storage.Marker(folder, self._peers.roster.token)
        self._cleanup.callback(run_checks, [Check("folder", marker.remove, "")], timeout_s)
        first = self._peers.roster.names[0] if self._peers.place else None
        yield Check("folder", lambda: marker.check(first, timeout_s / 2), storage.FOLDER_FIX)
        if first is None:
            pattern = wishes.checkpoint_pattern
            yield Check("checkpoints", lambda: storage.check_checkpoints(folder, pattern), storage.FOLDER_FIX)

    def _note_gpus(self, count: int) -> None:
        self._own.sound_gpus = count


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


def _with_usual_gpu_count(reports: Sequence[_Report]) -> _Report | None:
    counted = [report for report in reports if report.sound_gpus is not None]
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

"""From what a rank left behind to a cause in words."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from msgspec.structs import replace

from ftrun.agent.generation.decode_errors import failed_to_decode
from ftrun.node.memory import OomWatch
from ftrun.node.processes.watchdog import WatchdogLine
from ftrun.rendezvous.protocol.records import Cause, CauseKind, detail, line
from ftrun.text import printable
from ftrun.words import mebibytes

TAIL_LINES = 20

_TRANSPORT = re.compile(r"gloo|nccl|NCCL|c10d|Dist(Network|Store|Backend)Error|TCPStore")
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Connection refused|Socket (unexpectedly )?closed|ncclRemoteError"
    r"|remote process exited|[Ff]ailed to recv, got 0 bytes|Connection was likely closed|connectFullMesh failed"
    r"|NCCL communicator was aborted|Software caused connection abort"
)
_PEER_GPU = re.compile("Invalid access of peer GPU memory")
_TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms|Application timeout caused pair closure|wait timeout after \d+ms|Timed out after \d+ sec"
    r"|collective operation timeout|failed to pass monitoredBarrier"
)
_USAGE = re.compile(
    r"^(\S+: error: |Error: (No such|Missing|Invalid|Got unexpected)|FATAL Flags parsing)", re.MULTILINE
)
_NO_MODULE = re.compile(r"^\S*python\S*: (No module named|Error while finding module|can't open file)", re.MULTILINE)
_NO_SPACE = re.compile("No space left|quota exceeded|file write failed|unexpected pos|basic_ios::clear")
_TRACEBACK = "Traceback (most recent call last):"
_CPP_FRAME = re.compile(
    r"^(\[rank\d+\]: ?)?(frame #\d+: .*|Exception raised from .* \(most recent call first\):)\s*\n", re.MULTILINE
)
_GROUP_PREFIX = re.compile(r"^\[PG [^\]]*\] Process group watchdog thread terminated with exception: ")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_MEANINGS = {
    signal.SIGKILL: "something outside the job killed it",
    signal.SIGSEGV: "a crash in native code",
    signal.SIGBUS: "a bad memory access: /dev/shm may be full, or a mapped file was cut short",
    signal.SIGABRT: "native code gave up",
    signal.SIGILL: "an instruction that this processor lacks",
    signal.SIGFPE: "an arithmetic fault in native code",
    signal.SIGTERM: "something asked it to end",
    signal.SIGXCPU: "its limit of CPU time ran out",
    signal.SIGUSR1: "the script has no handler for it",
    signal.SIGUSR2: "the script has no handler for it",
}


@dataclass(frozen=True)
class FailedRank:
    """The rank that a cause is about, with where it ran and when it failed."""

    rank: int
    member: str
    node: str
    gpu: str | None
    at: float

    @property
    def name(self) -> str:
        return f"rank {self.rank} ({self.node}{f', GPU {self.gpu}' if self.gpu else ''})"

    def cause(self, kind: CauseKind, what: str) -> Cause:
        summary = line(f"{self.name} {what}")
        return Cause(kind=kind, summary=summary, member=self.member, node=self.node, rank=self.rank, at=self.at)


@dataclass(frozen=True)
class Evidence:
    """What is known of how one rank failed. `LocalRanks` gathers it, and `describe` interprets it."""

    status: int | None = None  # None while the process lives on
    exception: str = ""  # its type and message
    traceback: str = ""
    cannot_start: bool = False
    failed_import: bool = False
    was_reading_checkpoint: bool = False  # the agreed one, and no other file
    watchdog: WatchdogLine | None = None
    output: str = ""
    lingers: bool = False  # its main thread has ended with `status`, but its process has not
    memory_bytes: int = 0  # when it was last seen


def describe(evidence: Evidence, who: FailedRank, oom: OomWatch) -> Cause:
    """Turn the evidence into a Cause: word it, and tell a crash from a timeout and from the loss of a peer."""
    above_frames = _CPP_FRAME.sub("", evidence.output)
    output = _last_lines(above_frames)
    exception, traceback = evidence.exception, evidence.traceback
    # If no exception was reported, look for one in the output. Python exits with 1 for it, and C++ aborts.
    if not exception and evidence.status == 1:
        exception, traceback = _traceback_in(above_frames)
    if not exception and evidence.status == -signal.SIGABRT:
        exception = _uncaught_in_cpp(output)
    if evidence.watchdog:
        exception = evidence.watchdog.text
    # A dying process's last words count only when there is nothing better.
    words = exception or output[-2000:]
    from_transport = bool(_TRANSPORT.search(words) or (exception and "torch/distributed/" in traceback))
    # A mere log line that mentions NCCL or gloo proves nothing, unless the process then aborted.
    from_transport &= bool(exception) or evidence.status == -signal.SIGABRT
    timed_out = bool(
        (evidence.watchdog and evidence.watchdog.is_timeout) or (from_transport and _TIMED_OUT.search(words))
    )
    kind: CauseKind = "timeout" if timed_out else "crash"
    if exception:
        what = f"{'timed out' if timed_out else 'failed'}: {_first_line(exception)}"
    else:
        what = _exit_in_words(evidence, oom)
    # The command line is wrong, or Python cannot find the script, so a restart would fail in the same way.
    unusable = (evidence.status == 2 and _USAGE.search(output)) or (evidence.status and _NO_MODULE.search(output))
    return replace(
        who.cause(kind, what),
        exception="" if timed_out else line(_first_line(exception)),
        detail=detail(traceback or output),
        status=evidence.status,
        # This rank has only lost a peer, so the failure probably began on another rank.
        secondary=not timed_out and bool((from_transport and _PEER_GONE.search(words)) or _PEER_GPU.search(exception)),
        permanent=evidence.cannot_start or bool(unusable),
        out_of_space=bool(_NO_SPACE.search(f"{exception}\n{traceback or output}")),
        failed_import=evidence.failed_import,
        undecodable=evidence.was_reading_checkpoint and failed_to_decode(traceback),
    )


def _uncaught_in_cpp(output: str) -> str:
    _, found, what = output.rpartition("  what():  ")
    return _GROUP_PREFIX.sub("", what) if found else ""


def _exit_in_words(evidence: Evidence, oom: OomWatch) -> str:
    status = evidence.status or 0
    if evidence.lingers:
        return f"exited with code {status}, but a thread or an exit handler keeps its process alive"
    if status >= 0 and not (status == 128 + signal.SIGKILL and oom.struck()):
        return f"exited with code {status}"
    number = -status if status < 0 else signal.SIGKILL
    meaning = _MEANINGS.get(number) or signal.strsignal(number)  # type: ignore[call-overload]
    if number == signal.SIGKILL and oom.struck():
        meaning = f"{'' if oom.is_ours else 'probably '}the kernel's out-of-memory killer; the job needs more RAM"
    if number == signal.SIGKILL and evidence.memory_bytes:
        meaning = f"{meaning}; it was last seen using {mebibytes(evidence.memory_bytes)}"
    try:
        name = signal.Signals(number).name
    except ValueError:
        name = f"signal {number}"
    return f"was killed by {name} ({meaning})"


def _traceback_in(output: str) -> tuple[str, str]:
    """The exception and the traceback at the end of a rank's output, or two empty strings.

    This serves for a Python that the hook did not reach, and for a script that printed its traceback and exited.
    """
    _, found, rest = _RANK_PREFIX.sub("", printable(output)).rpartition(_TRACEBACK)
    unindented = [row for row in rest.splitlines() if row and not row[0].isspace()]
    if not found or not unindented or len(unindented) > 8:  # long before the end, it was survived
        return "", ""
    return unindented[0], (found + rest).rstrip()


def _last_lines(output: str) -> str:
    rows = [row.rstrip("\r").rpartition("\r")[2] for row in output.rstrip().split("\n")[-TAIL_LINES:]]
    return printable("\n".join(row[-400:] for row in rows))


def _first_line(text: str) -> str:
    return printable(text.strip().partition("\n")[0][:400])

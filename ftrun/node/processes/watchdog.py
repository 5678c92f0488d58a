"""What NCCL's watchdog writes on a timeout or an error. It comes from C++, so no hook sees it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ftrun.node.processes.channel import Pulse

_TIMEOUT = b"Watchdog caught collective operation timeout"
_LINK_ERROR = b"raised the following async exception: "
_CUDA_ERROR = b"Process group watchdog thread terminated with exception: "
# Only log prefixes may come before it: a quotation is no failure.
_LINE = re.compile(
    rb"(?:^|[\r\n\]]) ?\[(?:[^\]\n]{0,80} )?Rank \d+\] +("
    + _TIMEOUT
    + rb"|Collective [^\n]{0,400}"
    + _LINK_ERROR
    + rb"|"
    + _CUDA_ERROR
    + rb"(?=CUDA|HIP))([^\n]*)\n"
)
# From torch 2.15, another back end writes them. It gives no text of NCCL's own that would name a link.
_NEWER_HINT, _NEWER_TIMEOUT = b"] [TC][rank=", b"Operation timed out after"
_NEWER_LINE = re.compile(
    rb"(?:^|[\r\n])(?:\[rank\d+\]:)?\[E[^\]\n]{0,80}\] \[TC\]\[rank=\d+\]\[name=[^\]\n]{0,200}\] "
    rb"(" + _NEWER_TIMEOUT + rb"|(?=nccl hit async error)|CUDA error during [^:\n]{0,40}: )([^\n]*)\n"
)
_LAST_ERROR = re.compile(rb"(?:[^\n]*\n){0,3}?Last error:\n([^\n]+)")
_WRITER = re.compile(rb"\[rank(\d{1,9})\]:")
_COLLECTIVE = re.compile(rb"SeqNum=(\d{1,18}), OpType=(?!SEND|RECV|COALESCED)")  # those are counted apart


@dataclass(frozen=True)
class WatchdogLine:
    """A line in a rank's output that reads like the watchdog's report of a timeout or an error."""

    text: str
    is_timeout: bool
    rank: int | None  # that wrote it, if the prefix says
    collective: int | None

    def may_be_of(self, rank: int, pulse: Pulse) -> bool:
        """Whether this rank can have written the line just now. The script may also be printing an old log."""
        entered = max((group.entered for group in pulse.groups), default=None)
        has_come_so_far = entered is not None and (self.collective or 0) <= entered + 1
        return self.rank in (None, rank) and (has_come_so_far or bool(pulse.blind))


def find_watchdog_line(output: bytes) -> WatchdogLine | None:
    has_hint = any(hint in output for hint in (_TIMEOUT, _LINK_ERROR, _CUDA_ERROR, _NEWER_HINT))
    if not has_hint or not (found := _LINE.search(output) or _NEWER_LINE.search(output)):
        return None
    is_timeout = found[1] in (_TIMEOUT, _NEWER_TIMEOUT)
    text = found[1] + found[2] if is_timeout else found[2]
    if last_error := _LAST_ERROR.match(output, found.end()):  # which alone names the link
        text += b": " + last_error[1]
    writer = _WRITER.match(output, output.rfind(b"\n", 0, found.start(1)) + 1)
    collective = _COLLECTIVE.search(found[0])
    return WatchdogLine(
        text.decode(errors="replace"),
        is_timeout,
        int(writer[1]) if writer else None,
        int(collective[1]) if collective else None,
    )

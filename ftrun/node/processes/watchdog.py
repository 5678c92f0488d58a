"""The line that NCCL's watchdog writes on a timeout. It comes from C++, so no hook sees it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ftrun.node.processes.channel import Pulse

_HINT = b"Watchdog caught collective operation timeout"
# Only log prefixes may come before it: a quotation is no timeout.
_LINE = re.compile(rb"(?:^|[\r\n\]]) ?\[(?:[^\]\n]{0,80} )?Rank \d+\] (" + _HINT + rb"[^\n]*)\n")
_WRITER = re.compile(rb"\[rank(\d{1,9})\]:")
_COLLECTIVE = re.compile(r"SeqNum=(\d{1,18}), OpType=(?!SEND|RECV|COALESCED)")  # those are counted apart


@dataclass(frozen=True)
class WatchdogLine:
    text: str
    rank: int | None  # that wrote it, if the prefix says

    def may_be_of(self, rank: int, pulse: Pulse) -> bool:
        """And not from an old log that the script prints."""
        collective = _COLLECTIVE.search(self.text)
        entered = max((group.entered for group in pulse.groups), default=None)
        has_come_so_far = entered is not None and (collective is None or int(collective[1]) <= entered + 1)
        return self.rank in (None, rank) and (has_come_so_far or bool(pulse.blind))


def find_watchdog_line(output: bytes) -> WatchdogLine | None:
    if _HINT not in output or not (found := _LINE.search(output)):
        return None
    writer = _WRITER.match(output, output.rfind(b"\n", 0, found.start(1)) + 1)
    return WatchdogLine(found[1].decode(errors="replace"), int(writer[1]) if writer else None)

"""What a program that never trained has appended to files or printed, and whether that is results or a log.

Such a program starts from its beginning, so it would write its results twice. The exception is one that keeps its
place, and that shows only after the restart, when it reads back something that it wrote. So ftrun restarts it, and
the hook holds back its first write to those results until that is known.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

from ftrun.node.processes.channel import Touched

STDOUT = "/dev/stdout"
_SAMPLE_BYTES, _MAX_FILES = 1 << 16, 4096
_FEW_ROWS, _MANY_ROWS = 2, 16
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_LOG_NAME = re.compile(  # by its last word: log_probs.jsonl is no log
    r"(?i)((?<![a-z])(metrics?|trace|debug|progress|timings?|loss(es)?|stderr|err)|(?<!dia)(?<!cata)log(s|file)?)"
    r"([-_.]?(rank)?[-_]?\d+)*(\.\w+)?$|tfevents"
)
_LOG_ROW = re.compile(
    rb"(?i)^\W*(\d{4}-\d\d-\d\d[ T]|\d\d:\d\d:\d\d|(rank|step|epoch|iter\w*|start\w*|info|debug|warn\w*|error)\b[^\"])"
    rb'|^\{.*"(lr|level)": |^\{"(step|epoch|iter\w*)": '
)
_DATA_ROW = re.compile(rb'^(\{".*\}|\[.*\]|[^\t]*\t.*|[^, ]+,[^ ].*)$')


class Results:
    """Collects the files that the ranks append to and what they print, and judges which of that is results."""

    def __init__(self) -> None:
        self.places: set[str] = set()  # files in which the program may keep its place
        self.row = ""  # the pattern of a printed result
        self._first_sizes: dict[str, int] = {}  # of the files that were appended to
        self.has_printed = False

    @property
    def may_be_at(self) -> str:
        """A file that may hold results, judged by its name alone. The leader uses it if this node is lost."""
        return next((path for path in self._first_sizes if _is_named_as_a_table(path)), "")

    def hear(self, touched: Touched) -> None:
        if touched.how == "appends" and len(self._first_sizes) < _MAX_FILES:
            if not self._first_sizes:
                self.places.clear()  # what came before the first result was the set-up
            self._first_sizes.setdefault(touched.path, touched.size_bytes)
        elif len(self.places) < _MAX_FILES:
            self.places.add(touched.path)

    def hear_stdout(self, tail: bytes) -> None:
        """Judge whether the end of a rank's stdout is results.

        That stdout is neither a terminal nor shared with stderr.
        """
        rows = [row for row in tail.split(b"\n")[len(tail) >= _SAMPLE_BYTES :] if row]
        rows_of_no_log = [row for row in rows if not _LOG_ROW.match(row)]
        data_rows = sum(bool(_DATA_ROW.match(row)) for row in rows_of_no_log)
        if data_rows > _FEW_ROWS and 2 * data_rows > len(rows):
            self.has_printed, self.row = True, _DATA_ROW.pattern.decode()
        with suppress(OSError):
            target = os.readlink("/proc/self/fd/1")
            is_kept = target.startswith("/") and not (_is_log(target) or target.endswith((".out", os.devnull)))
            has_many = len(rows_of_no_log) > max(_MANY_ROWS, 0.8 * len(rows))
            self.has_printed |= (bool(rows) and _is_named_as_a_table(target)) or (is_kept and has_many)

    def find(self) -> dict[str, int]:
        """Return each file that has gained results, with its size. This blocks."""
        found = {STDOUT: 0} if self.has_printed else {}
        for path, first_size in list(self._first_sizes.items()):
            with suppress(OSError):
                if os.path.isfile(path) and not _is_log(path) and _has_gained_results(path, first_size):
                    found[path] = os.path.getsize(path)
        return found


def _has_gained_results(path: str, first_size: int) -> bool:
    with open(path, "rb") as file:
        file.seek(first_size)
        rows = file.read(_SAMPLE_BYTES).splitlines()
    if path.endswith(_TABLES):
        return any(not (row.startswith(b"{") and _LOG_ROW.match(row)) for row in rows)
    # Any other name may be a log's, or that of a mark which each rank leaves once.
    is_more_than_marks = len(set(rows)) > _FEW_ROWS or len(rows) > _MANY_ROWS
    return is_more_than_marks and 2 * sum(bool(_LOG_ROW.match(row)) for row in rows) < len(rows)


def _is_named_as_a_table(path: str) -> bool:
    return path.endswith(_TABLES) and not _is_log(path)


def _is_log(path: str) -> bool:
    return bool(_LOG_NAME.search(os.path.basename(path)))

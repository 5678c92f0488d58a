"""What an agent remembers of --autosave from one generation to the next."""

from __future__ import annotations

import os
from pathlib import Path

from msgspec.structs import replace

from ftrun.agent.reporting.reporter import Reporter
from ftrun.snapshots.autosaves import Autosaves
from ftrun.snapshots.packing import manifest_of
from ftrun.snapshots.slot import Report, Run, Welcome
from ftrun.snapshots.store import Part

_MAX_FOLDERS = 16


class AutosaveMemory:
    """Collects what the ranks report about --autosave, and passes it on to the ranks of later generations."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.folders: list[Path] = []
        self._finished: dict[int, Run] = {}  # by call
        self._has_given_up, self._may_resume = False, True
        self._rejected: dict[int, int] = {}  # the steps of states that failed their check, by generation
        self._optimizer = ""

    def hear(self, report: Report, generation: int) -> None:
        is_repeat = report.rejects is not None and generation in self._rejected  # each rank may find fault
        if report.say and not (is_repeat or (report.gives_up and self._has_given_up)):
            self._reporter.say_once(report.say)
        self._has_given_up |= report.gives_up
        self._may_resume &= not report.forbids_resuming
        self._optimizer = report.optimizer or self._optimizer
        if report.rejects is not None:
            self._rejected[generation] = report.rejects
        if report.finished:
            self._finished[report.finished.call] = report.finished

    def tell(self, welcome: Welcome) -> Welcome:
        """Return the welcome for a rank, with what earlier ranks have reported added to it."""
        return replace(
            welcome,
            has_given_up=self._has_given_up,
            may_resume=self._may_resume,
            rejected=tuple(self._rejected.values()),
            optimizer=self._optimizer,
            has_finished_a_call=bool(self._finished),
            autosave_folders=tuple(map(os.fsencode, self.folders[-_MAX_FOLDERS:])),
        )

    def is_finished(self, part: Part) -> bool:
        """Whether this snapshot belongs to a training call that has since run to its end."""
        return part.header.is_autosave and manifest_of(*part[0]).run.call in self._finished

    def may_write(self, part: Part) -> bool:
        """Whether this snapshot may be written to the folder that it names.

        An autosave may come from a peer, so it is written only to a folder that this node's ranks have claimed.
        """
        return not part.header.is_autosave or Path(manifest_of(*part[0]).run.folder) in self.folders

    def clear_up(self) -> None:
        """Mark the finished training calls as done in their folders, once the job has succeeded. This may block."""
        for folder in self.folders if self._finished else ():
            Autosaves(folder).finish(list(self._finished.values()))

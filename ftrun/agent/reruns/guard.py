"""This node's findings on whether the script may be run again.

The leader decides, in `rendezvous/protocol/reruns.py`.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ftrun.agent.context import AgentContext
from ftrun.agent.reruns.edits import LOOK_S, EditWatch
from ftrun.agent.reruns.repeats import REASONS, RepeatWatch
from ftrun.errors import FtrunError
from ftrun.node.offloop import OffLoop
from ftrun.node.processes import channel
from ftrun.node.processes.rank import Rank
from ftrun.rendezvous.protocol import reruns
from ftrun.words import some_of


class RerunGuard:
    """Hands the ranks' reports to EditWatch and RepeatWatch, and briefs each new generation on what those found."""

    def __init__(self, context: AgentContext, on_libraries_changed: Callable[[], None]) -> None:
        self._context, self._files = context, OffLoop("the script's results")
        self._edits, self._repeats = EditWatch(context, on_libraries_changed), RepeatWatch(context)

    async def open(self) -> None:
        await self._edits.open()

    async def begin(self, folder: Path | None) -> dict[str, str]:
        """Prepare a launch. Returns variables for the ranks, or raises FtrunError if they must not start."""
        edits, repeats = self._edits, self._repeats
        await self.look(is_thorough=True)
        edits.begin_generation()
        repeats.begin_generation()
        if edits.unpinnable:
            raise FtrunError(reruns.has_changed(edits.unpinnable[0]))
        variables = {"_FTRUN_MAY_REPEAT": "1"} if repeats.is_permitted else {}
        try:
            results = await self._files.call(repeats.results.find, LOOK_S) if repeats.guards_results else {}
            if results or edits.pinned:
                variables["_FTRUN_BRIEFING"] = await self._write_briefing(folder, results)
        except OSError as error:
            doubt = reruns.has_changed(next(iter(edits.pinned))) if edits.pinned else "results may be repeated"
            raise FtrunError(f"{doubt} (ftrun could not prevent that: {error})") from None
        if edits.pinned:
            self._context.reporter.say_once(
                f"{some_of(edits.pinned)} changed on disk, and the job goes on with the code that it began with; "
                "`ftctl restart` takes up edits"
            )
        return variables if self._context.settings.hook else {}

    def note_step(self) -> None:
        self._edits.has_trained = self._repeats.has_trained = True
        self._repeats.look()

    def hear(self, message: channel.AboutReruns, ranks: Sequence[Rank]) -> str:
        """Take a rank's message. If the generation must end for it, return what the rank has done, and otherwise ""."""
        match message:
            case channel.Repeating():
                return self._answer(message, ranks)
            case channel.Touched():
                self._repeats.results.hear(message)
                self._repeats.look()
            case channel.Noted(what="reads back"):
                self._repeats.has_read_back = True
            case channel.Noted(what="tests"):
                self._repeats.has_run_tests = True
            case channel.Noted(what="spawns"):
                self._edits.spawns = True
                return "would start workers that import the edited code" if self._edits.pinned else ""
            case channel.Noted():
                self._repeats.refuse(REASONS[message.what])
            case channel.Used():
                return "" if self._edits.hear(message) else f"read {message.path}, which has just been changed"
            case _:
                self._edits.hear(message)
        return ""

    async def look(self, is_thorough: bool) -> None:
        plan = self._context.current_plan()
        self._repeats.look()
        await self._edits.look(plan.edition if plan else 0, is_thorough)

    def note_output(self, ranks: Sequence[Rank]) -> None:
        self._repeats.note_output(ranks)

    def _answer(self, request: channel.Repeating, ranks: Sequence[Rank]) -> str:
        """Tell a rank whether it may append to its earlier results.

        It may not if the script has started from the beginning.
        """
        for rank in ranks:  # a peer may have read the place for all, and its word may be waiting still
            rank.channel.receive()
        if is_refused := self._repeats.guards_results and not self._repeats.has_read_back:
            self._repeats.refuse(reruns.would_repeat(request.path))
        channel.answer(request, channel.Answer(refused=is_refused))
        return "had started from the beginning again, and was stopped before it wrote" if is_refused else ""

    async def _write_briefing(self, folder: Path | None, results: dict[str, int]) -> str:
        """Write the file that gives the hooks the pinned code and the results to guard, and return its path."""
        if folder is None:
            raise OSError("it has no log folder")
        pinned = {path: base64.b64encode(text).decode() for path, text in self._edits.pinned.items()}
        seen = self._repeats.results
        text = json.dumps({"pinned": pinned, "results": results, "places": [*seen.places, *results], "row": seen.row})
        await self._context.logs.call(partial((folder / "briefing.json").write_text, text), LOOK_S)
        return str(folder / "briefing.json")

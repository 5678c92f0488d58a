"""The checkpoint folder as the protocol needs it: listings between generations, and a watch while ranks run."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ftrun.checkpoint.folder import CheckpointFolder
from ftrun.checkpoint.survey import Survey, Whole
from ftrun.launcher.narrator import Narrator
from ftrun.node.offloop import OffLoop
from ftrun.rendezvous.records import MAX_LISTED, Checkpoint, Listing, Settlement, line

LOOK_TIMEOUT_S = 20.0
MOVE_TIMEOUT_S = 600.0  # putting a safe copy back may be a large write
SURVEY_EVERY_S = 3.0
_SETTLE_TRIES, _SETTLE_RETRY_S = 4, 0.25
_IDLE_SHARE = 300  # time between surveys, as a multiple of what one costs


def _as_record(found: Whole) -> Checkpoint:
    return Checkpoint(name=line(found.name), order=found.order, stamp=found.stamp, series=found.series)


class Saves:
    def __init__(self, path: Path, pattern: str | None, narrator: Narrator) -> None:
        self.folder = CheckpointFolder(path, pattern)
        self._narrator = narrator
        self._mount = OffLoop(str(path))
        self._settled = self._failed_tries = 0
        self._next_survey_at = 0.0
        self._told_unrecognised = False
        self._unrecognised_before = False
        self.newest: Checkpoint | None = None
        self.saved_at: dict[str, float] = {}  # of the whole ones, by name

    def forget_settlements(self) -> None:
        self._settled = 0

    async def look(self, failed_at: float) -> Listing:
        def survey() -> tuple[Survey, bool]:
            found = self.folder.survey()
            return found, not found.whole and self.folder.had_checkpoints()

        try:
            found, had_whole = await self._mount.call(survey, LOOK_TIMEOUT_S)
        except OSError as error:
            return Listing(error=line(str(error)), settled=self._settled)
        self._note(found, at_rest=True)
        whole = found.whole[:MAX_LISTED]
        return Listing(
            whole=tuple(map(_as_record, whole)),
            late=next((index for index, each in enumerate(whole) if each.saved_at <= failed_at), len(whole)),
            torn=line(f"{found.torn[0].name}: {found.torn[0].reason}") if found.torn else "",
            had_whole=had_whole,
            unrecognised=bool(found.unrecognised),
            settled=self._settled,
        )

    async def settle(self, order: Settlement) -> None:
        """An order that fails stays open, and is tried again for a while. Then the leader hears what is still torn."""
        done = order.persist or await self._report(lambda: self._carry_out(order))
        self._failed_tries = 0 if done else self._failed_tries + 1
        if 0 < self._failed_tries < _SETTLE_TRIES:
            await asyncio.sleep(_SETTLE_RETRY_S)
        else:
            self._settled, self._failed_tries = order.number, 0

    def _carry_out(self, order: Settlement) -> list[str]:
        whole = self.folder.survey().whole
        return [] if whole and whole[0].name not in (order.keep, order.newest) else self.folder.settle(order.keep)

    async def safeguard(self) -> None:
        await self._report(self.folder.safeguard)

    async def _report(self, work: Callable[[], list[str]]) -> bool:
        try:
            for sentence in await self._mount.call(work, MOVE_TIMEOUT_S):
                self._narrator.say(sentence)
        except OSError as error:
            self._narrator.say_once(f"trouble in the checkpoint folder: {error}")
            return False
        return True

    async def follow(self, at_once: bool) -> None:
        """Keep `newest` current while ranks run."""
        if not at_once and time.monotonic() < self._next_survey_at:
            return
        began = time.process_time()
        with suppress(OSError):
            self._note(await self._mount.call(self.folder.survey, LOOK_TIMEOUT_S), at_rest=False)
        self._next_survey_at = time.monotonic() + max(SURVEY_EVERY_S, _IDLE_SHARE * (time.process_time() - began))

    def _note(self, found: Survey, at_rest: bool) -> None:
        if found.whole:
            top = found.whole[0]
            newest = _as_record(top)
            if newest != self.newest:
                self._narrator.record("checkpoint", name=newest.name, saved_at=top.saved_at)
            self.newest = newest
        self.saved_at = {line(each.name): each.saved_at for each in found.whole}
        # A first checkpoint that is half written may not look like one yet.
        if found.unrecognised and (at_rest or self._unrecognised_before) and not self._told_unrecognised:
            self._told_unrecognised = True
            self._narrator.say(
                f"nothing in --checkpoint-dir is recognised as a checkpoint ({', '.join(found.unrecognised)}), so the "
                "script must find its own and restarts earn nothing; name them with --checkpoint-pattern"
            )
        self._unrecognised_before = bool(found.unrecognised)

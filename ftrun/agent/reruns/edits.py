"""Following what the ranks run and read, and finding out whether the user has edited any of it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ftrun.agent.context import AgentContext
from ftrun.agent.reruns.experiment import EditedFiles, Experiment
from ftrun.agent.reruns.script import describe_script, named_files
from ftrun.node.offloop import OffLoop
from ftrun.node.processes.channel import Libraries, Rewrites, Used
from ftrun.rendezvous.protocol import events, reruns
from ftrun.rendezvous.protocol.records import MAX_LISTED, MAX_REWRITTEN, Edits, line
from ftrun.words import some_of

LOOK_S = 30.0
_FRESH_S = 1.0
_MAX_UNREAD = 100_000


class EditWatch:
    """Notes the files that the ranks run and read, and reports to the leader which of them have been edited.

    An edition is one version of the experiment. `ftctl restart` begins the next edition, and this watch then starts
    afresh.
    """

    def __init__(self, context: AgentContext, on_libraries_changed: Callable[[], None]) -> None:
        self._context, self._settings, self._on_libraries_changed = context, context.settings, on_libraries_changed
        self._files = OffLoop("the script's folder")
        self._rewritten: dict[int, bool] = {}  # by digest, whether some rank here has read it or a file in it
        self._begin(edition=0)

    def _begin(self, edition: int) -> None:
        self._edition, self._experiment, self._changes = edition, Experiment(), EditedFiles()
        self._first_uses: dict[str, Used] = {}
        self._script, self._looked_at = "", float("-inf")
        self.has_run = self.has_trained = self.spawns = False

    async def open(self) -> None:
        with suppress(OSError):
            uses = await self._files.call(partial(named_files, self._settings.command, self._settings.hook), LOOK_S)
            self._script = uses[0].path if uses else ""
            for use in uses:
                self._keep(use)

    @property
    def pinned(self) -> dict[str, bytes]:
        """The edited files, each with its first text."""
        return {path: text for path, text in self._changes.pinned.items() if not self._is_rewritten(path)}

    @property
    def unpinnable(self) -> list[str]:
        """The edited code of which the ranks cannot be given the first version."""
        # A worker that multiprocessing spawns has no hook, and imports the user's code from the disk.
        paths = (*self._changes.unpinnable, *(self.pinned if self.spawns else ()))
        return [path for path in paths if not self._is_rewritten(path)]

    def hear(self, message: Used | Libraries | Rewrites) -> bool:
        """Take a rank's report about a file.

        Returns False if the rank has read an edit that the last look did not see.
        """
        if isinstance(message, Libraries):
            self._files.start(partial(self._experiment.keep_libraries, message.paths))
        elif isinstance(message, Rewrites):
            is_read = any(f"{path}/".startswith(f"{message.path}/") for path in self._first_uses)
            if is_read or len(self._rewritten) < _MAX_UNREAD:
                self._rewritten[reruns.digest(message.path)] = is_read
        else:
            return self._note_use(message)
        return True

    async def look(self, edition: int, is_thorough: bool) -> None:
        """Compare the files with their first versions, and tell the leader.

        The libraries have thousands of files, so they are compared only if `is_thorough`.
        """
        now = self._context.clock.now()
        if edition != self._edition:
            await self._take_up_edits(edition)
        elif not (is_thorough and self.has_run and now - self._looked_at < _FRESH_S):  # as just after a teardown
            await self._compare(is_thorough)
            self._looked_at = now if is_thorough else self._looked_at
        self._context.me.report(events.EditsSeen(self._record()))

    def begin_generation(self) -> None:
        self.has_run, self._looked_at = True, float("-inf")

    def _note_use(self, use: Used) -> bool:
        """Note that a rank has used a file.

        Returns False if it differs from the first version and that is not allowed.
        """
        first = self._first_uses.get(use.path)
        if first is None:
            if use.kind == "code" or not self.has_trained:  # a restarted script reads its checkpoint's files too
                self._keep(use)
            return True
        # A wrapper script has no hook, and may write a file for its Python anew at each start.
        may_be_the_wrappers = use.kind == first.kind == "settings" and self._settings.command.kind == "program"
        if may_be_the_wrappers or (use.crc == first.crc and (first.kind, use.kind) == ("settings", "code")):
            self._keep(use)
            return True
        # The leader lets a generation start with changed settings only if some node's rank has changed them.
        return use.crc == first.crc or self._is_rewritten(use.path) or use.path in self._changes.settings

    def _keep(self, use: Used) -> None:
        self._first_uses[use.path] = use
        self._files.start(partial(self._experiment.keep, use))

    async def _compare(self, with_libraries: bool) -> None:
        with suppress(OSError):  # a change then shows when a rank next uses the file
            self._changes = await self._files.call(partial(self._experiment.changes, with_libraries), LOOK_S)

    async def _take_up_edits(self, edition: int) -> None:
        await self._compare(with_libraries=True)
        if edited := [path for path in self._changes.paths if not self._is_rewritten(path)]:
            self._context.reporter.say(f"taking up the changes to {some_of(edited)}, as `ftctl restart` was run")
        if self.unpinnable:
            self._on_libraries_changed()
        self._begin(edition)
        await self.open()
        with suppress(OSError):
            script = await self._files.call(partial(describe_script, self._settings.command), LOOK_S)
            self._context.me.report(events.ScriptChanged(script))

    def _is_rewritten(self, path: str) -> bool:
        return reruns.is_rewritten(path, self._rewritten)

    def _record(self) -> Edits:
        settings = [path for path in self._changes.settings if not self._is_rewritten(path)]
        modules = [path for path in self.pinned if path != self._script]
        return Edits(
            edition=self._edition,
            has_run=self.has_run,
            changed=tuple(map(line, (self.unpinnable[:1] + settings)[:MAX_LISTED])),
            rewritten=tuple(sorted(self._rewritten, key=self._rewritten.__getitem__, reverse=True)[:MAX_REWRITTEN]),
            pinned_module=line(modules[0]) if modules else "",
            pinned_script=line(self._script) if self._script in self.pinned else "",
        )

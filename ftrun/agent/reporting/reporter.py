"""Where an agent's words and events go: to stderr, to the journal, and to whoever subscribes."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ftrun.journal import events
from ftrun.journal.writer import Journal
from ftrun.node.output.console import open_consoles
from ftrun.rendezvous.protocol.records import line
from ftrun.text import printable, wants_colour


class Reporter:
    """The agent's output. `show` prints a line, `record` writes an event to the journal, and `say` does both.

    `speaks_for_all` is False where the nodes' output is merged and this node is not the first.
    """

    def __init__(self, speaks_for_all: bool = True, journal_copy: Path | None = None) -> None:
        self.stdout, self.stderr = open_consoles()
        self.folder: Path | None = None
        self._speaks_for_all = speaks_for_all
        self._journals = [Journal(journal_copy, self.show)] if journal_copy else []
        self._subscribers: list[Callable[[events.Event], None]] = []
        self._label = "\x1b[1;36mftrun:\x1b[0m" if wants_colour(2) else "ftrun:"
        self._said_once: set[str] = set()

    def open_journal(self, folder: Path) -> None:
        self.folder = folder
        self._journals.append(Journal(folder, self.show))

    def subscribe(self, subscriber: Callable[[events.Event], None]) -> None:
        self._subscribers.append(subscriber)

    def record(self, event: events.Event) -> None:
        for journal in self._journals:
            journal.write(event)
        for subscriber in self._subscribers:
            subscriber(event)

    def say(self, text: str, on_console: bool = True) -> None:
        if on_console:
            self.show(text)
        self.record(events.Said(text=printable(text)))

    def say_of_all(self, text: str) -> None:
        """Say something that every node would say alike. Where their output is merged, only the first prints it."""
        self.say(text, on_console=self._speaks_for_all)

    def say_once(self, text: str) -> None:
        if text not in self._said_once:
            self._said_once.add(text)
            self.say(text)

    def show(self, text: str) -> None:
        """Print a line without recording it, for what the journal has in another form."""
        self.stderr.say(f"{self._label} {printable(text)}\n")

    def show_plain(self, text: str) -> None:
        if text:
            self.stderr.say(printable(text) + "\n")

    def exit(self, code: int, reason: str) -> int:
        """Print and record why this agent exits without a verdict. Returns the exit code."""
        self.show(reason)
        self.record(events.Exited(code=code, reason=line(reason)))
        return code

    def close(self) -> None:
        for journal in self._journals:
            journal.close(5)
        self.stderr.flush(5)

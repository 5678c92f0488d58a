"""A checkpoint folder belongs to the live job that saves there.

The owner rewrites a small file every second. Others go by whether it changes, on their own clocks. The file also names
the generation that may write, so that a node which was frozen or cut off can find out that the job has gone on.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress

from msgspec.structs import replace

from ftrun.node.processes import identity
from ftrun.saves.files.notes import FolderNote, Notes

OWNER_FILE = "owner.json"
BEAT_S, LAPSE_S = 1.0, 6.0
_POLL_S = 0.1


class Owner(FolderNote, kw_only=True):
    """The stored note that says which job owns a folder. `beat` goes up for as long as that job lives."""

    job: str
    generation: int = 0
    member: str
    node: str
    pid: int
    command: str = ""
    beat: int = 0

    def __str__(self) -> str:
        return f"the job that runs {self.command or 'a script'} on {self.node} (pid {self.pid})"


class Ownership:
    """This agent's side of owning one folder: claiming it, beating while it is ours, and finding a rival."""

    def __init__(self, notes: Notes, command: str = "") -> None:
        self._notes, self._command = notes, command
        self._held: Owner | None = None
        self._lock = threading.RLock()
        self._seen: Owner | None = None
        self._first_seen_at = self._last_seen_at = self._alive_at = float("-inf")

    @property
    def held(self) -> bool:
        return self._held is not None

    def holder(self) -> Owner | None:
        return self._notes.read(OWNER_FILE, Owner)

    def rival(self, job: str, wait: bool = True) -> Owner | None:
        """The other live job that owns the folder, if there is one.

        On this machine, a suspended job counts as alive.
        """
        owner = self.holder()
        if owner is None or owner.job == job or identity.known_dead(owner.member):
            return None
        return owner if identity.is_local(owner.member) else self.living(wait)

    def living(self, wait: bool) -> Owner | None:
        """The owner, unless it has stopped beating. Without `wait`, one that may be dead still counts."""
        while True:
            owner, now = self.holder(), time.monotonic()
            if owner is None or identity.known_dead(owner.member):
                return None
            if owner != self._seen:
                self._alive_at = self._last_seen_at  # it has been written since then
                self._seen, self._first_seen_at = owner, now
            self._last_seen_at = now
            if now - self._alive_at < LAPSE_S:
                return owner
            if now - self._first_seen_at >= LAPSE_S:
                return None
            if not wait:
                return owner
            time.sleep(_POLL_S)

    def has_passed_on(self, job: str, generation: int) -> bool:
        """Whether a later generation of this job has claimed the folder."""
        owner = self.holder()
        return owner is not None and owner.job == job and owner.generation > generation

    def claim(self, job: str, generation: int, wait: bool = True) -> Owner | None:
        """Claim the folder, unless another job owns it: then return that job. Raises OSError if nothing can be written.

        If another node of this job already holds it for this generation, it is left to that node.
        """
        if rival := self.rival(job, wait):
            return rival
        with self._lock:
            owner, member = self.holder(), identity.member_id()
            if owner and owner.job == job and owner.member != member and owner.generation >= generation:
                self._held = None
                return None
            was_held, node = self.held, socket.gethostname()
            own = Owner(
                job=job, generation=generation, member=member, node=node, pid=os.getpid(), command=self._command
            )
            self._notes.write(OWNER_FILE, own)
            self._held = own
        if not was_held:
            threading.Thread(target=self._keep_beating, name="owner", daemon=True).start()
        return None

    def confirm(self) -> bool:
        """Beat once, and return whether we still hold the folder.

        Somebody may have taken over while we were suspended, or have claimed it at the same moment as we did.
        """
        with self._lock, suppress(OSError):  # a full disk or a failing mount must not end the job
            if self._held and (owner := self.holder()) and owner.member != self._held.member:
                self._held = None
            if self._held:
                self._held = replace(self._held, beat=self._held.beat + 1)
                self._notes.write(OWNER_FILE, self._held)
        return self.held

    def release(self) -> None:
        with self._lock:
            if self.confirm():
                self._held = None
                self._notes.remove(OWNER_FILE)

    def _keep_beating(self) -> None:
        time.sleep(BEAT_S)
        while self.confirm():
            time.sleep(BEAT_S)

"""Writing one rank's shard of the Checkpointer's checkpoints to disk, and committing those that are complete."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ftrun.snapshots.slot import Header, Slot
from ftrun.snapshots.staging import Fenced, Staging
from ftrun.worker.saving.checkpointer.duties import WriteHistory
from ftrun.worker.saving.peers import warn


class Writer:
    """Writes one shard at a time. A write that fails raises nothing: it warns, and leaves its `error` here."""

    def __init__(self, folder: Path, staging: Staging, history: WriteHistory) -> None:
        self._folder, self._staging, self._history = folder, staging, history
        self._thread: threading.Thread | None = None
        self._last_written: Header | None = None
        self.error = ""  # of the write that began last
        self.has_failed = False  # the last write that has ended
        self.fenced_writes = 0  # in a row; each found that the folder is no longer this generation's

    @property
    def is_busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def write_in_background(self, slot: Slot, header: Header) -> None:
        add = functools.partial(self._staging.add_slot, slot, header)
        self._thread = threading.Thread(target=self.write, args=(header, add), name="ftrun-checkpoint")
        self._thread.start()

    def write(self, header: Header, add: Callable[[], None]) -> None:
        """`add` puts this rank's shard into the staging folder. The checkpoint is committed if it was the last."""
        previous, self._last_written, self.error = self._last_written, header, ""
        try:
            if header.rank == 0:
                if previous:  # on a mount that lags, none of its writers may have seen all the shards
                    with suppress(OSError):
                        self._commit(previous)
                    self._history.last_error = self._history.last_error or self._shards_are_missing()
                self._staging.tidy(but=header)
            add()
            self._commit(header)
            self.fenced_writes, self.has_failed = 0, False
        except OSError as error:
            self.has_failed = True
            self.fenced_writes += isinstance(error, Fenced)
            self.error = f"cannot save step {header.step} in {self._folder}: {error.strerror or error}"
            self._history.last_error = self.error
            warn(f"{self.error}; earlier checkpoints are untouched")

    def await_commit(self, header: Header) -> str:
        """Returns the checkpoint's name once all ranks' shards are in it. Raises OSError if some never arrive."""
        if path := self._staging.await_commit(header):
            return path.name
        self._history.last_error = self._shards_are_missing()
        raise OSError(self._history.last_error)

    def _commit(self, header: Header) -> None:
        if self._staging.commit(header):
            self._history.committed = True

    def _shards_are_missing(self) -> str:
        return f"not all ranks' shards arrived in {self._folder}; all nodes must share that folder"

"""Which folder a Checkpointer uses, what its agent says about that folder, and taking it before the first write."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from ftrun.errors import UsageError
from ftrun.saves.files.aside import Aside
from ftrun.saves.names import HOME
from ftrun.snapshots.slot import AGENT_VARIABLE, Slot
from ftrun.snapshots.staging import Staging
from ftrun.worker.saving.checkpointer.choice import note_saving
from ftrun.worker.saving.checkpointer.duties import claim_without_agent
from ftrun.worker.saving.peers import Peers, ask_agent, warn


class CheckpointFolder:
    """A Checkpointer's folder. All ranks make it together, and nothing is written there until they call `take`."""

    def __init__(self, directory: str | os.PathLike[str] | None, peers: Peers) -> None:
        self._peers, self._last_set_aside = peers, ""
        folder = None if directory is None else Path(directory).absolute()
        agent, self.offered = ask_agent(peers.rank, folder)  # the slots, which may hold a snapshot to resume from
        named = Path(os.fsdecode(agent.folder)) if agent and agent.folder else None
        if named and folder and folder != named:
            if folder.resolve() == named.resolve():
                folder = named
                agent, self.offered = ask_agent(peers.rank, folder)
            else:
                peers.warn(f"the Checkpointer's {folder} is not --checkpoint-dir, so its snapshots die with the ranks")
        folder = folder or named
        if folder is None:
            raise UsageError("give the Checkpointer a directory, or run the script with ftrun --checkpoint-dir")
        self.path, self.is_named = folder, folder == named
        # The agent offers slots to the Checkpointer of its folder. One that cannot be asked may mean any.
        self.is_addressed = bool(self.offered) if agent else AGENT_VARIABLE in os.environ
        self.agent = None if peers.on_any_rank(agent is None) else agent
        self.local_ranks = agent.local_ranks if agent else int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.token = peers.from_first(lambda: os.urandom(8).hex())  # begins the id of each snapshot
        job, generation = (self.agent.job, int(os.environ["FTRUN_GENERATION"])) if self.agent else (self.token, 0)
        self.staging = Staging(folder, job, generation)
        peers.from_first(self._check)

    def _check(self) -> None:
        """Refuse a folder that cannot be made. One that exists may be read-only, since a job may only restore."""
        place = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not place.is_dir():
            raise UsageError(f"the Checkpointer cannot write in {self.path}: {place} is not a folder")
        if place != self.path and not os.access(place, os.W_OK | os.X_OK):
            raise UsageError(f"the Checkpointer cannot write in {self.path}: it cannot be made in {place}")

    def take(self) -> list[Slot]:
        """Claim the folder for this job and open it for writing. Returns this rank's slots, if the agent has any."""
        peers = self._peers
        answer, slots = ask_agent(peers.rank, self.path, claim=True)
        rival = answer.rival if answer else None
        if peers.rank == 0 and not answer:
            rival = claim_without_agent(self.path)
        if rival := next(filter(None, peers.everyones(rival)), None):
            raise UsageError(f"{self.path} belongs to {rival}; stop that job, or save in another folder")
        try:
            in_place = peers.from_first(self.staging.open)
        except OSError as error:
            raise UsageError(f"the Checkpointer cannot write in {self.path}: {error.strerror or error}") from None
        self.staging.await_open(in_place)
        note_saving(self.path)
        return slots

    def set_aside(self, name: str) -> Path:
        """Move a checkpoint that holds NaN where no restart resumes from it. Only the last such one is kept."""
        if self._last_set_aside:
            shutil.rmtree(self._last_set_aside, ignore_errors=True)
        aside = Aside(self.path, self.path / HOME)
        aside.move(name)
        aside.close()
        self._last_set_aside = aside.place
        warn(f"{name} holds NaN or infinity, so it is set aside in {aside.place}")
        return aside.moved[0]

"""From what the user typed to the log folders of one job."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ftrun.errors import UsageError
from ftrun.journal.events import FILE_NAME, Planned, Started
from ftrun.journal.places import index_folder
from ftrun.journal.reader import read_journal

_HEAD_EVENTS = 50


class _AgentLog:
    """One agent's log folder, and the start of its journal."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.started: Started | None = None
        self.job = ""  # empty if it never joined one
        for event in islice(read_journal(folder, []), _HEAD_EVENTS):
            if isinstance(event, Started):
                self.started = event
            elif isinstance(event, Planned):
                self.job = event.plan.job
                break


def find_job(name: str | None, environ: Mapping[str, str]) -> list[Path]:
    """The log folders of one job's agents.

    `name` is a log folder, a Slurm job id or a rendezvous id. None means the newest job started from this folder.
    """
    index = index_folder(environ)
    if name is None:
        here = os.getcwd()
        found = _newest(_folders_in(index), lambda started: started.cwd == here)
        missing = f"no job was started from {here}; name a job's log folder, Slurm job id or --rdzv-id"
    elif os.path.exists(name) and (options := _folders_at(Path(name))):
        found, missing = _newest(options, None), ""
    else:
        found = _newest(_folders_in(index), lambda started: name in (started.scheduler_job, started.run_id))
        there = f"{name} holds no journal that you can read" if os.path.exists(name) else f"{name} is no folder"
        missing = f"{there}, and no job in {index} has that Slurm job id or rendezvous id"
    if found is None:
        raise UsageError(missing)
    return _with_peers(found, index)


def find_on_store(run_id: str, job: str | None, environ: Mapping[str, str]) -> list[Path]:
    """The journals, if any are in reach, of the job that a store shows, or of the last one under that id."""
    index = index_folder(environ)
    found = _newest(_folders_in(index), lambda started: started.run_id == run_id, job)
    return _with_peers(found, index) if found else []


def _folders_at(path: Path) -> list[Path]:
    path = path.resolve()
    own = path.parent if path.name == FILE_NAME else path
    return [own] if os.path.exists(own / FILE_NAME) else list(_folders_in(path))


def _folders_in(parent: Path) -> Iterator[Path]:
    with suppress(OSError):
        yield from (path.resolve() for path in list(parent.iterdir()) if os.path.isfile(path / FILE_NAME))


def _newest(
    folders: Iterable[Path], wanted: Callable[[Started], bool] | None, job: str | None = None
) -> _AgentLog | None:
    agents = [
        agent
        for agent in map(_AgentLog, folders)
        if (wanted is None or (agent.started and wanted(agent.started))) and job in (None, agent.job)
    ]
    # An agent that was turned away must not hide the job that refused it.
    return max(agents, key=lambda agent: (bool(agent.job), agent.started.at if agent.started else 0), default=None)


def _with_peers(agent: _AgentLog, index: Path) -> list[Path]:
    """This agent's log folder, and those of the same job's other agents that are in reach."""
    nearby = {*_folders_in(agent.folder.parent), *_folders_in(index)} if agent.job else set()
    stem = agent.folder.name[: -len("12345678")]  # the run id, without the random ending
    peers = (path for path in nearby if path.name.startswith(stem) or path.parent != index.resolve())
    return sorted({agent.folder, *(peer for peer in peers if _AgentLog(peer).job == agent.job)})

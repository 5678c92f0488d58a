"""The job that a command is about, and the two ways to reach it: its log folders, or its etcd."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ftrun.ctl import find, history
from ftrun.ctl.summary import JobSummary
from ftrun.errors import MachineError, UsageError
from ftrun.journal import control_files
from ftrun.node.processes.identity import user_name
from ftrun.rendezvous.protocol.records import BadRecord, EndRequest, Member, Plan, Seat, decode, encode
from ftrun.rendezvous.stores.contract import StoreUnavailable
from ftrun.settings import Rendezvous

if TYPE_CHECKING:
    from ftrun.rendezvous.stores.etcd.job import EtcdJob

_PICK_UP_S = 10.0
_AGENTS_TRIED = 3
_WRITES_TRIED = 20


class LoggedJob:
    """A job that is reached through its log folders. A request is left there as a file."""

    def __init__(self, name: str | None, environ: Mapping[str, str]) -> None:
        self._name, self._environ = name, environ

    def summary(self) -> JobSummary:
        return history.tell(find.find_job(self._name, self._environ))

    def send(self, request: EndRequest, summary: JobSummary) -> None:
        folders = [
            Path(node.log_folder) for node in summary.nodes if node.log_folder and node.state in ("active", "spare")
        ]
        for folder in folders[:_AGENTS_TRIED]:
            try:
                if _picked_up(folder, encode(request)):
                    return
            except OSError as error:
                raise UsageError(
                    f"cannot write in {folder} ({error.strerror}); only the job's owner can do this"
                ) from None
        raise MachineError("no agent picked the request up; if the job uses etcd, give --rdzv-endpoint and --rdzv-id")


def _picked_up(folder: Path, request: bytes) -> bool:
    control_files.leave_request(folder, request)
    deadline = time.monotonic() + _PICK_UP_S
    while control_files.REQUEST_FILE in os.listdir(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    return control_files.take_request(folder) is None


class EtcdBackedJob:
    """A job that is reached through its etcd. A request is written straight into the plan."""

    def __init__(self, rendezvous: Rendezvous, environ: Mapping[str, str]) -> None:
        self._rendezvous, self._environ = rendezvous, environ

    def summary(self) -> JobSummary:
        run_id = self._rendezvous.job_id
        try:
            live = asyncio.run(self._look())
        except (StoreUnavailable, BadRecord) as error:
            raise MachineError(f"cannot read the job from etcd: {error}") from None
        folders = find.find_on_store(run_id, live.plan.job if live else None, self._environ)
        if not live and not folders:
            raise UsageError(f"etcd holds no job {run_id!r}; check --rdzv-id, or name a finished job's log folder")
        return history.tell(folders, live, run_id)

    def send(self, request: EndRequest, summary: JobSummary) -> None:
        try:
            asyncio.run(self._write(request))
        except (StoreUnavailable, BadRecord) as error:
            raise MachineError(f"the request may not have reached etcd ({error}); see `ftctl status`") from None

    def _visit(self) -> AbstractAsyncContextManager[EtcdJob]:
        from ftrun.rendezvous.stores.etcd.job import visit

        return visit(
            self._rendezvous.endpoints,
            self._rendezvous.credentials,
            self._rendezvous.etcd_prefix,
            self._rendezvous.job_id,
        )

    async def _look(self) -> history.Live | None:
        async with self._visit() as job:
            _, data = await job.read_plan()
            if data is None:
                return None
            plan = decode(data, Plan)
            members = {name: decode(each, Member) for name, each in (await job.read_members()).items()}
            roster = {name: decode(each, Seat) for name, each in (await job.read_roster(plan.roster)).items()}
            return history.Live(plan, members, roster)

    async def _write(self, request: EndRequest) -> None:
        async with self._visit() as job:
            for _ in range(_WRITES_TRIED):
                version, data = await job.read_plan()
                if data is None or (plan := decode(data, Plan)).over:
                    raise UsageError("the job has just ended")
                if plan.config.user not in ("", user_name()):
                    raise UsageError(f"that job belongs to {plan.config.user}; check --rdzv-id")
                if await job.replace_plan(version, encode(replace(plan, request=request)), plan.roster):
                    return
        raise MachineError("the job's plan keeps changing; try again")


Job = LoggedJob | EtcdBackedJob

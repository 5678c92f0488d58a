"""What each rank of a generation is given: its command line, its environment, and the routes of its output."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import Template

from ftrun.node.output.console import Console
from ftrun.node.output.relay import Route
from ftrun.node.processes.rank import RankSpec
from ftrun.rendezvous.addresses import is_loopback
from ftrun.rendezvous.protocol.records import Plan, Seat
from ftrun.settings import ETCD_PASSWORD_VARIABLE, ETCD_USER_VARIABLE, STDERR, STDOUT, Rendezvous, Settings

_WITHHELD = (ETCD_USER_VARIABLE, ETCD_PASSWORD_VARIABLE, "FTRUN_RESUME_FROM")


def public_environment() -> dict[str, str]:
    """This process's environment, without etcd's login and without an inherited FTRUN_RESUME_FROM."""
    return {name: value for name, value in os.environ.items() if name not in _WITHHELD}


def reachable(address: str, rendezvous: Rendezvous) -> str:
    """The address by which this node can reach the node that gave `address` as its own.

    A host that was started with `localhost` knows no other address of itself. Our own endpoint for it is used instead.
    """
    elsewhere = rendezvous.store == "tcp" and not is_loopback(rendezvous.endpoints[0].host)
    return rendezvous.endpoints[0].host if elsewhere and is_loopback(address) else address


@dataclass(frozen=True)
class RankSpecs:
    """Builds a RankSpec for each of this node's ranks in one generation."""

    settings: Settings
    plan: Plan
    seat: Seat
    resume_from: Path | None
    folder: Path | None  # attempt_N
    consoles: Mapping[int, Console]

    def all(self) -> list[RankSpec]:
        shared = self._shared_environment()
        return [
            RankSpec(
                rank=self.seat.first_rank + local_rank,
                local_rank=local_rank,
                argv=self._argv(local_rank),
                env=shared | self._own_environment(local_rank),
                stdout=self._route(local_rank, STDOUT),
                stderr=self._route(local_rank, STDERR),
                error_file=self._error_file(local_rank),
                before_exec=self._binding(local_rank),
                has_hook=self.settings.hook,
            )
            for local_rank in range(self.settings.nproc)
        ]

    def _binding(self, local_rank: int) -> Callable[[], None] | None:
        cpus = self.settings.rank_cpus
        return partial(os.sched_setaffinity, 0, cpus[local_rank]) if cpus else None

    def _argv(self, local_rank: int) -> list[str]:
        command = self.settings.command
        words = [Template(word).safe_substitute(local_rank=local_rank) for word in (command.target, *command.args)]
        if self.resume_from:
            values = {"{}": str(self.resume_from), "{step}": str(self.plan.checkpoint and self.plan.checkpoint.step)}
            words += [re.sub(r"\{(step)?\}", lambda it: values[it[0]], word) for word in self.settings.resume_arg]
        if command.kind == "program":
            return [command.target, *words[1:]]
        return [command.python, "-u", *(["-m"] if command.kind == "module" else []), *words]

    def _shared_environment(self) -> dict[str, str]:
        settings, plan, seat = self.settings, self.plan, self.seat
        env = public_environment()
        env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        if settings.nproc > 1:
            env.setdefault("OMP_NUM_THREADS", "1")
        if settings.standby_imports and settings.standby:
            env["_FTRUN_STANDBY_IMPORT"] = " ".join(settings.standby_imports)
        if settings.checkpoint_dir and settings.hook:
            env["_FTRUN_WATCH"] = os.path.abspath(settings.checkpoint_dir)
        if settings.hook:
            env["_FTRUN_JOB"] = plan.job
        if settings.autosave:
            folder, command = settings.checkpoint_dir and os.path.abspath(settings.checkpoint_dir), settings.command
            told = bool(settings.resume_arg), folder, [command.target, *command.args], plan.job
            env["_FTRUN_AUTOSAVE"] = json.dumps(told)
        if settings.rehearse and plan.rehearsed in (None, plan.generation):  # how many steps the ranks are to tell of
            env["_FTRUN_REHEARSE"] = str(10**9 if plan.rehearsed is None else 1)
        if self.resume_from or (settings.checkpoint_dir and not plan.resume_unknown):
            env["FTRUN_RESUME_FROM"] = str(self.resume_from or "")
        cap = settings.max_restarts if settings.max_restarts is not None else settings.max_restarts_without_progress
        values = {
            "WORLD_SIZE": plan.world_size,
            "LOCAL_WORLD_SIZE": settings.nproc,
            "GROUP_RANK": seat.group_rank,
            "GROUP_WORLD_SIZE": plan.nodes,
            "ROLE_NAME": settings.role,
            "ROLE_WORLD_SIZE": seat.role_size,
            "MASTER_ADDR": reachable(plan.master_addr, settings.rendezvous),
            "MASTER_PORT": plan.master_port,
            "TORCHELASTIC_RESTART_COUNT": plan.generation,
            "TORCHELASTIC_MAX_RESTARTS": cap or 0,
            "TORCHELASTIC_RUN_ID": settings.rendezvous.job_id,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(settings.stop_signals),
            "FTRUN_GENERATION": plan.generation,
        }
        return env | {name: str(value) for name, value in values.items()}

    def _own_environment(self, local_rank: int) -> dict[str, str]:
        env = {
            "RANK": str(self.seat.first_rank + local_rank),
            "ROLE_RANK": str(self.seat.first_role_rank + local_rank),
            "LOCAL_RANK": str(local_rank),
            "TORCHELASTIC_ERROR_FILE": str(self._error_file(local_rank) or ""),
        }
        if self.settings.virtual_local_rank:
            variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
            visible = os.environ.get(variable)
            device = str(local_rank) if visible is None else visible.split(",")[local_rank].strip()
            env |= {"LOCAL_RANK": "0", variable: device}
        return env

    def _error_file(self, local_rank: int) -> Path | None:
        return self.folder / str(local_rank) / "error.json" if self.folder else None

    def _route(self, local_rank: int, stream: int) -> Route:
        """Where one stream of a rank goes, by --redirects, --tee and --local-ranks-filter."""
        logs, name = self.settings.logs, "stdout" if stream == STDOUT else "stderr"
        teed, redirected = (_chosen(choice, local_rank, stream) for choice in (logs.tee, logs.redirects))
        shown = (teed or not redirected) and (logs.console_ranks is None or local_rank in logs.console_ranks)
        console = self.consoles[stream] if shown else None
        file = self.folder / str(local_rank) / f"{name}.log" if self.folder and (teed or redirected) else None
        if redirected and not file and logs.directory != Path(os.devnull):
            console = self.consoles[stream]  # the log folder could not be made
        fallback = self.consoles[stream] if file and not console else None
        if not teed:
            return Route(console, file, fallback=fallback, generation=self.plan.generation)
        names = {"role_name": self.settings.role, "local_rank": local_rank, "rank": self.seat.first_rank + local_rank}
        filters = logs.stdout_filters if stream == STDOUT else logs.stderr_filters
        return Route(
            console,
            file,
            prefix=os.fsencode(Template(logs.prefix_template).safe_substitute(names, hostname=os.uname().nodename)),
            filters=tuple(map(os.fsencode, filters)),
            filtered_file=self.folder / f"filtered_{name}.log" if self.folder and filters else None,
            fallback=fallback,
            generation=self.plan.generation,
        )


def _chosen(choice: int | Mapping[int, int], local_rank: int, stream: int) -> bool:
    return bool((choice if isinstance(choice, int) else choice.get(local_rank, 0)) & stream)

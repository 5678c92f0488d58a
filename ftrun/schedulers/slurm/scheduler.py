"""The scheduler interface on Slurm: what it adds to the options, and the mistakes that show in the two together."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from ftrun.errors import UsageError
from ftrun.outcome import Outcome
from ftrun.rendezvous.addresses import is_loopback
from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.schedulers.interface import GivenOptions, Placement, RunAgent, Scheduler
from ftrun.schedulers.slurm import control, requeue, survival
from ftrun.schedulers.slurm.job_files import IN_BATCH_SHELL, ExitNote, JobFiles
from ftrun.schedulers.slurm.record import StepRecord
from ftrun.schedulers.slurm.step import SlurmStep, number, read_step
from ftrun.settings import Rendezvous, Settings
from ftrun.text import say


class Slurm(Scheduler):
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._step = read_step(environ)
        self.job = environ.get("SLURM_JOB_ID")
        self.signals_may_reach_ranks = "SLURM_STEP_ID" in environ
        self._files = JobFiles.of_job(environ)
        self._step_number = self._step.number if self._step else IN_BATCH_SHELL
        self._requeuer: requeue.Requeuer | None = None
        self._rendezvous: Rendezvous | None = None
        self._has_reported = False

    @staticmethod
    def is_present(environ: Mapping[str, str]) -> bool:
        return any(name in environ for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_JOB_NUM_NODES"))

    def placement(self, given: GivenOptions) -> Placement | None:
        step = self._step
        if step is None:
            return None
        if len(step.nodes) == 1 and (given.node_rank or given.port):
            return None  # agents that were placed by hand
        if step.tasks > len(step.nodes):
            raise UsageError(
                f"srun started {step.tasks} tasks on {len(step.nodes)} node(s), and each would start ranks of its own; "
                f"{_one_task_each(step)} (or give ftrun --standalone, for separate jobs)"
            )
        return Placement(step.job_id, step.nodes, step.node_index)

    def granted_gpus(self) -> int:
        return self._step.gpus if self._step else 0

    def amend(self, rendezvous: Rendezvous, given: GivenOptions, notices: list[str]) -> Rendezvous:
        step = self._step
        if step is None:
            self._check_for_srun(rendezvous, given, notices)
            return rendezvous
        nodes = len(step.nodes)
        if step.tasks > max(nodes, rendezvous.max_nodes) and not given.standalone:
            problem = f"srun started {step.tasks} tasks on {nodes} node(s), and each is an ftrun"
            notices.append(f"{problem}; {_one_task_each(step)}")
        elif nodes > 1 and rendezvous.store == "memory":
            notices.append(f"these options mean one node, so each of the step's {nodes} nodes runs a job of its own")
        # The host of a static rendezvous may well be given `localhost`. No other node can use that.
        if nodes > 1 and rendezvous.store != "memory" and not (rendezvous.static and rendezvous.is_host):
            _check_loopback(rendezvous, step, notices)
        if rendezvous.store == "etcd" and not given.job_id:
            rendezvous = replace(rendezvous, job_id=step.job_id)
        if rendezvous.node_rank is None and step.tasks == nodes > 1 and rendezvous.max_nodes > 1:
            rendezvous = replace(rendezvous, node_rank=step.node_index)
        return replace(rendezvous, node_name=step.node)

    def shared_output(self) -> Literal["first", "other"] | None:
        if self._step is None or len(self._step.nodes) == 1:
            return None
        return "other" if self._step.node_index else "first"

    def time_left_s(self) -> float | None:
        """Ask scontrol, or else go by SLURM_JOB_END_TIME.

        That misses a changed limit, but is all that a container has.
        """
        left_s = control.time_left_s(control.job(self.job or ""))
        ends_at = number(self._environ, "SLURM_JOB_END_TIME")
        return ends_at - time.time() if left_s is None and ends_at else left_s

    def run(self, settings: Settings, run_agent: RunAgent) -> Outcome:
        node_index = self._step.node_index if self._step else 0
        if settings.requeue and node_index == 0:
            self._check_requeue()

        def run_and_requeue(settled: Settings) -> Outcome:
            self._rendezvous = settled.rendezvous
            if settled.requeue and self.job:
                self._requeuer = requeue.Requeuer(self.job, self._files, settled, node_index)
            if node_index == 0:
                self._files.note_start(self._step_number)
            outcome = run_agent(settled)
            self.report(outcome)  # now, since Slurm may kill this process while it serves the other nodes
            if self._requeuer:
                self._requeuer.ended(outcome, is_last_node=outcome.was_killed and self._have_all_left())
            return outcome

        if self._step is None or settings.rendezvous.meeting is None:
            return run_and_requeue(settings)
        from ftrun.schedulers.slurm import task

        return task.run(settings, self._step, run_and_requeue, self._join)

    def _have_all_left(self) -> bool:
        return self._step is not None and self._files.have_left(self._step_number, self._step.nodes)

    def _join(self, record: StepRecord) -> None:
        """Count this node as one of the step whose job it joins, in the notes that it leaves."""
        self._step_number = record.step
        if record.cluster:
            self._files = JobFiles(self._environ, record.cluster, record.requeues)

    def _check_requeue(self) -> None:
        if obstacle := requeue.obstacle(self.job or ""):
            say(f"WARNING: --requeue will not work: {obstacle}")
        elif self._step and len(self._step.nodes) > 1 and (warning := survival.requeue_warning(self._environ)):
            say(f"WARNING: {warning}")

    def signalled(self, outcome: Outcome) -> None:
        if self._requeuer:
            self._requeuer.signalled(outcome)

    def report(self, outcome: Outcome) -> None:
        if self._has_reported:
            return
        self._has_reported, step, rendezvous = True, self._step, self._rendezvous
        end = ExitNote(
            exit_code=outcome.exit_code,
            reason=outcome.reason,
            is_verdict=outcome.is_verdict or (rendezvous is not None and rendezvous.store == "memory"),
            may_requeue=self._requeuer is not None,
            was_killed=outcome.was_killed,
            dispensable=max(len(step.nodes) - rendezvous.min_nodes, 0) if step and rendezvous else 0,
        )
        self._files.note_exit(self._step_number, step.node if step else "batch", end)

    def _check_for_srun(self, rendezvous: Rendezvous, given: GivenOptions, notices: list[str]) -> None:
        """Point out a batch script that has several nodes, but starts ftrun without srun."""
        nodes = number(self._environ, "SLURM_JOB_NUM_NODES")
        if nodes < 2 or given.standalone:
            return
        srun = f"`srun --ntasks={nodes} --ntasks-per-node=1`"
        problem = f"this Slurm job has {nodes} nodes, but ftrun was started on only this one; put {srun} before it"
        if rendezvous.min_nodes > 1 and not (given.address or given.node_rank):
            raise UsageError(problem)
        notices.append(problem)


def _one_task_each(step: SlurmStep) -> str:
    """The advice for starting one ftrun on each node.

    Alone, --ntasks-per-node loses against the job's --ntasks, and --gpus-per-task would hide the other GPUs.
    """
    flags = f"--ntasks={len(step.nodes)} --ntasks-per-node=1"
    return f"ftrun starts the ranks, so give srun {flags}, and ask for GPUs by node, not by task"


def _check_loopback(rendezvous: Rendezvous, step: SlurmStep, notices: list[str]) -> None:
    host = rendezvous.endpoints[0].host
    if not is_loopback(host):
        return
    from ftrun.rendezvous.stores.tcp.sockets import own_address

    first = control.address_of(step.nodes[0])
    problem = (
        f"the rendezvous is at {host}, a loopback address, but the step has {len(step.nodes)} nodes; "
        f"name {first} instead, or drop the rendezvous options"
    )
    if rendezvous.store == "tcp" and step.node_index and not own_address(Endpoint(first, 0)):
        raise UsageError(problem)
    # The first node may mean it, several nodes may share one machine, and each may run a proxy of etcd.
    notices.append(problem)

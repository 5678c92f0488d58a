"""--requeue: putting the job back into Slurm's queue, on what Slurm itself says of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ftrun.errors import EXIT_MACHINES_FAILED, EXIT_SIGNAL_BASE
from ftrun.outcome import LastSave, Outcome
from ftrun.schedulers.slurm import control
from ftrun.schedulers.slurm.job_files import JobFiles
from ftrun.text import say

MAX_REQUEUES_WITHOUT_PROGRESS = 3
MAX_REQUEUES_FOR_OVERWRITING = 20  # such a save may hold the same step each time
_WARNING_WITHIN_S = 600.0  # of the limit, a signal is taken for sbatch's --signal


class Requeuer:
    def __init__(self, job: str, files: JobFiles, min_nodes: int) -> None:
        self._job, self._files, self._min_nodes = job, files, min_nodes
        self._is_done = False

    def obstacle(self) -> str | None:
        """Asked at the start, while there is time to mend it."""
        job = control.job(self._job)
        if not job:
            return "scontrol does not answer here"
        if job.get("BatchFlag") == "0":
            return "Slurm requeues only jobs that sbatch submitted"
        return "Slurm may not requeue this job; add #SBATCH --requeue" if job.get("Requeue") == "0" else None

    def signalled(self, outcome: Outcome) -> None:
        """After the time limit Slurm kills ftrun too, perhaps before the ranks have saved. So this cannot wait."""
        self._note_progress(outcome)
        if outcome.speaks_for_job and not self._is_done and _has_timed_out(job := control.job(self._job)):
            self._requeue(job, "its time is up", outcome, may_yet_save=True)

    def ended(self, outcome: Outcome) -> None:
        self._note_progress(outcome)
        has_failed = outcome.exit_code == EXIT_MACHINES_FAILED
        was_stopped = outcome.was_signalled and outcome.exit_code > EXIT_SIGNAL_BASE
        is_alone = has_failed and not outcome.is_verdict
        if self._is_done or not (has_failed or was_stopped) or not (outcome.speaks_for_job or is_alone):
            return
        job = control.job(self._job)
        is_running = job.get("JobState") == "RUNNING"  # not if it was cancelled, or if Slurm has requeued it
        if _has_timed_out(job):
            self._requeue(job, "its time is up", outcome)
        elif is_running and job.get("PreemptTime", "None") != "None":
            self._requeue(job, "it is being preempted", outcome)
        elif is_running and was_stopped and _is_near_limit(job):
            self._requeue(job, "its time is nearly up", outcome)
        elif is_running and has_failed and (outcome.is_verdict or outcome.lost_peer or self._has_too_few_nodes(job)):
            self._requeue(job, "its machines failed", outcome)
        elif not job:
            say("cannot requeue the job: scontrol does not answer")

    def _has_too_few_nodes(self, job: Mapping[str, str]) -> bool:
        """Otherwise the others may be training on without this one."""
        nodes = job.get("NumNodes", "")
        return nodes.isdecimal() and int(nodes) < max(self._min_nodes, 2)

    def _note_progress(self, outcome: Outcome) -> None:
        if outcome.last_save:
            self._files.note_save(outcome.last_save)

    def _requeue(self, job: Mapping[str, str], why: str, outcome: Outcome, may_yet_save: bool = False) -> None:
        if job.get("Restarts") != str(self._files.run):
            return  # another node, or Slurm, was first
        idle_runs = runs_without_progress([*self._files.earlier_saves(), outcome.last_save])
        if idle_runs > MAX_REQUEUES_WITHOUT_PROGRESS:
            if not may_yet_save:
                say(f"not requeueing the job: its last {idle_runs} runs saved no newer checkpoint")
            return
        refusal = control.requeue(self._job, job)
        self._is_done = refusal is None
        say(f"cannot requeue the job: {refusal}" if refusal else f"requeued the job, as {why}")


def runs_without_progress(last_saves: Sequence[LastSave | None]) -> int:
    """In a row, at the end. A script that starts over in each run gets no further than before."""
    best: dict[int, tuple[int, ...]] = {}
    idle_runs = overwrites = 0
    for save in last_saves:
        if save and save.position:
            has_progressed = save.position > best.get(save.series, ())
            best[save.series] = max(save.position, best.get(save.series, ()))
        else:
            overwrites += save is not None
            has_progressed = save is not None and overwrites <= MAX_REQUEUES_FOR_OVERWRITING
        idle_runs = 0 if has_progressed else idle_runs + 1
    return idle_runs


def _has_timed_out(job: Mapping[str, str]) -> bool:
    return job.get("JobState") in ("COMPLETING", "TIMEOUT") and job.get("Reason") == "TimeLimit"


def _is_near_limit(job: Mapping[str, str]) -> bool:
    left_s, run_s = control.time_left_s(job), control.seconds(job.get("RunTime", ""))
    return left_s is not None and run_s is not None and left_s <= min(_WARNING_WITHIN_S, run_s)

"""--requeue: putting the job back into Slurm's queue, on what Slurm itself says of it."""

from __future__ import annotations

import signal
import time
from collections.abc import Mapping, Sequence

from ftrun.errors import EXIT_MACHINES_FAILED, EXIT_SIGNAL_BASE
from ftrun.outcome import LastSave, Outcome
from ftrun.schedulers.slurm import control
from ftrun.schedulers.slurm.job_files import JobFiles
from ftrun.settings import Settings
from ftrun.text import say

MAX_REQUEUES_WITHOUT_PROGRESS = 3
MAX_REQUEUES_ON_UNCERTAIN_SAVES = 20  # one that shows no step, or starts a series, may hold the same step each time
# Slurm does not show sbatch's --signal, and may send it a minute early. So a signal is taken for it in the second half
# of the job's time, but always in the last 3 minutes, and never before the last 11.
_WARNING_WITHIN_S = (180.0, 660.0)
_TEARDOWN_S = 5.0
_POLL_S = 0.2


class Requeuer:
    """One node's part in --requeue. To spare Slurm's controller, most nodes leave the asking to two of them."""

    def __init__(self, job: str, files: JobFiles, settings: Settings, node_index: int) -> None:
        self._job, self._files, self._settings = job, files, settings
        self._node = settings.rendezvous.node_name or str(node_index)
        self._is_first = node_index == 0
        self._is_done = False

    def signalled(self, outcome: Outcome) -> None:
        """Requeue at once if the signal came for the time limit. Slurm may kill ftrun before the ranks have saved."""
        self._files.note_stopping(self._node)
        if self._acts(outcome):
            self._note_progress(outcome)
            if _has_timed_out(job := control.job(self._job)) and not _is_stuck(self._files):
                self._is_done = _requeue(job, self._files, "its time is up")

    def ended(self, outcome: Outcome, is_last_node: bool = False) -> None:
        """Requeue the job if the way that this node's agent ended calls for it.

        `is_last_node` says that all other nodes of the step have ended already.
        """
        has_failed = outcome.exit_code == EXIT_MACHINES_FAILED or outcome.was_killed
        was_stopped = outcome.was_signalled and outcome.exit_code > EXIT_SIGNAL_BASE
        acts = self._acts(outcome) or (has_failed and not outcome.is_verdict)  # then it may be the last one left
        if acts or self._is_done:
            self._note_progress(outcome)
        self._files.note_stopped(self._node)
        if not acts or not (has_failed or was_stopped):
            return
        if was_stopped:
            self._await_other_nodes()
        job = control.job(self._job)
        if not job:
            say("cannot requeue the job: scontrol does not answer")
        elif _has_timed_out(job):
            _requeue_unless_stuck(job, self._files, "its time is up")
        elif not _is_running(job):
            return  # it was cancelled, or has been requeued
        elif job.get("PreemptTime", "None") != "None":
            _requeue(job, self._files, "it is being preempted")  # no fault of the job's, however often
        elif was_stopped and (outcome.was_warned or _is_near_limit(job)):
            _requeue_unless_stuck(job, self._files, "its time is nearly up")
        elif was_stopped:
            _tell_once(self._files, "early", "not requeueing the job for a signal so long before its time limit")
        elif outcome.is_verdict or outcome.lost_peer or is_last_node or self._has_too_few_nodes(job):
            # The whole job is over, and not just this node's part in it.
            _requeue_unless_stuck(job, self._files, "its machines failed")

    def _acts(self, outcome: Outcome) -> bool:
        """Whether this node asks Slurm.

        The first node does as well as the job's speaker, who may be changing just now.
        """
        return (outcome.speaks_for_job or self._is_first) and not self._is_done

    def _await_other_nodes(self) -> None:
        """Wait until the other nodes have stopped.

        A requeue would signal their ranks again, with only KillWait to save.
        """
        deadline = time.monotonic() + self._settings.shutdown_timeout_s + _TEARDOWN_S
        # The guard has blocked the signals by now. A new SIGTERM means that Slurm's own patience is at an end.
        while self._files.any_is_stopping() and time.monotonic() < deadline:
            if signal.SIGTERM in signal.sigpending():
                return
            time.sleep(_POLL_S)

    def _has_too_few_nodes(self, job: Mapping[str, str]) -> bool:
        """Whether the allocation is too small to go on without this node.

        Otherwise the others may still be training.
        """
        nodes = job.get("NumNodes", "")
        return nodes.isdecimal() and int(nodes) < max(self._settings.rendezvous.min_nodes, 2)

    def _note_progress(self, outcome: Outcome) -> None:
        if outcome.last_save:
            self._files.note_save(outcome.last_save)


def obstacle(job_id: str) -> str | None:
    """Why this job cannot be requeued, if there is a reason.

    It is asked at the start, while there is time to mend it.
    """
    job = control.job(job_id)
    if not job:
        return "scontrol does not answer here"
    if job.get("BatchFlag") == "0":
        return "Slurm requeues only jobs that sbatch submitted"
    return "Slurm may not requeue this job; add #SBATCH --requeue" if job.get("Requeue") == "0" else None


def after_failed_step(job_id: str, files: JobFiles) -> None:
    """Requeue from the batch script. The nodes may have left one by one, so that none knew the job to be over."""
    if _is_running(job := control.job(job_id)):
        _requeue_unless_stuck(job, files, "its machines failed")


def _requeue_unless_stuck(job: Mapping[str, str], files: JobFiles, why: str) -> None:
    if _is_stuck(files):
        runs = runs_without_progress(files.last_saves())
        _tell_once(files, "stuck", f"not requeueing the job: its last {runs} runs saved no newer checkpoint")
    else:
        _requeue(job, files, why)


def _requeue(job: Mapping[str, str], files: JobFiles, why: str) -> bool:
    """Ask for the requeue. Returns whether this run of the job has now been requeued, by anyone."""
    if job.get("Restarts") != str(files.run):
        return True
    _tell_once(files, "requeued", f"requeueing the job, as {why}")  # first, since the output may end with the request
    # With `only_if_running`, Slurm itself keeps a scancel that has just come from being undone.
    refusal = control.requeue(job, only_if_running=_is_running(job))
    is_requeued = control.job(job["JobId"]).get("Restarts") not in (None, str(files.run))
    if refusal and not is_requeued:
        say(f"cannot requeue the job: {refusal}")
    return is_requeued


def _tell_once(files: JobFiles, topic: str, text: str) -> None:
    if files.is_first_to_tell(topic):
        say(text)


def _is_stuck(files: JobFiles) -> bool:
    return runs_without_progress(files.last_saves()) > MAX_REQUEUES_WITHOUT_PROGRESS


def runs_without_progress(last_saves: Sequence[LastSave | None]) -> int:
    """How many of the latest runs in a row got no further than an earlier one, as when a script always starts over."""
    best: dict[int, tuple[int, ...]] = {}
    idle_runs = uncertain = 0
    for save in last_saves:
        if save and save.position and save.series in best:
            has_progressed = save.position > best[save.series]
        else:
            uncertain += save is not None
            has_progressed = save is not None and uncertain <= MAX_REQUEUES_ON_UNCERTAIN_SAVES
        if save:
            best[save.series] = max(save.position, best.get(save.series, ()))
        idle_runs = 0 if has_progressed else idle_runs + 1
    return idle_runs


def _is_running(job: Mapping[str, str]) -> bool:
    return job.get("JobState") == "RUNNING"


def _has_timed_out(job: Mapping[str, str]) -> bool:
    return job.get("JobState") in ("COMPLETING", "TIMEOUT") and job.get("Reason") == "TimeLimit"


def _is_near_limit(job: Mapping[str, str]) -> bool:
    left_s, run_s = control.time_left_s(job), control.seconds(job.get("RunTime", ""))
    least_s, most_s = _WARNING_WITHIN_S
    return left_s is not None and left_s <= min(most_s, max(least_s, run_s or 0))

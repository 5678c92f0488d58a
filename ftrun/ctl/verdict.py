"""`ftctl verdict`: how the job ended, for a batch script. After a lost node, srun's own exit code does not say."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ftrun.errors import EXIT_DONE, EXIT_MACHINES_FAILED, UsageError
from ftrun.schedulers.slurm import requeue
from ftrun.schedulers.slurm.job_files import JobFiles
from ftrun.text import printable


def run(environ: Mapping[str, str], print_json: Callable[[object], None] | None) -> int:
    """Returns the job's exit code."""
    job = environ.get("SLURM_JOB_ID")
    if not job:
        raise UsageError("`ftctl verdict` belongs in a Slurm batch script, after srun; elsewhere use `ftctl status`")
    files = JobFiles.of_job(environ)
    try:
        end = files.verdict()
    except OSError as error:
        raise UsageError(f"cannot read {files.folder}: {error.strerror}") from None
    if end is None:
        raise UsageError(
            f"no ftrun has left word in {files.folder}; run this after `srun ftrun`, "
            "and let both see the same XDG_STATE_HOME or home folder"
        )
    if print_json:
        print_json({"format": 1, "slurm_job": job, "exit_code": end.exit_code, "reason": end.reason})
    else:
        how = "succeeded" if end.exit_code == EXIT_DONE else f"ended with exit code {end.exit_code}"
        why = end.reason.partition("\n")[0] if end.exit_code else ""
        print(printable(f"job {job} {how}: {why}" if why else f"job {job} {how}"), flush=True)
    if end.may_requeue and (end.exit_code == EXIT_MACHINES_FAILED or end.was_killed):
        requeue.after_failed_step(job, files)
    return end.exit_code

"""The example batch files, under a Slurm that signals every process and under one that signals the task alone."""

import pytest
from support.jobs import REPO, until

both_ways = pytest.mark.parametrize("slurm_cluster", ["every-process", "task-alone"], indirect=True)
task_alone = pytest.mark.parametrize("slurm_cluster", ["task-alone"], indirect=True)

# Stands in for examples/train.py. While the file `slow` exists, the last rank does not finish its save.
SAVES_ON_SIGNALS = """
    RUN, stops = int(os.environ.get("SLURM_RESTART_COUNT", 0)), []
    signal.signal(signal.SIGUSR1, lambda *_: note("warned"))
    signal.signal(signal.SIGTERM, lambda *_: stops.append(note("term", run=RUN)))
    note("ready", run=RUN)
    while not stops or (RANK == int(os.environ["WORLD_SIZE"]) - 1 and os.path.exists("slow")):
        time.sleep(0.05)
    time.sleep(0.5)
    if RANK == 0:
        save(f"checkpoints/step-{RUN + 1}.pt")
    note("saved", run=RUN)
"""


def submit(work, example, *options):
    (work.job.home / "examples").mkdir()
    work.script(SAVES_ON_SIGNALS, "examples/train.py")
    return work.sbatch(*options, REPO / f"examples/{example}.sbatch")


def await_ranks(job, event, size, **matching):
    until(lambda: len(job.notes(event, **matching)) >= size, f"{size} ranks to note {event!r}")
    assert sorted(note["rank"] for note in job.notes(event, **matching)) == list(range(size))


def await_requeue(work, job_id, times):
    until(lambda: work.field(job_id, "Restarts") == str(times), f"requeue {times}")
    until(lambda: work.field(job_id, "JobState") == "PENDING", "the run's end")


@both_ways
@pytest.mark.parametrize(("example", "nodes"), [("plain", 2), ("spare-node", 3)])
def test_a_warning_reaches_each_rank_once_and_all_save_on_scancel(work, job, slurm, example, nodes):
    job_id = submit(work, example)
    await_ranks(job, "ready", 2)
    until(lambda: len(job.journal("agent")) == nodes, "every agent")
    slurm.ask("scancel", "--signal=USR1", job_id)
    await_ranks(job, "warned", 2)
    assert list(slurm.processes().values()).count("etcd") == (3 if nodes == 3 else 0)
    slurm.ask("scancel", job_id)
    assert work.outcome(job_id)[0] == "CANCELLED"
    await_ranks(job, "warned", 2)
    await_ranks(job, "saved", 2)
    # Slurm's signal may cross with the order to stop from the other node, unless the store has died of it too.
    if (slurm.proctrack, example) != ("linuxproc", "plain"):
        await_ranks(job, "term", 2)
    assert (work.exit_codes(), job.generations()) == ([143] * nodes, 1)
    assert "etcd at" not in work.output
    assert "got SIGTERM" in work.output or slurm.proctrack != "linuxproc"  # the others end srun with the batch script
    work.assert_nothing_is_left()


@both_ways
def test_the_requeue_example_comes_back_after_its_time_but_not_after_scancel(work, job, slurm):
    def set_limit(limit):
        slurm.ask("scontrol", "update", f"JobId={job_id}", limit)

    # The warning: the requeue waits for the slowest node.
    job.touch("slow")
    job_id = submit(work, "requeue")
    await_ranks(job, "ready", 3, run=0)
    set_limit("TimeLimit=2")
    until(lambda: work.exit_codes() == [143, 143], "two nodes to stop")
    assert work.field(job_id, "Restarts") == "0"
    set_limit("TimeLimit=2")
    (job.home / "slow").unlink()
    await_requeue(work, job_id, 1)
    set_limit("TimeLimit=240")
    await_ranks(job, "saved", 3, run=0)
    await_ranks(job, "term", 3, run=0)

    # The limit itself: the requeue cannot wait, since KillWait may end ftrun first.
    await_ranks(job, "ready", 3, run=1)
    job.touch("slow")
    set_limit("EndTime=now+1")
    until(lambda: work.field(job_id, "Restarts") == "2", "the second requeue")
    (job.home / "slow").unlink()
    await_requeue(work, job_id, 2)
    set_limit("TimeLimit=240")
    await_ranks(job, "saved", 3, run=1)

    await_ranks(job, "ready", 3, run=2)
    set_limit("TimeLimit=3")  # near enough for a signal to pass for the warning
    slurm.ask("scancel", job_id)
    assert work.outcome(job_id)[0] == "CANCELLED"
    await_ranks(job, "saved", 3, run=2)
    assert (work.field(job_id, "Restarts"), work.exit_codes(), job.generations()) == ("2", [143] * 9, 1)
    assert [note["resume"].rpartition("/")[2] for note in job.notes(rank=0)[1:]] == ["step-1.pt", "step-2.pt"]
    assert len(list(job.home.glob("state/ftrun/.slurm-jobs/*/*.progress"))) == 3
    assert "DUE TO TIME LIMIT" in work.output and "cannot requeue" not in work.output
    assert work.output.count("requeueing the job, as its time is nearly up") == 1
    work.assert_nothing_is_left()


@task_alone
def test_failed_machines_and_a_preemption_with_grace_time_are_requeued(work, job, slurm):
    work.env["FTRUN_HEALTH_CHECK"] = 'test -n "$SLURM_RESTART_COUNT"'
    job_id = submit(work, "requeue", "--partition=low", "--nodes=2", "--nodelist=n[1-2]")
    await_requeue(work, job_id, 1)
    assert work.exit_codes() == [75, 75]
    await_ranks(job, "ready", 2, run=1)
    work.sbatch("--nodelist=n1", "--exclusive", "--output=/dev/null", "--wrap", "sleep 600")
    await_requeue(work, job_id, 2)
    await_ranks(job, "saved", 2, run=1)
    for why in ("its machines failed", "it is being preempted"):
        assert work.output.count(f"requeueing the job, as {why}") == 1


@task_alone
def test_the_manuals_lines_keep_the_output_after_scancel_and_submit_with_no_bad_nodes(work, job, slurm):
    script = work.script(SAVES_ON_SIGNALS + '    print("saved by rank", RANK)\n')
    (job.home / "job.sbatch").write_text(f"#!/bin/bash\ntrap : TERM\nsrun ftrun {script}\n")
    submission = 'sbatch --parsable -N2 -o sbatch.out --exclude="$(ftctl bad-nodes)" job.sbatch'
    job_id = slurm.ask("sh", "-c", submission, env=work.env, cwd=job.home)
    await_ranks(job, "ready", 2)
    slurm.ask("scancel", job_id)
    assert work.outcome(job_id)[0] == "CANCELLED"
    assert (job.home / "sbatch.out").read_text().count("saved by rank") == 2


def test_of_an_array_only_the_task_that_is_warned_is_requeued(work, job, slurm):
    script = work.script("note('task', task=os.environ['SLURM_ARRAY_TASK_ID']); wait_for('finish')")
    command = f"srun ftrun --requeue {script}"
    array = work.sbatch("--array=1-2", "-N1", "--time=2", "--requeue", "--job-name=a ArrayTaskId=1", "--wrap", command)
    until(lambda: len(job.notes("task")) == 2, "both tasks")
    slurm.ask("scancel", "--signal=TERM", f"{array}_2")  # the last task has the array's own id
    until(lambda: work.field(f"{array}_2", "Restarts") == "1", "the requeue")
    assert (work.field(f"{array}_1", "Restarts"), work.field(f"{array}_1", "JobState")) == ("0", "RUNNING")


def test_a_job_whose_agents_were_all_killed_is_requeued(work, job, slurm):
    script = work.script("note('agent', agent=os.getppid()); wait_for('finish')")
    command = f"srun --no-kill --kill-on-bad-exit=0 --wait=0 ftrun --requeue {script}"
    job_id = work.sbatch("-N2", "--requeue", "--wrap", command)
    until(lambda: len(job.notes("agent")) == 2, "both agents")
    slurm.kill([note["agent"] for note in job.notes("agent")])
    until(lambda: work.field(job_id, "Restarts") == "1", "the requeue")


@both_ways
def test_a_warning_that_no_rank_handles_stops_the_job_and_requeues_it(work, job, slurm):
    script = work.script(SAVES_ON_SIGNALS.replace("signal.signal(signal.SIGUSR1, ", "("))
    (job.home / "job.sbatch").write_text(f"#!/bin/bash\nsrun ftrun --requeue {script}\n")
    job_id = work.sbatch("--requeue", "--nodes=1", job.home / "job.sbatch")
    await_ranks(job, "ready", 1, run=0)
    slurm.ask("scancel", "--signal=USR1", job_id)
    await_requeue(work, job_id, 1)
    slurm.ask("scancel", job_id)
    assert job.notes("saved", run=0) and "killed by SIGUSR1" not in work.output

"""Signals to ftrun."""

import os
import signal

import pytest
from support.jobs import STEADY, until

TWO = "--nproc-per-node=2"
SLURM_STEP = {"SLURM_STEP_ID": "0"}
COUNTING = f"""
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: note("got", number=number))
    note("listening")
{STEADY}"""


def listening(job, *args, **options):
    node = job.start("--standalone", TWO, *args, job.script(COUNTING), **options)
    job.until(lambda: len(job.notes("listening")) == 2)
    return node


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stop_signal_stops_the_job_without_a_traceback(job, number):
    node = job.start(TWO, job.script(STEADY), wrapper=("env", "--default-signal"))
    job.started(0, size=2)
    os.killpg(node.process.pid, number)
    assert node.exit_code() == 128 + number
    assert "Traceback" not in node.output and job.generations() == 1 and not node.processes()


def test_ranks_get_the_shutdown_timeout_to_save(job):
    script = job.script("""
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(4.5), note("saved"), sys.exit()))
        note("listening")
        time.sleep(600)
    """)
    node = job.start(script)
    job.until(lambda: job.notes("listening"))
    node.process.terminate()
    assert node.exit_code() == 143 and job.notes("saved")


def test_a_second_interrupt_ends_the_ranks_at_once(job):
    node = listening(job, "--shutdown-timeout=1000")
    node.process.send_signal(signal.SIGINT)
    job.until(lambda: len(job.notes("got")) == 2)
    until(lambda: node.process.send_signal(signal.SIGINT) or node.process.poll())
    assert node.exit_code() == 130


def test_an_agent_that_waits_for_others_can_be_stopped(job, etcd):
    node = job.start(*job.on(etcd, 2), job.script(""))
    node.says("1 of 2 have arrived")
    node.process.send_signal(signal.SIGINT)
    assert node.exit_code() == 130 and etcd.keys() == []


def test_nohup_is_respected(job):
    node = listening(job, wrapper=("nohup",))
    node.signal_all(signal.SIGHUP)
    node.process.send_signal(signal.SIGUSR1)
    job.until(lambda: len(job.notes("got")) == 2)
    job.touch("finish")
    assert node.exit_code() == 0 and job.generations() == 1


@pytest.mark.parametrize("as_slurm", [False, True])
def test_a_warning_reaches_each_rank_once(job, as_slurm):
    node = listening(job, env=SLURM_STEP if as_slurm else {})
    for count, number in ((2, signal.SIGUSR1), (4, signal.SIGUSR2)):
        node.signal_all(number) if as_slurm else node.process.send_signal(number)
        job.until(lambda: len(job.notes("got")) >= count)  # noqa: B023
    node.process.terminate()  # handled after the warnings, so once it shows nothing is on its way
    job.until(lambda: len(job.notes("got", number=signal.SIGTERM)) == 2)
    assert sorted(note["number"] for note in job.notes("got", rank=0)) == [10, 12, 15]


def test_ranks_that_die_of_a_schedulers_signal_first_are_no_crash(job):
    node = job.start("--standalone", TWO, "--max-restarts=0", job.script(STEADY), env=SLURM_STEP)
    pids = [note["pid"] for note in job.started(0, size=2)]
    for pid in (*pids, node.agent_pid, node.process.pid):
        os.kill(pid, signal.SIGTERM)
    assert node.exit_code() == 143 and "was killed by" not in node.output


def test_a_rank_with_dataloader_workers_gets_to_save(job):
    script = job.script("""
        import torch
        signal.signal(signal.SIGTERM, lambda *_: touch("asked"))
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context="fork"))
        next(batches)
        note("listening")
        wait_for("asked")
        for _ in range(50):
            next(batches)
        note("saved")
    """)
    node = job.start(script)
    job.until(lambda: job.notes("listening"))
    node.process.terminate()
    assert node.exit_code() == 143 and job.notes("saved") and not node.processes()

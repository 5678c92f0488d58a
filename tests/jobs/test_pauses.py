"""Restarts that get nowhere must not burn the budget, and must not go on for ever."""

import signal
from itertools import pairwise

import pytest
from msgspec.structs import replace
from support.plain_scripts import plain

from ftrun.rendezvous.protocol import policy
from ftrun.rendezvous.protocol.records import Budget

OUTAGE = """
    if GENERATION == 0:
        heartbeat()
        die()
    sys.exit(GENERATION < 3)
"""


def test_the_first_restart_is_at_once_and_later_ones_pause_ever_longer(job):
    node = job.run("--restart-delay=0.3", plain(job, OUTAGE))
    pauses = [event["plan"].get("pause_s", 0) for event in job.journal("plan") if "cause" in event["plan"]]
    assert list(dict.fromkeys(pauses)) == [0, pytest.approx(0.3), pytest.approx(0.9)]
    starts = [note["at"] for note in job.notes()]
    assert starts[3] - starts[2] >= 0.9
    assert "died before its first step; restarting in 0.9 s (--restart-delay)" in node.output


def test_the_pauses_by_default():
    budgets = [replace(Budget(), false_starts=count) for count in range(7)]
    assert [policy.pause_s(*pair, 15) for pair in pairwise(budgets)] == [15, 45, 135, 300, 300, 300]


@pytest.mark.parametrize("script", ["sys.exit(1)", "heartbeat(); die()"], ids=["never got going", "steps each time"])
def test_no_pause(job, script):
    node = job.run("--restart-delay=1h", plain(job, script), code=1)
    assert job.generations() == 4 and "restarting in" not in node.output


def test_a_signal_ends_the_pause(job):
    node = job.start(plain(job, OUTAGE))
    node.says("restarting in 15 s")
    node.process.send_signal(signal.SIGINT)
    assert (node.exit_code(), job.generations()) == (130, 2)
    assert "got SIGINT; stopping" in node.output and "leaves" not in node.output


def test_ftctl_restart_ends_the_pause(job):
    node = job.start("--restart-delay=1h", plain(job, "GENERATION or heartbeat(); sys.exit(GENERATION < 2)"))
    node.says("restarting in 3600 s")
    job.run("restart", module="ftrun.ctl")
    assert node.exit_code() == 0


@pytest.mark.parametrize(
    ("script", "generations"),
    [
        ("meet(); time.sleep(RANK / 2); import absent", 1),
        ("if not GENERATION: __import__('absent') if RANK else time.sleep(600)", 2),
        ("heartbeat(); meet(); GENERATION or __import__('absent')", 2),
    ],
    ids=["on every rank", "on one rank", "after training began"],
)
def test_a_failed_import_is_final_only_on_every_rank_at_the_start(job, script, generations):
    job.run("--nproc-per-node=2", plain(job, script), code=int(generations == 1))
    assert job.generations() == generations


@pytest.mark.parametrize("name", ["checkpoint_20260101_12000{GENERATION}.pt", "epoch-{GENERATION}.pt", "last.pt"])
def test_a_save_whose_step_has_not_moved_is_no_progress(job, name):
    script = f"resume(); heartbeat(100); write(f'out/{name}', 100); sys.exit(1)"
    job.run("--checkpoint-dir=out", "--restart-delay=0", plain(job, script), code=1)
    assert job.generations() == 4


def test_saves_that_are_named_by_the_clock_do_not_earn_restarts_for_ever(job):
    script = "RESUME and open(RESUME).close(); save(f'out/ckpt_{1767225600 + GENERATION}.pt'); sys.exit(1)"
    node = job.run("--checkpoint-dir=out", "--restart-delay=0", plain(job, script), code=1)
    assert job.generations() == 9 and "put the step in its name" in node.output


def test_a_barrier_is_no_step(job):
    script = """
        import torch.distributed as dist
        dist.init_process_group("gloo"); dist.barrier()
        GENERATION or heartbeat()
        time.sleep(1); sys.exit(1)
    """
    job.start(plain(job, script)).says("restarting in 15 s")


def test_a_save_without_a_step_before_it_is_no_progress(job):
    script = (
        "GENERATION or heartbeat(); RESUME and open(RESUME).close(); save(f'out/step-{GENERATION}.pt'); sys.exit(1)"
    )
    job.run("--checkpoint-dir=out", "--restart-delay=0", plain(job, script), code=1)
    assert job.generations() == 4

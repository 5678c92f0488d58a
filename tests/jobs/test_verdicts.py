"""A healthy job is never killed, and a dead one never holds its allocation."""

import sys

import pytest
from support.short_deadlines import SHORT
from support.torch_versions import needs_gloos_recorder

ONCE = "--max-restarts=0"
WITH_GROUP = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    for _ in range(12):
        dist.all_reduce(torch.ones(1))
"""


def watchdog(rank=0, sequence=12):
    return (
        f"[rank{rank}]:[E101 00:00:00.0 ProcessGroupNCCL.cpp:632] [Rank {rank}] Watchdog caught collective operation "
        f"timeout: WorkNCCL(SeqNum={sequence}, OpType=BROADCAST, Timeout(ms)=600000) ran for 600001 milliseconds\n"
    ).encode()


@pytest.mark.parametrize("flags", [(), ("--no-hook",)], ids=["hook", "no hook"])
def test_an_old_logs_timeout_line_before_there_is_a_group(job, flags):
    linger = "time.sleep(2)" if flags else "await_pulses(5)"  # without the hook, there are no pulses
    job.run(ONCE, *flags, job.script(f"os.write(2, {watchdog()}); {linger}"))


def test_only_a_timeout_line_that_can_be_this_ranks_own_ends_the_job(job):
    script = f"""{WITH_GROUP}
    for line in {[watchdog(rank=3), watchdog(sequence=9000)]}:
        os.write(2, line); await_pulses(4)
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
    os.write(2, {watchdog()}); await_pulses(4)
    time.sleep({2 * SHORT.suspicious_s}); await_pulses()  # as long as a rank must stand still for a line to count
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    os.write(2, {watchdog()}); time.sleep(3); dist.barrier(); await_pulses(4)
    note("survived")
    os.write(2, {watchdog()}); time.sleep(600)
    """
    node = job.run(ONCE, "--no-standby", job.script(script), code=1, short_deadlines=True)
    assert job.notes("survived") and "timed out: Watchdog caught" in node.output


@needs_gloos_recorder
def test_a_rank_that_the_newer_back_end_aborts_at_its_timeout_is_not_blamed(job):
    line = b"[rank0]:[E101 10:00:00.0 WorkNCCL.cpp:330] [TC][rank=0][name=0] Operation timed out after 3012 ms\n"
    script = f"""{WITH_GROUP}
    import threading
    time.sleep(600) if RANK else threading.Timer(3, lambda: (os.write(2, {line}), os.abort())).start()
    dist.all_reduce(torch.ones(1))
    """
    job.run(ONCE, "--no-standby", "--nproc-per-node=2", job.script(script), code=1)
    cause = job.journal("exit")[0]["cause"]
    assert (cause["kind"], cause["rank"]) == ("timeout", 1) and "never arrived" in cause["summary"]


def test_an_abort_confirms_a_timeout_line_after_which_the_rank_went_on(job):
    script = f"""{WITH_GROUP}
    await_pulses(); os.write(2, {watchdog()}); time.sleep(1); dist.barrier(); time.sleep(2); os.abort()
    """
    job.run(ONCE, "--no-standby", job.script(script), code=1)
    assert job.journal("exit")[0]["cause"]["kind"] == "timeout"


def test_a_second_smaller_world_after_a_rank_has_left(job):
    script = f"""{WITH_GROUP}
    await_pulses(); dist.destroy_process_group()
    if RANK == 2:
        sys.exit()
    dist.init_process_group("gloo", store=dist.FileStore("second", 2), rank=RANK, world_size=2)
    for _ in range(30):
        dist.all_reduce(torch.ones(1))
    RANK or wait_for("go")
    dist.barrier()
    """
    node = job.start(ONCE, "--no-standby", "--nproc-per-node=3", job.script(script), short_deadlines=True)
    node.says("this may be healthy")
    job.touch("go")
    assert node.exit_code() == 0


@needs_gloos_recorder
def test_a_rank_that_has_done_its_part_of_a_gather_may_leave(job):
    script = f"""{WITH_GROUP}
    await_pulses()
    RANK == 2 and wait_for("evaluated")
    dist.gather(torch.ones(1), None if RANK else [torch.ones(1) for _ in range(3)])
    dist.destroy_process_group()
    """
    node = job.start(ONCE, "--no-standby", "--nproc-per-node=3", job.script(script), short_deadlines=True)
    node.says("waiting in gather")
    job.touch("evaluated")
    assert node.exit_code() == 0


def test_an_excepthook_that_exits_with_0_has_the_last_word(job):
    job.run(ONCE, job.script("sys.excepthook = lambda *_: sys.exit(0); raise StopIteration"))


def test_exit_handlers_get_their_time_when_no_restart_follows(job):
    job.run(ONCE, job.script("import atexit; atexit.register(lambda: (time.sleep(4), note('sent'))); 1 / 0"), code=1)
    assert job.notes("sent")


THREAD = "import threading; threading.Thread(target=wait_for, args=['finish']).start()"


@pytest.mark.parametrize(
    ("keeps_it_alive", "exit"),
    [
        (THREAD, "sys.exit('bad config')"),
        ("import atexit; atexit.register(time.sleep, 600)", "exit(1)"),
    ],
)
def test_a_main_thread_that_exits_with_an_error_has_failed(job, keeps_it_alive, exit):
    script = job.script(f"{keeps_it_alive}\ndef main(): {exit}\nmain()")
    node = job.run(ONCE, script, code=1, short_deadlines=True)
    assert "exited with code 1, but a thread or an exit handler keeps its process alive" in node.output


@needs_gloos_recorder
def test_a_rank_that_raised_system_exit_by_hand_has_left_though_a_thread_keeps_it_alive(job):
    script = f"""{WITH_GROUP}
    {THREAD}
    def main(): raise SystemExit(1)
    main() if RANK else dist.barrier()
    """
    node = job.run(ONCE, "--no-standby", "--nproc-per-node=2", job.script(script), code=1, short_deadlines=True)
    assert "has left while the others wait for it" in node.output


@pytest.mark.parametrize("failure", ["sys.exit(3)", "1 / 0"])
def test_under_a_wrapper_only_the_python_that_trained_and_lingers_is_killed(job, failure):
    job.script("import atexit; atexit.register(lambda: (time.sleep(5), note('helped'))); sys.exit(1)", "helper.py")
    job.script(f"{THREAD}\nimport ftrun.worker; ftrun.worker.heartbeat(); {failure}")
    wrapper = f"{sys.executable} helper.py; {sys.executable} job.py; echo the wrapper got $?"
    node = job.run(ONCE, "--no-python", "sh", "-c", wrapper, short_deadlines=True)
    assert job.notes("helped") and "the wrapper got 137" in node.output


def test_a_lone_rank_that_hangs_shows_the_exception_that_it_is_handling(job):
    script = """
        import ftrun.worker; ftrun.worker.heartbeat()
        try:
            raise ValueError("bad batch")
        finally:
            time.sleep(600)
    """
    assert "is handling ValueError: bad batch" in job.run(ONCE, "--hang-timeout=3", job.script(script), code=1).output


def test_an_exit_that_is_caught_or_with_0_leaves_the_threads_to_work(job):
    script = """
        import threading
        threading.Thread(target=time.sleep, args=[7]).start()
        try:
            sys.exit(3)
        except SystemExit:
            if RANK:
                sys.exit(0)
    """
    job.run(ONCE, "--nproc-per-node=2", job.script(script), short_deadlines=True)


def test_the_hang_timeout_fires_when_all_ranks_hang_on_their_way_out(job):
    script = f"{WITH_GROUP}\n    import atexit; atexit.register(time.sleep, 600); await_pulses(); sys.exit(0)"
    options = ONCE, "--no-standby", "--hang-timeout=15"  # longer than the time after which a rank counts as having left
    node = job.run(*options, job.script(script), code=1, short_deadlines=True)
    assert "no rank has made progress for 1" in node.output


def test_ranks_that_go_on_long_after_the_others_are_named(job, etcd):
    script = job.script("RANK == 3 and wait_for('finish')")
    nodes = [job.start(*job.on(etcd, 2), "--nproc-per-node=2", script, short_deadlines=True) for _ in range(2)]
    job.node(job.started(0, 4)[3]["node"]).says("rank 3 still running, 12 s after rank 2 finished")
    for node in nodes:
        node.says("are still running, 12 s after another node's have finished")
    job.touch("finish")
    assert [node.exit_code() for node in nodes] == [0, 0]

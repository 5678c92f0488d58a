"""One line for each thing that explains a failure, and only when it applies."""

import os

import pytest
from support.slurm import need_namespaces

ONCE = "--max-restarts=0"


def test_an_ordinary_failure_gets_none_of_them(job):
    node = job.run(
        "--nproc-per-node=2",
        job.script("meet(); sys.exit(3) if RANK else time.sleep(600)"),
        code=1,
        env={"OMP_NUM_THREADS": "2"},
    )
    assert not [word for word in ("killed", "MiB", "WARNING", "OMP_NUM", "still running") if word in node.output]


def test_the_error_above_the_cpp_frames_is_the_cause(job):
    frames = "".join(
        f"frame #{n}: c10d::something() + 0x96 (0x7f00 in /opt/lib/{'long/' * 30}torch.so)\n" for n in range(60)
    )
    text = f"terminate called after throwing 'c10::Error'\n  what():  CUDA error: misaligned address\n{frames}"
    node = job.run(ONCE, job.script(f"os.write(2, {text.encode()}); os.abort()"), code=1)
    assert f"rank 0 ({os.uname().nodename}) failed: CUDA error: misaligned address" in node.output


def test_the_exception_that_a_hung_rank_has_in_flight_is_shown(job):
    script = """
        from ftrun.worker import heartbeat
        heartbeat()
        try:
            raise ValueError("the loss is NaN")
        finally:
            time.sleep(600)
    """
    node = job.run(ONCE, "--hang-timeout=2", job.script(script), code=1)
    assert "is handling ValueError: the loss is NaN" in node.output


def test_sigkill_comes_with_the_memory_in_use(job):
    node = job.run(ONCE, job.script("held = b'x' * (200 << 20); time.sleep(4.5); os.kill(os.getpid(), 9)"), code=1)
    assert 200 <= int(node.output.split("last seen using ")[1].split()[0]) < 260


def test_how_the_other_ranks_ended(job):
    script = "RANK == 2 and signal.signal(signal.SIGTERM, signal.SIG_IGN); meet(); time.sleep(600 * RANK); sys.exit(3)"
    node = job.run(ONCE, "--nproc-per-node=3", job.script(script), code=1)
    assert job.journal("ended")[0]["statuses"] == {"0": 3, "1": -15, "2": -9}
    assert "killed rank 2, still running after SIGTERM" in node.output


def test_a_kill_at_the_shutdown_timeout(job):
    node = job.start(
        "--shutdown-timeout=1", job.script("signal.signal(15, signal.SIG_IGN); note('up'); time.sleep(600)")
    )
    job.until(lambda: job.notes("up"))
    node.process.terminate()
    assert node.exit_code() == 143 and "killed rank 0, still running after 1 s (--shutdown-timeout)" in node.output


def test_a_writer_that_is_cut_off_at_the_end(job):
    script = "subprocess.Popen(['sleep', '600'], stdout=open('final.pt', 'w'))"
    node = job.run("--shutdown-timeout=1", job.script(script), code=1)
    assert f"killed the process that was writing {job.home / 'final.pt'}" in node.output


def test_shared_memory_that_fills_over_restarts(job):
    need_namespaces()
    private = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=16m none /dev/shm && exec "$@"', "sh"
    script = job.script("open(f'/dev/shm/{GENERATION}', 'wb').write(bytes(2 << 20)); sys.exit(1)")
    node = job.run(script, code=1, wrapper=private)
    assert node.output.count("/dev/shm fills up over restarts, from 0 MiB to 4 MiB of 16 MiB") == 1


def test_a_master_address_that_does_not_resolve(job):
    need_namespaces()
    node = job.run("--local-addr=nowhere.invalid", job.script(""), wrapper=("unshare", "--net"))
    assert "MASTER_ADDR=nowhere.invalid" in node.output


@pytest.mark.parametrize(("ranks", "is_told"), [(1, False), (2, True)])
def test_that_omp_num_threads_was_set(job, ranks, is_told):
    node = job.run(f"--nproc-per-node={ranks}", job.script(""), env={"OMP_NUM_THREADS": None})
    assert ("OMP_NUM_THREADS is set to 1" in node.output) == is_told

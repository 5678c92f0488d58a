"""Nothing that a rank started outlives its generation, and nothing else is touched."""

import os
import signal
import socket
import subprocess

import pytest
from support.jobs import STEADY, alive, until

TWO = "--nproc-per-node=2"
DETACHED = """
    def detach(then):
        if os.fork() == 0:
            os.setsid()
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            os.fork() and os._exit(0)
            note("helper")
            touch(f"helper-{RANK}")
            then()
        wait_for(f"helper-{RANK}")

    def sleep():
        time.sleep(600)

    def hop():
        while True:
            os.fork() and os._exit(0)
            os.setsid()
"""


@pytest.mark.parametrize("habit", ["sleep", "hop"])
def test_detached_helpers_are_gone_before_the_next_generation(job, habit):
    script = job.script(f"""{DETACHED}
    import fcntl
    lock = open(f"lock-{{RANK}}", "w")
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held for as long as any old descendant lives
    if GENERATION == 0:
        detach({habit})
        meet()
        sys.exit(1) if RANK else sleep()
    """)
    node = job.run(TWO, "--max-restarts=1", script)
    assert len(job.notes("helper")) == 2 and not node.processes()


def test_helpers_do_not_outlive_a_success(job):
    job.run(job.script(f"{DETACHED}\n    detach(sleep)"))
    assert not alive(job.notes("helper")[0]["pid"])


@pytest.mark.parametrize("victim", ["guard", "agent"])
def test_nothing_stays_behind_when_ftrun_is_killed(job, victim):
    node = job.start(TWO, job.script(f"{DETACHED}\n    detach(sleep)\n    signal.signal(15, signal.SIG_IGN); sleep()"))
    job.until(lambda: len(job.notes("helper")) == 2)
    os.kill(node.process.pid if victim == "guard" else node.agent_pid, signal.SIGKILL)
    assert node.exit_code() in (-9, 137)
    until(lambda: not node.processes(), patience_s=25)  # well within the shutdown timeout


def test_ranks_die_even_when_both_are_killed_at_once(job):
    node = job.start(TWO, job.script(f"    os.fork(); note('forked')\n{STEADY}"))
    job.until(lambda: len(job.notes("forked")) == 4)
    both = node.agent_pid, node.process.pid
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in both:
            os.kill(pid, number)
    until(lambda: not node.processes())


def test_a_child_from_before_exec_is_not_ours(job):
    job.run(job.script(""), wrapper=("sh", "-c", 'sleep 600 & echo $! > stranger; exec "$@"', "sh"))
    assert alive(int((job.home / "stranger").read_text()))


SLOW_SAVE = """
    if GENERATION == 0 and RANK == 0:
        save("whole/epoch-1.pt")
        data = open("whole/epoch-1.pt", "rb").read()
        os.makedirs("c")
        with open("c/epoch-1.pt", "wb", buffering=0) as file:
            file.write(data[:100])
            touch("saving")
            wait_for("go-on")
            file.write(data[100:])
        time.sleep(600)
    if GENERATION == 0:
        wait_for("saving")
        sys.exit(1)
"""


def test_a_rank_may_finish_its_save(job):
    node = job.start(TWO, "--checkpoint-dir=c", "--shutdown-timeout=100", job.script(SLOW_SAVE))
    node.says("epoch-1.pt to be written")
    job.touch("go-on")
    assert node.exit_code() == 0
    assert job.started(1, size=2)[0]["resume"] == str(job.home / "c/epoch-1.pt")


def test_a_save_gets_no_more_than_the_shutdown_timeout(job):
    job.run(TWO, "--checkpoint-dir=c", "--shutdown-timeout=1", job.script(SLOW_SAVE))
    assert job.started(1, size=2)[0]["resume"] == ""


UPLOAD = """
import socket, sys, time
def upload():
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as bucket:
        open("uploading", "w").close()
        for _ in range(5):
            bucket.sendall(b"x")
            time.sleep(1)
__name__ == "__main__" and upload()
"""
IN_A_CHILD = "subprocess.Popen([sys.executable, 'upload.py', sys.argv[1]]); wait_for('uploading')"
UPLOADS = {  # what rank 0 does
    "a thread, when the rank raises": "threading.Thread(target=upload).start(); wait_for('uploading'); 1 / 0",
    "a SIGTERM handler": "signal.signal(15, lambda *_: (upload(), os._exit(1))); touch('fail'); time.sleep(600)",
    "a child, when the rank raises": f"{IN_A_CHILD}; 1 / 0",
    "a child, when the rank dies": f"{IN_A_CHILD}; os._exit(1)",
    "a child, when the job ends": f"{IN_A_CHILD}; touch('end')",
}


@pytest.mark.slow
@pytest.mark.parametrize("case", UPLOADS)
def test_an_upload_gets_its_time(job, case):
    job.script(UPLOAD, name="upload.py", prelude="")
    script = job.script(f"""
        import threading
        from upload import upload
        if not (GENERATION or RANK):
            {UPLOADS[case]}
        while not GENERATION and not os.path.exists("end"):
            os._exit(1) if os.path.exists("fail") else time.sleep(0.02)
    """)
    with socket.create_server(("127.0.0.1", 0)) as bucket:
        job.run(TWO, script, bucket.getsockname()[1])
        assert bucket.accept()[0].makefile("rb").read() == b"xxxxx"


def test_ranks_that_fail_alike_each_get_to_upload(job):
    job.script(UPLOAD.replace("sleep(1)", "sleep(0.2)"), name="upload.py", prelude="")
    script = job.script("import atexit, upload; meet(); GENERATION or (atexit.register(upload.upload), 1 / 0)")
    with socket.create_server(("127.0.0.1", 0)) as bucket:
        job.run(TWO, script, bucket.getsockname()[1])
        assert [bucket.accept()[0].makefile("rb").read() for _ in range(2)] == [b"xxxxx"] * 2


def test_an_upload_that_a_finished_job_leaves_behind_may_outlast_the_shutdown_timeout(job):
    job.script(UPLOAD.replace("sleep(1)", "sleep(0.6)"), name="upload.py", prelude="")
    with socket.create_server(("127.0.0.1", 0)) as bucket:
        job.run("--shutdown-timeout=2", job.script(IN_A_CHILD), bucket.getsockname()[1])
        assert bucket.accept()[0].makefile("rb").read() == b"xxxxx"


def test_a_job_whose_last_save_had_to_be_cut_off_does_not_succeed(job):
    script = job.script("subprocess.Popen(['sleep', '600'], stdout=open('final.pt', 'wb'))")
    assert "final.pt was written, and that is incomplete" in job.run("--shutdown-timeout=1", script, code=1).output


def test_an_open_log_and_a_deaf_rank_do_not_get_the_shutdown_timeout(job):
    script = job.script("""
        os.makedirs("c", exist_ok=True)
        log = open("c/train.log", "a", buffering=1)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        meet()
        while GENERATION == 0:
            print("step", file=log)
            sys.exit(1) if RANK else time.sleep(0.01)
    """)
    job.run(TWO, "--checkpoint-dir=c", "--shutdown-timeout=1000", script)


@pytest.mark.slow
def test_a_process_that_cannot_be_killed_is_named(job, tmp_path):
    """A frozen version 1 cgroup holds its processes as a dead mount does: SIGKILL stays pending."""
    freezer = f"/sys/fs/cgroup/freezer/ftrun-test-{os.getpid()}"
    if subprocess.run(["mkdir", freezer], capture_output=True).returncode:
        pytest.skip("needs the right to make a version 1 freezer cgroup")

    def control(name, value):
        with open(f"{freezer}/{name}", "w") as file:
            file.write(str(value))

    try:
        node = job.start(TWO, job.script(STEADY), short_deadlines=True)
        stuck = job.started(0, size=2)[0]["pid"]
        control("cgroup.procs", stuck)
        control("freezer.state", "FROZEN")
        job.touch("crash-0")
        assert node.exit_code() == 75
        assert f"pid {stuck} (" in node.output and "cannot be killed" in node.output and job.generations() == 1
    finally:
        control("freezer.state", "THAWED")
        job.close()
        until(lambda: subprocess.run(["rmdir", freezer], capture_output=True).returncode == 0)


def test_python_does_not_shut_down_while_gloo_frees_the_last_collectives_tensor(job):
    script = job.script("""
        import hashlib, threading, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        is_being_freed = threading.Event()

        class SlowToFree(torch.Tensor):
            def __del__(self):
                is_being_freed.set()
                hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)  # busy, without the GIL
                note("freed", thread=open("/proc/thread-self/comm").read().strip())

        if RANK == 0:
            dist.all_reduce(torch.ones(1).as_subclass(SlowToFree), async_op=True)
            open("dropped", "w").close()
            is_being_freed.wait()
        else:
            wait_for("dropped")
            dist.all_reduce(torch.ones(1))
    """)
    job.run("--nproc-per-node=2", "--max-restarts=0", "--no-standby", script)
    assert [note["thread"] for note in job.notes("freed")] == ["pt_gloo_runloop"]

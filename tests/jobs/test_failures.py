"""One node: what counts as a failure, how it is told, and when the job gives up."""

import json
import os
import signal
import sys

import pytest
from support.jobs import STEADY

TWO = "--nproc-per-node=2"
ONCE = "--max-restarts=0"


def failing_once(job, fault, before=""):
    return job.script(f"{before}\nmeet()\nif GENERATION == 0:\n    if RANK == 1: {fault}\n    time.sleep(600)\n")


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("sys.exit(7)", "exited with code 7"),
        ("os.kill(os.getpid(), signal.SIGBUS)", "was killed by SIGBUS (a bad memory access"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed by SIGKILL (something outside the job"),
        ("os.kill(os.getpid(), signal.SIGTERM)", "was killed by SIGTERM"),
        ("os.kill(os.getpid(), signal.SIGRTMIN + 2)", f"was killed by signal {signal.SIGRTMIN + 2}"),
        ("raise ValueError('no good')", "failed: ValueError: no good"),
    ],
)
def test_a_failure_restarts_every_rank(job, fault, told):
    node = job.run(TWO, failing_once(job, fault))
    assert f"ftrun: rank 1 ({os.uname().nodename}) {told}" in node.output
    assert len(job.started(1, size=2)) == 2 and job.generations() == 2


@pytest.mark.parametrize(
    "hang",
    [
        "import atexit; atexit.register(time.sleep, 600)",
        "import threading; GENERATION or threading.Thread(target=time.sleep, args=[600]).start()",
        "sys.excepthook = lambda *_: time.sleep(600)",
    ],
)
def test_an_exception_counts_though_the_process_never_exits(job, hang):
    fault = "raise MemoryError('CUDA out of memory')"
    node = job.run(TWO, failing_once(job, fault, before=f"if GENERATION == 0: exec({hang!r})"))
    assert "failed: MemoryError: CUDA out of memory" in node.output and job.generations() == 2


@pytest.mark.parametrize(
    "harmless",
    [
        "import threading; t = threading.Thread(target=lambda: 1 / 0); t.start(); t.join()",
        "os.wait() if os.fork() else 1 / 0",
        "subprocess.run([sys.executable, '-c', '1 / 0'])",
        "import code; code.InteractiveInterpreter().runsource('1 / 0')",
        "sys.excepthook(ValueError, ValueError('only logged'), None)",
        "print('last time: Watchdog caught collective operation timeout', file=sys.stderr)",
    ],
)
def test_errors_that_the_script_survives_are_no_failure(job, harmless):
    job.run(ONCE, job.script(f"{harmless}\nawait_pulses()\n"))


def test_a_wrapper_may_expect_its_python_to_fail(job):
    job.run(ONCE, "--no-python", "sh", "-c", f"{sys.executable} -c '1 / 0'; sleep 0.3")


def test_the_output_ends_on_the_first_cause_and_not_on_its_followers(job):
    script = job.script("""
        meet()
        if RANK == 0:
            touch("follower-fails")
            raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1")
        wait_for("follower-fails")
        def culprit():
            raise RuntimeError("CUDA error: an illegal memory access")
        culprit()
    """)
    rows = job.run(TWO, ONCE, script, code=1).output.splitlines()
    assert rows[-1] == "RuntimeError: CUDA error: an illegal memory access"
    assert any(row.endswith("in culprit") for row in rows[-6:])
    assert job.journal("exit")[0]["cause"]["rank"] == 1


def test_a_program_is_told_by_its_last_output(job):
    node = job.run(ONCE, "--no-python", "sh", "-c", "echo 'disk quota \033[2J hit' >&2; exit 5", code=1)
    assert node.output.splitlines()[-1] == "disk quota \\x1b[2J hit"


def test_without_a_checkpoint_folder_there_are_three_restarts(job):
    node = job.run(job.script("sys.exit(1)"), code=1)
    assert job.generations() == 4 and "no save was seen" in node.output


def test_max_restarts_replaces_the_default(job):
    job.run("--max-restarts=5", job.script("sys.exit(1)"), code=1)
    assert job.generations() == 6


def test_a_huge_cap_is_no_cap(job):
    job.run(f"--max-restarts={2**63 - 1}", job.script("sys.exit(GENERATION < 5)"))
    assert job.generations() == 6


def test_progress_earns_restarts_and_its_end_ends_them(job):
    script = job.script("""
        GENERATION and open(os.environ["FTRUN_RESUME_FROM"], "rb").read()
        save(f"c/epoch-{min(GENERATION, 5)}.pt")
        sys.exit(1)
    """)
    node = job.run("--checkpoint-dir=c", "--restart-delay=0", script, code=1)
    assert job.generations() == 6 + 3 and "no checkpoint beyond epoch-5.pt" in node.output


def test_a_save_on_sigterm_is_no_progress(job):
    script = job.script("""
        signal.signal(signal.SIGTERM, lambda *_: (save(f"c/epoch-{GENERATION}.pt"), sys.exit()))
        meet()
        sys.exit(1) if RANK else time.sleep(600)
    """)
    job.run(TWO, "--checkpoint-dir=c", "--restart-delay=0", script, code=1)
    assert job.generations() == 4
    assert job.started(3, size=2)[0]["resume"].endswith("epoch-2.pt")


@pytest.mark.parametrize(
    "source", ["def broken(:", "import no_such_module", "import argparse; argparse.ArgumentParser().parse_args(['-x'])"]
)
def test_a_script_that_cannot_start_is_not_retried(job, source):
    script = job.script(source, prelude="")
    assert "not restarting" in job.run(script, code=1).output
    assert len(job.journal("launched")) == 1
    job.run("--max-restarts=1", script, code=1)
    assert len(job.journal("launched")) == 1 + 2


def test_a_missing_module_is_not_retried(job):
    assert "not restarting" in job.run("-m", "no_such_module", code=1).output


@pytest.mark.parametrize("content", ['{"message": {"mess', "[1]", '{"message": 3}', "\udcff"])
def test_an_odd_error_file_changes_nothing(job, content):
    script = job.script(f"""
        if GENERATION == 0:
            open(os.environ["TORCHELASTIC_ERROR_FILE"], "w", errors="surrogateescape").write({content!r})
            sys.exit(1)
    """)
    assert "exited with code 1" in job.run(script).output


def test_the_launchers_own_error_file_gets_the_cause(job):
    job.run(ONCE, job.script("raise KeyError('lr')"), code=1, env={"TORCHELASTIC_ERROR_FILE": "error.json"})
    message = json.loads((job.home / "error.json").read_text())["message"]
    assert message["message"] == "KeyError: 'lr'" and "job.py" in message["extraInfo"]["py_callstack"]


def test_the_out_of_memory_killer_is_named(job):
    from ftrun.node.memory import cgroup_folder

    try:
        group = cgroup_folder() / f"ftrun-test-{os.getpid()}"
        group.mkdir()
    except (OSError, TypeError):
        pytest.skip("needs the right to make a memory cgroup")
    try:
        limits = [path for path in (group / "memory.max", group / "memory.limit_in_bytes") if path.exists()]
        if not limits:
            pytest.skip("the memory controller is not delegated")
        limits[0].write_text(str(200 << 20))
        enter = ("sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh")
        script = job.script("hoard = [b'x' * 10**7 for _ in range(10**3)]")
        assert "(the kernel's out-of-memory killer" in job.run(ONCE, script, code=1, wrapper=enter).output
    finally:
        group.rmdir()


def test_the_journal_tells_the_story(job):
    job.touch("crash-0")
    node = job.start(TWO, job.script(STEADY))
    job.started(1, size=2)
    job.touch("finish")
    assert node.exit_code() == 0
    phases = [each["plan"].get("phase", "gathering") for each in job.journal("plan", format=1)]
    assert phases == ["gathering", "running", "stopping", "gathering", "running", "succeeded"]
    assert [each["cause"]["status"] for each in job.journal("failure")] == [3]


@pytest.mark.parametrize(
    ("args", "code", "named"),
    [
        (["missing.py"], 2, "missing.py"),
        (["--nproc-per-node=many", "job.py"], 2, "--nproc-per-node"),
        (["--nnodes=5000", "job.py"], 2, "limit is 2048"),
        (["--checkpoint-dir=job.py", "job.py"], 2, "--checkpoint-dir"),
        (["--log-dir=/proc/none", "job.py"], 2, "--log-dir"),
        (
            [
                "--rdzv-backend=etcd",
                "--rdzv-id=a",
                "--rdzv-endpoint=127.0.0.1:1",
                "--rdzv-conf=read_timeout=1",
                "job.py",
            ],
            75,
            "127.0.0.1:1",
        ),
    ],
)
def test_bad_input_gets_one_line(job, args, code, named):
    job.script("")
    (row,) = job.run(*args, code=code).output.splitlines()
    assert named in row and not job.notes()

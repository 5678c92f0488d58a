"""A rank cannot tell ftrun from plain Python, and its output is never in the job's way."""

import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import textwrap

import pytest
from support.jobs import until

VIEW = """
import json, multiprocessing, os, signal, sys, threading
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.apply(os.getenv, ["PYTHONPATH"])
    import sitecustomize
    print(json.dumps([
        sys.argv, sys.path, __file__, __package__, sorted(globals()), spawned, sitecustomize.MINE,
        [t.name for t in threading.enumerate()], sorted(signal.pthread_sigmask(0, [])), sys.stdin.read(),
        [name for name in os.environ if name.startswith("_FTRUN") and name != "_FTRUN_SNAPSHOTS"],
    ]))
    for number in range(50):
        print(number, file=sys.stderr if number % 2 else sys.stdout)
    raise ValueError("the end")
"""


@pytest.mark.parametrize("target", [["view.py"], ["-m", "view"]])
def test_a_rank_sees_and_prints_what_plain_python_does(job, target):
    job.script(VIEW, name="view.py", prelude="")
    (job.home / "lib").mkdir()
    (job.home / "lib/sitecustomize.py").write_text("MINE = 42")
    (job.home / "input").write_text("typed")
    env, command = {"PYTHONPATH": "lib"}, [*target, "a b", "--nnodes=3"]
    with open(job.home / "input") as stdin:
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        plain = subprocess.run([sys.executable, "-u", *command], cwd=job.home, env=job.env | env, text=True, **streams)
        stdin.seek(0)
        node = job.run("--max-restarts=0", *command, code=1, env=env, stdin=stdin)
    own = [row for row in node.output.splitlines() if not row.startswith("ftrun:")]
    assert own[: len(plain.stdout.splitlines())] == plain.stdout.splitlines()


FLOOD = """
    for _ in range(400):
        os.write(1, os.urandom(1 << 16).replace(b"\\n", b""))
    sys.exit(GENERATION == 0)
"""


def test_endless_binary_output_does_not_hide_a_failure(job):
    job.run(job.script(FLOOD), stdout=subprocess.DEVNULL)
    assert job.generations() == 2


ROWS = """
    from ftrun.worker import heartbeat
    for row in range(int(sys.argv[1]) if RANK == 0 else 0):
        heartbeat()
        print(GENERATION, row, "x" * 1000)
        row == 8000 and touch(f"nearly full {GENERATION}")
    if RANK and not GENERATION:
        wait_for("crash")
        os._exit(1)
"""


def rows_of(stream, generation):
    return [int(row.split()[1]) for row in stream if row.startswith(b"%d " % generation)]


def test_the_job_waits_at_its_end_for_a_reader_that_has_paused(job):
    node = job.start(job.script(ROWS), 2000, stdout=subprocess.PIPE)
    node.says("waiting for the rest of their output to be read")
    assert (rows_of(node.process.stdout, 0), node.exit_code()) == (list(range(2000)), 0)


def test_a_paused_reader_holds_the_ranks_up_but_not_the_restart(job, etcd):
    node = job.start(*job.on(etcd, 1), "--nproc-per-node=2", job.script(ROWS), 12_000, stdout=subprocess.PIPE)
    job.until((job.home / "nearly full 0").exists)
    job.touch("crash")
    job.started(1, size=2)
    assert (rows_of(node.process.stdout, 1), node.exit_code()) == (list(range(12_000)), 0)


def test_ranks_that_wait_for_the_reader_do_not_hang(job):
    node = job.start("--hang-timeout=1", "--max-restarts=0", job.script(ROWS), 12_000, stdout=subprocess.PIPE)
    job.until((job.home / "nearly full 0").exists)

    def still_s():
        state = json.loads(next(job.home.glob("state/ftrun/*/state.json")).read_text())
        return state["at"] - (state["moved_at"] or state["at"])

    job.until(lambda: still_s() > 4)
    assert (len(rows_of(node.process.stdout, 0)), node.exit_code()) == (12_000, 0)


def test_a_signal_ends_the_wait_for_a_reader_and_the_exit_code_says_so(job):
    node = job.start("--shutdown-timeout=1", job.script(ROWS), 2000, stdout=subprocess.PIPE)
    node.says("waiting for the rest of their output to be read")
    node.process.terminate()
    assert node.exit_code() == 143 and "output is lost: ftrun was stopped" in node.output


@pytest.mark.parametrize("why", ["Broken pipe", "No space left on device"])
def test_output_that_cannot_be_written_does_not_stop_the_job_but_fails_it(job, why):
    unread, pipe = os.pipe()
    os.close(unread)
    with open(pipe if why == "Broken pipe" else "/dev/full", "wb") as dead_end:
        node = job.run(
            job.script("from ftrun.worker import heartbeat; heartbeat()\n" + textwrap.dedent(FLOOD)),
            stdout=dead_end,
            code=1,
        )
    assert job.generations() == 2 and f"output is lost: {why}" in node.output


def test_closed_streams_are_harmless(job):
    job.run(job.script("print('hello'); sys.exit(GENERATION == 0)"), wrapper=("sh", "-c", '"$@" <&- >&- 2>&-', "sh"))
    assert job.generations() == 2


def test_teed_lines_are_whole_and_none_is_lost(job):
    script = job.script("""
        for number in range(5000):
            os.write(1, f"{RANK} {number}".encode())
            os.write(1, b" end\\n")
    """)
    rows = job.run("--nproc-per-node=3", "--tee=3", script).output.splitlines()
    for rank in range(3):
        own = [row.removeprefix(f"[default{rank}]:") for row in rows if row.startswith(f"[default{rank}]:")]
        assert "".join(own) == "".join(f"{rank} {number} end" for number in range(5000))
    assert all(row.startswith(("[default", "ftrun:")) and row.count("[") <= 1 for row in rows)


def test_an_unfinished_line_is_never_cut_by_a_prefix(job):
    script = job.script("""
        if RANK == 0:
            os.write(1, b"one")
            wait_for("a"), os.write(1, b" two"), wait_for("c"), os.write(1, b" three\\n")
        else:
            wait_for("b"), print("other")
    """)
    node = job.start("--nproc-per-node=2", "--tee=1", script)
    for shown, go_on in (("one", "a"), ("one two", "b"), ("other", "c")):
        node.says(shown)
        job.touch(go_on)
    assert node.exit_code() == 0
    assert node.output.splitlines()[-3:] == ["[default0]:one two", "[default1]:other", "[default0]: three"]


def test_a_terminal_stays_a_terminal(job):
    screen, terminal = pty.openpty()
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 30, 111, 0, 0))
    script = job.script("""
        note("terminal", is_one=[os.isatty(fd) for fd in range(3)], columns=os.get_terminal_size(2).columns)
        sys.stderr.write("\\r10%"), sys.stderr.write("\\r20%")
        secret = 6 * 7
        breakpoint()
        pass
    """)
    node = job.start(script, stdin=terminal, stdout=terminal, stderr=terminal)
    seen = bytearray()

    def shows(text):
        if select.select([screen], [], [], 0)[0]:
            seen.extend(os.read(screen, 4096))
        return text in seen

    until(lambda: shows(b"(Pdb) "))
    os.write(screen, b"p f'<{secret}>'\n")
    until(lambda: shows(b"<42>"))
    os.write(screen, b"c\n")
    assert node.exit_code() == 0 and b"\r10%\r20%" in seen
    assert job.notes("terminal", is_one=[True] * 3, columns=111)


@pytest.mark.parametrize(("option", "prefix"), [("--tee=1", "[default0]:"), ("--redirects=1", "")])
def test_a_full_disk_under_the_logs_stops_nothing_and_loses_nothing(job, option, prefix):
    script = job.script("""
        if GENERATION == 0:
            next_log = pathlib.Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[2] / "attempt_1/0/stdout.log"
            next_log.parent.mkdir(parents=True)
            next_log.symlink_to("/dev/full")
            sys.exit(1)
        print("still here")
    """)
    node = job.run(option, script)
    assert "No space left on device" in node.output and node.output.count(f"{prefix}still here") == 1


def test_compiled_code_does_not_meet_the_hook(job):
    script = """
        import torch
        model = torch.nn.Linear(1, 1)
        torch.compile(lambda state: model.load_state_dict(state), backend="eager")(model.state_dict())
    """
    assert "sys.audit" not in job.run("--no-standby", job.script(script)).output


@pytest.mark.parametrize(("ending", "code"), [("", 0), ("sys.exit(0)", 0), ("raise ValueError", 1)])
def test_a_file_that_the_script_leaves_open_is_flushed_when_python_ends(job, ending, code):
    script = f"""
        results = open("results", "w")
        results.write("all of it")
        while not sys.modules["_ftrun_hook"].running_probe._main._root:  # until the probe has looked at the script
            time.sleep(0.01)
        {ending}
    """
    job.run("--max-restarts=0", job.script(script), code=code)
    assert (job.home / "results").read_text() == "all of it"


def test_a_program_that_does_not_train_ends_when_its_reader_has_gone(job):
    node = job.start(job.script("while True: print('a sample'); time.sleep(0.01)"), stdout=subprocess.PIPE)
    node.process.stdout.close()
    assert node.exit_code() == 1 and job.generations() == 1


def test_long_rows_of_two_ranks_do_not_cut_into_each_other(job):
    script = job.script("meet()\nfor _ in range(8): os.write(1, b'%d' % RANK * 2_000_000 + b'\\n')")
    with open(job.home / "rows", "wb") as rows:
        job.run("--nproc-per-node=2", script, stdout=rows)
    assert sorted((job.home / "rows").read_bytes().split()) == [b"0" * 2_000_000] * 8 + [b"1" * 2_000_000] * 8


def test_a_filter_that_outlives_its_rank_waits_for_a_paused_reader(job):
    command = "exec > >(sort); seq -f %099g 120000"
    node = job.start("--shutdown-timeout=1", "--no-python", "bash", "-c", command, stdout=subprocess.PIPE)
    with pytest.raises(subprocess.TimeoutExpired):  # the pause
        node.process.wait(5)
    assert (len(node.process.stdout.readlines()), node.exit_code()) == (120_000, 0)


def test_exit_is_still_no_method_and_still_pickles(job):
    job.run(job.script("import pickle\nclass App: exit = pickle.loads(pickle.dumps(sys.exit))\nApp().exit(0)"))

"""ftrun.launch and elastic_launch, each called from a program of its own."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest
from support.jobs import PATIENCE_S, alive, until

HEAD = """\
import json, os, pathlib, signal, subprocess, sys, threading, time
import ftrun

def rank():
    return int(os.environ["RANK"])

def show(*values):
    print(json.dumps(values))

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)

"""


@pytest.fixture
def start(job):
    callers = []

    def start(body, how=("caller.py",)):
        (job.home / "caller.py").write_text(HEAD + textwrap.dedent(body))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        callers.append(
            subprocess.Popen(["env", "--default-signal", sys.executable, *how], cwd=job.home, env=job.env, **pipes)
        )
        return callers[-1]

    yield start
    for caller in callers:
        caller.kill()


def shown(caller):
    out, err = caller.communicate(timeout=PATIENCE_S)
    assert caller.returncode == 0, err
    return [json.loads(line) for line in out.splitlines() if line.startswith("[") and line.endswith("]")]


@pytest.mark.parametrize("how", [("caller.py",), ("-m", "caller")])
def test_a_function_of_the_main_module_returns_the_last_generations_results(start, how):
    body = """
        class Answer:
            def __init__(self, *values):
                self.values = values

        def work(text):
            generation = int(os.environ["FTRUN_GENERATION"])
            if generation == 0 and rank() == 1:
                raise RuntimeError("once")
            return Answer(text, rank(), generation, sys.argv[1:])

        if __name__ == "__main__":
            results = ftrun.launch(work, ["$$ ${local_rank}"], nproc_per_node=2)
            show(*([key, type(value) is Answer, *value.values] for key, value in results.items()))
    """
    expected = [[rank, True, "$$ ${local_rank}", rank, 1, ["--flag"]] for rank in (0, 1)]
    assert shown(start(body, (*how, "--flag"))) == [expected]


def test_the_caller_is_left_as_it_was_even_from_a_thread(start):
    body = """
        import ctypes, multiprocessing

        def state():
            subreaper = ctypes.c_int()
            ctypes.CDLL(None).prctl(37, ctypes.byref(subreaper), 0, 0, 0)
            handlers = [signal.getsignal(each) for each in signal.valid_signals()]
            return subreaper.value, handlers, dict(os.environ), multiprocessing.get_start_method(allow_none=True)

        if __name__ == "__main__":
            bystander, ended = subprocess.Popen(["cat"], stdin=subprocess.PIPE), subprocess.Popen(["false"])
            before, results = state(), []
            threads = [
                threading.Thread(target=lambda: results.append(ftrun.launch(rank, nproc_per_node=2))) for _ in "ab"
            ]
            [each.start() for each in threads], [each.join() for each in threads]
            show(results, state() == before, bystander.poll(), ended.wait(), "torch" in sys.modules)
    """
    assert shown(start(body)) == [[[{"0": 0, "1": 1}] * 2, True, None, 1, False]]


def test_a_script_and_what_goes_wrong(start, job):
    job.script("import os, sys\nassert os.environ['RANK'] != sys.argv[1], 'told to'", prelude="")
    (job.home / "msgspec.py").write_text("raise SystemExit('the working directory hid a module')")
    body = """
        sys.path.pop(0)
        show(ftrun.launch(pathlib.Path("job.py"), [7], nproc_per_node=2, tee={0: 3}, rdzv_conf={"join_timeout": 9}))
        for target, options in [
            ("job.py", dict(nproc_per_node=2, max_restarts=0, log_dir=os.devnull)),
            ("job.py", dict(nnodes=(3, 2))),
            ("job.py", dict(nprocs_per_node=2)),
            (lambda: 0, {}),
        ]:
            try:
                ftrun.launch(target, ["1"], **options)
            except ftrun.LaunchError as error:
                show(error.exit_code, error.rank, str(error).splitlines()[-1])
            except TypeError as error:
                show(str(error).partition(":")[0])
    """
    assert shown(start(body)) == [
        [{"0": None, "1": None}],
        [1, 1, "AssertionError: told to"],
        [2, None, "--nnodes is '3:2'; expected N or MIN:MAX, with 0 < MIN <= MAX"],
        ["unknown option 'nprocs_per_node'; the nearest is nproc_per_node"],
        ["the function and its arguments must be picklable"],
    ]


def test_a_main_module_without_its_guard_does_not_launch_without_end(start, job):
    caller = start("ftrun.launch(rank, max_restarts=0)")
    assert "launch the job under `if __name__" in caller.communicate(timeout=PATIENCE_S)[1].splitlines()[-1]
    assert len(job.journal("agent")) == 1


STAYS = """
    def stay():
        pathlib.Path("starting").write_text(str(os.getpid()))
        os.rename("starting", "pid")
        wait_for("never")
"""


def rank_pid(job):
    until((job.home / "pid").exists, "the rank", patience_s=500)  # after ten other jobs, in one test
    return int((job.home / "pid").read_text())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_ends_with_its_caller(start, job, number):
    caller = start(STAYS + '\n    if __name__ == "__main__": ftrun.launch(stay)')
    pid = rank_pid(job)
    caller.send_signal(number)
    assert caller.wait(PATIENCE_S) == -number
    assert number == signal.SIGKILL or not alive(pid)
    until(lambda: not alive(pid), "the rank to end")


@pytest.mark.timeout(700)
def test_code_written_for_torch_gets_the_same_from_both(start, job):
    body = """
    def add(offset, text):
        return rank() + offset, text, os.environ["ROLE_NAME"], os.environ["TORCHELASTIC_RUN_ID"]

    def fail():
        if rank() == 1:
            raise KeyError("lost")
        wait_for("never")

    if __name__ == "__main__":
        import importlib
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, Std
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        for name in ("torch.distributed.launcher", "ftrun.launcher"):
            launcher = importlib.import_module(name)

            def run(entrypoint, *args, ranks=2):
                logs = DefaultLogsSpecs(name, redirects={1: Std.OUT})
                config = launcher.LaunchConfig(
                    1, 1, ranks, logs, "id", rdzv_backend="c10d", rdzv_endpoint="localhost:0", max_restarts=0
                )
                return launcher.elastic_launch(config, entrypoint)(*args)

            seen = [run(add, 10, "${local_rank}"), run("/bin/echo", "rank ${local_rank}")]
            seen.append(sorted(filter(None, map(pathlib.Path.read_text, pathlib.Path(name).rglob("stdout.log")))))
            for failing in [(fail,), ("/bin/sh", "-c", "test $RANK = 0 || exit 7")]:
                try:
                    run(*failing)
                except ChildFailedError as error:
                    first, failure = error.get_first_failure()
                    message = failure.message["message"] if isinstance(failure.message, dict) else None
                    seen.append([error.name, first, failure.local_rank, failure.exitcode, message, failure.pid > 0])
            show(*seen)
        try:
            run(stay, ranks=1)
        except SignalException as stop:
            show(stop.sigval)
    """
    caller = start(STAYS + body)
    rank_pid(job)
    caller.send_signal(signal.SIGINT)
    torchs, ours, stopped = shown(caller)
    assert ours == torchs
    assert ours[-2:] == [["fail", 1, 1, 1, "KeyError: 'lost'", True], ["/bin/sh", 1, 1, 7, None, True]]
    assert stopped == [signal.SIGINT]


def test_each_node_gets_its_own_ranks_results_and_a_spare_none(start, etcd):
    body = f"""
        def work():
            wait_for("finish")
            return rank()

        if __name__ == "__main__":
            meeting = dict(nnodes=2, rdzv_backend="etcd", rdzv_endpoint="{etcd.address}", rdzv_id="job")
            results = []
            threads = [threading.Thread(target=lambda: results.append(ftrun.launch(work, **meeting))) for _ in "abc"]
            [each.start() for each in threads]
            while not any("is a spare" in each.read_text() for each in pathlib.Path("state").rglob("journal.jsonl")):
                time.sleep(0.02)
            pathlib.Path("finish").touch()
            [each.join() for each in threads]
            show(*sorted(results, key=str))
    """
    assert shown(start(body)) == [[{"0": 0}, {"1": 1}, {}]]

"""A restart never turns a failure into a wrong success."""

import subprocess
import sys

import pytest
from support.ftctl import ftctl

CRASH = "GENERATION or row < 5 or os._exit(1)"
ROWS = {  # how a program that starts from its beginning writes each of its results
    "results.jsonl": "print(json.dumps({'row': row}), file=open('results.jsonl', 'a'))",
    "scores.csv": "csv.writer(pathlib.Path('scores.csv').open('a+')).writerow([row, 0.5])",
    "translations.txt": "open('translations.txt', 'ab').write(b'sentence %d\\n' % row)",
    "log_probs.jsonl": "print(json.dumps({'row': row}), file=open('log_probs.jsonl', 'a'))",
    "test.de.out": "print('Satz', row, file=open('test.de.out', 'a'))",
    "raw.tsv": "os.write(os.open('raw.tsv', os.O_WRONLY | os.O_APPEND | os.O_CREAT), b'%d\\n' % row)",
}


def loop(write, before="pass", first="0"):
    return f"""
        import csv, logging
        {before}
        for row in range({first}, 10):
            {CRASH}
            {write}
    """


def refused(node, why):
    return why in node.output and "give --max-restarts" in node.output


@pytest.mark.parametrize("name", ROWS)
def test_results_are_not_appended_twice(job, name):
    node = job.run(job.script(loop(ROWS[name])), code=1)
    assert len((job.home / name).read_text().splitlines()) == 5 and refused(node, f"{name} again")


def test_a_download_is_no_sign_that_the_script_keeps_its_place(job):
    fetch = "GENERATION or pathlib.Path('prompts').write_text('a b'); open('prompts').read()"
    assert refused(job.run(job.script(loop(ROWS["results.jsonl"], fetch)), code=1), "results.jsonl again")


def test_results_that_a_wrapper_script_appends_are_not_doubled(job):
    command = f"exec {sys.executable} -u {job.script(loop('print(row)'))} >> out.jsonl"
    assert refused(job.run("--no-python", "sh", "-c", command, code=1), "out.jsonl again")
    assert (job.home / "out.jsonl").read_text().split() == list("01234")


@pytest.mark.parametrize("options", [(), ("--no-hook",)])
def test_results_are_not_printed_twice(job, options):
    node = job.run(*options, job.script(loop("print(json.dumps({'row': row}))")), code=1, stdout=subprocess.PIPE)
    assert len(node.process.stdout.readlines()) == 5 and refused(node, "/dev/stdout again")


def test_results_are_not_doubled_by_the_spare_of_a_lost_node(job, etcd):
    script = job.script(f"for row in range(5): {ROWS['results.jsonl']}\ntouch('done'); wait_for('nothing')")
    first = job.start(*job.on(etcd, 1), "--node-timeout=3", script)
    job.until((job.home / "done").exists)
    spare = job.start(*job.on(etcd, 1), "--node-timeout=3", script)
    spare.says("this node is a spare")
    first.kill()
    assert spare.exit_code() == 1 and refused(spare, "results.jsonl again") and job.generations() == 1


WRITE = "print(row, file=out, flush=True)"
RUN_AGAIN = {
    "a log": ("print('row', row, file=open('run.log', 'a'))",),
    "lines that look like a log's": ("print('step', row, file=open('rank0.txt', 'a'))",),
    "the logging module": ("logging.info(row)", "logging.basicConfig(filename='a.txt', level=0, format='%(message)s')"),
    "a file that it empties": (WRITE, "open('out.csv', 'w').close(); out = open('out.csv', 'a')"),
    "results that it reads back": (
        WRITE,
        "done = len(open('out.csv').readlines()) if GENERATION else 0; out = open('out.csv', 'a')",
        "done",
    ),
    "results that it reads through the same handle": (
        WRITE,
        "out = open('out.csv', 'a+'); out.seek(0)",
        "len(list(out))",
    ),
    "a place that it reads after opening them": (
        f"{WRITE}; pathlib.Path('place').write_text(str(row + 1))",
        "out = open('out.csv', 'a')",
        "int(open('place').read()) if GENERATION else 0",
    ),
    "outputs that it skips if they are there": (
        f"os.path.exists(f'{{row}}.png') or (pathlib.Path(f'{{row}}.png').write_text('x'), {WRITE})",
        "out = open('out.csv', 'a')",
    ),
    "tests that it runs for itself": (
        "pass",
        "import unittest; unittest.TestSuite().run(unittest.TestResult()); os._exit = None",
    ),
    "training": (
        f"heartbeat(); {WRITE}",
        "from ftrun.worker import heartbeat; out = open('out.csv', 'a')",
        "5 * GENERATION",
    ),
}


@pytest.mark.parametrize("case", RUN_AGAIN)
def test_these_are_no_reason_not_to_restart(job, case):
    job.run(job.script(loop(*RUN_AGAIN[case])), stdout=subprocess.DEVNULL)
    results = job.home / "out.csv"
    assert job.generations() == 2 and (not results.exists() or results.read_text().split() == list("0123456789"))


@pytest.mark.parametrize("option", ["--max-restarts=1", "--checkpoint-dir=out", "--resume-arg=--from={}"])
def test_each_of_three_options_says_that_the_script_may_be_run_again(job, option):
    job.run(option, job.script(loop(ROWS["results.jsonl"])))
    assert len((job.home / "results.jsonl").read_text().splitlines()) == 15


@pytest.mark.parametrize("read", ["sys.stdin.readline()", "sys.stdin.read()", "open('/dev/stdin').readline()"])
def test_piped_input_that_is_used_up_ends_the_job(job, read):
    node = job.start(job.script(f"{read}; os._exit(not GENERATION)"), stdin=subprocess.PIPE)
    job.started(0, 1)
    node.process.communicate(b"one\ntwo\n")
    assert node.exit_code() == 1 and refused(node, "has read from a pipe")


@pytest.mark.parametrize(("command", "code"), [("read row; exit 1", 1), ("test $FTRUN_GENERATION = 1", 0)])
def test_a_program_with_no_hook_is_restarted_only_if_its_input_is_still_there(job, command, code):
    node = job.run("--no-python", "sh", "-c", command, wrapper=("sh", "-c", 'seq 3 | "$@"', "sh"), code=code)
    assert refused(node, "has read from a pipe") == bool(code)


def test_input_from_a_file_is_read_again(job):
    (job.home / "input").write_text("one\ntwo\n")
    with open(job.home / "input") as stdin:
        job.run(job.script("note('read', text=sys.stdin.read()); os._exit(not GENERATION)"), stdin=stdin)
    assert [note["text"] for note in job.notes("read")] == ["one\ntwo\n"] * 2


TEST = """
    import unittest
    class Test(unittest.TestCase):
        def test(self):
            assert GENERATION
    __name__ == "__main__" and unittest.main()
"""
ON_PURPOSE = {
    "pytest": (("-m", "pytest", "-pno:cacheprovider"), TEST, "is a test runner"),
    "unittest": ((), TEST, "is a test runner"),
    "pytest in a child": (
        (),
        "__name__ == '__main__' and sys.exit(subprocess.call([sys.executable, '-m', 'unittest', 'nothing']))",
        "is a test runner",
    ),
    "debugger": ((), "GENERATION or breakpoint()\npass", "from the debugger"),
    "a reason": ((), "GENERATION or sys.exit('the score is too low')", "ended itself"),
}


@pytest.mark.parametrize("case", ON_PURPOSE)
def test_a_program_that_ended_on_purpose_is_not_run_again(job, case):
    options, script, why = ON_PURPOSE[case]
    node = job.run(*options, job.script(script), code=1, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert refused(node, why) and job.generations() == 1


def test_an_error_that_the_script_turns_into_an_exit_is_still_a_crash(job):
    job.run(job.script("try: 1 / GENERATION\nexcept Exception as error: sys.exit(str(error))"))


def test_a_restart_on_request_that_could_not_succeed_leaves_the_job_running(job):
    node = job.start(job.script("sys.stdin.readline(); note('read'); wait_for('finish')"), stdin=subprocess.PIPE)
    node.process.stdin.write(b"one\n")
    node.process.stdin.close()
    job.until(lambda: job.notes("read"))
    ftctl(job, "restart")
    node.says("the job runs on without the restart")
    job.touch("finish")
    assert node.exit_code() == 0 and job.generations() == 1

"""The report of a job with three kinds of failure is checked in test_status.py, which runs that job."""

import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.browser import Page, browse
from support.ftctl import ftctl, report, status
from support.jobs import REPO, STEADY, Job

from ftrun.ctl import history
from ftrun.ctl import report as page_maker
from ftrun.ctl import status as screen_maker

MARKUP = """"'></pre><script>document.title=1</script><img src=x onerror=a>{{7*7}}{0}%s&amp;"""
CONTROLS, SPELLED_OUT = "\x1b]0;title\x07\u202e", r"\x1b]0;title\x07\u202e"


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """The journal of a real job that trained, saved, crashed and recovered."""
    job = Job(tmp_path_factory.mktemp("crashed"))
    script = job.script(f"""
        from ftrun.worker import heartbeat
        for step in range(3):
            heartbeat(step); time.sleep(0.5); save(f"c/step-{{3 * GENERATION + step}}.pt")
        assert GENERATION, {MARKUP + CONTROLS!r}
    """)
    try:
        job.run("--checkpoint-dir=c", "--rdzv-id=../<b>", script, MARKUP)
    finally:
        job.close()
    (path,) = job.home.glob("state/ftrun/*/journal.jsonl")
    return path.read_bytes()


def logs(job, journal):
    (job.home / "logs").mkdir(exist_ok=True)
    (job.home / "logs/journal.jsonl").write_bytes(journal)
    return job.home / "logs"


def test_what_ranks_and_hosts_say_stays_text(job, crashed):
    name = json.dumps(json.loads(crashed.splitlines()[0])["node"]).encode()
    folder = logs(job, crashed.replace(name, json.dumps(f"host{MARKUP}{CONTROLS}").encode()))
    path = report(job, folder)
    page = browse(path)
    assert path.parent == job.home
    assert f"AssertionError: {MARKUP}{SPELLED_OUT}" in page.text("generation-0")
    assert f"host{MARKUP}{SPELLED_OUT}" in page.text("nodes")
    assert not {"script", "img", "link"} & {tag for tag, _ in page.elements}
    for _, attributes in page.elements:
        assert attributes.get("href", "#").startswith("#") and not {"src", "onerror"} & set(attributes)
    shown = ftctl(job, "status", folder)
    assert f"host{MARKUP}{SPELLED_OUT}" in shown
    assert not set("\x1b\x07\u202e") & set(shown + path.read_text() + ftctl(job, "report", "--json", folder))


def test_the_page_says_what_a_damaged_journal_lacks(job, crashed):
    until_recovery = crashed[: crashed.rindex(b'"launched"')]
    folder = logs(job, b'{"format": 2, "event": "plan", "at": 1, "plan": 7}\n' + until_recovery)
    page = browse(report(job, folder))
    assert "The job has gone silent" in page.text() and "AssertionError" in page.text("generation-0")
    assert "1 line cut short" in page.text("missing") and "newer format 2" in page.text("missing")


def test_a_journal_that_is_wholly_of_a_newer_format_is_not_taken_for_a_dead_job(job):
    folder = logs(job, b'{"format": 2, "event": "agent", "when": "now"}\n')
    for shown in (Page(report(job, folder).read_text()).text(), ftctl(job, "status", folder)):
        assert "upgrade ftrun" in shown and "killed" not in shown and "silent" not in shown


def test_a_dead_node_s_journal_is_missed_but_its_loss_is_told(job, etcd):
    options = *job.on(etcd, "1:2"), "--rdzv-conf=last_call_timeout=100", job.script(STEADY)
    staying, dying = job.start(*options, env={"FTRUN_LOG_DIR": "a"}), job.start(*options, env={"FTRUN_LOG_DIR": "b"})
    job.started(0, size=2)
    dying.kill()
    shutil.rmtree(job.home / "b")
    job.touch("finish")
    assert staying.exit_code() == 0
    page = Page(report(job).read_text())
    assert "was lost" in page.text("generation-0") and "journal of 1 node is not in reach" in page.text("missing")


def test_no_file_is_overwritten(job, crashed):
    folder = logs(job, crashed)
    first = report(job, folder)
    assert first.stat().st_mode & 0o077 == 0
    first.write_text("mine")
    assert report(job, folder) != first
    assert "is left alone" in ftctl(job, "report", "-o", first, folder, code=2) and first.read_text() == "mine"
    assert "cannot write" in ftctl(job, "report", "-o", "no/such/folder.html", folder, code=2)
    assert json.loads(ftctl(job, "report", "--json", folder))["failures"] == status(job, folder)["failures"]
    assert len(list(job.home.glob("*.html"))) == 2


def numbers_in(value):
    """Each as its container and key."""
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(each, dict | list):
            yield from numbers_in(each)
        elif isinstance(each, int | float):
            yield value, key


@settings(
    max_examples=60, deadline=None, derandomize=True, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
@given(data=st.data())
def test_no_lost_line_or_wild_number_keeps_the_rest_from_being_told(job, crashed, data):
    state = {"at": 1.0, "period_s": 1.0, "generation": 1, "moved_at": 1.0, "step": 1}
    events = [json.loads(row) for row in crashed.splitlines() if data.draw(st.integers(0, 9)) < 9]
    wild = st.sampled_from([0, -1, 7, 1e10, 1e300, -1e300, 10**18])
    for holder, key in data.draw(st.lists(st.sampled_from(list(numbers_in([state, *events]))), max_size=8)):
        holder[key] = data.draw(wild)
    folder = logs(job, "".join(json.dumps(each) + "\n" for each in events).encode())
    (folder / "state.json").write_text(json.dumps(state))
    story = history.tell([folder])
    assert story.phase in screen_maker.render(story, colour=False)
    assert len(page_maker.render(story)) < 50_000


def test_a_long_job_gives_a_small_page_that_says_what_it_leaves_out(job):
    bench = [sys.executable, REPO / "scripts/bench-report", "--generations=500", "--nodes=2", f"--keep={job.home}/long"]
    subprocess.run(bench, env=job.env, stdout=subprocess.DEVNULL)  # its exit code is about speed
    (path,) = job.home.glob("long/*.html")
    page = Page(path.read_text())
    assert "after 499 failures" in page.text() and "399 more causes" in page.text("failures")
    assert path.stat().st_size < 500_000

"""Real ftrun commands for end-to-end tests."""

import json
import os
import resource
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

PATIENCE_S = 300  # only reached by a failing test: beside the other workers, a framework's job takes two minutes
REPO = Path(__file__).resolve().parents[2]
WITH_SHORT_DEADLINES = str(REPO / "tests/support/short_deadlines.py")

# Scripts get these names for free. None imports torch, so a rank starts in milliseconds.
PRELUDE = """\
import json, os, pathlib, signal, subprocess, sys, time
RANK, GENERATION = int(os.environ["RANK"]), int(os.environ["FTRUN_GENERATION"])
NODE = os.environ["test_node".upper()]  # spelled out, it would be a setting that tells two jobs apart

def note(event, **fields):
    fields = dict(event=event, rank=RANK, generation=GENERATION, node=NODE, pid=os.getpid(), at=time.time(), **fields)
    with open("notes.log", "a") as notes:
        notes.write(json.dumps(fields) + "\\n")

def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.01)

def touch(name):
    pathlib.Path(name).touch()

def meet():
    touch(f"met-{GENERATION}-{RANK}")
    wait_for(*(f"met-{GENERATION}-{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))))

def await_pulses(count=2):
    # Until the probe has looked at this rank afresh, and has told the agent, so many times.
    probe, sent = sys.modules["_ftrun_hook"].running_probe, []
    answer = probe._answer
    probe._answer = lambda *arguments: sent.append(answer(*arguments))
    while len(sent) < count:
        time.sleep(0.01)
    del probe._answer

def save(path):
    import zipfile
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"\\x80\\x02N.")
        archive.writestr("archive/version", "3")
        archive.writestr("archive/data/0", str(time.time()) * 100)

note("start", size=int(os.environ["WORLD_SIZE"]), resume=os.environ.get("FTRUN_RESUME_FROM"))
"""

# Trains until the file `finish` appears; `crash-G` makes rank 1 of generation G fail.
STEADY = """
    while not os.path.exists("finish"):
        if RANK == 1 and os.path.exists(f"crash-{GENERATION}"):
            sys.exit(3)
        time.sleep(0.02)
"""


def until(condition, what="a condition", patience_s=PATIENCE_S):
    deadline, before_s = time.monotonic() + patience_s, _cpu_s()
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(min(0.5, max(0.02, 10 * (_cpu_s() - before_s))))  # a costly look would take a core from the jobs
        before_s = _cpu_s()
    return result


def _cpu_s():
    return time.thread_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Node:
    """One ftrun command, with its stdout and stderr in one file unless told otherwise."""

    def __init__(self, job, name, program, args, env, wrapper, popen):
        self.name, self._path = name, job.home / f"output-{name}.txt"
        mark = uuid.uuid4().hex
        self._mark = f"TEST_MARK={mark}".encode()
        env = {**job.env, "TEST_NODE": name, "TEST_MARK": mark, **env}
        with open(self._path, "wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **popen}
            self.process = subprocess.Popen(
                [*wrapper, job.python, *program, *map(str, args)],
                cwd=job.home,
                env={name: value for name, value in env.items() if value is not None},
                start_new_session=True,
                **streams,
            )

    @property
    def output(self):
        return self._path.read_text(errors="replace")

    def says(self, text):
        until(lambda: text in self.output or self.process.poll() is not None, repr(text))
        assert text in self.output

    def exit_code(self, patience_s=PATIENCE_S):
        return self.process.wait(patience_s)

    def processes(self):
        """All that this command started, found by a mark in their environment."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if self._mark in (entry / "environ").read_bytes():
                    found.append(int(entry.name))
        return found

    @property
    def agent_pid(self):
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        return int(until(children.read_text, "the agent").split()[0])

    def signal_all(self, number):
        # Agents first, so that none sees its ranks die.
        for pid in sorted(self.processes(), key=lambda pid: not _is_ftrun(pid)):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self):
        self.signal_all(signal.SIGSTOP)
        until(lambda: self.signal_all(signal.SIGKILL) or not self.processes(), "the node's processes to die")
        self.process.wait()


def _is_ftrun(pid):
    with suppress(OSError):
        words = Path(f"/proc/{pid}/cmdline").read_bytes()
        return b"-m\0ftrun\0" in words or os.fsencode(WITH_SHORT_DEADLINES) in words
    return False


class Job:
    def __init__(self, home):
        self.home, self.nodes, self.python = home, [], sys.executable
        ours = "FTRUN_", "PET_", "SLURM_", "KUBERNETES_"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        self.env = {**inherited, "XDG_STATE_HOME": str(home / "state"), "GLOO_SOCKET_IFNAME": "lo"}

    def script(self, body, name="job.py", prelude=PRELUDE):
        (self.home / name).write_text(prelude + textwrap.dedent(body))
        return name

    def start(self, *args, name=None, env=None, wrapper=(), module="ftrun", short_deadlines=False, **popen):
        program = [WITH_SHORT_DEADLINES] if short_deadlines else ["-m", module]
        node = Node(self, name or f"n{len(self.nodes)}", program, args, env or {}, wrapper, popen)
        self.nodes.append(node)
        return node

    def run(self, *args, code=0, **options):
        node = self.start(*args, **options)
        assert node.exit_code() == code, node.output
        return node

    def on(self, etcd, nnodes, job_id="job"):
        """The options that bring agents together on that etcd."""
        return f"--nnodes={nnodes}", "--rdzv-backend=etcd", f"--rdzv-endpoint={etcd.address}", f"--rdzv-id={job_id}"

    def touch(self, name):
        (self.home / name).touch()

    def notes(self, event="start", **matching):
        return _matching([self.home / "notes.log"], event, matching)

    def journal(self, event, **matching):
        return _matching(self.home.glob("state/ftrun/*/journal.jsonl"), event, matching)

    def until(self, condition, what="a condition", patience_s=PATIENCE_S):
        """As `until`, but gives up as soon as every agent has ended."""
        until(lambda: condition() or all(node.process.poll() is not None for node in self.nodes), what, patience_s)
        result = condition()
        assert result, f"the job ended before {what}"
        return result

    def started(self, generation, size):
        """Wait for all ranks of a generation, and return their `start` notes by rank."""
        self.until(lambda: len(self.notes(generation=generation)) >= size, f"{size} ranks of generation {generation}")
        notes = sorted(self.notes(generation=generation), key=lambda note: note["rank"])
        assert [(note["rank"], note["size"]) for note in notes] == [(rank, size) for rank in range(size)]
        return notes

    def generations(self):
        return len({note["generation"] for note in self.notes()})

    def node(self, name):
        return next(node for node in self.nodes if node.name == name)

    def close(self):
        for node in self.nodes:
            node.kill()
            print(f"--- {node.name}\n{node.output[-6000:]}")


def _matching(paths, event, fields):
    lines = [line for path in paths if path.exists() for line in path.read_text().split("\n")[:-1] if event in line]
    wanted = {"event": event, **fields}.items()
    return [record for record in map(json.loads, lines) if wanted <= record.items()]


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.close()
    assert not any("internal error" in node.output or "never retrieved" in node.output for node in job.nodes)

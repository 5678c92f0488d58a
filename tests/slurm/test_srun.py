"""ftrun under a real Slurm."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from support.jobs import PATIENCE_S, REPO, STEADY, until

from ftrun.schedulers.slurm.keys import new_key
from ftrun.schedulers.slurm.record import find_records

pytestmark = pytest.mark.xdist_group("slurm")

SURVIVE = "--no-kill", "--kill-on-bad-exit=0", "--wait=0"
PRELUDE = 'import os; os.environ["TEST_NODE"] = os.environ["SLURMD_NODENAME"]\n'
ASK_ETCD = """
import http.client, ssl, sys
port, authority, key = sys.argv[1:]
tls = ssl.create_default_context(cafile=authority)
if key:
    tls.load_cert_chain(key)
connection = http.client.HTTPSConnection("127.0.0.1", int(port), context=tls)
try:
    connection.request("GET", "/version")
    print(connection.getresponse().status)
except (ssl.SSLError, ConnectionError):
    print("refused")
"""


class Work:
    """A job's folder, with Slurm's commands run in it."""

    def __init__(self, job, slurm):
        self.job, self.slurm, self._outputs = job, slurm, []
        (job.home / "tmp").mkdir()
        (job.home / "examples").symlink_to(REPO / "examples")
        self.env = {**job.env, "TMPDIR": str(job.home / "tmp")}

    def script(self, body, name="job.py"):
        path = self.job.home / self.job.script(body, name)
        path.write_text(PRELUDE + path.read_text())
        return name

    def srun(self, *words, **env):
        self._outputs.append(self.job.home / f"srun-{len(self._outputs)}.out")
        return self.slurm.spawn("srun", *words, output=self._outputs[-1], env=self.env | env, cwd=self.job.home)

    def sbatch(self, *words):
        self._outputs.append(self.job.home / "sbatch.out")
        return self.slurm.ask("sbatch", "--parsable", "-o", "sbatch.out", *words, env=self.env, cwd=self.job.home)

    def field(self, job_id, name):
        return re.search(rf"\b{name}=(\S+)", self.slurm.ask("scontrol", "show", "job", job_id))[1]

    def outcome(self, job_id):
        until(lambda: self.field(job_id, "JobState") not in ("PENDING", "RUNNING", "COMPLETING"), "the job's end")
        return self.field(job_id, "JobState"), self.field(job_id, "ExitCode")

    @property
    def job_id(self):
        return self.slurm.ask("squeue", "--noheader", "--states=running", "--format=%A")

    @property
    def output(self):
        return "".join(path.read_text() for path in self._outputs if path.exists())

    def nodes(self, generation, size):
        """By rank, once all have started."""
        until(lambda: len(self.job.notes(generation=generation)) >= size, f"generation {generation}")
        return [note["node"] for note in self.job.started(generation, size)]

    def exit_codes(self):
        return sorted(event["code"] for event in self.job.journal("exit"))

    def assert_nothing_is_left(self, killed_nodes=0):
        until(lambda: not self.slurm.processes(), "the job's processes to end")
        assert len(list(self.job.home.glob("tmp/ftrun-etcd-*"))) <= killed_nodes
        assert not list(self.job.home.glob("state/ftrun/.slurm/*"))


@pytest.fixture
def work(job, slurm):
    work = Work(job, slurm)
    yield work
    print(work.output[-8000:])


def test_srun_alone_is_enough_and_only_the_owner_reaches_the_etcd(work, job, slurm):
    script = work.script('note("id", id=os.environ["TORCHELASTIC_RUN_ID"]); wait_for("finish")')
    srun = work.srun("-N3", "ftrun", script)
    assert work.nodes(0, 3) == ["n1", "n2", "n3"]
    job_id, [record] = work.job_id, find_records(work.env)
    assert list(slurm.processes().values()).count("etcd") == 3
    folder = Path(record.key_file).parent
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}

    (job.home / "other.pem").write_bytes(b"".join(new_key(["127.0.0.1"])))
    (job.home / "own.pem").write_bytes((folder / "cert.pem").read_bytes() + (folder / "key.pem").read_bytes())
    for endpoint in (record.endpoints[0], record.peers[0]):
        asking = sys.executable, "-c", ASK_ETCD, endpoint.port, record.cert_file
        assert slurm.ask(*asking, job.home / "own.pem") == "200"
        assert slurm.ask(*asking, job.home / "other.pem") == "refused"
        assert slurm.ask(*asking, "") == "refused"

    job.touch("finish")
    assert srun.wait(PATIENCE_S) == 0
    assert {note["id"] for note in job.notes("id")} == {f"slurm-{job_id}-0"}
    assert work.output.count("generation 0: 3 ranks on 3 nodes") == work.output.count("logs are in") == 1
    work.assert_nothing_is_left()


def test_two_nodes_go_on_when_the_first_is_set_down(work, job, slurm):
    work.srun("-N3", *SURVIVE, "ftrun", "--nnodes=2:3", "--nproc_per_node=1", work.script(STEADY))
    work.nodes(0, 3)
    slurm.set_down("n1")
    assert work.nodes(1, 2) == ["n2", "n3"]
    job.touch("finish")
    until(lambda: work.exit_codes().count(0) == 2, "both to succeed")
    assert "--no-kill" not in work.output
    work.assert_nothing_is_left(killed_nodes=1)


def test_a_replacement_takes_the_place_of_a_node_that_died(work, job, slurm):
    script = work.script(STEADY)
    work.srun("-N3", *SURVIVE, "ftrun", "--node-timeout=4", script)
    work.nodes(0, 3)
    slurm.kill(slurm.processes("n1"))
    replacement = work.srun(f"--jobid={work.job_id}", "--overlap", "-N1", "-n1", "-w", "n1", "ftrun", script)
    assert work.nodes(1, 3) == ["n1", "n2", "n3"]
    job.touch("finish")
    assert replacement.wait(PATIENCE_S) == 0
    until(lambda: work.exit_codes() == [0, 0, 0], "all to succeed")


def test_the_last_node_is_the_spare_and_hears_of_a_short_job_whoever_is_slow(work):
    check = '--health-check=test "$SLURMD_NODENAME" != n1 || sleep 1'
    assert work.srun("-N3", "ftrun", "--nnodes=2", check, work.script("")).wait(PATIENCE_S) == 0
    assert (work.nodes(0, 2), work.exit_codes()) == (["n1", "n2"], [0, 0, 0])


def test_the_etcd_outlives_agents_that_leave(work, job, slurm):
    check = '--health-check=test "$SLURMD_NODENAME" = n3 -o ! -e crash-0'
    work.srun("-N3", "ftrun", "--nnodes=1:3", check, work.script(STEADY))
    work.nodes(0, 3)
    job.touch("crash-0")
    until(lambda: work.exit_codes() == [75, 75], "two nodes to leave")
    assert work.nodes(1, 1) == ["n3"]
    job.touch("finish")
    until(lambda: work.exit_codes() == [0, 75, 75], "the last to succeed")
    assert "Slurm will end this step when one node dies (no --no-kill)" in work.output
    work.assert_nothing_is_left()


SAVES_ON_SIGNALS = """
    def save_and_leave(*_):
        note("term")
        time.sleep(0.5)
        note("saved")
        sys.exit(0)
    signal.signal(signal.SIGUSR1, lambda *_: note("warned"))
    signal.signal(signal.SIGTERM, save_and_leave)
    note("ready")
    wait_for("finish")
"""


def test_a_warning_reaches_each_rank_once_and_scancel_is_a_stop(work, job, slurm):
    job_id = work.sbatch("-N3", "--wrap", f"srun ftrun --nproc-per-node=2 {work.script(SAVES_ON_SIGNALS)}")
    until(lambda: len(job.notes("ready")) == 6, "the ranks")
    slurm.ask("scancel", "--signal=USR1", job_id)
    until(lambda: len(job.notes("warned")) >= 6, "the warning")
    assert list(slurm.processes().values()).count("etcd") == 3
    slurm.ask("scancel", job_id)
    until(lambda: len(work.exit_codes()) == 3, "the agents to end")
    assert work.exit_codes() == [143] * 3
    for event in ("warned", "term", "saved"):
        assert sorted(note["rank"] for note in job.notes(event)) == list(range(6))
    assert job.generations() == 1
    assert "etcd" not in work.output
    work.assert_nothing_is_left()


def test_the_time_limit_is_no_crash_though_the_ranks_die_of_it(work, job, slurm):
    work.sbatch("-N3", "--time=5", "--wrap", f"srun ftrun {work.script(STEADY)}")
    work.nodes(0, 3)
    slurm.ask("scontrol", "update", f"JobId={work.job_id}", "EndTime=now+1")
    until(lambda: len(work.exit_codes()) == 3, "the agents to end")
    assert (work.exit_codes(), job.generations()) == ([143] * 3, 1)
    assert "DUE TO TIME LIMIT" in work.output
    assert "was killed by" not in work.output


def test_steps_side_by_side_and_runs_in_a_row_keep_apart(work, job):
    script = work.script("""
        touch(f"{sys.argv[1]}{RANK}")
        wait_for("a0", "b0")
        note("done", run=sys.argv[1], size=os.environ["WORLD_SIZE"])
    """)
    beside = f"srun --overlap ftrun {script} a & srun --overlap sh -c 'ftrun {script} b && ftrun {script} c'; wait"
    assert work.outcome(work.sbatch("-N3", "--wrap", beside)) == ("COMPLETED", "0:0")
    done = sorted((note["run"], note["rank"], note["size"]) for note in job.notes("done"))
    assert done == [(run, rank, "3") for run in "abc" for rank in range(3)]
    work.assert_nothing_is_left()


def test_without_etcd_or_a_shared_home_the_agents_meet_in_a_tcp_store(work, job):
    (job.home / "bin").mkdir()
    (job.home / "bin/scontrol").symlink_to(shutil.which("scontrol"))
    apart = f"PATH=$PWD/bin XDG_STATE_HOME=$PWD/$SLURMD_NODENAME {sys.executable} -m ftrun {work.script('')}"
    assert work.srun("-N2", "-w", "n[1,3]", "sh", "-c", apart).wait(PATIENCE_S) == 0
    assert work.nodes(0, 2) == ["n1", "n3"]
    assert work.output.count("a store on n1, so the job cannot outlive that node") == 1


def test_one_task_for_each_gpu_and_a_forgotten_srun_are_refused(work, job):
    script = work.script("")
    assert work.srun("-N2", "--ntasks-per-node=2", "ftrun", script).wait(PATIENCE_S) == 2
    assert "use --ntasks-per-node=1" in work.output
    assert work.outcome(work.sbatch("-N2", "--wrap", f"ftrun --nnodes=2 {script}")) == ("FAILED", "2:0")
    assert "put srun before it" in work.output
    assert not job.notes()


def epochs(work):
    return [int(number) for number in re.findall(r"^epoch (\d+)", work.output, re.MULTILINE)]


def test_the_plain_example(work):
    assert work.outcome(work.sbatch("examples/plain.sbatch", "--epochs=2")) == ("COMPLETED", "0:0")
    assert epochs(work) == [1, 2]


def test_the_spare_node_example_outlives_a_node(work, job, slurm):
    job_id = work.sbatch("examples/spare-node.sbatch", "--epochs=4", "--step-seconds=0.04")
    until(lambda: epochs(work), "a checkpoint")
    # Slurm ends the job with its batch host, n1, whatever ftrun does.
    lost = max(event["seat"]["node"] for event in job.journal("launched"))
    slurm.kill(slurm.processes(lost))
    slurm.set_down(lost)
    assert work.outcome(job_id) == ("COMPLETED", "0:0")
    assert re.search(r"generation 1: 2 ranks on 2 nodes, .*resuming from epoch-\d.pt", work.output, re.DOTALL)
    assert epochs(work)[-1] == 4
    assert "--no-kill" not in work.output


def test_the_requeue_example_comes_back_after_bad_machines_and_after_its_time(work, job, slurm):
    def start_again(requeues):
        until(lambda: (work.field(job_id, "Restarts"), work.field(job_id, "JobState")) == (requeues, "PENDING"))

    work.env["FTRUN_HEALTH_CHECK"] = 'test -n "$SLURM_RESTART_COUNT"'
    job_id = work.sbatch("--nodes=1", "examples/requeue.sbatch", "--epochs=3", "--step-seconds=0.04")
    start_again("1")
    assert work.exit_codes() == [75]
    until(lambda: epochs(work), "a checkpoint")
    slurm.ask("scancel", "--batch", "--signal=USR1", job_id)
    start_again("2")
    assert work.outcome(job_id) == ("COMPLETED", "0:0")
    assert (work.exit_codes(), epochs(work)) == ([0, 75, 143], [1, 2, 3])
    assert sorted(event["run_id"] for event in job.journal("agent")) == [f"slurm-{job_id}-{n}" for n in range(3)]

"""ftrun under a real Slurm."""

import re
import shutil
import sys
from pathlib import Path

from support.jobs import PATIENCE_S, REPO, STEADY, until

from ftrun.schedulers.slurm.keys import new_key
from ftrun.schedulers.slurm.record import find_records

SURVIVE = "--no-kill", "--kill-on-bad-exit=0", "--wait=0"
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
    # It counts as a node of the step that it joined, though an srun from outside is not told the cluster's name.
    assert {path.name for path in job.home.glob("state/ftrun/.slurm-jobs/*/*")} == {
        "0.step.0.started",
        "0.step.0.verdict.0",
    }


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


def test_one_task_for_each_gpu_and_a_forgotten_srun_are_refused_with_advice_that_works(work, job):
    script = work.script("")
    mistakes = f"ftrun --nnodes=2 {script}; ftctl verdict; srun ftrun {script}; ftctl verdict"
    allocation = "-N2", "--ntasks=4"
    assert work.outcome(work.sbatch(*allocation, "--wrap", mistakes)) == ("FAILED", "2:0")
    assert work.output.count("ended with exit code 2: ") == 2 and not job.notes()
    advised = {*re.findall(r"put `srun (.*)` before it", work.output), *re.findall(r"give srun (.*?),", work.output)}
    assert advised == {"--ntasks=2 --ntasks-per-node=1"}
    mended = f"{mistakes}; srun {advised.pop()} ftrun --nnodes=2 {script}; ftctl verdict"
    assert work.outcome(work.sbatch(*allocation, "--wrap", mended)) == ("COMPLETED", "0:0")
    assert work.nodes(0, 2) == ["n1", "n2"]


def test_in_an_interactive_shell_ftrun_runs_alone_and_srun_ftrun_is_one_job(work, job, slurm):
    script = work.script('note("run", name=sys.argv[1], size=os.environ["WORLD_SIZE"])')
    typed = f"ftrun {script} alone; srun --overlap -N2 -n2 ftrun {script} together"
    terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
    slurm.ask(
        sys.executable,
        "-c",
        terminal,
        "srun",
        "-N2",
        "--pty",
        "sh",
        "-c",
        f"! test -t 0 || {{ {typed}; }}",
        env=work.env,
        cwd=job.home,
    )
    runs = [(note["name"], note["size"]) for note in job.notes("run")]
    assert runs == [("alone", "1"), ("together", "2"), ("together", "2")]


def test_a_batch_job_does_not_take_the_step_that_submitted_it_for_its_own(work, job, slurm):
    script = work.script('note("run", size=os.environ["WORLD_SIZE"])')
    submit = f"test $SLURM_PROCID != 0 || sbatch -N1 -n1 --wrap='ftrun --nproc-per-node=2 {script}; touch ended'"
    slurm.ask("srun", "-N2", "sh", "-c", submit, env=work.env, cwd=job.home)
    until((job.home / "ended").exists)
    assert [note["size"] for note in job.notes("run")] == ["2", "2"]


def example(work, name):
    (work.job.home / "examples").symlink_to(REPO / "examples")
    return f"examples/{name}.sbatch"


def epochs(work):
    return [int(number) for number in re.findall(r"^epoch (\d+)", work.output, re.MULTILINE)]


def test_the_plain_example(work):
    assert work.outcome(work.sbatch(example(work, "plain"), "--epochs=2")) == ("COMPLETED", "0:0")
    assert epochs(work) == [1, 2]


def test_the_spare_node_example_outlives_a_node(work, job, slurm):
    job_id = work.sbatch(example(work, "spare-node"), "--epochs=4", "--step-seconds=0.04")
    until(lambda: epochs(work), "a checkpoint")
    # Slurm ends the job with its batch host, n1, whatever ftrun does.
    lost = max(event["seat"]["node"] for event in job.journal("launched"))
    slurm.kill(slurm.processes(lost))
    slurm.set_down(lost)
    assert work.outcome(job_id) == ("COMPLETED", "0:0")
    assert re.search(r"generation 1: 2 ranks on 2 nodes, .*resuming from epoch-\d.pt", work.output, re.DOTALL)
    assert epochs(work)[-1] == 4
    assert f"job {job_id} succeeded" in work.output
    assert "--no-kill" not in work.output

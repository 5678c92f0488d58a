"""Real gloo ranks that stand still: which are restarted, who is blamed, and which are left alone."""

import os
import random
import signal

import pytest
from support.short_deadlines import SHORT
from support.torch_versions import needs_gloos_recorder

# `before(step)` is the test's own; training ends when the file `finish` appears.
TRAINING = """
import datetime, torch, torch.distributed as dist
dist.init_process_group("gloo")
{setup}
def train():
    for step in range(10**9):
        before(step)
        finished = torch.tensor(float(os.path.exists("finish")))
        dist.all_reduce(finished)
        if step == 5:
            note("training")
        if finished:
            return
        time.sleep(0.02)
train()
dist.destroy_process_group()
"""


def training(job, setup="def before(step): pass"):
    return job.script(TRAINING.format(setup=setup))


def once(rank, fault, setup=""):
    return f"{setup}\ndef before(step):\n    if (GENERATION, RANK, step) == (0, {rank}, 10):\n        {fault}"


def first_cause(job):
    def causes():
        plans = (event["plan"] for event in job.journal("plan"))
        return [plan["cause"] for plan in plans if "cause" in plan and plan.get("phase") != "stopping"]

    return job.until(causes, "a cause", patience_s=200)[0]


STUCK_LOADER = """
class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 9
    def __getitem__(self, index):
        def read_from_a_dead_mount():
            time.sleep(600)
        read_from_a_dead_mount()
def next_batch():
    next(iter(torch.utils.data.DataLoader(Shards(), num_workers=2, multiprocessing_context="fork")))
"""


@pytest.mark.parametrize("py_spy", ["works", "is denied"])
@needs_gloos_recorder
def test_the_diagnosis_shows_the_absent_rank_and_its_workers(job, py_spy):
    env = {}
    if py_spy == "is denied":  # as in a container without the right to read another process
        (job.home / "sitecustomize.py").write_text(
            "import os, shutil\nif 'RANK' not in os.environ: shutil.which = lambda *_, **__: '/bin/false'"
        )
        env = {"PYTHONPATH": str(job.home)}
    script = training(job, once(1, "next_batch()", STUCK_LOADER))
    node = job.run("--nproc-per-node=3", "--hang-timeout=4", "--max-restarts=0", script, code=1, env=env)
    for told in ("ranks 0, 2: waiting in all_reduce, collective 11 ", "next_batch (", "2 of its worker processes"):
        assert told in node.output
    assert "read_from_a_dead_mount (" in node.output and first_cause(job)["rank"] == 1
    (folder,) = job.home.glob("state/ftrun/*/attempt_0")
    assert "read_from_a_dead_mount" in (folder / "1/stacks.txt").read_text()
    assert "gloo:all_reduce" in (folder / "0/flight_record.json").read_text()


# A worker keeps the rank's sockets open, so that its peers hear nothing, as under NCCL.
@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", "has been stopped for a minute"),
        ("os.fork() or time.sleep(600); os._exit(0)", "has left while the others wait for it in all_reduce"),
        ("os._exit(0)", "exited with code 0 while the others still had data to exchange with it"),
        ("dist.broadcast(torch.zeros(1), 0)", "is in broadcast while the others are in another collective"),
    ],
)
@needs_gloos_recorder
def test_proof_of_a_hang_restarts_the_job_by_default(job, fault, told):
    job.start("--nproc-per-node=3", training(job, once(2, fault)), short_deadlines=True)
    cause = first_cause(job)
    assert cause["rank"] == 2 and told in cause["summary"]
    job.started(1, size=3)


@pytest.mark.parametrize(
    ("linger_s", "told"), [(1.5, "exited with code 3"), (600, "closed its connections while the others still")]
)
def test_a_rank_that_is_slow_to_exit_is_blamed_and_not_its_peer(job, etcd, linger_s, told):
    slow_exit = f"import atexit; atexit.register(lambda: (time.sleep({linger_s}), os._exit(3)))"
    script = training(job, once(1, f"time.sleep(1); {slow_exit}; dist.destroy_process_group(); sys.exit(3)"))
    nodes = [job.start(*job.on(etcd, 2), f"--node-rank={n}", "--max-restarts=0", script) for n in range(2)]
    assert [node.exit_code() for node in nodes] == [1, 1]
    assert first_cause(job)["rank"] == 1 and told in first_cause(job)["summary"]


@needs_gloos_recorder
def test_a_rank_that_has_timed_out_and_not_raised_yet_is_not_blamed(job):
    script = job.script("""
        import datetime, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        world = dist.new_group(timeout=datetime.timedelta(seconds=6))
        dist.barrier()
        try:
            time.sleep(600) if RANK == 2 else dist.broadcast(torch.zeros(1), 2, world)
        finally:
            touch(f"timed-out-{RANK}")
            wait_for("timed-out-0") if RANK else time.sleep(600)
    """)
    node = job.run("--nproc-per-node=3", "--max-restarts=0", script, code=1)
    assert first_cause(job)["rank"] == 2 and "ranks 0-1: waiting in broadcast" in node.output


@needs_gloos_recorder
def test_the_first_step_of_a_generation_that_ends_between_two_pulses_is_known(job):
    script = job.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        note("before"), dist.all_reduce(torch.ones(1)), note("after")
        dist.destroy_process_group()
    """)
    job.run(script)
    assert job.notes("before")[0]["at"] <= job.journal("first_step")[0]["step_at"] <= job.notes("after")[0]["at"]


def test_a_long_stall_without_proof_is_told_and_left_alone(job):
    """Rank 0 evaluates alone, while one peer waits for it and another has long finished."""
    script = job.script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        pair = dist.new_group([0, 1])
        dist.barrier()
        def evaluate():
            wait_for("evaluated")
        if RANK == 0:
            evaluate()
        if RANK < 2:
            dist.barrier(pair)
        dist.destroy_process_group()
    """)
    node = job.start("--nproc-per-node=3", "--max-restarts=0", script, short_deadlines=True)
    node.says("evaluate (")  # on a busy machine, a slow import is told of first
    job.touch("evaluated")
    assert node.exit_code() == 0 and "--hang-timeout would restart" in node.output


@needs_gloos_recorder
def test_odd_but_healthy_ranks_are_left_alone_by_default(job):
    """For longer than any proof takes: a long start, a C call that holds the GIL, and no collectives at all."""
    pause_s = int(SHORT.proof_s) + 10
    pause = f"import ctypes; ctypes.PyDLL(None).sleep({pause_s})"
    scripts = {
        "slow_start.py": f"RANK or time.sleep({pause_s})\n" + TRAINING.format(setup="def before(step): pass"),
        "gil.py": TRAINING.format(setup=f"def before(step):\n    if RANK == 0: {pause}"),
        "alone.py": f"time.sleep({pause_s})",
    }
    job.touch("finish")
    for name, body in scripts.items():
        job.start("--nproc-per-node=2", "--max-restarts=0", job.script(body, name), short_deadlines=True)
    assert [node.exit_code(200) for node in job.nodes] == [0, 0, 0]


@pytest.mark.parametrize(
    "pause",
    [
        "import pdb, io; pdb.Pdb(stdin=type('Slow', (), dict(readline=lambda _: time.sleep(9) or 'c'))(), stdout=io.StringIO()).set_trace(); pass",  # noqa: E501
        "import ftrun.worker; ftrun.worker.heartbeat(quiet_s=60); time.sleep(9)",
        "import ftrun.worker; [(ftrun.worker.heartbeat(n), time.sleep(0.3)) for n in range(30)]",
    ],
)
def test_a_debugger_or_a_heartbeat_holds_the_hang_timeout_off(job, pause):
    # On a busy machine torch takes over 4 s to unload, and torch 2.6 may deadlock in destroying a gloo group.
    quick_exit = "dist.destroy_process_group = lambda: os._exit(0)"
    script = training(job, once(0, f"{pause}; touch('finish')", quick_exit))
    job.run("--nproc-per-node=2", "--hang-timeout=4", "--max-restarts=0", script)


def test_start_up_has_a_longer_allowance(job):
    job.touch("finish")
    script = training(job, "dist.barrier(); time.sleep(6)\ndef before(step): pass")
    job.run("--nproc-per-node=2", "--hang-timeout=2", "--max-restarts=0", script)


def test_heartbeats_alone_are_enough_to_see_a_hang(job):
    script = job.script("import ftrun.worker; ftrun.worker.heartbeat(1); GENERATION or time.sleep(600)")
    assert "no rank has made progress" in job.run("--hang-timeout=1", script).output


def test_a_torch_without_the_private_calls_is_said_once(job):
    blind = "[vars(torch._C._distributed_c10d).pop(f'_dump_{kind}_trace_json', 0) for kind in ('fr', 'nccl')]"
    script = training(job, once(1, "time.sleep(600)", blind))
    node = job.run("--nproc-per-node=2", "--hang-timeout=4", "--max-restarts=0", script, code=1)
    assert node.output.count("does not show its flight recorder") == 1 and "no rank has made progress" in node.output


@pytest.mark.parametrize(
    ("version", "variable"),
    [("2.7.1", "TORCH_NCCL_TRACE_BUFFER_SIZE"), ("2.10.0+rocm7.0", "TORCH_FR_BUFFER_SIZE"), ("2.11.0", None)],
)
def test_the_flight_recorder_is_turned_on_where_torch_has_it_off(job, version, variable):
    (job.home / "torch").mkdir()
    job.script(f"__version__ = {version!r}", "torch/version.py", prelude="")
    job.script("", "torch/cuda.py", prelude="")
    job.script("import torch.version, torch.cuda", "torch/__init__.py", prelude="")
    job.run(job.script("import torch; note('env', text=subprocess.check_output('env', text=True))"))
    sizes = [
        row for row in job.notes("env")[0]["text"].splitlines() if row.startswith("TORCH") and "_BUFFER_SIZE" in row
    ]
    assert sizes == ([f"{variable}=2000"] if variable else [])


@needs_gloos_recorder
def test_a_slow_rank_is_named_and_left_alone(job):
    node = job.start("--nproc-per-node=3", training(job, "def before(step): time.sleep(0.23 * (RANK == 1))"))
    node.says(f"rank 1 ({os.uname().nodename}): steadily slower")
    job.touch("finish")
    assert node.exit_code() == 0 and job.generations() == 1


@needs_gloos_recorder
def test_a_silent_agents_node_is_not_lost_while_its_ranks_train(job, etcd):
    nodes = [job.start(*job.on(etcd, 2), "--max-restarts=0", training(job)) for _ in range(2)]
    job.until(lambda: len(job.notes("training")) == 2)
    os.kill(nodes[0].agent_pid, signal.SIGSTOP)
    nodes[1].says("is silent, but its ranks still train")
    os.kill(nodes[0].agent_pid, signal.SIGCONT)
    job.touch("finish")
    assert [node.exit_code() for node in nodes] == [0, 0] and job.generations() == 1


FAULTS = {
    "raise": "raise RuntimeError('CUDA error: an illegal memory access')",
    "raise after cleaning up": "dist.destroy_process_group(); raise RuntimeError('CUDA error')",
    "exit": "sys.exit(3)",
    "leave": "os._exit(0)",
    "bus error": "os.kill(os.getpid(), signal.SIGBUS)",
    "kill": "os.kill(os.getpid(), signal.SIGKILL)",
    "sleep": "time.sleep(600)",
    "hold the GIL": "import ctypes; ctypes.PyDLL(None).sleep(600)",
    "stop": "os.kill(os.getpid(), signal.SIGSTOP)",
    "another collective": "dist.broadcast(torch.zeros(1), (RANK + 1) % 3)",
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("first", [0, 10, 20])  # in parts, or the suite would end with one worker on this test
@needs_gloos_recorder
def test_every_fault_of_a_seeded_set_names_the_right_rank(job, etcd, first):
    chance = random.Random(5)
    faults = [(kind, chance.randrange(3)) for kind in chance.sample([*FAULTS] * 3, 30)][first : first + 10]
    setup = f"""
faults, code = {faults}, {FAULTS}
def before(step):
    if GENERATION == len(faults):
        touch("finish")
    elif (RANK, step) == (faults[GENERATION][1], 40):
        exec(code[faults[GENERATION][0]])
"""
    for node_rank, nproc in enumerate((2, 1)):
        sizes = f"--node-rank={node_rank}", f"--nproc-per-node={nproc}"
        job.start(*job.on(etcd, 2), *sizes, "--max-restarts=30", "--hang-timeout=3", training(job, setup))
    assert [node.exit_code(800) for node in job.nodes] == [0, 0]
    plans = (event["plan"] for event in job.journal("plan"))
    blamed = {plan["generation"]: plan["cause"] for plan in plans if "cause" in plan and "phase" not in plan}
    assert [(kind, blamed[number].get("rank")) for number, (kind, _) in enumerate(faults)] == faults

"""NCCL's collectives do not block their caller: which standstills are hangs, and whose."""

import os
import random
import subprocess

import pytest
from support.fake_gpus import DRIVER
from support.nccl_scripts import on_nccl, summary
from support.short_deadlines import SHORT

IS_OLDER = os.environ.get("NCCL_TORCH") == "older"  # the back end
ONCE, TWO = "--max-restarts=0", "--nproc-per-node=2"


def fails(job, body, *options, **how):
    return job.run(ONCE, TWO, *options, on_nccl(job, body), code=1, short_deadlines=True, **how)


def test_a_pipeline_that_waits_for_a_long_save_is_healthy(job):
    script = """
        pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][RANK // 2]
        steps(12)
        for _ in range(5):
            exchange(pair); steps(1)
        RANK or wait_for("saved")
        RANK > 1 or exchange(pair)
        dist.barrier(); dist.destroy_process_group()
    """
    node = job.start(ONCE, "--nproc-per-node=4", on_nccl(job, script), short_deadlines=True)
    node.says("rank 1: waiting in")
    job.touch("saved")
    assert node.exit_code() == 0
    sends = "a batch of sends and receives" if IS_OLDER else "recv"
    for told in (f"rank 1: waiting in {sends}", "ranks 2-3: waiting in barrier", "wait_for ("):
        assert told in node.output


def test_a_long_compile_on_all_ranks_gets_its_stacks_printed_and_goes_on(job):
    script = "steps(12); exchange()\ndef compile_model(): wait_for('compiled')\ncompile_model(); exchange()"
    node = job.start(ONCE, TWO, on_nccl(job, script), short_deadlines=True)
    node.says("compile_model (")
    job.touch("compiled")
    assert node.exit_code() == 0 and "waiting in" not in node.output


def test_a_graph_is_captured_undisturbed_and_its_replay_is_progress(job, fake_gpus):
    script = f"""
        def send(): (dist.recv if RANK else dist.send)(x, 1 - RANK)
        dist.broadcast(x, 0); send(); torch.cuda.synchronize()
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # Its event is unfinished while the probe looks for the first step.
        kernel(6); dist.broadcast(x, 0, async_op=True)
        with torch.cuda.stream(side):
            graph.capture_begin()
            for _ in range(6):
                dist.all_reduce(x); send(); time.sleep(0.5)
            graph.capture_end()
        steps(12)
        until = time.time() + {SHORT.proof_s}
        while time.time() < until:
            graph.replay(); torch.cuda.synchronize()
        steps(1); os._exit(0)
    """
    job.run(ONCE, TWO, "--hang-timeout=8", on_nccl(job, script), short_deadlines=True)
    assert len(fake_gpus.events("context on GPU 0")) == 1


def test_the_watch_on_the_weights_stays_out_of_a_captured_step(job, fake_gpus):
    script = """
        weight = torch.ones(4).to(device).requires_grad_()
        weight.grad, optimizer = torch.ones(4).to(device), torch.optim.SGD([weight], 0.1)
        optimizer.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(20):
                optimizer.step(), optimizer.state_dict()
        graph.replay(), torch.save({"model": weight}, "last.pt")
        note("watched", count=len(sys.modules["_ftrun_hook.finite"].watch(optimizer).watched))
        os._exit(0)
    """
    assert "NaN" not in job.run(ONCE, "--no-standby", on_nccl(job, script)).output
    assert job.notes("watched")[0]["count"] == 1  # a look that had failed would have ended the watch


def test_what_the_recorder_never_retires_is_no_wait(job):
    """Or rank 1's exit, during rank 0's last save, would be proof of a hang."""
    script = """
        steps(12)
        dist.all_gather([torch.ones(size).to(device) for size in (1, 2)], torch.ones(RANK + 1).to(device))
        exchange()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv if RANK else dist.isend, x, 1 - RANK)]):
                work.wait()
        graph.replay(); torch.cuda.synchronize()
        RANK or wait_for("saved")
        os._exit(0)
    """
    node = job.start(ONCE, TWO, on_nccl(job, script), short_deadlines=True)
    node.says("wait_for (")
    job.touch("saved")
    assert node.exit_code() == 0 and "waiting in" not in node.output


@pytest.mark.parametrize(
    ("before", "where"),
    [
        ("pass", "its first collective" if IS_OLDER else "all_reduce"),
        ("steps(12); [exchange() for _ in range(30)]; time.sleep(1)", "all_reduce"),
        ("steps(3); [exchange() for _ in range(2)]; time.sleep(1)", "all_reduce"),  # both counters stand at 4
    ],
    ids=["before the communicator", "after more sends", "after as many sends"],
)
def test_a_rank_that_leaves_is_named(job, before, where):
    node = fails(job, f"{before}\nRANK and os._exit(0)\nsteps(1)")
    assert "rank 1 (" in summary(node) and f"has left while the others wait for it in {where}" in summary(node)


def test_an_exception_behind_a_blocked_finally_is_the_failure(job):
    script = """
        def forward():
            torch.empty(100 << 30, dtype=torch.uint8, device=device)
        steps(12)
        try:
            RANK and forward()
            steps(1)
        finally:
            dist.destroy_process_group()
    """
    told = summary(fails(job, script))
    assert "GPU 1) failed: torch.OutOfMemoryError: CUDA out of memory" in told and "in forward" in told


def test_a_rank_that_ends_by_an_exception_may_wait_for_one_that_saves(job):
    script = f"""
        steps(12)
        try:
            RANK or time.sleep({SHORT.suspicious_s + 3})
            raise StopIteration
        except StopIteration:
            dist.destroy_process_group()
    """
    job.run(ONCE, TWO, on_nccl(job, script), short_deadlines=True)


def test_a_rank_that_has_queued_the_last_collective_and_closes_is_not_missing(job):
    script = "steps(12); RANK or wait_for('saved'); dist.all_reduce(x); dist.destroy_process_group()"
    node = job.start(ONCE, TWO, on_nccl(job, script), short_deadlines=True)
    node.says("rank 1: waiting in all_reduce")
    job.touch("saved")
    assert node.exit_code() == 0 and "never arrived, left" not in node.output


def test_a_link_error_is_the_cause_without_torchs_minute_of_sleep(job):
    node = fails(job, "steps(12)\nif RANK: kernel(1000); driver.fake_link_down()\nsteps(1)")
    words = ("NCCL error", "IBV_WC_RETRY_EXC_ERR") if IS_OLDER else ("nccl hit async error", "a network error")
    assert f"GPU 1) failed: {words[0]}" in summary(node) and words[1] in summary(node).split("\n")[2]
    assert job.journal("ended")[0]["statuses"]["1"] in (-9, -15)


@pytest.mark.parametrize("timing", ["0", "1"])
def test_a_stuck_gpu_is_named_where_torch_times_its_collectives(job, timing):
    script = "steps(12); RANK and kernel(1000); steps(1)"
    told = summary(fails(job, script, "--hang-timeout=5", env={"TORCH_NCCL_ENABLE_TIMING": timing}))
    assert ("ftrun: rank 1 (" in told and "has a stuck GPU" in told) == (timing == "1")
    assert ("TORCH_NCCL_ENABLE_TIMING=1 shows which" in told) == (timing == "0")


def test_a_slow_gpu_is_named_where_torch_times_its_collectives(job):
    script = on_nccl(job, "while True: kernel(0.43 * RANK); steps(1)")
    node = job.start(ONCE, TWO, script, env={"TORCH_NCCL_ENABLE_TIMING": "1"})
    node.says("steadily slower")
    assert "ftrun: rank 1 (" in node.output


def test_torchs_analyser_reads_the_flight_records(job):
    fails(job, "steps(12); time.sleep(600 * RANK); steps(1)", "--hang-timeout=4")
    [folder] = job.home.glob("state/ftrun/*/attempt_0/flight_records")
    analyser = [job.python, "-m", "torch.distributed.flight_recorder.fr_trace", folder]
    analysis = subprocess.run(analyser, capture_output=True, text=True, check=True).stderr
    assert "Not all ranks joining collective" in analysis and "missing ranks: {1}" in analysis


def test_a_recorder_that_stays_empty_is_said_once(job):
    node = job.run(on_nccl(job, "steps(60)"), env={"TORCH_FR_BUFFER_SIZE": "0"})
    assert node.output.count("does not show any collective in its flight recorder") == 1


FAULTS = {
    "raise": "raise RuntimeError('bad batch')",
    "raise under finally": "try: raise RuntimeError('bad batch')\nfinally: dist.destroy_process_group()",
    "illegal access": "touch(f'victims-{GENERATION}'); time.sleep(0.1); driver.fake_illegal_access()",
    "link": "kernel(1000); driver.fake_link_down()",
    "leave": "os._exit(0)",
    "kill": "os.kill(os.getpid(), signal.SIGKILL)",
    "sleep": "time.sleep(600)",
    "stop": "os.kill(os.getpid(), signal.SIGSTOP)",
    "stuck GPU": "kernel(1000)",
    "another collective": "dist.broadcast(x, RANK)",
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("first", [0, 5])
def test_every_fault_of_a_seeded_set_names_the_right_rank(job, etcd, fake_gpus, first):
    """The ranks reach each other over a network, so the culprit's peers report errors too."""
    fake_gpus.set(DRIVER, over_network=1)
    chance = random.Random(5)
    faults = [(kind, chance.randrange(3)) for kind in chance.sample([*FAULTS], len(FAULTS))][first : first + 5]
    script = f"""
        faults, code = {faults}, {FAULTS}
        steps(40)
        if GENERATION < len(faults):
            if RANK == faults[GENERATION][1]:
                exec(code[faults[GENERATION][0]])
            elif faults[GENERATION][0] == "illegal access":
                wait_for(f"victims-{{GENERATION}}"); driver.fake_peer_access_error()
        steps(1); os._exit(0)
    """
    for node_rank, nproc in enumerate((2, 1)):
        options = f"--node-rank={node_rank}", f"--nproc-per-node={nproc}", "--max-restarts=5", "--hang-timeout=5"
        job.start(*job.on(etcd, 2), *options, on_nccl(job, script), env={"TORCH_NCCL_ENABLE_TIMING": "1"})
    assert [node.exit_code(500) for node in job.nodes] == [0, 0]
    plans = (event["plan"] for event in job.journal("plan"))
    blamed = {plan["generation"]: plan["cause"] for plan in plans if "cause" in plan and "phase" not in plan}
    assert [(kind, blamed[number].get("rank")) for number, (kind, _) in enumerate(faults)] == faults

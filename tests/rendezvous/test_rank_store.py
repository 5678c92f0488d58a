"""The store in which the ranks meet, in real jobs."""

import os
import signal
import socket
from functools import partial

import psutil
import pytest
from support.etcd import free_ports
from support.jobs import until
from support.torch_versions import needs_torch


def keeper_of(node):
    return next((pid for pid in node.processes() if "keeper/program.py" in psutil.Process(pid).cmdline()[-1]), None)


def test_the_store_outlives_rank_0_and_a_second_world_or_another_port_works(job):
    script = """
        import torch.distributed as dist
        by_another_name = f"tcp://127.0.0.2:{os.environ['MASTER_PORT']}"
        for url in (f"tcp://127.0.0.1:{sys.argv[1]}", "env://", by_another_name):
            time.sleep(0.2 * RANK)  # rank 0 would read rank 1's old address
            dist.init_process_group("gloo", url, rank=RANK, world_size=2)
            store = dist.distributed_c10d._get_default_store()
            dist.barrier()
            dist.destroy_process_group()
        if RANK == 0:
            store.set("pid", str(os.getpid()))
            assert store.check(["pid"])
        else:
            pid = int(store.get("pid"))
            while os.path.exists(f"/proc/{pid}"):
                time.sleep(0.02)
            assert store.add("after", 1) == 1
    """
    job.run("--nproc-per-node=2", "--max-restarts=0", job.script(script), *free_ports(1))


def test_with_torchruns_off_switch_a_child_process_has_the_master_port_to_itself(job):
    script = """
        serve = f"import socket; socket.socket().bind(('', {os.environ['MASTER_PORT']}))"
        subprocess.run([sys.executable, "-c", serve], check=True)
    """
    job.run("--max-restarts=0", job.script(script), env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})


def test_no_other_program_gets_the_master_port_while_the_script_starts(job):
    script = """
        note("port", port=int(os.environ["MASTER_PORT"]))
        wait_for(f"tried {GENERATION}")
        import torch.distributed as dist
        dist.init_process_group("gloo")
        os._exit(0 if GENERATION else 3)
    """
    node = job.start("--max-restarts=1", job.script(script))
    for generation in range(2):
        [note] = until(partial(job.notes, "port", generation=generation))
        with pytest.raises(OSError, match="already in use"):
            socket.create_server(("", note["port"]))
        job.touch(f"tried {generation}")
    assert node.exit_code() == 0


@needs_torch((2, 7), "an older one cannot open a second server at the agent's port, under torchrun either")
def test_a_script_may_open_the_store_by_itself_and_a_child_may_form_a_world_there(job):
    script = """
        import torch.distributed as dist
        where = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        before = dist.TCPStore(*where, is_master=False)
        dist.init_process_group("gloo")
        after = dist.TCPStore(*where, 2, RANK == 0)
        before.set(f"from {RANK}", "here")
        assert after.get(f"from {1 - RANK}") == b"here"
        dist.destroy_process_group()
        alone = "import torch.distributed as d; d.init_process_group('gloo', rank=0, world_size=1)"
        RANK or subprocess.run([sys.executable, "-c", alone], check=True)
    """
    job.run("--nproc-per-node=2", "--max-restarts=0", job.script(script))


def test_a_given_port_is_held_from_the_start_and_has_an_empty_store_in_each_generation(job):
    script = job.script("""
        wait_for("go")
        import torch.distributed as dist
        dist.init_process_group("gloo")
        note("count", count=dist.distributed_c10d._get_default_store().add("starts", 1))
        wait_for(f"crash {GENERATION}")
        os._exit(GENERATION < 2)
    """)
    [port] = free_ports(1)
    first = job.start(f"--master-port={port}", script)
    job.started(0, 1)
    assert f"port {port} (--master-port) cannot be used" in job.run(f"--master-port={port}", script, code=2).output
    assert not keeper_of(first), "nothing has needed the store yet"
    job.touch("go")
    job.touch("crash 0")
    job.until(lambda: job.notes("count", generation=1))
    os.kill(keeper_of(first), signal.SIGKILL)
    job.touch("crash 1")
    job.touch("crash 2")
    assert first.exit_code() == 0 and [note["count"] for note in job.notes("count")] == [1, 1, 1]


def test_rank_0_serves_where_the_keeper_cannot(job):
    job.script("raise ImportError('no torch here')", name="torch.py", prelude="")
    script = job.script("""
        sys.path[:] = [entry for entry in sys.path if not os.path.exists(f"{entry}/torch.py")]
        import torch.distributed as dist
        dist.init_process_group("gloo")
    """)
    node = job.run("--max-restarts=0", script, env={"PYTHONPATH": str(job.home)})
    assert "(ImportError: no torch here), so the ranks start again and rank 0 runs that server" in node.output


def test_many_appends_leave_the_agents_in_peace(job):
    script = job.script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        store = dist.distributed_c10d._get_default_store()
        for _ in range(20_000):
            store.append("results", "x" * 200)
        store.add("done", 1)
        dist.barrier()
        assert len(store.get("results")) == 8_000_000
    """)
    words = "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_ports(1)[0]}", "--max-restarts=0"
    nodes = [job.start(*words, script) for _ in range(2)]
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert not any("silent" in node.output or "does not answer" in node.output for node in nodes)


@pytest.mark.parametrize(
    ("options", "env"),
    [((), {}), (("--no-hook",), {}), ((), {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})],
    ids=["hook", "no hook", "rank 0 serves"],
)
def test_a_url_on_the_master_port_finds_an_empty_store_in_each_generation(job, options, env):
    script = """
        import torch.distributed as dist
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=RANK, world_size=2)
        note("count", count=dist.distributed_c10d._get_default_store().add(f"starts of {RANK}", 1))
        dist.barrier()
        os._exit(3 if (GENERATION, RANK) == (0, 1) else 0)
    """
    [port] = free_ports(1)
    words = "--nnodes=2", f"--master-port={port}", "--max-restarts=1", *options, job.script(script), port
    nodes = [job.start(f"--node-rank={rank}", *words, env=env) for rank in range(2)]
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert [note["count"] for note in job.notes("count")] == [1] * 4

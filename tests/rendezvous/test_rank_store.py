"""The ranks' store in the agent: against torch's own server, and in real jobs."""

import asyncio
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
from support.etcd import free_ports
from support.jobs import until
from support.stores import on_a_loop, opened

from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.rendezvous.stores.ranks import queries
from ftrun.rendezvous.stores.ranks.queries import MAGIC, Query
from ftrun.rendezvous.stores.ranks.server import RankStore
from ftrun.rendezvous.stores.tcp.store import TcpStore

dist = pytest.importorskip("torch.distributed")
pytestmark = pytest.mark.skipif(not queries.torch_is_known(None), reason="rank 0 serves with this torch")

GREETING = struct.pack("=BI", Query.VALIDATE, MAGIC)
PING = bytes([Query.PING]) + b"ping"
# In a process of its own, since some of torch's calls hold the GIL while they wait for the answer.
SERVER = """
import asyncio, socket
from ftrun.rendezvous.stores.ranks.server import RankStore

async def main():
    store, listener = RankStore(), socket.create_server(("127.0.0.1", 0))
    await store.start(listener)
    print(listener.getsockname()[1], flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""
CALLS = [
    *[("set", "a", "1"), ("add", "a", -5), ("add", "n", 2), ("get", "a"), ("append", "a", "x"), ("append", "b", "")],
    *[("compare_set", "c", "x", "y"), ("compare_set", "c", "", "y"), ("compare_set", "c", "x", "z"), ("get", "c")],
    *[("multi_set", ["d", "e"], ["4", "5" * 300_000]), ("multi_get", ["a", "b", "e"]), ("check", ["a", "absent"])],
    *[("delete_key", "d"), ("delete_key", "d"), ("wait", ["a", "d"], timedelta(seconds=0.05)), ("check", ["a"])],
    *[("queue_push", "q", "1"), ("queue_len", "q"), ("check", ["q"]), ("queue_pop", "q"), ("queue_pop", "q", False)],
    *[("barrier", "alone", 1), ("barrier", "two", 2, timedelta(seconds=0.05)), ("get", "two"), ("num_keys",)],
]


def outcomes(port):
    first, second = (dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60)) for _ in range(2))
    found = []
    first.set("ftrun/agent", "")  # which ours begins with
    for name, *args in CALLS:
        try:
            found.append(getattr(first, name)(*args))
        except (RuntimeError, AttributeError) as error:
            found.append(type(error))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(second.multi_get, ["late", "later"])
        first.set("late", "1")
        first.add("later", 2)
        found.append(waiting.result())
    return [*found, sorted(getattr(first, "list_keys", list)())]


async def started():
    store, listener = RankStore(), socket.create_server(("127.0.0.1", 0))
    await store.start(listener)
    return store, listener.getsockname()[1]


async def answer_to(port, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(data)
    answer = await asyncio.wait_for(reader.read(4), 20)
    writer.close()
    return answer


def test_it_answers_as_torch_s_own_server_does():
    listener = socket.create_server(("127.0.0.1", 0))
    real = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE) as server:
        try:
            assert outcomes(int(server.stdout.readline())) == outcomes(real.port)
        finally:
            server.kill()


@on_a_loop
async def test_rubbish_ends_only_its_own_connection():
    store, port = await started()
    for rubbish in (b"GET / HTTP/1.1\r\n", GREETING + b"\x63", GREETING + struct.pack("=Bq", Query.SET, 1 << 40)):
        assert await answer_to(port, rubbish) == b""
    assert await answer_to(port, GREETING + PING) == b"ping"
    store.close()


@on_a_loop
async def test_the_agents_port_leads_to_the_store_only_while_it_is_shared():
    [port], (store, _) = free_ports(1), await started()
    host = await opened(TcpStore(Endpoint("127.0.0.1", port), "--master-port", True, "job", "host", 30, 30))
    assert await answer_to(port, GREETING + PING) == b""
    host.store.share_port(store.serve)
    assert await answer_to(port, GREETING + PING) == b"ping"
    store.close()
    assert await answer_to(port, GREETING + PING) == b""


@pytest.mark.parametrize(
    ("count", "more", "is_known"), [(19, "", True), (14, "", True), (13, "", False), (19, "NEW", False)]
)
def test_a_torch_with_other_queries_is_not_served(tmp_path, count, more, is_known):
    names = ",\n".join([*(query.name for query in list(Query)[:count]), more])
    (tmp_path / "header").write_text(f"magic = 0x3C85F7CE;\nenum class QueryType : uint8_t {{\n{names}}};")
    assert queries.is_known(tmp_path / "header") == is_known


def test_the_store_outlives_rank_0_and_a_second_world_or_another_port_works(job):
    script = """
        import torch.distributed as dist
        for url in (f"tcp://127.0.0.1:{sys.argv[1]}", "env://", "env://"):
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


@pytest.mark.parametrize("words", [(), ("--no-python", sys.executable, "-I")], ids=["with the hook", "a program"])
@pytest.mark.parametrize("serve", ["socket.create_server(where)", "link.bind(where); link.listen()"])
def test_a_script_that_does_not_meet_through_torch_has_the_master_port_to_itself(job, words, serve):
    script = f"""
        import socket
        assert os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "False"
        link, where = socket.socket(), ("", int(os.environ["MASTER_PORT"]))
        {serve}
    """
    job.run("--max-restarts=0", *words, job.script(script))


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
        # Linux never picks a port for a socket that could not have it by asking.
        for family in (socket.AF_INET, socket.AF_INET6)[: 1 + socket.has_dualstack_ipv6()]:
            with socket.socket(family) as other, pytest.raises(OSError, match="already in use"):
                if family == socket.AF_INET6:
                    other.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                other.bind(("", note["port"]))
        job.touch(f"tried {generation}")
    assert node.exit_code() == 0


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


def test_a_given_port_that_was_taken_between_generations_is_named(job):
    [port] = free_ports(1)
    node = job.start(f"--master-port={port}", job.script("GENERATION or (wait_for('taken'), sys.exit(1))"))
    job.started(0, 1)
    with socket.create_server(("127.0.0.1", port)):
        job.touch("taken")
        node.says(f"another process has taken port {port} (--master-port)")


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

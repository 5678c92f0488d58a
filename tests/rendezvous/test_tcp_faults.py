"""The store that an agent serves: finding the host, ports that are taken, and hosts that freeze or die."""

import asyncio
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from support.etcd import free_ports
from support.relay import Relay
from support.stores import eventually, on_a_loop, opened
from support.torch_versions import torch_version

from ftrun.errors import MachineError, UsageError
from ftrun.rendezvous.addresses import advertised
from ftrun.rendezvous.stores.contract import NO_PLAN, Endpoint, StoreUnavailable
from ftrun.rendezvous.stores.tcp import joining, messages, server, sockets
from ftrun.rendezvous.stores.tcp.store import TcpStore

AGENT = """
import asyncio, sys
from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.rendezvous.stores.tcp.store import TcpStore

class Observer:
    def __getattr__(self, name):
        return lambda *_: None

async def main(port, is_host):
    store = TcpStore(Endpoint("127.0.0.1", int(port)), "--port", is_host == "True", "job", "other", 2, 60)
    await store.open(Observer())
    store.publish(b"other")
    while store.recoverable:
        await asyncio.sleep(0.01)
    await store.close()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def endpoint():
    return Endpoint("127.0.0.1", free_ports(1)[0])


def join(endpoint, name, is_host=None, job="job", ttl_s=30, connect_s=60):
    return opened(TcpStore(endpoint, "--master-port", is_host, job, name, ttl_s, connect_s), name.encode())


@contextmanager
def other_agent(endpoint, is_host):
    command = [sys.executable, "-W", "ignore", "-c", AGENT, str(endpoint.port), str(is_host)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@on_a_loop
async def test_agents_that_start_together_agree_on_one_host(endpoint):
    agents = await asyncio.gather(*(join(endpoint, name) for name in "abcd"))
    await eventually(lambda: [len(agent.members) for agent in agents if agent.members] == [4])


@on_a_loop
async def test_a_late_host_is_waited_for(endpoint):
    early = asyncio.create_task(join(endpoint, "early", is_host=False))
    assert not (await asyncio.wait([early], timeout=0.3))[0]
    host = await join(endpoint, "host", is_host=True)
    await early
    await eventually(lambda: host.members == {"host": b"host", "early": b"early"})


@on_a_loop
async def test_a_host_that_never_comes_is_named(endpoint):
    with pytest.raises(MachineError, match=f"no host appeared at {endpoint} in 0.2 s .*refused.*--master-port"):
        await join(endpoint, "a", is_host=False, connect_s=0.2)


@pytest.mark.parametrize("host", ["localhost", "::1"])
@on_a_loop
async def test_a_loopback_endpoint_listens_on_loopback_alone(endpoint, host):
    if sockets.own_address(Endpoint(host, 0)) is None:
        pytest.skip("this machine has no IPv6 loopback")
    endpoint, expected = Endpoint(host, endpoint.port), "::1" if host == "::1" else "127.0.0.1"
    a, b = await join(endpoint, "a"), await join(endpoint, "b")
    await b.write(b"plan")
    listeners = [found.laddr for found in psutil.Process().net_connections() if found.status == psutil.CONN_LISTEN]
    assert [address.ip for address in listeners if address.port == endpoint.port] == [expected]
    assert (a.plan, a.address, b.address) == (b"plan", expected, expected)


def test_a_name_that_is_loopback_only_on_its_own_machine_stays_reachable():
    endpoint = Endpoint("node01", 29400)
    assert sockets.listening_address(endpoint) == ""
    assert advertised(endpoint.host, "127.0.1.1") == "node01"
    assert advertised(endpoint.host, "10.0.0.7") == "10.0.0.7"


@pytest.mark.parametrize("is_host", [True, None])
@pytest.mark.parametrize("squatter", ["silent", "another TCPStore"])
@on_a_loop
async def test_a_taken_port_fails_soon_and_names_the_option(monkeypatch, squatter, is_host):
    monkeypatch.setattr(joining, "_STRANGER_HERE_S", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = Endpoint(*listener.getsockname())
        if squatter != "silent":
            store = pytest.importorskip("torch.distributed").TCPStore(
                *listener.getsockname(),
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
                use_libuv=torch_version() >= (2, 7),
            )
            keys = store.num_keys()
        with pytest.raises(UsageError, match=f"{endpoint} is taken by something that is not .* --master-port"):
            await join(endpoint, "a", is_host, connect_s=600)
        if squatter != "silent":
            assert store.num_keys() == keys


@pytest.mark.parametrize(
    ("answer", "error"), [(b"ftrun 9\n", "another version of ftrun"), (b"HTTP/1.1 400 Bad\r\n", "not an ftrun agent")]
)
@on_a_loop
async def test_a_port_that_answers_otherwise(answer, error):
    def reply(reader, writer):
        writer.write(answer)
        asyncio.get_running_loop().call_later(0.1, writer.close)
        writers.append(writer)

    writers = []
    async with await asyncio.start_server(reply, "127.0.0.1", 0) as squatter:
        with pytest.raises(UsageError, match=error):
            await join(Endpoint(*squatter.sockets[0].getsockname()), "a", connect_s=0.3)
        await eventually(lambda: all(writer.is_closing() for writer in writers))


@on_a_loop
async def test_a_later_job_on_the_same_port_is_not_taken_for_ours(endpoint):
    host = await join(endpoint, "host")
    async with Relay(endpoint) as relay:
        away = await join(relay.endpoint, "away", is_host=False, ttl_s=1)
        relay.cut()
        await host.store.close()
        later = await join(endpoint, "later")
        relay.release()
        await eventually(lambda: not away.store.recoverable)
        assert later.members == {"later": b"later"}


@on_a_loop
async def test_two_jobs_never_merge(endpoint):
    host = await join(endpoint, "host", is_host=True, job="first")
    with pytest.raises(UsageError, match=r"taken by another job, with the id 'first'.*--master-port"):
        await join(endpoint, "b", job="second")
    with pytest.raises(UsageError, match=r"already hosts.*--node-rank"):
        await join(endpoint, "c", is_host=True, job="first")
    assert host.members == {"host": b"host"}


@on_a_loop
async def test_the_next_job_waits_out_a_host_that_lingers(endpoint):
    host, slow = await join(endpoint, "host"), await join(endpoint, "slow")
    await host.write(b"verdict", expire_s=60)
    closing = asyncio.create_task(host.store.close())
    following = asyncio.create_task(join(endpoint, "next"))
    assert not (await asyncio.wait([closing, following], timeout=0.3))[0]
    await eventually(lambda: slow.plan == b"verdict")
    await slow.store.close()
    await closing
    assert (await following).plans == [(NO_PLAN, None)]


@on_a_loop
async def test_a_member_that_is_cut_off_is_lost_and_returns(endpoint):
    host = await join(endpoint, "host", ttl_s=2)
    async with Relay(endpoint) as relay:
        away = await join(relay.endpoint, "away", is_host=False, ttl_s=1)
        await eventually(lambda: len(host.members) == 2)
        relay.hold()
        await eventually(lambda: "away" in host.lost and away.links)
        await host.write(b"went on without it")
        with pytest.raises(StoreUnavailable):
            await away.store.read_seat("r")
        relay.release()
        await eventually(lambda: away.recovered and "away" in host.members)
        assert (away.plan, away.store.recoverable) == (b"went on without it", True)
        await away.store.close()


@on_a_loop
async def test_a_frozen_host_may_return_but_a_dead_one_is_gone(endpoint):
    with other_agent(endpoint, is_host=True) as host:
        a = await join(endpoint, "a", is_host=False, ttl_s=1)
        await a.write(b"running")
        host.send_signal(signal.SIGSTOP)
        await eventually(lambda: a.links and not a.recovered)
        assert a.store.recoverable
        host.send_signal(signal.SIGCONT)
        await eventually(lambda: a.recovered)
        await a.write(b"still running")
        host.kill()
        await eventually(lambda: not a.store.recoverable)
        assert a.links[-1] == f"the agent that hosted the rendezvous at {endpoint} is gone"


@on_a_loop
async def test_a_frozen_member_loses_its_lease_and_returns(endpoint):
    host = await join(endpoint, "host")
    with other_agent(endpoint, is_host=False) as other:
        await eventually(lambda: "other" in (host.members or {}))
        other.send_signal(signal.SIGSTOP)
        await eventually(lambda: "other" not in host.members)
        other.send_signal(signal.SIGCONT)
        await eventually(lambda: "other" in host.members)
        await host.store.close()
        assert (other.communicate(timeout=60)[1], other.returncode) == ("", 0)


@pytest.mark.parametrize(
    "rubbish",
    [
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        b"\0\xce\xf7\x85<\rping",  # as a torchrun begins
        messages.PREAMBLE + b"\xff\xff\xff\xff",
        messages.PREAMBLE + b"\0\0\0\3\xc1\xc1\xc1",
    ],
)
@on_a_loop
async def test_a_stranger_is_shown_out_and_disturbs_nobody(endpoint, monkeypatch, rubbish):
    host, b = await join(endpoint, "host"), await join(endpoint, "b")
    if not rubbish:
        monkeypatch.setattr(server, "_GREETING_TIMEOUT_S", 0.1)
    reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
    writer.write(rubbish)
    assert await asyncio.wait_for(reader.read(), 20) in (b"", messages.PREAMBLE)
    writer.close()
    await b.write(b"plan")
    assert (host.members, host.links, b.links) == ({"host": b"host", "b": b"b"}, [], [])

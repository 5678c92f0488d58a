"""What the protocol relies on, checked on all three stores."""

import asyncio

import pytest
from support.etcd import Etcd, free_ports
from support.stores import eventually, on_a_loop, opened

from ftrun.rendezvous.stores.contract import NO_PLAN, Credentials, Endpoint
from ftrun.rendezvous.stores.etcd.store import EtcdStore
from ftrun.rendezvous.stores.inprocess import MemoryHub, MemoryStore
from ftrun.rendezvous.stores.tcp.store import TcpStore

TTL_S, CONNECT_S = 30, 30
SEATS = {"a": b"seat of a", "b": b"seat of b"}


@pytest.fixture(scope="module")
def shared_etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        yield server


@pytest.fixture(params=["memory", "etcd", "tcp"])
def kind(request):
    return request.param


@pytest.fixture
def join(kind, request):
    """Opens one more agent's store on the same job."""
    job_id, hub, endpoint = request.node.name, MemoryHub(), Endpoint("127.0.0.1", free_ports(1)[0])
    etcd = request.getfixturevalue("shared_etcd") if kind == "etcd" else None

    def make(name):
        if kind == "memory":
            return MemoryStore(name, hub)
        if kind == "etcd":
            return EtcdStore(etcd.endpoints, Credentials(), "/ftrun", job_id, name, TTL_S, CONNECT_S)
        return TcpStore(endpoint, "--rdzv-endpoint", None, job_id, name, TTL_S, CONNECT_S)

    return lambda name, member=None: opened(make(name), member)


@on_a_loop
async def test_open_tells_the_plan_and_an_address(join):
    first = await join("a")
    assert (first.plans, first.address) == ([(NO_PLAN, None)], "127.0.0.1")
    await first.write(b"\x00\xff\n plan")
    late = await join("b")
    assert late.plans == [(first.version, b"\x00\xff\n plan")]
    assert first.version != NO_PLAN
    assert late.store.recoverable


@on_a_loop
async def test_all_hear_every_plan_once_and_in_order(join):
    agents = [await join(name) for name in "abc"]
    plans = [b"plan %d" % number for number in range(12)]
    for number, plan in enumerate(plans):
        await agents[number % 3].write(plan)
        await eventually(lambda plan=plan: all(agent.plan == plan for agent in agents))
    versions = [version for version, _ in agents[0].plans]
    assert versions == sorted(set(versions))
    assert all(agent.plans == list(zip(versions, [None, *plans], strict=True)) for agent in agents)
    assert all(agent.links == [] for agent in agents)


@on_a_loop
async def test_one_of_several_writers_wins_and_only_its_seats_remain(join):
    agents = {name: await join(name) for name in "abcd"}
    won = await asyncio.gather(
        *(agent.store.replace_plan(NO_PLAN, name.encode(), name, SEATS) for name, agent in agents.items())
    )
    assert sum(won) == 1
    winner = list(agents)[won.index(True)]
    await eventually(lambda: all(agent.plan == winner.encode() for agent in agents.values()))
    for name in agents:
        assert await agents["b"].store.read_roster(name) == (SEATS if name == winner else {})


@on_a_loop
async def test_a_stale_version_never_writes(join):
    a, b = await join("a"), await join("b")
    await a.write(b"same")
    stale = a.version
    await a.write(b"other")
    await a.write(b"same")
    for version in (NO_PLAN, stale, a.version + 100):
        assert not await b.store.replace_plan(version, b"stale", "r")
    assert (await join("c")).plan == b"same"


@on_a_loop
async def test_seats_last_until_the_next_roster(join):
    a, b, spare = await join("a"), await join("b"), await join("spare")
    await a.write(b"running", "r1", seats=SEATS)
    await eventually(lambda: b.plan == b"running")
    await b.write(b"stopping", "r1")
    assert [await agent.store.read_seat("r1") for agent in (a, b, spare)] == [b"seat of a", b"seat of b", None]
    await b.write(b"running again", "r10", seats={"b": b"new"})
    assert await a.store.read_roster("r1") == {}
    assert await a.store.read_roster("r10") == {"b": b"new"}


@on_a_loop
async def test_a_roster_of_more_than_a_thousand(join):
    a, b = await join("a"), await join("b")
    seats = {f"node/{number} %2F é": b"%d" % number * 50 for number in range(1200)} | SEATS
    await b.write(b"plan", "big", seats=seats)
    assert not await a.store.replace_plan(NO_PLAN, b"late", "loser", seats)
    assert await b.store.read_roster("big") == seats
    assert await b.store.read_roster("loser") == {}


@on_a_loop
async def test_one_leader_follows_the_members(join):
    a = await join("a", b"a0")
    await eventually(lambda: a.members == {"a": b"a0"})
    b, c = await join("b/1", b"b0"), await join("c", b"c0")
    for number in range(50):
        b.store.publish(b"b%d" % number)
    await eventually(lambda: a.members == {"a": b"a0", "b/1": b"b49", "c": b"c0"})
    await c.store.close()
    await eventually(lambda: a.members == {"a": b"a0", "b/1": b"b49"})
    assert (a.lost, b.members, c.members) == (["c"], None, None)


@on_a_loop
async def test_nobody_leads_before_publishing(join):
    a = await join("a")
    await a.write(b"time passes")
    await a.write(b"and passes")
    assert a.members is None
    a.store.publish(b"here")
    await eventually(lambda: a.members == {"a": b"here"})


@on_a_loop
async def test_when_the_leader_leaves_another_leads_or_the_store_is_gone(join, kind):
    a = await join("a", b"a")
    await eventually(lambda: a.members)
    b = await join("b", b"b")
    await a.store.close()
    if kind == "tcp":
        await eventually(lambda: b.links and not b.store.recoverable)
    else:
        await eventually(lambda: b.members == {"b": b"b"})


@on_a_loop
async def test_the_verdict_reaches_all_though_its_writer_leaves_at_once(join):
    a, b = await join("a", b"a"), await join("b")
    await a.write(b"running", seats=SEATS)
    await a.write(b"verdict", expire_s=60)
    assert await a.store.read_roster("r") == {}
    leaving = asyncio.create_task(a.store.close(erase_version=a.version))
    await eventually(lambda: b"verdict" in [plan for _, plan in b.plans])
    await b.store.close()
    await leaving
    assert (await join("next")).plans == [(NO_PLAN, None)]


@on_a_loop
async def test_erasing_spares_a_job_with_members_or_a_newer_plan(join):
    a = await join("a")
    await a.write(b"old")
    b, c = await join("b"), await join("c")
    await a.write(b"new")
    await b.store.close(erase_version=b.plans[0][0])
    a.store.publish(b"a")
    await eventually(lambda: a.members)
    await c.store.close(erase_version=a.version)
    assert (await join("d")).plan == b"new"


@pytest.mark.parametrize("kind", ["etcd", "tcp"])  # the in-process store ends with its job
@on_a_loop
async def test_a_finished_plan_expires_unless_replaced(join):
    a, b = await join("a"), await join("b")
    await a.write(b"first verdict", expire_s=1)
    await a.write(b"next job")
    await asyncio.sleep(2)  # past the first verdict's end, which must not take the next job's plan with it
    assert (a.plan, b.plan) == (b"next job", b"next job")
    await a.write(b"last verdict", expire_s=1)
    await eventually(lambda: [plan for _, plan in b.plans[-2:]] == [b"last verdict", None])
    assert b.version == NO_PLAN

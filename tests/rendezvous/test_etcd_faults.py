"""The etcd store against a real etcd that dies, freezes, forgets and compacts."""

import asyncio
import socket
import time

import pytest
from support.etcd import free_ports
from support.relay import Relay
from support.stores import eventually, on_a_loop, opened

from ftrun.errors import MachineError
from ftrun.rendezvous.stores.contract import NO_PLAN, Credentials, Endpoint, StoreUnavailable
from ftrun.rendezvous.stores.etcd import gateway
from ftrun.rendezvous.stores.etcd.job import visit
from ftrun.rendezvous.stores.etcd.store import EtcdStore


def join(endpoints, name, job="job", ttl_s=4, connect_s=30, publish=True):
    store = EtcdStore(endpoints, Credentials(), "/ftrun", job, name, ttl_s, connect_s)
    return opened(store, name.encode() if publish else None)


def one_leads(agents, *names):
    return [agent.members for agent in agents if agent.members is not None] == [{n: n.encode() for n in names}]


@on_a_loop
async def test_jobs_never_mix_whatever_their_ids(etcd):
    ids = ["a", "a/", "a/members", "a%2F", "a0", "a/head/plan", "", "..", "é \n"]
    agents = [await join(etcd.endpoints, f"n{i}", job=job, ttl_s=30) for i, job in enumerate(ids)]
    for i, agent in enumerate(agents):
        assert await agent.store.replace_plan(NO_PLAN, b"%d" % i, "r", {f"n{i}": b"seat"})
    await eventually(lambda: all(agent.members for agent in agents))
    for i, agent in enumerate(agents):
        assert (agent.plan, list(agent.members)) == (b"%d" % i, [f"n{i}"])
        assert await agent.store.read_roster("r") == {f"n{i}": b"seat"}
        await agent.store.close(erase_version=agent.version)
    assert etcd.keys() == []


@on_a_loop
async def test_an_outage_is_told_and_healed(etcd):
    a, b = await join(etcd.endpoints, "a"), await join(etcd.endpoints, "b")
    await a.write(b"running")
    await eventually(lambda: b.plan == b"running")
    etcd.kill()
    await eventually(lambda: a.links and b.links)
    assert etcd.address in a.links[0]
    assert (a.members, b.members, a.store.recoverable) == (None, None, True)
    with pytest.raises(StoreUnavailable):
        await a.store.replace_plan(a.version, b"lost", "r")
    await asyncio.to_thread(etcd.restart)
    await eventually(lambda: a.recovered and b.recovered and one_leads([a, b], "a", "b"))
    assert [plan for _, plan in b.plans] == [None, b"running"]


@on_a_loop
async def test_leases_that_vanish_together_are_replaced_and_told(etcd):
    agents = [await join(etcd.endpoints, name) for name in "abc"]
    await eventually(lambda: one_leads(agents, *"abc"))
    etcd.revoke_leases()
    await eventually(lambda: all(agent.recovered for agent in agents) and one_leads(agents, *"abc"))
    assert all("lease" in agent.links[0] for agent in agents)
    assert all(agent.lost == [] for agent in agents)


@on_a_loop
async def test_a_cut_off_leader_is_lost_and_returns_as_a_follower(etcd):
    async with Relay(etcd.endpoints[0]) as relay:
        a = await join([relay.endpoint], "a", ttl_s=2)
        await eventually(lambda: a.members)
        b = await join(etcd.endpoints, "b", ttl_s=30)
        relay.hold()
        await eventually(lambda: b.members == {"b": b"b"} and a.members is None)
        relay.release()
        await eventually(lambda: a.recovered and one_leads([a, b], "a", "b"))
        assert a.members is None


@pytest.mark.parametrize("compacted", [False, True])
@on_a_loop
async def test_what_was_missed_is_replayed_before_the_link_counts_as_current(etcd, compacted):
    async with Relay(etcd.endpoints[0]) as relay:
        away, writer = await join([relay.endpoint], "away"), await join(etcd.endpoints, "writer", ttl_s=30)
        relay.cut()
        await eventually(lambda: away.links)
        await writer.write(b"verdict", expire_s=60)
        await writer.write(b"next job")
        await writer.write(b"its second plan")
        if compacted:
            etcd.compact()
        plans_when_current = []
        away.link_changed = lambda problem: problem or plans_when_current.append([plan for _, plan in away.plans])
        relay.release()
        await eventually(lambda: plans_when_current)
        missed = [] if compacted else [b"verdict", b"next job"]
        assert plans_when_current[0] == [None, *missed, b"its second plan"]


@pytest.mark.parametrize("writes_by_others", [0, 30])
@on_a_loop
async def test_an_etcd_that_comes_back_empty_has_no_plan(etcd, writes_by_others):
    async with Relay(etcd.endpoints[0]) as relay:
        a = await join([relay.endpoint], "a")
        for number in range(8):
            await a.write(b"plan %d" % number)
        relay.cut()
        await asyncio.to_thread(etcd.wipe)
        for _ in range(writes_by_others):
            etcd.call("kv/put", {"key": "eA=="})
        relay.release()
        await eventually(lambda: a.recovered and a.members == {"a": b"a"})
        assert a.plans[-1] == (NO_PLAN, None)
        await (await join(etcd.endpoints, "b")).write(b"restored")
        await eventually(lambda: a.plan == b"restored")


@on_a_loop
async def test_trying_a_write_again_after_an_unknown_outcome_keeps_its_seats(etcd):
    a = await join(etcd.endpoints, "a", ttl_s=30)
    seats = {f"n{number}": b"seat" for number in range(300)}
    assert await a.store.replace_plan(NO_PLAN, b"plan", "r", seats)
    assert a.plan == b"plan"
    assert not await a.store.replace_plan(NO_PLAN, b"plan", "r", seats)
    assert await a.store.read_roster("r") == seats


@on_a_loop
async def test_any_one_of_three_members_may_freeze_or_die(etcd_cluster):
    members = sorted(etcd_cluster.members, key=lambda member: member.is_leader())
    agents = [await join([member.endpoint for member in members], name, ttl_s=6) for name in "ab"]
    await eventually(lambda: one_leads(agents, "a", "b"))
    leases = etcd_cluster.call("lease/leases", {})["leases"]
    members[0].freeze()
    await agents[0].write(b"written around the frozen one")
    await eventually(lambda: agents[1].plan == agents[0].plan and all(agent.recovered for agent in agents))
    assert sorted(map(str, members[1].call("lease/leases", {})["leases"])) == sorted(map(str, leases))
    members[0].thaw()
    members[2].kill()
    await agents[1].write(b"written under a new leader")
    await eventually(lambda: agents[0].plan == agents[1].plan and one_leads(agents, "a", "b"))
    told = len(agents[0].links)
    members[0].kill()
    await eventually(lambda: len(agents[0].links) > told or not agents[0].recovered)
    assert not agents[0].recovered, "a member without a quorum is not to be trusted"


@on_a_loop
async def test_a_followers_traffic_does_not_grow_with_the_job(etcd):
    async def bytes_for_a_restart(nodes):
        async with Relay(etcd.endpoints[0]) as relay:
            leader = await join(etcd.endpoints, "leader", job=f"{nodes:04}", ttl_s=600)
            await eventually(lambda: leader.members)
            follower = await join([relay.endpoint], "follower", job=f"{nodes:04}", ttl_s=600)
            await eventually(lambda: len(leader.members) == 2)
            before = relay.bytes_passed
            for number in range(nodes // 50):
                await join(etcd.endpoints, f"n{number}", job=f"{nodes:04}", ttl_s=600)
            await leader.write(b"plan", seats={f"n{number}": b"x" * 99 for number in range(nodes)} | {"follower": b"!"})
            await eventually(lambda: follower.plan)
            assert await follower.store.read_seat("r") == b"!"
            return relay.bytes_passed - before

    assert await bytes_for_a_restart(1000) < 1.1 * await bytes_for_a_restart(10)


@on_a_loop
async def test_reads_and_watches_stay_within_the_gateways_limit(etcd, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_REPLY_BYTES", 4 << 20)  # not every release of etcd has this limit itself
    client, keys = gateway.Gateway(etcd.endpoints, Credentials(), 60), gateway.under(b"big/")
    written = {b"big/%03d" % i: bytes([i]) * 50_000 for i in range(100)}
    try:
        for key, value in written.items():
            await client.transact([], [{"request_put": {"key": key, "value": value}}])
        assert [(item.key, item.value) for item in (await client.read(keys)).kvs] == list(written.items())
        replayed = {}
        async with client.watch(keys, after_revision=1) as batches:
            while replayed != written:
                replayed |= {event.kv.key: event.value for event in await anext(batches)}
    finally:
        await client.close()


@on_a_loop
async def test_an_outsider_reads_and_writes_without_joining(etcd):
    a = await join(etcd.endpoints, "a", ttl_s=30)
    await a.write(b"running", seats={"a": b"seat"})
    await eventually(lambda: a.members)
    nobody = Endpoint("127.0.0.1", free_ports(1)[0])
    async with visit([nobody, *etcd.endpoints], Credentials(), "/ftrun", "job") as job:
        version, plan = await job.read_plan()
        assert (version, plan, await job.read_members()) == (a.version, b"running", {"a": b"a"})
        assert await job.replace_plan(version, b"stopping", "r")
        assert await job.replace_plan(version, b"too late", "r") is None
        assert await job.read_roster("r") == {"a": b"seat"}
    await eventually(lambda: a.plan == b"stopping")
    assert a.members == {"a": b"a"}


@on_a_loop
async def test_an_unreachable_etcd_is_named_in_one_line():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoints = [Endpoint("127.0.0.1", free_ports(1)[0]), Endpoint(*silent.getsockname())]
        with pytest.raises(MachineError) as caught:
            await join(endpoints, "a", connect_s=1)
    assert f"etcd at {endpoints[0]} cannot be reached (connection refused)" in str(caught.value)
    assert f"etcd at {endpoints[1]} did not answer" in str(caught.value)
    assert "\n" not in str(caught.value)


@on_a_loop
async def test_proxies_in_the_environment_are_not_used(etcd, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_ports(1)[0]}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert (await join(etcd.endpoints, "a")).address == "127.0.0.1"


@on_a_loop
async def test_closing_does_not_wait_for_a_frozen_etcd(etcd):
    a = await join(etcd.endpoints, "a", ttl_s=600)
    etcd.freeze()
    started = time.monotonic()
    await a.store.close(erase_version=NO_PLAN)
    assert time.monotonic() - started < 30  # any call would wait for 300 s

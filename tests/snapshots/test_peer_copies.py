"""The channel between two agents, over loopback."""

import asyncio
import os
import socket
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ftrun.agent.checkpoints import peer_copies
from ftrun.agent.checkpoints.peer_copies import PeerCopies
from ftrun.rendezvous.protocol.records import JobConfig, Plan, Seat
from ftrun.snapshots.slot import HEADER_BYTES, Header, Slot
from ftrun.snapshots.store import Part, SlotStore

PLAN = Plan(job="j", config=JobConfig(), generation=0, world_size=2)
SEAT = Seat(member="", node="", group_rank=0, first_rank=0, nproc=1, first_role_rank=0, role_size=2)


def part(step, data=b"state" * 500_000):
    slot = Slot()
    os.pwrite(slot.fd, data, HEADER_BYTES)
    sizes = {"shard_bytes": len(data), "metadata_bytes": 0}
    slot.seal(header := Header(id=f"{step:08x}", step=step, rank=0, world_size=2, keep=1, taken_at=0, **sizes))
    return Part([(slot, header)])


def between_two(test):
    async def main():
        said = []
        sender, holder = (
            PeerCopies(name, "127.0.0.1", SimpleNamespace(say_once=said.append), SlotStore()) for name in "ab"
        )
        sender.begin(PLAN, replace(SEAT, copies_to=holder.me))
        holder.begin(PLAN, replace(SEAT, copies_from=sender.me))
        holder.listen()
        try:
            await test(sender, holder, said)
        finally:
            await holder.end()

    asyncio.run(main())


def held(holder):
    return [part.header.step for part in holder.held.parts()]


def test_the_newest_two_are_held_whole():
    async def test(sender, holder, _):
        for step in (1, 2, 3):
            assert await sender.send(part(step, data := os.urandom(2_500_000)))
        assert held(holder) == [3, 2] and len(list(holder.held)) == 2
        assert os.pread(holder.held.parts()[0][0][0].fd, 1 << 22, HEADER_BYTES) == data

    between_two(test)


@pytest.mark.parametrize("who", ["another agent", "an earlier generation"])
def test_only_this_generations_neighbour_is_admitted(who):
    async def test(sender, holder, said):
        stranger = PeerCopies("c", "127.0.0.1", None, SlotStore()) if who == "another agent" else sender
        stranger.begin(
            PLAN if stranger is not sender else replace(PLAN, generation=1), replace(SEAT, copies_to=holder.me)
        )
        assert not await stranger.send(part(1)) and not list(holder.held)

    between_two(test)


def test_a_snapshot_that_is_overwritten_on_its_way_is_not_kept():
    async def test(sender, holder, _):
        await sender.send(part(1))
        ((slot, _),) = torn = part(2)
        slot.forget()
        await sender.send(torn)
        assert held(holder) == [1]

    between_two(test)


@pytest.mark.parametrize("fault", ["a flipped bit", "a cut"])
def test_a_copy_that_is_damaged_on_its_way_is_not_kept(fault):
    async def test(sender, holder, _):
        async def carry(reader, writer, harm_at):
            while data := bytearray(await reader.read(1 << 16)):
                if 0 <= harm_at < len(data):
                    if fault == "a cut":
                        break
                    data[harm_at] ^= 1
                harm_at -= len(data)
                writer.write(data)
            writer.close()

        async def relay(reader, writer):
            from_holder, to_holder = await asyncio.open_connection("127.0.0.1", holder.me.port)
            # Either end hangs up on the damage, and from Python 3.12 the server waits for what is left open.
            with closing(writer), closing(to_holder), suppress(ConnectionError):
                await asyncio.gather(carry(reader, to_holder, 2_000_000), carry(from_holder, writer, -1))

        await sender.send(part(1))
        async with await asyncio.start_server(relay, "127.0.0.1", family=socket.AF_INET) as server:
            sender.begin(PLAN, replace(SEAT, copies_to=replace(holder.me, port=server.sockets[0].getsockname()[1])))
            assert not await sender.send(part(2))
        assert held(holder) == [1]

    between_two(test)


def test_copies_pause_after_a_slow_one_and_then_go_on(monkeypatch):
    async def test(sender, holder, said):
        now = [time.monotonic()]
        monkeypatch.setattr(
            peer_copies, "time", SimpleNamespace(monotonic=lambda: now.append(now[-1] + tick_s) or now[-1])
        )
        tick_s = 20
        assert await sender.send(part(1))
        tick_s = 0
        assert not await sender.send(part(2)) and held(holder) == [1] and len(said) == 1
        now.append(now[-1] + 16)
        assert await sender.send(part(3)) and sorted(held(holder)) == [1, 3]

    between_two(test)


def test_a_holder_leaves_the_memory_that_its_own_ranks_have_been_promised(monkeypatch):
    async def test(sender, holder, said):
        size_bytes = part(1).size_bytes
        monkeypatch.setattr(peer_copies, "available_bytes", lambda: 3 * size_bytes)
        await sender.send(part(1))
        assert held(holder) == []

    between_two(test)


def test_a_holder_that_is_short_of_memory_refuses(monkeypatch):
    async def test(sender, holder, said):
        monkeypatch.setattr(peer_copies, "available_bytes", lambda: 4_000_000)
        await sender.send(part(1))
        assert held(holder) == [] and "it has too little free memory" in said[0]

    between_two(test)

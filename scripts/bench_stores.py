"""What the stores alone cost: the time of one restart's traffic, and a link's idle CPU.

    python scripts/bench_stores.py etcd 3 100 1000
    python scripts/bench_stores.py tcp 3

All agents share this one process, so at large sizes its one core is the limit. A restart is: a follower writes
"stopping", all hear it and publish, the leader writes the plan with its seats, and all read their own.
"""

from __future__ import annotations

import argparse
import asyncio
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.etcd import Etcd, free_ports
from support.stores import Witness

from ftrun.rendezvous.etcd import EtcdStore
from ftrun.rendezvous.store import Credentials, Endpoint, Store
from ftrun.rendezvous.tcp import TcpStore

LEASE_TTL_S, CONNECT_TIMEOUT_S, IDLE_S = 10, 60, 5


async def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("the agents did not agree within a minute")
        await asyncio.sleep(0.001)


async def restart(agents: list[Witness], generation: int) -> None:
    record = str(generation).encode().ljust(300)
    await agents[-1].write(b"stopping" + record)
    await until(lambda: all(agent.plan == agents[-1].plan for agent in agents))
    for agent in agents:
        agent.store.publish(record)
    await until(lambda: any(list((agent.members or {}).values()) == [record] * len(agents) for agent in agents))
    leader = next(agent for agent in agents if agent.members)
    await leader.write(record, str(generation), seats=dict.fromkeys(leader.members, b"x" * 100))
    await until(lambda: all(agent.plan == record for agent in agents))
    assert all(await asyncio.gather(*(agent.store.read_seat(str(generation)) for agent in agents)))


async def measure(make: Callable[[str], Store], size: int) -> None:
    agents = [Witness(make(f"node{number}")) for number in range(size)]
    await asyncio.gather(*(agent.store.open(agent) for agent in agents))
    times_ms = []
    for generation in range(21 if size < 100 else 4):
        started = time.perf_counter()
        await restart(agents, generation)
        times_ms.append(1000 * (time.perf_counter() - started))
    del times_ms[0]  # it holds the first election
    cpu_s = time.process_time()
    await asyncio.sleep(IDLE_S)
    idle = (time.process_time() - cpu_s) / IDLE_S / size
    outages = sum(problem is not None for agent in agents for problem in agent.links)
    print(
        f"{size} agents: restart {statistics.median(times_ms):.0f} ms ({min(times_ms):.0f} to {max(times_ms):.0f}), "
        f"idle {idle:.3%} of a core each, {outages} outages",
        flush=True,
    )
    await asyncio.gather(*(agent.store.close() for agent in agents))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", choices=["etcd", "tcp"])
    parser.add_argument("sizes", type=int, nargs="+")
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for size in options.sizes:
        with ExitStack() as stack:
            if options.store == "etcd":
                etcd = stack.enter_context(Etcd(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
                kind, place = EtcdStore, (etcd.endpoints, Credentials(), "/ftrun")
            else:
                kind, place = TcpStore, (Endpoint("127.0.0.1", free_ports(1)[0]), "the port", None)
            make = partial(kind, *place, "job", lease_ttl_s=LEASE_TTL_S, connect_timeout_s=CONNECT_TIMEOUT_S)
            asyncio.run(measure(make, size))


if __name__ == "__main__":
    main()

"""The check of etcd. Its keys are leased, and lie apart from any job's."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from ftrun.ctl.doctor.findings import Finding
from ftrun.errors import MachineError
from ftrun.rendezvous.stores.contract import Endpoint, StoreUnavailable
from ftrun.rendezvous.stores.etcd.gateway import Gateway
from ftrun.rendezvous.stores.etcd.job import EtcdJob
from ftrun.settings import Rendezvous

_CALL_TIMEOUT_S = 5.0
_SLOW_S = 2.0


@asynccontextmanager
async def _gateway(rendezvous: Rendezvous, endpoint: Endpoint, timeout_s: float) -> AsyncIterator[Gateway]:
    gateway = Gateway([endpoint], rendezvous.credentials, min(timeout_s / 2, _CALL_TIMEOUT_S))
    try:
        yield gateway
    except StoreUnavailable as failure:
        await gateway.move_on(failure)
        raise (gateway.why_unusable(0) if gateway.is_refused() else MachineError(str(failure))) from None
    finally:
        await gateway.close()


async def _write_and_revoke(gateway: Gateway, prefix: str) -> None:
    key = EtcdJob(gateway, prefix, f"\0doctor-{os.urandom(8).hex()}").leader_key  # no job's id
    lease = await gateway.grant(30)
    vacant = {"key": key, "target": "MOD", "mod_revision": 0}
    await gateway.transact([vacant], [{"request_put": {"key": key, "value": b"", "lease": str(lease.id)}}])
    await gateway.revoke(lease.id, _CALL_TIMEOUT_S)


def check_etcd(rendezvous: Rendezvous, timeout_s: float) -> Iterator[Finding]:
    """Write through each member of etcd. That proves the route, the login, a quorum and free space at once."""

    async def write_through(endpoint: Endpoint) -> float:
        async with _gateway(rendezvous, endpoint, timeout_s) as gateway:
            await EtcdJob(gateway, rendezvous.etcd_prefix, rendezvous.job_id).read_plan()  # logs in
            began = time.monotonic()
            await _write_and_revoke(gateway, rendezvous.etcd_prefix)
            return time.monotonic() - began

    async def through_all() -> list[float | BaseException]:
        return await asyncio.gather(*map(write_through, rendezvous.endpoints), return_exceptions=True)

    outcomes = dict(zip(rendezvous.endpoints, asyncio.run(through_all()), strict=True))
    works = any(isinstance(outcome, float) for outcome in outcomes.values())
    for endpoint, outcome in outcomes.items():
        if isinstance(outcome, BaseException):
            fix = (
                "mend that member before another fails"
                if works
                else "check --rdzv-endpoint, --rdzv-conf and etcd's log"
            )
            yield Finding("etcd", "warn" if works else "fail", str(outcome), fix)
        elif outcome > _SLOW_S:
            summary = f"etcd at {endpoint} took over {_SLOW_S:g} s for three small writes"
            yield Finding("etcd", "warn", summary, "give it a faster disk, or raise --node-timeout")
        else:
            yield Finding("etcd", "ok", f"etcd at {endpoint} takes reads, writes and leases")

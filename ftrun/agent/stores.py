"""From the settings to a store."""

from __future__ import annotations

from ftrun.rendezvous.addresses import is_loopback
from ftrun.rendezvous.stores.contract import Store
from ftrun.settings import Rendezvous


def open_store(rendezvous: Rendezvous, member_id: str, lease_s: float) -> Store:
    """Make the store that the settings ask for. Each is imported here, so that a job pays only for its own."""
    common = rendezvous.job_id, member_id, lease_s, rendezvous.connect_timeout_s
    if rendezvous.store == "etcd":
        from ftrun.rendezvous.stores.etcd.store import EtcdStore

        return EtcdStore(rendezvous.endpoints, rendezvous.credentials, rendezvous.etcd_prefix, *common)
    if rendezvous.store == "tcp":
        from ftrun.rendezvous.stores.tcp.store import TcpStore

        # People give the host `localhost`, and the other nodes its real address.
        everywhere = not is_loopback(rendezvous.local_addr or "")
        return TcpStore(rendezvous.endpoints[0], rendezvous.endpoint_option, rendezvous.is_host, *common, everywhere)
    from ftrun.rendezvous.stores.inprocess import MemoryStore

    return MemoryStore(member_id)

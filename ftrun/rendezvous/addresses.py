"""Which address of this machine the other nodes can use."""

from __future__ import annotations

import ipaddress


def is_loopback(host: str) -> bool:
    """Whether the host is spelt as a loopback address or name.

    Nothing is resolved, so a machine's own name never counts, even if /etc/hosts maps it to 127.0.1.1.
    """
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".") in ("localhost", "localhost.localdomain", "ip6-localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def advertised(host: str, local_address: str) -> str:
    """The address to give to other nodes, once this node has reached the store at `host` from `local_address`.

    That is normally `local_address`. But Debian resolves a machine's own name to 127.0.1.1, which is of no use to other
    nodes, so in that case they get the name.
    """
    return host if is_loopback(local_address) and not is_loopback(host) else local_address

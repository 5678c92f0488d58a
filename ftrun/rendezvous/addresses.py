"""Which address of this machine the other nodes can use."""

from __future__ import annotations

import ipaddress


def is_loopback(host: str) -> bool:
    """By its spelling alone: a machine's own name is no loopback, whatever /etc/hosts makes of it."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".") in ("localhost", "localhost.localdomain", "ip6-localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def advertised(host: str, local_address: str) -> str:
    """Debian resolves a machine's own name to 127.0.1.1. Peers reach it by that name, so the name is passed on."""
    return host if is_loopback(local_address) and not is_loopback(host) else local_address

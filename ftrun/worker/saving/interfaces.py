"""A network for the Checkpointer's gloo group, on a cluster that was set up for NCCL alone."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from ftrun.rendezvous.addresses import is_loopback

_VARIABLE = "GLOO_SOCKET_IFNAME"


@contextmanager
def reachable_gloo() -> Iterator[None]:
    """gloo listens where the host's name resolves to, which is often 127.0.1.1."""
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    name = None if is_one_node or _VARIABLE in os.environ or _is_host_name_reachable() else _interface()
    if name:
        os.environ[_VARIABLE] = name
    try:
        yield
    finally:
        if name:
            del os.environ[_VARIABLE]


def _is_host_name_reachable() -> bool:
    with suppress(OSError, UnicodeError):
        return not is_loopback(str(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0]))
    return False


def _interface() -> str | None:
    """The one that leads to the first node, or else NCCL's."""
    addresses = {
        name: [it.address for it in found if it.family in (socket.AF_INET, socket.AF_INET6)]
        for name, found in psutil.net_if_addrs().items()
    }
    usable = [name for name, own in addresses.items() if own and not is_loopback(own[0])]
    towards_master = _own_address_towards(os.environ.get("MASTER_ADDR", ""))
    if routed := next((name for name in usable if towards_master in addresses[name]), None):
        return routed
    setting = os.environ.get("NCCL_SOCKET_IFNAME") or "^docker"  # NCCL's default
    prefixes = tuple(setting.lstrip("^=").split(","))
    return next((name for name in usable if name.startswith(prefixes) != setting.startswith("^")), None)


def _own_address_towards(host: str) -> str:
    with suppress(OSError, UnicodeError):
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(address)  # sends nothing
            return str(route.getsockname()[0])
    return ""

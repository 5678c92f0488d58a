"""Finds out whether the endpoint is this machine, and whether something listens there. Every function blocks."""

from __future__ import annotations

import ipaddress
import socket
import struct
from dataclasses import dataclass

from ftrun.rendezvous.addresses import is_loopback
from ftrun.rendezvous.stores.contract import Endpoint

_KNOCK_TIMEOUT_S = 2.0
_ECHO = b"\r\n\r\n"
_PING = struct.pack("=BIB", 0, 0x3C85F7CE, 13) + _ECHO  # a TCPStore's greeting, then its ping


@dataclass(frozen=True)
class Route:
    remote: Endpoint  # as numbers
    local_address: str


def own_address(endpoint: Endpoint) -> str | None:
    """The address of this machine that the endpoint stands for, if any; only our own can be bound."""
    try:
        candidates = socket.getaddrinfo(_pinned(endpoint.host), 0, type=socket.SOCK_STREAM)
    except OSError:
        return None
    for family, _, _, _, address in sorted(candidates, key=lambda member: is_loopback(str(member[4][0]))):
        try:
            with socket.socket(family) as trial:
                trial.bind(address)
        except OSError:
            continue
        return str(address[0])
    return None


def listening_address(endpoint: Endpoint) -> str:
    """Empty for every interface: peers may know this machine's name by an address that it does not."""
    return _pinned(endpoint.host) if is_loopback(endpoint.host) else ""


def listen(endpoint: Endpoint, everywhere: bool = False) -> tuple[socket.socket, Endpoint]:
    """The socket, and where this machine itself reaches it. Raises OSError."""
    address = "" if everywhere else listening_address(endpoint)
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    listener = socket.create_server((address, endpoint.port), family=family, backlog=4096, dualstack_ipv6=both)
    return listener, Endpoint(address or "127.0.0.1", endpoint.port)


def knock(endpoint: Endpoint) -> Route:
    """Raises OSError while nothing listens. torch's own client would back off for seconds instead."""
    with socket.create_connection((_pinned(endpoint.host), endpoint.port), _KNOCK_TIMEOUT_S) as probe:
        if probe.getsockname() == probe.getpeername():  # Linux can connect a socket to itself
            raise ConnectionRefusedError("connection refused")
        return Route(Endpoint(probe.getpeername()[0], endpoint.port), probe.getsockname()[0])


def pings_like_a_tcp_store(address: Endpoint) -> bool:
    """Raises ConnectionRefusedError if nothing listens. The format is torch's private one, so a no proves nothing."""
    try:
        with socket.create_connection((address.host, address.port), _KNOCK_TIMEOUT_S) as probe:
            probe.sendall(_PING)
            return probe.recv(len(_ECHO)) == _ECHO
    except ConnectionRefusedError:
        raise
    except OSError:
        return False


def _pinned(host: str) -> str:
    """`localhost` has two addresses, and two agents must not each host on one of them."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return "127.0.0.1" if is_loopback(host) else host
    return host

"""Finds out whether an endpoint is this machine, and listens there or connects to it."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress

from ftrun.rendezvous.addresses import is_loopback
from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.rendezvous.stores.tcp.messages import Connection

BACKLOG = 4096
_CONNECT_TIMEOUT_S = 2.0


def resolve(endpoint: Endpoint) -> list[str]:
    """The addresses of the endpoint's host. This blocks, and raises OSError."""
    return [str(found[4][0]) for found in socket.getaddrinfo(pinned(endpoint.host), 0, type=socket.SOCK_STREAM)]


def own_among(addresses: Sequence[str]) -> str | None:
    """One of these addresses that belongs to this machine, if any does. A loopback address is the last choice."""
    return next(filter(_is_own, sorted(addresses, key=is_loopback)), None)


def _is_own(address: str) -> bool:
    """Whether this address is this machine's. No packet is sent.

    Binding is not proof enough: with ip_nonlocal_bind any address can be bound, but only an own one gets a route.
    """
    family = _family(address)
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
        if family == socket.AF_INET:  # IPv6 would route from any address, and by itself prefers the destination's
            trial.bind((address, 0))
        trial.connect((address, 9))
        return bool(trial.getsockname()[0] == trial.getpeername()[0] or family == socket.AF_INET)
    return False


def own_address(endpoint: Endpoint) -> str | None:
    """The address of this machine that the endpoint stands for, if any. Blocks."""
    try:
        return own_among(resolve(endpoint))
    except OSError:
        return None


def listening_address(endpoint: Endpoint) -> str:
    """The address on which to listen for this endpoint.

    Unless it is loopback, that is "" for every interface, as peers may resolve our name to an address that we do not.
    """
    return pinned(endpoint.host) if is_loopback(endpoint.host) else ""


def listen(address: str, port: int) -> socket.socket:
    """Return a listening socket. An empty address means every interface. Raises OSError."""
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else _family(address)
    return socket.create_server((address, port), family=family, backlog=BACKLOG, dualstack_ipv6=both)


async def connect(addresses: Sequence[str], port: int) -> Connection:
    """Connect to the first of these addresses that accepts. Raises OSError."""
    failure = OSError("the name has no address")
    for address in addresses:
        try:
            reader, writer = await asyncio.wait_for(asyncio.open_connection(address, port), _CONNECT_TIMEOUT_S)
        except asyncio.TimeoutError:
            failure = OSError("timed out")
        except OSError as error:
            failure = error
        else:
            if writer.get_extra_info("sockname") != writer.get_extra_info("peername"):
                return Connection(reader, writer)
            writer.close()  # Linux can connect a socket to itself
            failure = ConnectionRefusedError("connection refused")
    raise failure


async def forward(connection: Connection, first_bytes: bytes, port: int) -> None:
    """Join a connection to a port of this machine, until either side hangs up. Raises OSError."""

    async def carry(source: Connection, target: Connection) -> None:
        with suppress(OSError):
            while data := await source.reader.read(1 << 16):
                target.writer.write(data)
                await target.writer.drain()
        target.writer.close()

    onward = await connect(["127.0.0.1"], port)
    onward.writer.write(first_bytes)
    await asyncio.gather(carry(connection, onward), carry(onward, connection))


def knock(endpoint: Endpoint) -> None:
    """Connect to the endpoint and hang up again. This blocks, and raises OSError if nothing listens there."""
    with socket.create_connection((pinned(endpoint.host), endpoint.port), _CONNECT_TIMEOUT_S) as probe:
        if probe.getsockname() == probe.getpeername():
            raise ConnectionRefusedError("connection refused")


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def pinned(host: str) -> str:
    """Turn a name for loopback into 127.0.0.1, and leave any other host as it is.

    `localhost` has two addresses, and two agents must not each host on one of them.
    """
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return "127.0.0.1" if is_loopback(host) else host
    return host

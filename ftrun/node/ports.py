"""Ports for the ranks to meet on."""

from __future__ import annotations

import socket


class PortReservation:
    """Holds a port by binding it without listening.

    Linux then hands the port to nobody else, but a server that asks for it with SO_REUSEADDR, as torch's does, gets it.
    A given port is checked only in the family of `address`. Raises OSError if somebody has it.
    """

    def __init__(self, address: str, port: int = 0) -> None:
        both = not port and socket.has_dualstack_ipv6()  # as the ranks' store listens
        self._socket = socket.socket(socket.AF_INET6 if both or ":" in address else socket.AF_INET)
        try:
            if both:
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(("", port))
        except OSError:
            self._socket.close()
            raise
        self.port: int = self._socket.getsockname()[1]

    def release(self) -> None:
        self._socket.close()

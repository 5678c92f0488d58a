"""Ports for the ranks to meet on."""

from __future__ import annotations

import socket


class PortReservation:
    """Keeps a port from being handed to anybody else until rank 0 needs it."""

    def __init__(self, address: str, port: int = 0) -> None:
        self._socket = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        try:
            if port:  # a given port may still have the last generation's connections lingering on it
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(("", port))
        except OSError:
            self._socket.close()
            raise
        self.port: int = self._socket.getsockname()[1]

    def release(self) -> None:
        self._socket.close()

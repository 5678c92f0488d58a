"""Keeping a rank from knocking at the TCPStore before rank 0 serves it, which torch punishes with a long back-off."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

_AT_MOST_S = 60.0  # then torch's own retries and errors take over

_done = False


def skip_back_off() -> None:
    """Does nothing until torch has registered its ways to meet."""
    global _done
    handlers = None if _done else getattr(sys.modules.get("torch.distributed.rendezvous"), "_rendezvous_handlers", None)
    if handlers and "env" in handlers and "tcp" in handlers:
        _done = True
        for scheme in ("env", "tcp"):
            handlers[scheme] = partial(_once_served, handlers[scheme])


def _once_served(handler: Callable[..., Any], url: str, *arguments: Any, **options: Any) -> Any:
    """The handler is a generator, so this frame is gone before it can raise."""
    from urllib.parse import parse_qs, urlparse

    try:
        parts = urlparse(url)
        rank = parse_qs(parts.query).get("rank", [os.environ.get("RANK", "0")])[0]
        host = parts.hostname if parts.scheme == "tcp" else os.environ.get("MASTER_ADDR")
        port = parts.port if parts.scheme == "tcp" else int(os.environ.get("MASTER_PORT", "0"))
        timeout_s = options["timeout"].total_seconds() if "timeout" in options else float("inf")
        if int(rank) > 0 and host and port:
            _await_port(host, port, min(_AT_MOST_S, timeout_s / 10))
    except (OSError, ValueError, OverflowError, AttributeError):
        pass  # torch says what is wrong
    return handler(url, *arguments, **options)


def _await_port(host: str, port: int, timeout_s: float) -> None:
    began = time.monotonic()
    addresses = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
    while (waited_s := time.monotonic() - began) < timeout_s:
        for family, kind, _, _, address in addresses:
            with socket.socket(family, kind) as knock:
                knock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # our end may get that very port
                knock.settimeout(1)
                if knock.connect_ex(address) == 0 and knock.getsockname() != knock.getpeername():
                    return
        time.sleep(min(0.002 + waited_s / 20, 0.25))

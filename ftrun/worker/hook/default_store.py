"""Leading torch's `env://` and `tcp://` to this generation's store, whether the agent or rank 0 serves it."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

_AT_MOST_S = 60.0  # of waiting for the port; then torch's own retries and errors take over
_PARAMETERS = ("hostname", "port", "rank", "world_size", "timeout")

_done = False
_ports: list[int] = []  # this generation's, and the agents' or 0


def note_ports() -> None:
    """Before the script runs, as it may change MASTER_PORT."""
    _ports[:] = map(int, os.environ.pop("_FTRUN_STORE_PORTS", "").split())


def route_default_store() -> None:
    """Does nothing until torch has defined its ways to meet, or if they are not as we know them."""
    global _done
    module: Any = None if _done else sys.modules.get("torch.distributed.rendezvous")
    if create := getattr(module, "_create_c10d_store", None):
        _done = True
        names = getattr(getattr(create, "__code__", None), "co_varnames", ())
        if names[: len(_PARAMETERS)] == _PARAMETERS and hasattr(module, "_torchelastic_use_agent_store"):
            module._create_c10d_store = partial(_create_store, module, create)


def _create_store(
    module: Any,
    create: Callable[..., Any],
    /,
    hostname: str,
    port: int,
    rank: int,
    world_size: int,
    timeout: Any,
    *arguments: Any,
    **options: Any,
) -> Any:
    uses_agent_store = module._torchelastic_use_agent_store
    if _ports and port and port == _ports[1]:
        # The agents' port is the same in every generation, so a late rank could reach a newer store through it.
        hostname, port = os.environ.get("MASTER_ADDR", hostname), _ports[0]
    is_own_port = bool(_ports) and port != _ports[0]
    is_agents = not is_own_port and uses_agent_store()
    with suppress(OSError, ValueError, TypeError, OverflowError, AttributeError):  # torch says what is wrong
        if rank > 0 and not (is_agents and os.environ.get("GROUP_RANK") == "0"):
            _await_port(hostname, port, min(_AT_MOST_S, timeout.total_seconds() / 10))
    try:
        if is_own_port:  # no agent listens there, so rank 0 must
            module._torchelastic_use_agent_store = lambda: False
        store = create(hostname, port, rank, world_size, timeout, *arguments, **options)
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
        raise
    finally:
        module._torchelastic_use_agent_store = uses_agent_store
    is_for_a_world = sys._getframe(2).f_code.co_name == "init_process_group"
    return _apart_from_earlier_worlds(store, rank, world_size) if is_agents and is_for_a_world else store


def _apart_from_earlier_worlds(store: Any, rank: int, world_size: int) -> Any:
    """A second init_process_group uses the first one's keys, and would find its peers' old addresses under them."""
    turn = store.add(f"ftrun/inits/{world_size}/{rank}", 1)
    first_size = int(store.compare_set("ftrun/first_size", "", str(world_size)))
    if turn == 1 and first_size == world_size:
        return store
    return sys.modules["torch.distributed"].PrefixStore(f"ftrun/world/{world_size}/{turn}", store)


def _await_port(host: str, port: int, timeout_s: float) -> None:
    """torch punishes a rank that knocks too early with a long back-off."""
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

"""Leading torch's `env://` and `tcp://` to the right store.

torch takes TORCHELASTIC_USE_AGENT_STORE to mean that somebody serves whichever address the script names. The agent
serves only MASTER_PORT, and on one node only on loopback. So one function of torch's is wrapped here.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from . import head_start, torch_parts

_PARAMETERS = ("hostname", "port", "rank", "world_size", "timeout")
_SERVED = "TORCHELASTIC_USE_AGENT_STORE"


class _Launch(NamedTuple):
    """The rank's variables as they were before the script could change them."""

    master_addr: str
    master_port: int
    agents_port: int  # where the agents meet, or 0
    is_served: bool
    is_first_node: bool
    is_only_node: bool
    is_restart: bool


_done = False
_launch: _Launch | None = None


def note_launch() -> None:
    global _launch
    env = os.environ
    if (agents_port := env.pop("_FTRUN_STORE", None)) and env.get("MASTER_PORT", "").isdecimal():
        _launch = _Launch(
            master_addr=env.get("MASTER_ADDR", ""),
            master_port=int(env["MASTER_PORT"]),
            agents_port=int(agents_port),
            is_served=env.get(_SERVED) == "True",
            is_first_node=env.get("GROUP_RANK") == "0",
            is_only_node=env.get("GROUP_WORLD_SIZE") == "1",
            is_restart=env.get("FTRUN_GENERATION") != "0",
        )


def route_default_store() -> None:
    """Does nothing until torch has defined its ways to meet, or if they are not as we know them."""
    global _done
    if create := None if _done else torch_parts.find(torch_parts.CREATE_STORE):
        _done = True
        if getattr(getattr(create, "__code__", None), "co_varnames", ())[: len(_PARAMETERS)] == _PARAMETERS:
            setattr(sys.modules[create.__module__], create.__name__, partial(_create_store, create))


def _create_store(
    create: Callable[..., Any],
    /,
    hostname: str,
    port: int,
    rank: int,
    world_size: int,
    timeout: Any,
    *more: Any,
    **options: Any,
) -> Any:
    if _launch is None:
        return create(hostname, port, rank, world_size, timeout, *more, **options)
    is_for_a_world = sys._getframe(2).f_code.co_name == "init_process_group"
    if is_for_a_world:  # which sets the script's own timeout again afterwards
        timeout += type(timeout)(seconds=head_start.left_s)
    # Under torchrun the ranks' store is at the port where the agents meet, and answers to any name of its node.
    if port and (port == _launch.agents_port or (port == _launch.master_port and _launch.is_only_node)):
        hostname, port = _launch.master_addr, _launch.master_port
    is_the_agents = port == _launch.master_port and (_launch.is_first_node or hostname == _launch.master_addr)
    was_served = os.environ.get(_SERVED, "False")
    try:
        if is_the_agents and _launch.is_served:
            store = sys.modules["torch.distributed"].TCPStore(hostname, port, world_size, False, timeout)
        else:
            os.environ[_SERVED] = "False"
            store = create(hostname, port, rank, world_size, timeout, *more, **options)
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
        raise
    finally:
        os.environ[_SERVED] = was_served
    if is_for_a_world and _launch.is_restart:
        head_start.await_cold_ranks(store, world_size)
    if is_for_a_world and port == _launch.master_port:  # the store there outlives the ranks' process groups
        return _apart_from_earlier_worlds(store, rank, world_size)
    return store


def _apart_from_earlier_worlds(store: Any, rank: int, world_size: int) -> Any:
    """A second init_process_group uses the first one's keys, and would find its peers' old addresses under them."""
    turn = store.add(f"ftrun/inits/{world_size}/{rank}", 1)
    first_size = int(store.compare_set("ftrun/first_size", "", str(world_size)))
    if turn == 1 and first_size == world_size:
        return store
    return sys.modules["torch.distributed"].PrefixStore(f"ftrun/world/{world_size}/{turn}", store)

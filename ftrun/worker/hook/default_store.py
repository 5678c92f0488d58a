"""Leading torch's `env://` and `tcp://` to this generation's store, whether the agent or rank 0 serves it."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from . import head_start
from .agent_socket import AgentSocket

_AT_MOST_S = 60.0  # of waiting for the port; then torch's own retries and errors take over
_PARAMETERS = ("hostname", "port", "rank", "world_size", "timeout")
_AGENTS_KEY = "ftrun/agent"  # is in a store that an agent serves


class _Launch(NamedTuple):
    agent: AgentSocket
    master_addr: str
    is_first_node: bool
    master_port: int
    agents_port: int  # or 0
    can_be_served: bool
    is_restart: bool


_done = _has_told_children = False
_launch: _Launch | None = None


def note_launch(agent: AgentSocket) -> None:
    """Before the script runs, as it may change the variables."""
    global _launch
    if numbers := [int(word) for word in os.environ.pop("_FTRUN_STORE", "").split()]:
        address, is_first_node = os.environ.get("MASTER_ADDR", ""), os.environ.get("GROUP_RANK") == "0"
        is_restart = os.environ.get("FTRUN_GENERATION") != "0"
        _launch = _Launch(agent, address, is_first_node, numbers[0], numbers[1], bool(numbers[2]), is_restart)


def note_bind(link: socket.socket, address: Any) -> None:
    """Lets a script's own server past the agent's reservation of MASTER_PORT."""
    if _launch and link.type == socket.SOCK_STREAM and address[1] == _launch.master_port:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def route_default_store() -> None:
    """Does nothing until torch has defined its ways to meet, or if they are not as we know them."""
    global _done
    module: Any = None if _done else sys.modules.get("torch.distributed.rendezvous")
    if create := getattr(module, "_create_c10d_store", None):
        _done = True
        names = getattr(getattr(create, "__code__", None), "co_varnames", ())
        if names[: len(_PARAMETERS)] == _PARAMETERS and hasattr(module, "_torchelastic_use_agent_store"):
            module._create_c10d_store = partial(_create_store, module, create)
            with suppress(AttributeError, TypeError):
                module.TCPStore.__init__ = _joining_the_agents(module.TCPStore.__init__)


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
    uses_agent_store, is_client = module._torchelastic_use_agent_store, False
    is_for_a_world = sys._getframe(2).f_code.co_name == "init_process_group"
    with suppress(OSError, ValueError, TypeError, OverflowError, AttributeError):  # torch says what is wrong
        if _launch and port and port == _launch.agents_port:
            # The agents' port is the same in every generation, so a late rank could reach a newer store through it.
            hostname, port = _launch.master_addr, _launch.master_port
        if _launch and port == _launch.master_port:
            is_client = _is_served(_launch) if _launch.is_first_node else _is_elsewhere(_launch, hostname, rank)
        if rank > 0 or is_client:
            _await_port(hostname, port, head_start.left_s + min(_AT_MOST_S, timeout.total_seconds() / 10))
        elif is_for_a_world:  # rank 0 waits for the others as it makes the store; torch then sets the timeout anew
            timeout += type(timeout)(seconds=head_start.left_s)
    try:
        if is_client or _has_told_children:
            module._torchelastic_use_agent_store = lambda: is_client
        store = create(hostname, port, rank, world_size, timeout, *arguments, **options)
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
        raise
    finally:
        module._torchelastic_use_agent_store = uses_agent_store
    if is_for_a_world and _launch and _launch.is_restart:
        head_start.await_cold_ranks(store, world_size)
    if not (hasattr(store, "check") and store.check([_AGENTS_KEY])):
        return store
    _tell_children()
    return _apart_from_earlier_worlds(store, rank, world_size) if is_for_a_world else store


def _tell_children() -> None:
    """A process that the rank starts has no hook, and would find the port taken."""
    global _has_told_children
    _has_told_children, os.environ["TORCHELASTIC_USE_AGENT_STORE"] = True, "True"


def _joining_the_agents(make: Callable[..., None]) -> Callable[..., None]:
    """For a script that opens a TCPStore on MASTER_PORT by itself, where torchrun's agent would be serving."""

    def __init__(store: Any, /, *arguments: Any, **options: Any) -> None:
        port = options.get("port", arguments[1] if len(arguments) > 1 else None)
        if _launch and _launch.is_first_node and port == _launch.master_port and _is_served(_launch):
            if len(arguments) > 3:
                arguments = (*arguments[:3], False, *arguments[4:])
            else:
                options["is_master"] = False
        try:
            make(store, *arguments, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            raise

    return __init__


def _is_elsewhere(launch: _Launch, hostname: str, rank: int) -> bool:
    """A script that numbers the ranks by itself may have its rank 0 where it cannot serve."""
    return rank == 0 and hostname == launch.master_addr and launch.can_be_served


def _is_served(launch: _Launch) -> bool:
    """The agent takes the port only now, since a script that does not meet through torch may want it for itself."""
    folder = os.path.dirname(sys.modules["torch"].__file__ or "")
    return launch.agent.ask({"type": "wants_store", "torch_folder": folder}).get("is_served", False)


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

"""A standby's life, all of it before the script's first line: warm up, park, and become a rank or start again cold."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, cast

from .. import audits, head_start
from ..agent_socket import AgentSocket
from . import process
from .preloaded import PreloadedModules
from .preloading import LeaveOut, Preloading

if TYPE_CHECKING:
    from ..messages import Orders, Unfit, Wake

_RESTART_WAIT_S = 120
_IDENTITY = ("RANK", "LOCAL_RANK", "ROLE_RANK")  # whoever looks for a rank in /proc must not find its standby


def serve(
    agent: AgentSocket, output_fds: list[int], listed: frozenset[str], on_import: Callable[[], None]
) -> tuple[PreloadedModules, Callable[[str, str], NoReturn]]:
    """Returns once this process is a rank, with its modules and the way to start again without them."""
    first_env, first_cwd, began = process.first_environment(), os.getcwd(), time.monotonic()
    try:
        orders = cast("Orders", _next_order(agent))
        title = ["ftrun: standby", orders["title"]]
        process.present(title, {name: value for name, value in first_env.items() if name not in _IDENTITY})
        preloading = Preloading(orders, listed, output_fds)
        modules = preloading.run()
        on_import()
        modules.hide()
        _spare_from_collections()
        import_s = head_start.left_s = time.monotonic() - began
        agent.send({"type": "parked", "modules": len(modules), "import_s": import_s, "libraries": modules.libraries})
        wake = cast("Wake", _next_order(agent))
    except LeaveOut as refusal:
        agent.send(_unfit(refusal.module, refusal.reason, refusal.lasting))
        os._exit(0)
    except BaseException as error:  # the script must never run in a process that is no rank
        agent.send(_unfit("", f"it failed with {error!r}", lasting=False))
        os._exit(1)

    env = {name: value for name, value in {**first_env, **wake["env"]}.items() if value is not None}
    env["_FTRUN_HOOK"] = env["_FTRUN_HOOK"].partition("+")[0]
    start_cold = partial(_start_cold, agent, wake["argv"], env, first_cwd, os.sched_getaffinity(0))
    while signal.sigtimedwait(orders["blocked"], 0):
        pass  # they were meant for the ranks of that time
    signal.pthread_sigmask(signal.SIG_UNBLOCK, orders["blocked"])
    if objection := preloading.objection(wake["env"]):
        start_cold("", objection)
    process.change_environment(wake["env"])
    sys.argv[1:], sys.orig_argv[:] = wake["argv"][len(sys.orig_argv) - len(sys.argv) + 1 :], wake["argv"]
    process.present(wake["argv"], env)
    importlib.invalidate_caches()
    process.watch_for_traces()
    return modules, start_cold


def _spare_from_collections() -> None:
    """A full collection would go through all that was imported, and Accelerate asks for one before each training."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or the script's variables would never be freed, nor its open files flushed
    # A script that searches all objects must find these too.
    audits.listen(dict.fromkeys(("gc.get_objects", "gc.get_referrers"), lambda *_: gc.unfreeze()))


def _next_order(agent: AgentSocket) -> dict[str, Any]:
    while (order := agent.receive(3600)) is None:
        pass
    return order


def _unfit(module: str, reason: str, lasting: bool, entangled: bool = False) -> Unfit:
    return {"type": "unfit", "module": module, "reason": reason[:500], "lasting": lasting, "entangled": entangled}


def _start_cold(
    agent: AgentSocket, argv: list[str], env: dict[str, str], cwd: str, cpus: set[int], module: str, reason: str
) -> NoReturn:
    """`module` is empty before the script's first line."""
    entangled = bool(module) and process.is_entangled()
    agent.send(_unfit(module, reason, lasting=bool(module), entangled=entangled))
    if entangled:  # the script expects to run twice only in two generations, so the agent restarts all ranks
        time.sleep(_RESTART_WAIT_S)
        os._exit(1)
    for fd in env["_FTRUN_HOOK"].split(":")[1:]:
        os.set_inheritable(int(fd), True)
    os.chdir(cwd)
    os.sched_setaffinity(0, cpus)
    os.execvpe(argv[0], argv, env)

"""A standby's life, all of it before the script's first line: warm up, park, and become a rank or start again cold."""

from __future__ import annotations

import gc
import os
import signal
import sys
import time
from functools import partial
from typing import Any, NoReturn

from ..agent_socket import AgentSocket
from . import process
from .guess import guessed
from .shelf import Shelf
from .warming import Doubt, Warming

_RESTART_WAIT_S = 120
_IDENTITY = ("RANK", "LOCAL_RANK", "ROLE_RANK")  # whoever looks for a rank in /proc must not find its standby


def serve(line: AgentSocket, output_fds: list[int]) -> Shelf:
    """Returns once this process is a rank."""
    first_env, first_cwd, began = process.first_environment(), os.getcwd(), time.monotonic()
    try:
        orders = _next_order(line)
        title = ["ftrun: standby", orders["title"]]
        process.present(title, {name: value for name, value in first_env.items() if name not in _IDENTITY})
        warming = Warming(orders if orders["steps"] else {**orders, **guessed(orders["shunned"])}, output_fds)
        warming.run()
        gc.collect()  # or the first full collection would fall into the recovery
        line.send("parked", {"modules": warming.module_count, "import_s": time.monotonic() - began})
        go = _next_order(line)
    except Doubt as doubt:
        line.send("unfit", {"module": doubt.module, "reason": doubt.reason[:500], "lasting": doubt.lasting})
        os._exit(0)
    except BaseException as error:  # the script must never run in a process that is no rank
        line.send("unfit", {"module": "", "reason": f"it failed with {error!r}"[:500], "lasting": False})
        os._exit(1)

    env = {name: value for name, value in {**first_env, **go["env"]}.items() if value is not None}
    env["_FTRUN_HOOK"] = env["_FTRUN_HOOK"].partition("+")[0]
    start_cold = partial(_start_cold, line, go["argv"], env, first_cwd)
    while signal.sigtimedwait(orders["blocked"], 0):
        pass  # they were meant for the ranks of that time
    signal.pthread_sigmask(signal.SIG_UNBLOCK, orders["blocked"])
    words = go["argv"][len(sys.orig_argv) - len(sys.argv) + 1 :]
    if objection := warming.objection(go["env"], words):
        start_cold("", objection)
    process.change_environment(go["env"])
    sys.argv[1:], sys.orig_argv[:] = words, go["argv"]
    process.present(go["argv"], env)
    return warming.shelf(start_cold)


def _next_order(line: AgentSocket) -> dict[str, Any]:
    while (order := line.question(3600)) is None:
        pass
    return order


def _start_cold(
    line: AgentSocket, argv: list[str], env: dict[str, str], cwd: str, module: str, reason: str
) -> NoReturn:
    entangled = bool(module) and process.is_entangled()
    line.send("unfit", {"module": module, "reason": reason[:500], "lasting": bool(module), "entangled": entangled})
    if entangled:  # its peers would wait for ever for the rank that they had met, so the agent restarts them all
        time.sleep(_RESTART_WAIT_S)
        os._exit(1)
    for fd in env["_FTRUN_HOOK"].split(":")[1:]:
        os.set_inheritable(int(fd), True)
    os.chdir(cwd)
    os.execvpe(argv[0], argv, env)

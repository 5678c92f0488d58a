"""Would Slurm let the step go on without one of its nodes?"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ftrun.schedulers.slurm import control

_ADVICE = "give --no-kill to both sbatch and srun, and --kill-on-bad-exit=0 --wait=0 to srun"


def warning(environ: Mapping[str, str]) -> str | None:
    """A warning if Slurm would end the whole step when one node dies."""
    words = _srun_words(environ)
    if words is None:
        return f"for Slurm to let the job outlive a node, {_ADVICE}"
    faults = fatal_flags(words, environ, control.configuration())
    return f"Slurm will end this step when one node dies ({', '.join(faults)}); {_ADVICE}" if faults else None


def requeue_warning(environ: Mapping[str, str]) -> str | None:
    """A warning if Slurm would end the step when one task fails, since the last node to leave does the requeue."""
    words = _srun_words(environ)
    faults = [] if words is None else fatal_flags([*words, "--no-kill"], environ, control.configuration())
    advice = "give srun --kill-on-bad-exit=0 --wait=0"
    return f"Slurm may end this step before ftrun requeues the job ({', '.join(faults)}); {advice}" if faults else None


def fatal_flags(words: Sequence[str], environ: Mapping[str, str], configuration: Mapping[str, str]) -> list[str]:
    """The settings by which one node's death ends the step. `words` are srun's own arguments.

    A flag beats a variable, which beats the site's configuration.
    """
    line = " ".join(words)

    def setting(flag: str, bare: str, variable: str, default: str) -> str:
        found = re.findall(rf"(?<!\S)(?:{flag})(\w*)(?!\S)", line)
        return (found[-1] or bare) if found else environ.get(variable, default)

    no_kill = setting("--no-kill=?|-k", "on", "SLURM_NO_KILL", "off")
    bad_exit = setting("--kill-on-bad-exit=?|-K", "1", "SLURM_KILL_BAD_EXIT", configuration.get("KillOnBadExit", "0"))
    wait_s = setting("--wait[= ]|-W ?", "0", "SLURM_WAIT", configuration.get("WaitTime", "0"))
    faults = {
        "no --no-kill": no_kill in ("off", "no"),
        "--kill-on-bad-exit is on": bad_exit not in ("0", "no"),
        f"--wait is {wait_s}": wait_s != "0",
    }
    return [fault for fault, applies in faults.items() if applies]


def _srun_words(environ: Mapping[str, str]) -> list[str] | None:
    """The arguments of the srun that started this step, or None if it cannot be found.

    Slurm does not show a step's flags. Under sbatch, its srun runs on the first node and is known by its port.
    """
    import psutil

    for process in psutil.process_iter(["name", "uids"]):
        if process.info["name"] != "srun" or process.info["uids"].real != os.getuid():
            continue
        with suppress(psutil.Error):
            sockets = getattr(process, "net_connections", None) or process.connections
            if any(str(connection.laddr.port) == environ.get("SLURM_SRUN_COMM_PORT") for connection in sockets("tcp")):
                words = process.cmdline()
                ours = (index for index, word in enumerate(words) if os.path.basename(word) == "ftrun")
                return words[1 : next(ours, None)]
    return None

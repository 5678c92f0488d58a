"""The table of options."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    name: str  # with hyphens, without the leading ones
    value: str | None  # what the help calls its value; None for a switch
    help: str
    short: str | None = None
    from_torchrun: bool = True
    release: int = 1  # an abbreviation keeps the meaning that it had in an earlier one

    @property
    def variables(self) -> tuple[str, ...]:
        """The variables that set it, the strongest first."""
        if self.name in ANSWERED_AT_ONCE:
            return ()
        stem = self.name.upper().replace("-", "_")
        has_pet_form = self.from_torchrun and self.name not in ("logs-specs", "numa-binding")
        return (f"FTRUN_{stem}", f"PET_{stem}") if has_pet_form else (f"FTRUN_{stem}",)


def _ours(name: str, value: str | None, help: str, release: int = 1) -> Option:
    return Option(name, value, help, from_torchrun=False, release=release)


ANSWERED_AT_ONCE = ("help", "version", "print-completion")

GROUPS: dict[str, tuple[Option, ...]] = {
    "What to run": (
        Option("nproc-per-node", "N", "ranks on this node: a number, gpu, cpu, xpu or auto (default 1)"),
        Option("module", None, "the script is a module, as with python -m", short="m"),
        Option("no-python", None, "the script is a program; run it without Python"),
        Option("run-path", None, "run the script with runpy.run_path, in ftrun's own interpreter"),
        Option("role", "NAME", "the role of this node's ranks (default: default)"),
        Option("virtual-local-rank", None, "each rank sees only its own GPU, and LOCAL_RANK=0"),
        Option("numa-binding", "MODE", "bind ranks to CPUs near their GPU: node, socket, exclusive or core-complex"),
    ),
    "Checkpoints": (
        _ours("checkpoint-dir", "DIR", "where the script saves (default: learnt from its first save)"),
        _ours("checkpoint-pattern", "GLOB", "the checkpoints' names, if ftrun does not recognise them"),
        _ours("resume-arg", "TEMPLATE", "arguments to append when there is a checkpoint, with {} for its path"),
        _ours("resume-from", "PATH|none", "roll back to this checkpoint, or start afresh; applied once", release=2),
        _ours("rehearse", None, "kill a rank after the first save, and say whether the script resumed", release=2),
    ),
    "Recovery": (
        Option("max-restarts", "N", "a cap on restarts for the whole job (default: no cap)"),
        _ours(
            "max-restarts-without-progress",
            "N",
            "restarts in a row without a newer checkpoint (default 3, unless --max-restarts is given)",
        ),
        _ours("hang-timeout", "T", "restart when no rank has progressed for this long, or auto (default: off)"),
        _ours("gpu-release-timeout", "T", "how long to wait for GPU memory to come free (default 5m)"),
        _ours("node-timeout", "T", "silence after which a node counts as lost (default 10s)"),
        Option("shutdown-timeout", "T", "how long a rank may take to save when it is stopped (default 30s)"),
        Option("signals-to-handle", "LIST", "signals that stop the job (default SIGTERM,SIGINT,SIGHUP,SIGQUIT)"),
        _ours("health-check", "COMMAND", "a check that this node must pass before each launch"),
        _ours("health-check-timeout", "T", "how long that check may take (default 2m)"),
        _ours("no-standby", None, "always start ranks cold"),
        _ours("no-hook", None, "run nothing of ftrun's inside the ranks", release=2),
    ),
    "Several nodes": (
        Option("nnodes", "N|MIN:MAX", "how many nodes train (default 1)"),
        _ours("node-multiple", "N", "train only on a multiple of this many nodes (default 1)"),
        Option("standalone", None, "one node, whatever the other rendezvous options say"),
        Option("rdzv-backend", "NAME", "static (default), c10d, or etcd, which survives the loss of any node"),
        Option("rdzv-endpoint", "HOST:PORT", "where the agents meet; for etcd, a comma list"),
        Option("rdzv-id", "ID", "the job's id, the same on every node"),
        Option("rdzv-conf", "KEY=VALUE,...", "timeouts and TLS files of the rendezvous"),
        Option("node-rank", "N", "this node's place in the order of nodes"),
        Option("master-addr", "HOST", "static: the address of node 0 (default 127.0.0.1)"),
        Option("master-port", "PORT", "static: the agents' port (default 29500); on one node, the ranks' port"),
        Option("local-addr", "HOST", "this node's address (default: the one that reached the rendezvous)"),
    ),
    "Output and monitoring": (
        Option("log-dir", "DIR", "where logs are kept"),
        Option("redirects", "STREAMS", "to files only: 1 stdout, 2 stderr, 3 both, or by rank as 0:1,1:3", short="r"),
        Option("tee", "STREAMS", "to files and, with a prefix, to the console; values as for --redirects", short="t"),
        Option(
            "log-line-prefix-template", "TEXT", "that prefix, with ${role_name}, ${local_rank}, ${rank}, ${hostname}"
        ),
        Option("local-ranks-filter", "LIST", "show only these local ranks on the console"),
        Option("duplicate-stdout-filters", "LIST", "copy teed stdout lines that hold any of these texts to a file"),
        Option("duplicate-stderr-filters", "LIST", "the same for stderr"),
        Option("logs-specs", "NAME", "a torchrun.logs_specs plug-in, which chooses the log folder"),
        _ours("on-event", "COMMAND", "a notifier that gets each event as JSON on stdin"),
        _ours("debug", None, "print each decision of this agent, with its reason", release=2),
        _ours("metrics-addr", "HOST:PORT", "serve Prometheus metrics there (default: off)"),
    ),
    "Accepted for torchrun's sake, with no effect": (
        Option("monitor-interval", "T", "ftrun hears of a rank's exit at once"),
        Option("start-method", "NAME", "every rank is a process of its own, started afresh"),
        Option("event-log-handler", "NAME", "events go to the journal and to --on-event"),
    ),
    "General": (
        _ours("config", "FILE", "read options from this TOML file"),
        _ours("version", None, "print the version"),
        Option("print-completion", "SHELL", "print a script that completes the options in bash, zsh or tcsh"),
        Option("help", None, "print this help", short="h"),
    ),
}

OPTIONS = {option.name: option for group in GROUPS.values() for option in group}


def nearest(name: str, known: Iterable[str]) -> str:
    import difflib

    return difflib.get_close_matches(name[:100], list(known), n=1, cutoff=0)[0]

"""`ftctl bad-nodes`: the nodes that were at fault lately, as a list for Slurm's --exclude."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable

from ftrun.errors import EXIT_DONE, UsageError
from ftrun.journal.bad_nodes import KEPT_DAYS, BadNodes
from ftrun.schedulers.slurm import control
from ftrun.text import printable
from ftrun.words import duration


def run(args: argparse.Namespace, print_json: Callable[[object], None]) -> int:
    bad_nodes = BadNodes(os.environ)
    if args.forget:
        try:
            bad_nodes.forget(args.forget)
        except FileNotFoundError:
            raise UsageError(f"{args.forget} is not on the list; `ftctl bad-nodes` shows it") from None
        except OSError as error:
            raise UsageError(f"cannot change {bad_nodes.folder}: {error.strerror}") from None
    marks = bad_nodes.all()
    # One home may serve several clusters, and sbatch refuses a name that it does not know.
    known = control.node_names() if marks else None
    exclude = [mark.node for mark in marks if not known or mark.node in known]
    if args.json:
        nodes = [{"node": mark.node, "reason": mark.reason, "at": mark.at} for mark in marks]
        print_json({"format": 1, "nodes": nodes, "exclude": exclude})
        return EXIT_DONE
    for mark in marks:
        ago, elsewhere = duration(max(0, time.time() - mark.at)), mark.node not in exclude
        print(
            printable(f"{mark.node}{' (not of this cluster)' * elsewhere}, {ago} ago: {mark.reason}"), file=sys.stderr
        )
    if not marks:
        print(f"no node was at fault in the last {KEPT_DAYS} days", file=sys.stderr)
    if exclude:
        print(printable(",".join(exclude)))
    return EXIT_DONE

"""The options whose answer depends on this node's GPUs and CPUs."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ftrun.errors import UsageError
from ftrun.launcher.options import table
from ftrun.launcher.options.sources import OptionValues
from ftrun.launcher.options.torch_plugins import accelerator_count, device_count
from ftrun.node.accelerators import numa
from ftrun.node.accelerators.detect import detect_accelerators
from ftrun.node.cpus import cpu_limit
from ftrun.rendezvous.protocol.records import MAX_RANKS_PER_NODE
from ftrun.schedulers.kubernetes import is_in_pod
from ftrun.words import plural


def read_nproc(options: OptionValues, environ: Mapping[str, str], granted_gpus: int, notices: list[str]) -> int:
    default = granted_gpus or int(table.NPROC_PER_NODE.default)
    return options.read(table.NPROC_PER_NODE, lambda text: _nproc(text, environ, notices), default)


def _nproc(text: str, environ: Mapping[str, str], notices: list[str]) -> int:
    if text in ("gpu", "auto"):
        gpus = detect_accelerators(environ)
        count = gpus.count()
        if not count or gpus.may_be_for_graphics:
            by_torch = accelerator_count(text, environ)
            count = count if by_torch is None else by_torch
        if count:
            return count
        if text == "gpu":
            advice = f"check {gpus.tool} and {gpus.visible_variable}"
            raise ValueError(f"a number, cpu or auto, as no GPU is visible ({advice})")
    if text in ("cpu", "auto"):
        return _cpus(environ, notices)
    if text.isidentifier():
        ranks = device_count(text)
    else:
        ranks = int(text) if text.strip().isdecimal() and len(text) < 20 else 0
    if not 0 < ranks <= MAX_RANKS_PER_NODE:
        raise ValueError(f"a number from 1 to {MAX_RANKS_PER_NODE}, cpu, auto, or a kind of device that this node has")
    return ranks


def _cpus(environ: Mapping[str, str], notices: list[str]) -> int:
    visible, limit = len(os.sched_getaffinity(0)), cpu_limit()
    if limit is None or limit >= visible:
        return visible
    if not is_in_pod(environ):  # keep torchrun's world size
        notices.append(
            f"starting {plural(visible, 'rank')}, one for each visible CPU, though the CPU limit is {limit:g}; "
            "give --nproc-per-node a number to start fewer"
        )
        return visible
    ranks = max(1, int(limit))
    notices.append(f"starting {plural(ranks, 'rank')}: {visible} CPUs are visible, but the CPU limit is {limit:g}")
    return ranks


def read_virtual_local_rank(options: OptionValues, nproc: int, environ: Mapping[str, str]) -> bool:
    if not options[table.VIRTUAL_LOCAL_RANK]:
        return False
    gpus = detect_accelerators(environ)
    if (visible := environ.get(gpus.visible_variable)) is None:
        count, where = gpus.count() or nproc, "this node has"
    else:
        count, where = sum(bool(item.strip()) for item in visible.split(",")[:nproc]), f"{gpus.visible_variable} lists"
    if count < nproc:
        raise UsageError(
            f"{options.origin(table.VIRTUAL_LOCAL_RANK)} needs a GPU for each of {nproc} rank(s), "
            f"but {where} {count}; lower --nproc-per-node"
        )
    return True


def read_rank_cpus(
    options: OptionValues, nproc: int, environ: Mapping[str, str], notices: list[str]
) -> tuple[frozenset[int], ...]:
    if (mode := options[table.NUMA_BINDING]) is None:
        return ()
    try:
        return numa.cpus_by_gpu(mode, detect_accelerators(environ).pci_addresses(), nproc, os.sched_getaffinity(0))
    except numa.CannotBind as why:
        notices.append(f"--numa-binding={mode} has no effect, and the ranks run unbound: {why}")
        return ()

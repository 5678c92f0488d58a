"""What Slurm adds to the options, and the mistakes that show in the two together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ftrun.errors import UsageError
from ftrun.launcher.options import values
from ftrun.launcher.options.sources import OptionValues
from ftrun.rendezvous.addresses import is_loopback
from ftrun.schedulers.slurm.step import Step, number, read_step
from ftrun.settings import Rendezvous, SlurmMeeting

_ONE_TASK = "use --ntasks-per-node=1, since ftrun starts the ranks"


def step_to_meet_in(options: OptionValues, environ: Mapping[str, str]) -> Step | None:
    """The step, if the options leave it to Slurm where the agents meet."""
    if "rdzv-endpoint" in options or "master-addr" in options or options.switch("standalone"):
        return None
    backend, most = options.read("rdzv-backend", str, None), options.read("nnodes", values.node_range, (0, 0))[1]
    if most == 1 or not (backend is None or (backend == "c10d" and most)):
        return None
    step = read_step(environ)
    if step and len(step.nodes) == 1 and ("node-rank" in options or "master-port" in options):
        return None  # agents that were placed by hand
    if step and step.tasks > len(step.nodes):
        raise UsageError(
            f"srun started {step.tasks} tasks on {len(step.nodes)} node(s), and each would start ranks of its own; "
            f"{_ONE_TASK} (or --standalone, for separate jobs)"
        )
    return step


def from_step(base: Rendezvous, options: OptionValues, step: Step) -> Rendezvous:
    """The store stays open: slurm.meeting settles it with the other nodes."""
    return replace(
        base,
        job_id=base.job_id if "rdzv-id" in options else step.job_id,
        node_rank=step.node_index if base.node_rank is None else base.node_rank,
        node_name=step.node,
        expected_nodes=len(step.nodes),
        endpoint_option="--master-port",
        slurm=SlurmMeeting(
            step,
            size_given="nnodes" in options,
            tcp_only="rdzv-backend" in options,
            port=options.read("master-port", values.port, 0),
        ),
    )


def beside_options(
    rendezvous: Rendezvous, options: OptionValues, environ: Mapping[str, str], notices: list[str]
) -> Rendezvous:
    """For a command line that says itself where to meet."""
    step = read_step(environ)
    if step is None:
        _check_for_srun(rendezvous, options, environ, notices)
        return rendezvous
    nodes = len(step.nodes)
    if step.tasks > max(nodes, rendezvous.max_nodes) and not options.switch("standalone"):
        notices.append(f"srun started {step.tasks} tasks on {nodes} node(s), and each is an ftrun; {_ONE_TASK}")
    elif nodes > 1 and rendezvous.store == "memory":
        notices.append(f"these options mean one node, so each of the step's {nodes} nodes runs a job of its own")
    if nodes > 1 and rendezvous.store != "memory" and not (rendezvous.static and rendezvous.is_host):
        _check_loopback(rendezvous, step, notices)
    if rendezvous.store == "etcd" and "rdzv-id" not in options:
        rendezvous = replace(rendezvous, job_id=step.job_id)
    if rendezvous.node_rank is None and step.tasks == nodes > 1 and rendezvous.max_nodes > 1:
        rendezvous = replace(rendezvous, node_rank=step.node_index)
    return replace(rendezvous, node_name=step.node)


def _check_for_srun(
    rendezvous: Rendezvous, options: OptionValues, environ: Mapping[str, str], notices: list[str]
) -> None:
    nodes = number(environ, "SLURM_JOB_NUM_NODES")
    if nodes < 2 or options.switch("standalone"):
        return
    problem = f"this Slurm job has {nodes} nodes, but ftrun was started on only this one; put srun before it"
    if rendezvous.min_nodes > 1 and not any(name in options for name in ("rdzv-endpoint", "master-addr", "node-rank")):
        raise UsageError(problem)
    notices.append(problem)


def _check_loopback(rendezvous: Rendezvous, step: Step, notices: list[str]) -> None:
    host = rendezvous.endpoints[0].host
    if not is_loopback(host):
        return
    from ftrun.rendezvous.stores.contract import Endpoint
    from ftrun.rendezvous.stores.tcp.tcp_ports import own_address
    from ftrun.schedulers.slurm.control import address_of

    problem = (
        f"the rendezvous is at {host}, a loopback address, but the step has {len(step.nodes)} nodes; "
        f"name {step.nodes[0]} instead, or drop the rendezvous options"
    )
    if rendezvous.store == "tcp" and step.node_index and not own_address(Endpoint(address_of(step.nodes[0]), 0)):
        raise UsageError(problem)
    # The first node may mean it, several nodes may share one machine, and each may run a proxy of etcd.
    notices.append(problem)

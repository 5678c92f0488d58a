"""On several nodes the doctor is an ftrun job with one rank on each, so it meets the way that training will."""

from __future__ import annotations

import os
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from ftrun.ctl.doctor.findings import Finding
from ftrun.ctl.doctor.peers import PeerGroup, Roster, connect_ranks
from ftrun.ctl.doctor.run import NODES_FIX, DoctorResult, DoctorRun, Wishes, examine_etcd
from ftrun.errors import EXIT_SIGNAL_BASE, LaunchError
from ftrun.launcher.library import launch
from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.schedulers.slurm import control
from ftrun.schedulers.slurm.step import SlurmStep
from ftrun.settings import ETCD_PASSWORD_VARIABLE, ETCD_USER_VARIABLE, Rendezvous

_PORTS = range(19000, 20000)  # below those of training jobs
_JOB_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",  # a node with a bad GPU must still get to tell of it
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # rank 0 listens on MASTER_PORT itself
}


def examine(wishes: Wishes) -> DoctorResult:
    """Run the checks, on this node alone or as a job on all nodes."""
    known = examine_etcd(wishes)  # here, since ranks are not given etcd's password
    if wishes.nodes > 1 and wishes.step:
        meeting, conf = _in_step(wishes.step)
    elif wishes.nodes > 1 and wishes.etcd:
        meeting, conf = _on_etcd(wishes.etcd)
    else:
        return _alone(wishes, known, Finding("nodes", "skip", "only this node is checked; srun checks them all"))
    conf |= {"last_call_timeout": wishes.timeout_s, "read_timeout": wishes.timeout_s}
    options = {"nnodes": (1, wishes.nodes), "rdzv_conf": conf, "log_dir": os.devnull, "max_restarts": 0, **meeting}
    cwd = os.getcwd()
    try:
        with _without_user_options() as hidden:
            args = replace(wishes, etcd=None), known, cwd, hidden
            results: list[DoctorResult] = list(launch(_as_rank, args, no_hook=True, **options).values())
        why = "the others went on without it"
    except LaunchError as error:
        if error.exit_code > EXIT_SIGNAL_BASE:
            raise SystemExit(error.exit_code) from None
        results, why = [], str(error)
    except OSError as error:  # no temporary folder
        results, why = [], f"cannot start the checks: {error}"
    return results[0] if results else _alone(wishes, known, Finding("nodes", "fail", why, NODES_FIX, (wishes.node,)))


def _alone(wishes: Wishes, known: list[Finding], why: Finding) -> DoctorResult:
    return DoctorRun(wishes, PeerGroup(Roster([wishes.node], ["127.0.0.1"])), known).run(why)


def _in_step(step: SlurmStep) -> tuple[dict[str, object], dict[str, object]]:
    """The options and the --rdzv-conf with which the doctor's job meets in a Slurm step."""
    name = f"doctor.{step.cluster}.{step.job}.{step.requeues}.{step.number}"
    first = Endpoint(control.address_of(step.nodes[0]), _PORTS[zlib.crc32(name.encode()) % len(_PORTS)])
    options = {"rdzv_backend": "c10d", "rdzv_endpoint": str(first), "rdzv_id": name, "node_rank": step.node_index}
    return options, {"is_host": int(step.node_index == 0)}


def _on_etcd(etcd: Rendezvous) -> tuple[dict[str, object], dict[str, object]]:
    login, endpoints = etcd.credentials, ",".join(map(str, etcd.endpoints))
    files = {"ca_cert": login.ca_cert, "cert": login.cert, "key": login.key}
    conf: dict[str, object] = {"etcd_prefix": etcd.etcd_prefix, "protocol": "https" if login.tls else "http"}
    conf |= {name: path for name, path in files.items() if path}
    return {"rdzv_backend": "etcd", "rdzv_endpoint": endpoints, "rdzv_id": f"ftctl-doctor.{etcd.job_id}"}, conf


@contextmanager
def _without_user_options() -> Iterator[dict[str, str | None]]:
    """Hide the user's pyproject.toml and FTRUN_ variables from the doctor's job, and give the variables as they were.

    Those options are for training, and may name checkpoints to repair or commands to run. ftrun's own lines are hidden
    too, as the findings tell what matters.
    """
    login = ETCD_USER_VARIABLE, ETCD_PASSWORD_VARIABLE
    changes = dict.fromkeys(name for name in os.environ if name.startswith("FTRUN_") and name not in login)
    changes |= _JOB_VARIABLES
    before, cwd, stderr = {name: os.environ.get(name) for name in changes}, os.getcwd(), os.dup(2)
    with tempfile.TemporaryDirectory(prefix="ftctl-doctor-") as empty, open(os.devnull, "wb") as nowhere:
        try:
            os.chdir(empty)
            os.dup2(nowhere.fileno(), 2)
            _set_variables(changes)
            yield before
        finally:
            _set_variables(before)
            os.dup2(stderr, 2)
            os.close(stderr)
            os.chdir(cwd)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _as_rank(wishes: Wishes, known: list[Finding], cwd: str, variables: Mapping[str, str | None]) -> DoctorResult:
    """What each rank of the doctor's job runs: connect to the others, note who is missing, and do the checks."""
    os.chdir(cwd)
    _set_variables(variables)
    try:
        group = connect_ranks(wishes.node, os.environ, wishes.timeout_s)
    except OSError as error:
        summary = f"cannot connect to the other nodes: {error}"
        return _alone(wishes, known, Finding("nodes", "fail", summary, NODES_FIX, (wishes.node,)))
    present = group.roster.names
    if wishes.step:
        absent = [node for node in wishes.step.nodes if node not in present]
    else:
        absent = [f"node {number} of {wishes.nodes}" for number in range(len(present) + 1, wishes.nodes + 1)]
    if absent:
        summary = f"did not reach {present[0]} in {wishes.timeout_s:g} s"
        attendance = Finding("nodes", "fail", summary, NODES_FIX, tuple(absent))
    else:
        attendance = Finding("nodes", "ok", f"all {len(present)} nodes reach {present[0]}")
    return DoctorRun(wishes, group, known).run(attendance)

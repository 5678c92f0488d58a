"""How the agents of one srun come to share a store, before any of them starts.

The first node decides, and writes the record. It picks etcd if the first three nodes each offer to run a member, which
also proves that they share the folder. Otherwise it hosts the store, on a port that the others can work out without
any record.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import itertools
import os
import re
import subprocess
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ftrun.errors import MachineError, UsageError
from ftrun.node.ports import PortReservation
from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.schedulers.slurm import control
from ftrun.schedulers.slurm import record as records
from ftrun.schedulers.slurm.record import ETCD_MEMBERS, RECORD_FILE, Offer, StepRecord
from ftrun.schedulers.slurm.step import SlurmStep
from ftrun.settings import Settings

_RESERVES = 3  # the nodes after the members, each of which may replace one
OFFER_WAIT_S = 20.0
_ETCD = "etcd 3.4 or later"
_STATE_FIX = "set XDG_STATE_HOME to a folder that all nodes share"
_PORTS = range(20000, 29000)  # below the ephemeral ones, and below torchrun's
_RECORD_FIRST_S = 2.0
_ANNOUNCE_AFTER_S = 10.0


class Meeting:
    """One node's part in agreeing on the store. The result is a StepRecord in a folder that all nodes share."""

    def __init__(
        self, settings: Settings, step: SlurmStep, environ: Mapping[str, str], say: Callable[[str], None]
    ) -> None:
        assert settings.rendezvous.meeting
        self._rendezvous, self._wishes = settings.rendezvous, settings.rendezvous.meeting
        self._step, self._environ, self._say = step, environ, say
        # Every node of the step works out the same name, and so the same folder and port, without asking the others.
        name = f"{self._step.cluster}.{self._step.job}.{self._step.requeues}.{self._step.number}"
        if self._rendezvous.max_nodes > 1:
            name += f".{_next_turn(name, self._step)}"
        self.folder = records.records_folder(environ) / name
        self._port = self._wishes.port or _PORTS[zlib.crc32(name.encode()) % len(_PORTS)]
        command = settings.command
        # By this digest a later step, as on a repaired node, finds the running job that has the same command.
        self._digest = hashlib.sha256(ascii((command.target, command.args, os.getcwd())).encode()).hexdigest()

    def hold(self) -> StepRecord | None:
        """Return the record that says where the agents meet, or None for a node that trains alone. This blocks."""
        if self._step.node_index:
            return self._follow()
        record = self._running_job()
        if record is None and self._rendezvous.max_nodes > 1:
            record = self._found_job()
        # The record is written only for the other nodes of this step, or for later steps that may join its job.
        if record is None or (record.step != self._step.number and len(self._step.nodes) == 1):
            return record
        try:
            records.make_folder(self.folder)
            records.write(self.folder / RECORD_FILE, record)
        except OSError as error:
            if record.store == "etcd" or record.endpoints[0].port != self._port:
                raise MachineError(f"cannot write to {self.folder}: {error.strerror}; {_STATE_FIX}") from None
        return record

    def _running_job(self) -> StepRecord | None:
        """The record of a job in another step that this step is too small to be, and so is meant to join."""
        wanted, nodes = self._rendezvous, len(self._step.nodes)
        needs_company = nodes < wanted.min_nodes
        # An srun from outside the allocation is told neither the cluster's name nor the number of requeues.
        candidates = [
            record
            for record in records.find_records(self._environ, f"*.{self._step.job}.*.*.*")
            if record.step != self._step.number and nodes < record.max_nodes
            if wanted.job_id in (record.job_id, self._step.job_id)
            if not self._wishes.size_given
            or (record.min_nodes, record.max_nodes) == (wanted.min_nodes, wanted.max_nodes)
            if needs_company or record.command_digest == self._digest
        ]
        for record in sorted(candidates, key=lambda found: found.command_digest != self._digest):
            if record.answers():
                self._say(f"joining the job that step {self._step.job}.{record.step} started")
                return record
        if needs_company:
            raise UsageError(
                f"--nnodes asks for at least {wanted.min_nodes} nodes, but this step has {nodes}, and no other step "
                f"runs such a job to join; give the job and srun --nodes={wanted.min_nodes} or more"
            )
        return None

    def _found_job(self) -> StepRecord:
        """Choose the store for a new job: etcd if that can be done, and otherwise a store on this node."""
        step = self._step
        hosts = control.addresses_of(step.nodes[: ETCD_MEMBERS + _RESERVES])
        record = self._on_tcp_store(hosts[0])
        try:
            outcome = self._why_no_etcd() or self._on_etcd(record, hosts)
        except OSError as error:
            outcome = f"{self.folder} cannot be written ({error.strerror})"
        if isinstance(outcome, StepRecord):
            return outcome
        self._say(f"the agents meet in a store on {step.node}, so the job cannot outlive that node: {outcome}")
        try:
            PortReservation("", self._port).release()
        except OSError:
            if not self._wishes.port:
                return replace(record, endpoints=(Endpoint(hosts[0], _reserve_port()),))
        return record

    def _why_no_etcd(self) -> str | None:
        if self._wishes.tcp_only:
            return "--rdzv-backend asks for it"
        if len(self._step.nodes) < ETCD_MEMBERS:
            return f"etcd would need {ETCD_MEMBERS} nodes"
        return None if etcd_version() else f"{_ETCD} is not on PATH"

    def _on_etcd(self, record: StepRecord, hosts: list[str]) -> StepRecord | str:
        """Collect the other nodes' offers, and return the record for etcd.

        If etcd cannot be used, return the reason.
        """
        self._offer()
        from ftrun.schedulers.slurm.keys import new_key

        deadline, offers = time.monotonic() + OFFER_WAIT_S, []
        for index, node in enumerate(self._step.nodes[:ETCD_MEMBERS]):
            while (offer := records.read(self.folder / f"offer.{index}", Offer)) is None:
                if time.monotonic() > deadline:
                    return f"{node} is late, or does not share {self.folder.parent}"
                time.sleep(0.05)
            if not offer.client_port:
                return f"{_ETCD} is not on PATH on {node}"
            offers.append(offer)
        # Reserves make no offer, so that nobody waits for them. One whose ports are taken does not serve.
        for reserve in range(len(hosts) - ETCD_MEMBERS):
            port = _PORTS[(self._port + 2 * reserve) % (len(_PORTS) - 1)]
            offers.append(Offer(port, port + 1))
        for name, content in zip(("cert.pem", "key.pem"), new_key(hosts), strict=True):
            records.write(self.folder / name, content)
        return replace(
            record,
            store="etcd",
            endpoints=tuple(Endpoint(host, offer.client_port) for host, offer in zip(hosts, offers, strict=True)),
            peers=tuple(Endpoint(host, offer.peer_port) for host, offer in zip(hosts, offers, strict=True)),
            cert_file=str(self.folder / "cert.pem"),
            key_file=str(self.folder / "key.pem"),
        )

    def _offer(self) -> None:
        offer = Offer(_reserve_port(), _reserve_port()) if etcd_version() else Offer()
        records.make_folder(self.folder)
        records.write(self.folder / f"offer.{self._step.node_index}", offer)

    def _follow(self) -> StepRecord:
        """Wait for the first node's record.

        Without a shared folder, find its store at the port that follows from the step.
        """
        step, wanted = self._step, self._rendezvous
        if step.node_index < ETCD_MEMBERS <= len(step.nodes):
            with suppress(OSError):
                self._offer()
        began, announced, guess = time.monotonic(), step.node_index > 1, None
        while (record := records.read(self.folder / RECORD_FILE, StepRecord)) is None:
            waited_s = time.monotonic() - began
            if waited_s > _RECORD_FIRST_S and not records.read(self.folder / "offer.0", Offer):
                guess = guess or self._on_tcp_store(control.address_of(step.nodes[0]))
                if guess.answers():
                    return records.read(self.folder / RECORD_FILE, StepRecord) or guess
            # A step that is too small only ever joins, which its first node settles at once.
            if waited_s > (OFFER_WAIT_S if len(step.nodes) < wanted.min_nodes else wanted.join_timeout_s):
                raise MachineError(f"{step.nodes[0]} set up no rendezvous in {waited_s:.0f} s; see its output")
            if waited_s > _ANNOUNCE_AFTER_S and not announced:
                announced = True
                self._say(f"waiting for {step.nodes[0]} to set up the rendezvous")
            time.sleep(min(0.05 + waited_s / 20, 1))
        return record

    def _on_tcp_store(self, host: str) -> StepRecord:
        step, wanted = self._step, self._rendezvous
        return StepRecord(
            job_id=wanted.job_id,
            store="tcp",
            endpoints=(Endpoint(host, self._port),),
            step=step.number,
            nodes=step.nodes,
            min_nodes=wanted.min_nodes,
            max_nodes=wanted.max_nodes,
            command_digest=self._digest,
            cluster=step.cluster,
            requeues=step.requeues,
        )


@functools.cache
def etcd_version() -> tuple[int, int] | None:
    """The version of the etcd on PATH, or None if there is none or it is too old."""
    try:
        answer = subprocess.run(["etcd", "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(rb"etcd Version: (\d+)\.(\d+)", answer.stdout)
    return version if found and (version := (int(found[1]), int(found[2]))) >= (3, 4) else None


def _next_turn(step_name: str, step: SlurmStep) -> int:
    """How often ftrun has run on this node in this step, as under `srun sh -c 'ftrun a.py; ftrun b.py'`."""
    for turn in itertools.count():
        try:
            Path(tempfile.gettempdir(), f".ftrun-{step_name}.{step.node_index}.{turn}").touch(0o600, exist_ok=False)
        except FileExistsError:
            continue
        except OSError:
            pass
        break
    return turn


def _reserve_port() -> int:
    reservation = PortReservation("")
    atexit.register(reservation.release)  # its server starts only after the meeting
    return reservation.port

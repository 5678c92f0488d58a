"""The private folder through which a step's agents agree on a rendezvous, and from which later comers learn it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from ftrun.decoding import MALFORMED
from ftrun.errors import UsageError
from ftrun.journal.places import index_folder
from ftrun.rendezvous.stores.contract import Credentials, Endpoint

FORMAT_VERSION = 1
ETCD_MEMBERS = 3
RECORD_FILE = "rendezvous.json"
T = TypeVar("T")


class Versioned(msgspec.Struct, frozen=True, kw_only=True):
    """The base of each file that Slurm's tasks leave for each other."""

    format: int = FORMAT_VERSION


class Offer(Versioned, frozen=True):
    """A node's word that it can run a member of etcd on these ports. With none, it cannot."""

    client_port: int = 0
    peer_port: int = 0


class StepRecord(Versioned, frozen=True, kw_only=True):
    """Where the agents of a step meet, as its first node has decided."""

    job_id: str
    store: Literal["etcd", "tcp"]
    endpoints: tuple[Endpoint, ...]  # by node; beyond etcd's first members come those that may replace one
    peers: tuple[Endpoint, ...] = ()  # where etcd's members reach each other
    cert_file: str | None = None  # both the authority and the client's certificate
    key_file: str | None = None
    step: int  # the one whose nodes serve the store
    nodes: tuple[str, ...]
    min_nodes: int
    max_nodes: int
    command_digest: str
    # An srun from outside the allocation is told neither of these.
    cluster: str | None = None
    requeues: int = 0

    @property
    def credentials(self) -> Credentials:
        return Credentials(tls=bool(self.key_file), ca_cert=self.cert_file, cert=self.cert_file, key=self.key_file)

    def answers(self) -> bool:
        """Whether the store is still there. A record outlives a step that was killed outright."""
        from ftrun.rendezvous.stores.tcp.sockets import knock

        for endpoint in self.endpoints:
            with suppress(OSError):
                knock(endpoint)
                return True
        return False


def records_folder(environ: Mapping[str, str]) -> Path:
    """Holds a folder named CLUSTER.JOB.REQUEUES.STEP.TURN for each ftrun that runs under srun."""
    return index_folder(environ) / ".slurm"


def find_records(environ: Mapping[str, str], pattern: str = "*") -> list[StepRecord]:
    """The records whose folder's name matches the pattern, the latest step first."""
    found = (read(folder / RECORD_FILE, StepRecord) for folder in records_folder(environ).glob(pattern))
    return sorted(filter(None, found), key=lambda record: -record.step)


def make_folder(folder: Path) -> None:
    for path in reversed((folder, *folder.parents[:2])):
        path.mkdir(0o700, parents=True, exist_ok=True)


def read(path: Path, kind: type[T]) -> T | None:
    """Read a stored file. Returns None unless it is there, whole, and this user's own."""
    with suppress(OSError, *MALFORMED):
        if path.name in os.listdir(path.parent):  # listing makes NFS forget that the file was missing
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_uid == os.getuid():
                    data = file.read()
                    if (found := msgspec.json.decode(data, type=Versioned).format) != FORMAT_VERSION:
                        raise UsageError(
                            f"{path} has format {found} and this ftrun reads format {FORMAT_VERSION}; "
                            "run the same ftrun on every node"
                        )
                    return msgspec.json.decode(data, type=kind)
    return None


def write(path: Path, content: bytes | msgspec.Struct) -> None:
    staged = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    with open(staged, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content if isinstance(content, bytes) else msgspec.json.encode(content))
    staged.replace(path)

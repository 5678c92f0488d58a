"""This node's member of the job's own etcd. As the guard's child, it outlives the agent and no teardown sees it."""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from ftrun.node.ports import PortReservation
from ftrun.node.processes import tree
from ftrun.rendezvous.addresses import is_loopback
from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.schedulers.slurm import record as records
from ftrun.schedulers.slurm.etcd_calls import EtcdCalls
from ftrun.schedulers.slurm.etcd_reserve import Reserve
from ftrun.schedulers.slurm.record import ETCD_MEMBERS, StepRecord
from ftrun.text import say

_FOLDER_PREFIX = "ftrun-etcd-"
_ABANDONED_AFTER_S = 60.0
_NO_QUORUM_S = 5.0
_POLL_S = 0.2
_PORT_POLL_S = 2.0
_DEATH_S = 5.0

# As variables, because etcd only warns of one that its version does not know.
_TUNING = {
    "ETCD_UNSAFE_NO_FSYNC": "true",  # a member never restarts, and a busy disk must not stall it
    "ETCD_AUTO_COMPACTION_MODE": "revision",
    "ETCD_AUTO_COMPACTION_RETENTION": "10000",
    "ETCD_SNAPSHOT_COUNT": "10000",
    "ETCD_MAX_WALS": "2",
    "ETCD_PRE_VOTE": "true",
    "GOMAXPROCS": "2",
}


class EtcdMember:
    """An etcd process on this node. For a reserve, the process waits, and becomes etcd only when a member is lost."""

    def __init__(self, record: StepRecord, index: int, version: tuple[int, int], as_reserve: bool) -> None:
        """Start the process. Raises OSError."""
        assert record.cert_file and record.key_file
        _remove_abandoned_folders()
        self._record, self._index, self._version, self._as_reserve = record, index, version, as_reserve
        self._endpoint, self._peer = record.endpoints[index], record.peers[index]
        self._folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX))
        self._lock = os.open(self._folder, os.O_RDONLY)
        self._has_ended = False
        try:
            with suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # etcd reads the key for each connection, and must not wait for a network file system then.
            self._cert, self._key = self._folder / "cert.pem", self._folder / "key.pem"
            records.write(self._cert, Path(record.cert_file).read_bytes())
            records.write(self._key, Path(record.key_file).read_bytes())
            self._calls = EtcdCalls(self._cert, self._key)
            self._pid = os.fork()
        except OSError:
            self._remove_folder()
            raise
        if self._pid == 0:
            self._become_etcd()

    def _become_etcd(self) -> NoReturn:
        try:
            tree.die_with_parent()
            os.setsid()
            for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):  # Slurm may send them to every process
                signal.signal(number, signal.SIG_IGN)
            members = self._await_place() if self._as_reserve else range(ETCD_MEMBERS)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(self._folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 1)
            os.dup2(1, 2)
            os.execvpe("etcd", self._command(members), _environment(self._version))
        except Exception as error:
            say(f"{self._record.nodes[self._index]} cannot run a member of the job's etcd: {error}")
        finally:
            os._exit(1)

    def _await_place(self) -> Iterable[int]:
        with ExitStack() as reservations:
            for port in (self._endpoint.port, self._peer.port):
                reservations.callback(_await_port(port).release)
            members = Reserve(self._record, self._index, self._calls).await_place()
        say(f"{self._record.nodes[self._index]} takes the place of a lost member of the job's etcd")
        return members

    def _command(self, members: Iterable[int]) -> list[str]:
        cluster = ",".join(f"m{member}=https://{self._record.peers[member]}" for member in members)
        command = [
            "etcd",
            f"--name=m{self._index}",
            f"--data-dir={self._folder / 'data'}",
            f"--initial-cluster={cluster}",
            f"--initial-cluster-state={'existing' if self._as_reserve else 'new'}",
            f"--advertise-client-urls=https://{self._endpoint}",
            f"--listen-client-urls=https://{_listening(self._endpoint)}",
            f"--initial-advertise-peer-urls=https://{self._peer}",
            f"--listen-peer-urls=https://{_listening(self._peer)}",
        ]
        for side in ("--", "--peer-"):
            command += [f"{side}cert-file={self._cert}", f"{side}key-file={self._key}"]
            command += [f"{side}trusted-ca-file={self._cert}", f"{side}client-cert-auth"]
        return command

    def is_reserve(self) -> bool:
        """Whether this is a reserve that has not taken a member's place so far."""
        return self._as_reserve and not (self._folder / "log").exists()

    def _is_running(self) -> bool:
        try:
            self._has_ended = self._has_ended or os.waitpid(self._pid, os.WNOHANG)[0] != 0
        except ChildProcessError:  # the guard reaps whatever ends while the agent runs
            self._has_ended = True
        return not self._has_ended

    def last_words(self) -> str | None:
        """The last line of etcd's log once it has ended, or None while it runs."""
        if self._is_running():
            return None
        with suppress(OSError):
            return (self._folder / "log").read_text(errors="replace").strip().rpartition("\n")[2][-300:]
        return ""

    def serve_while_needed(self, members_prefix: bytes, give_up: Callable[[], bool]) -> None:
        """Returns once no agent is left, or this member is of no use to them."""
        answered_at = time.monotonic()
        while self._is_running() and not give_up() and time.monotonic() < answered_at + _NO_QUORUM_S:
            agents = self._calls.count(self._endpoint, members_prefix)
            answered_at = answered_at if agents is None else time.monotonic()
            time.sleep(_POLL_S)  # also lets the last agent finish its goodbye
            if agents == 0:
                return

    def stop(self) -> None:
        if self._is_running():
            os.kill(self._pid, signal.SIGKILL)
        deadline = time.monotonic() + _DEATH_S
        while self._is_running() and time.monotonic() < deadline:
            time.sleep(0.005)
        self._remove_folder()

    def _remove_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self._lock)


def _await_port(port: int) -> PortReservation:
    """Reserve this port as soon as it is free. The member that this node ran in an earlier step may still have it."""
    while True:
        with suppress(OSError):
            return PortReservation("", port)
        time.sleep(_PORT_POLL_S)


def _environment(version: tuple[int, int]) -> dict[str, str]:
    env = {"PATH": os.environ.get("PATH", os.defpath), **_TUNING}  # no proxy, and no ETCD_* of the user's
    # A node may call from any of its addresses. 3.6 renamed this, and refuses the two names together.
    env[f"ETCD_{'' if version >= (3, 6) else 'EXPERIMENTAL_'}PEER_SKIP_CLIENT_SAN_VERIFICATION"] = "true"
    if os.uname().machine == "aarch64":
        env["ETCD_UNSUPPORTED_ARCH"] = "arm64"
    return env


def _listening(endpoint: Endpoint) -> Endpoint:
    return endpoint if is_loopback(endpoint.host) else Endpoint("0.0.0.0", endpoint.port)  # to Go, IPv6 as well


def _remove_abandoned_folders() -> None:
    """Remove the folders of members that were killed along with their guard. Each holds over 100 MB."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}{'?' * 8}"):
        with suppress(OSError):
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(fd)
                ours = status.st_uid == os.getuid() and (folder / "key.pem").exists()
                # A shared file system may not show other nodes' locks.
                local = status.st_dev == os.stat("/tmp").st_dev
                if ours and local and time.time() > status.st_mtime + _ABANDONED_AFTER_S:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(fd)

"""This node's member of the job's own etcd. As the guard's child, it outlives the agent and no teardown sees it."""

from __future__ import annotations

import base64
import fcntl
import http.client
import json
import os
import shutil
import signal
import ssl
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ftrun.node.processes import tree
from ftrun.rendezvous.addresses import is_loopback
from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.schedulers.slurm import record as records
from ftrun.schedulers.slurm.record import StepRecord

_FOLDER_PREFIX = "ftrun-etcd-"
_ABANDONED_AFTER_S = 60.0
_NO_QUORUM_S = 5.0
_POLL_S = 0.2

# As variables, because etcd only warns of one that its version does not know.
_TUNING = {
    "ETCD_UNSAFE_NO_FSYNC": "true",  # a member never restarts, and a busy disk must not stall it
    "ETCD_AUTO_COMPACTION_MODE": "revision",
    "ETCD_AUTO_COMPACTION_RETENTION": "10000",
    "ETCD_SNAPSHOT_COUNT": "10000",
    "ETCD_MAX_WALS": "2",
    "ETCD_PRE_VOTE": "true",
    "ETCD_EXPERIMENTAL_PEER_SKIP_CLIENT_SAN_VERIFICATION": "true",  # a node may call from any of its addresses
    "GOMAXPROCS": "2",
}


class EtcdMember:
    def __init__(self, record: StepRecord, index: int) -> None:
        """Starts it. Raises OSError."""
        assert record.cert_file and record.key_file
        _remove_abandoned_folders()
        self._endpoint = record.endpoints[index]
        self._folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX))
        self._lock = os.open(self._folder, os.O_RDONLY)
        try:
            with suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # etcd reads the key for each connection, and must not wait for a network file system then.
            self._cert, self._key = self._folder / "cert.pem", self._folder / "key.pem"
            records.write(self._cert, Path(record.cert_file).read_bytes())
            records.write(self._key, Path(record.key_file).read_bytes())
            self._process = self._start(record, index)
        except OSError:
            self._remove_folder()
            raise

    def _start(self, record: StepRecord, index: int) -> subprocess.Popen[bytes]:
        def prepare() -> None:
            tree.die_with_parent()
            signal.signal(signal.SIGHUP, signal.SIG_IGN)

        cluster = ",".join(f"m{each}=https://{peer}" for each, peer in enumerate(record.peers))
        command = [
            "etcd",
            f"--name=m{index}",
            f"--data-dir={self._folder / 'data'}",
            f"--initial-cluster={cluster}",
            f"--advertise-client-urls=https://{self._endpoint}",
            f"--listen-client-urls=https://{_listening(self._endpoint)}",
            f"--initial-advertise-peer-urls=https://{record.peers[index]}",
            f"--listen-peer-urls=https://{_listening(record.peers[index])}",
        ]
        for side in ("--", "--peer-"):
            command += [f"{side}cert-file={self._cert}", f"{side}key-file={self._key}"]
            command += [f"{side}trusted-ca-file={self._cert}", f"{side}client-cert-auth"]
        env = {"PATH": os.environ.get("PATH", os.defpath), **_TUNING}  # no proxy, and no ETCD_* of the user's
        if os.uname().machine == "aarch64":
            env["ETCD_UNSUPPORTED_ARCH"] = "arm64"
        with open(self._folder / "log", "ab") as log:
            return subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=prepare,
            )

    def last_words(self) -> str | None:
        """None while it runs."""
        if self._process.poll() is None:
            return None
        with suppress(OSError):
            return (self._folder / "log").read_text(errors="replace").strip().rpartition("\n")[2][-300:]
        return ""

    def serve_while_needed(self, members_prefix: bytes, give_up: Callable[[], bool]) -> None:
        """Returns once no agent is left, or this member is of no use to them."""
        answered_at = time.monotonic()
        while self._process.poll() is None and not give_up() and time.monotonic() < answered_at + _NO_QUORUM_S:
            agents = self._count(members_prefix)
            answered_at = answered_at if agents is None else time.monotonic()
            time.sleep(_POLL_S)  # also lets the last agent finish its goodbye
            if agents == 0:
                return

    def _count(self, prefix: bytes) -> int | None:
        key, end = (base64.b64encode(bound).decode() for bound in (prefix, prefix[:-1] + b"0"))
        request = json.dumps({"key": key, "range_end": end, "count_only": True, "serializable": True})
        with suppress(OSError, ValueError, http.client.HTTPException):
            tls = ssl.create_default_context(cafile=self._cert)
            tls.load_cert_chain(self._cert, self._key)
            connection = http.client.HTTPSConnection(self._endpoint.host, self._endpoint.port, timeout=2, context=tls)
            try:
                connection.request("POST", "/v3/kv/range", request, {"Grpc-Metadata-hasleader": "true"})
                reply = connection.getresponse()
                return int(json.load(reply).get("count", 0)) if reply.status == 200 else None
            finally:
                connection.close()
        return None

    def stop(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._remove_folder()

    def _remove_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self._lock)


def _listening(endpoint: Endpoint) -> Endpoint:
    return endpoint if is_loopback(endpoint.host) else Endpoint("0.0.0.0", endpoint.port)  # to Go, IPv6 as well


def _remove_abandoned_folders() -> None:
    """Those of members that were killed along with their guard. Each holds over 100 MB."""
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

"""A real etcd of one or several members, on free loopback ports, with the faults that tests need."""

from __future__ import annotations

import base64
import http.client
import json
import os
import shutil
import signal
import ssl
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from ftrun.node.ports import PortReservation
from ftrun.rendezvous.stores.contract import Credentials, Endpoint

START_TIMEOUT_S = 60.0
_MOST_RESERVED = 64
_reserved: list[PortReservation] = []


def free_ports(count: int) -> list[int]:
    """They stay reserved, or another test might be handed one before this test's server has started."""
    _reserved.extend(PortReservation("") for _ in range(count))
    while len(_reserved) > _MOST_RESERVED:
        _reserved.pop(0).release()
    return [reservation.port for reservation in _reserved[-count:]]


class EtcdMember:
    def __init__(
        self, name: str, folder: Path, scheme: str, flags: Sequence[str], ports: Sequence[int], host: str
    ) -> None:
        self.name = name
        self.endpoint = Endpoint(host, ports[0])
        self.peer_url = f"http://127.0.0.1:{ports[1]}"
        self.log = folder / f"{name}.log"
        self._data = folder / name
        self._process: subprocess.Popen[bytes] | None = None
        self._serves_before = 0
        client_url = f"{scheme}://{self.endpoint}"
        self.command = [
            "etcd",
            f"--name={name}",
            f"--data-dir={self._data}",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            *flags,
        ]

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def start(self) -> None:
        """Does not wait: a member of several is ready only once most of them run."""
        self.log.touch()
        self._serves_before = self._serves()
        environ = {key: value for key, value in os.environ.items() if not key.startswith("ETCD_")}
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(self.command, stdout=log, stderr=log, env=environ, start_new_session=True)

    def _serves(self) -> int:
        text = self.log.read_text(errors="replace")
        return sum(text.count(f"serving {kind}") for kind in ("insecure client", "client"))

    def wait_ready(self) -> None:
        # The log tells it for every kind of TLS and login alike.
        assert self._process is not None
        deadline = time.monotonic() + START_TIMEOUT_S
        while self._serves() == self._serves_before:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"etcd did not start:\n{self.log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.01)

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def freeze(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def restart(self) -> None:
        self.kill()
        self.start()
        self.wait_ready()

    def erase(self) -> None:
        self.kill()
        shutil.rmtree(self._data, ignore_errors=True)

    def call(self, path: str, body: dict[str, Any], tls: Credentials | None = None) -> dict[str, Any]:
        """One request to the JSON gateway, with no login."""
        connection = http.client.HTTPConnection(self.endpoint.host, self.endpoint.port, timeout=20)
        if tls and tls.cert:
            context = ssl.create_default_context(cafile=tls.ca_cert)
            context.load_cert_chain(tls.cert, tls.key)
            connection = http.client.HTTPSConnection(connection.host, connection.port, timeout=20, context=context)
        try:
            connection.request("POST", f"/v3/{path}", json.dumps(body))
            response = connection.getresponse()
            reply: dict[str, Any] = json.loads(response.read())
        finally:
            connection.close()
        assert response.status == 200, reply
        return reply

    def is_leader(self) -> bool:
        status = self.call("maintenance/status", {})
        return bool(status.get("leader") == status["header"]["member_id"])


class Etcd:
    """Faults apply to every member; use `members[i]` for one."""

    def __init__(
        self,
        folder: Path,
        size: int = 1,
        flags: Sequence[str] = (),
        scheme: str = "http",
        host: str = "127.0.0.1",
        wrapper: Sequence[str] = (),
    ) -> None:
        if shutil.which("etcd") is None:
            missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            missing("etcd is not on PATH; install Debian's etcd-server, or etcd from conda-forge")
        self._shape = (folder, size, flags, scheme, host)
        self._wrapper = wrapper
        self.members: list[EtcdMember] = []

    def __enter__(self) -> Etcd:
        for last_try in (False, False, True):  # another process may take a port before etcd binds it
            self._place_members()
            try:
                self.restart()
                break
            except RuntimeError:
                self._erase()
                if last_try:
                    raise
        return self

    def __exit__(self, *_: object) -> None:
        self._erase()  # each member has set aside over 100 MB for its log

    def _place_members(self) -> None:
        folder, size, flags, scheme, host = self._shape
        folder.mkdir(parents=True, exist_ok=True)
        ports = free_ports(2 * size)
        # A lone member elects itself sooner with short ticks, which also allow leases of one second.
        ticks = ["--heartbeat-interval=20", "--election-timeout=100"] if size == 1 else []
        self.members = [
            EtcdMember(f"m{i}", folder, scheme, [*ticks, *flags], ports[2 * i :], host) for i in range(size)
        ]
        cluster = ",".join(f"{member.name}={member.peer_url}" for member in self.members)
        for member in self.members:
            member.command = [*self._wrapper, *member.command, f"--initial-cluster={cluster}"]

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        return tuple(member.endpoint for member in self.members)

    @property
    def address(self) -> str:
        """The value for --rdzv-endpoint."""
        return ",".join(map(str, self.endpoints))

    def kill(self) -> None:
        for member in self.members:
            member.kill()

    def freeze(self) -> None:
        for member in self.members:
            member.freeze()

    def thaw(self) -> None:
        for member in self.members:
            member.thaw()

    def restart(self) -> None:
        self.kill()
        for member in self.members:
            member.start()
        for member in self.members:
            member.wait_ready()

    def wipe(self) -> None:
        """Come back on the same ports with no data."""
        self._erase()
        self.restart()

    def _erase(self) -> None:
        for member in self.members:
            member.erase()

    def call(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        return self.members[0].call(path, body)

    def keys(self) -> list[str]:
        reply = self.call("kv/range", {"key": "AA==", "range_end": "AA==", "keys_only": True})
        return [base64.b64decode(item["key"]).decode() for item in reply.get("kvs", [])]

    def revoke_leases(self) -> None:
        for lease in self.call("lease/leases", {}).get("leases", []):
            self.call("lease/revoke", lease)

    def compact(self) -> None:
        revision = self.call("kv/range", {"key": "AA=="})["header"]["revision"]
        self.call("kv/compaction", {"revision": revision, "physical": True})


@pytest.fixture
def etcd(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Etcd]:
    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        yield server


@pytest.fixture
def etcd_cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Etcd]:
    with Etcd(tmp_path_factory.mktemp("etcd"), size=3) as cluster:
        yield cluster

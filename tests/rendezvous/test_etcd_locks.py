"""TLS, client certificates and login against a real etcd, and a fix named for each refusal."""

import asyncio
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support.etcd import Etcd
from support.stores import eventually, on_a_loop, opened

from ftrun.errors import FtrunError, UsageError
from ftrun.rendezvous.stores.contract import Credentials
from ftrun.rendezvous.stores.etcd.store import EtcdStore

PASSWORD = "correct horse"


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")

    def issue(name, subject, usage=None):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-subj", subject, "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        if usage:
            command += ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", f"extendedKeyUsage={usage}"]
            command += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        else:
            command += ["-addext", "keyUsage=keyCertSign,digitalSignature"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    issue("ca", "/CN=authority")
    issue("stranger", "/CN=stranger")
    issue("server", "/O=etcd", "serverAuth,clientAuth")
    issue("server-only", "/O=etcd", "serverAuth")
    issue("client", "/O=users", "clientAuth")
    issue("named", "/CN=trainer", "clientAuth")
    return folder


def with_certificate(pki, name="client", **more):
    return Credentials(True, str(pki / "ca.pem"), str(pki / f"{name}.pem"), str(pki / f"{name}.key"), **more)


def tls_etcd(folder, pki, server="server", flags=()):
    files = [f"--cert-file={pki}/{server}.pem", f"--key-file={pki}/{server}.key", f"--trusted-ca-file={pki}/ca.pem"]
    return Etcd(folder, flags=[*files, "--client-cert-auth", *flags], scheme="https")


@pytest.fixture(scope="module")
def locked(tmp_path_factory, pki):
    """Wants a client certificate and a password, and its tokens last for a second or two."""
    subprocess.run(["openssl", "genrsa", "-traditional", "-out", pki / "jwt.key"], check=True, capture_output=True)
    flags = [f"--auth-token=jwt,priv-key={pki}/jwt.key,sign-method=RS256,ttl=2s", "--bcrypt-cost=4"]
    with tls_etcd(tmp_path_factory.mktemp("locked"), pki, flags=flags) as etcd:
        for path, body in [
            ("user/add", {"name": "root", "password": "unused"}),
            ("user/grant", {"user": "root", "role": "root"}),
            ("user/add", {"name": "trainer", "password": PASSWORD}),
            ("role/add", {"name": "jobs"}),
            (
                "role/grant",
                {"name": "jobs", "perm": {"permType": 2, "key": "L2Z0cnVuLw==", "range_end": "L2Z0cnVuMA=="}},
            ),
            ("user/grant", {"user": "trainer", "role": "jobs"}),
            ("enable", {}),
        ]:
            etcd.members[0].call(f"auth/{path}", body, with_certificate(pki))
        yield etcd


def join(etcd, credentials, name="a", prefix="/ftrun", connect_s=20):
    return opened(EtcdStore(etcd.endpoints, credentials, prefix, "job", name, 30, connect_s), name.encode())


def test_a_whole_job_recovers_behind_every_lock_and_its_password_shows_nowhere(job, locked, pki):
    script = job.script("""
        pathlib.Path(f"env-{RANK}").write_text(str(os.environ))
        meet()
        wait_for("expired")
        sys.exit(3 if (RANK, GENERATION) == (1, 0) else 0)
    """)
    files = f"--rdzv-conf=ca_cert={pki}/ca.pem,ssl_cert={pki}/client.pem,ssl_cert_key={pki}/client.key"
    options = *job.on(locked, 2, "whole"), files, "--tee=3", "--health-check=env > checked", "--on-event=env > told"
    login = {"FTRUN_ETCD_USER": "trainer", "FTRUN_ETCD_PASSWORD": PASSWORD}
    nodes = [job.start(*options, script, env=login) for _ in range(2)]
    job.started(0, size=2)
    time.sleep(3.1)  # the tokens expire
    arguments = [Path(f"/proc/{pid}/cmdline").read_bytes() for node in nodes for pid in node.processes()]
    job.touch("expired")
    assert [node.exit_code() for node in nodes] == [0, 0] and job.generations() == 2
    written = {path.name: path.read_bytes() for path in job.home.rglob("*") if path.is_file()}
    assert {"env-0", "checked", "told", "journal.jsonl"} <= written.keys()
    assert not any(PASSWORD.encode() in each for each in [*arguments, *written.values()])


@on_a_loop
async def test_a_job_runs_behind_every_lock_and_outlasts_its_tokens(locked, pki):
    credentials = with_certificate(pki, user="trainer", password=PASSWORD)
    a = await join(locked, credentials)
    await eventually(lambda: a.members)
    b = await join(locked, credentials, "b")
    await asyncio.sleep(3.1)  # the tokens expire
    assert await a.store.replace_plan(a.version, b"plan", "r", {"b": b"seat"})
    await eventually(lambda: b.plan == b"plan")
    b.store._gateway._token, expired = None, b.store._gateway._token
    assert await b.store.read_seat("r") == b"seat"
    b.store._gateway._token = expired
    async with b.store._gateway.watch(b.store._job.head, b.version - 1) as batches:
        assert [event.value for event in await anext(batches)] == [b"plan"]
    await a.store.close()
    await eventually(lambda: b.members == {"b": b"b"})
    assert (a.links, b.links) == ([], [])


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"password": "wrong horse"}, "check FTRUN_ETCD_USER and FTRUN_ETCD_PASSWORD"),
        ({"user": None, "password": None}, "wants a login; set FTRUN_ETCD_USER"),
        ({"cert": "named.pem", "key": "named.key"}, "issue one without a CN"),
        ({"cert": None, "key": None}, "ssl_cert=FILE"),
        ({"cert": "stranger.pem", "key": "stranger.key"}, "client certificate"),
        ({"ca_cert": "stranger.pem"}, "give its authority as ca_cert"),
        ({"ca_cert": "ca.key"}, "must be a PEM file"),
        ({"key": "named.key"}, "belong together"),
        ({"tls": False}, "protocol=https"),
    ],
)
@on_a_loop
async def test_each_refusal_names_its_fix(locked, pki, change, fix):
    files = {field: str(pki / name) for field, name in change.items() if field in ("cert", "key", "ca_cert") and name}
    credentials = replace(with_certificate(pki, user="trainer", password=PASSWORD), **change | files)
    with pytest.raises(UsageError, match=fix) as caught:
        await join(locked, credentials)
    assert "horse" not in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_certificate_without_its_key_is_one_line_of_wrong_usage(job, locked, pki):
    node = job.run(*job.on(locked, 1), f"--rdzv-conf=ssl_cert={pki}/client.pem", job.script(""), code=2)
    assert node.output.startswith("ftrun: cannot use the client certificate") and node.output.count("\n") == 1


@on_a_loop
async def test_a_prefix_that_the_user_may_not_use(locked, pki):
    with pytest.raises(UsageError, match="grant it readwrite"):
        await join(locked, with_certificate(pki, user="trainer", password=PASSWORD), prefix="/elsewhere")


@on_a_loop
async def test_a_server_certificate_without_client_auth(tmp_path, pki):
    with tls_etcd(tmp_path, pki, "server-only") as etcd, pytest.raises(FtrunError, match="clientAuth"):
        await join(etcd, with_certificate(pki), connect_s=2)


@on_a_loop
async def test_the_gateway_is_off(tmp_path):
    server = Etcd(tmp_path, flags=["--enable-grpc-gateway=false"])
    with server as etcd, pytest.raises(UsageError, match="enable-grpc-gateway: true"):
        await join(etcd, Credentials())


@on_a_loop
async def test_an_open_etcd_takes_a_needless_login_but_not_tls(etcd):
    a = await join(etcd, Credentials(user="trainer", password=PASSWORD))
    await a.write(b"plan")
    with pytest.raises(UsageError, match="protocol=http"):
        await join(etcd, Credentials(tls=True), "b")


@on_a_loop
async def test_a_refusal_in_the_middle_of_an_outage_is_told(etcd):
    a = await join(etcd, Credentials())
    etcd.kill()
    await eventually(lambda: a.links)
    etcd.members[0].command.append("--enable-grpc-gateway=false")
    await asyncio.to_thread(etcd.restart)
    await eventually(lambda: "enable-grpc-gateway: true" in (a.links[-1] or ""))

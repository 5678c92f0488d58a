"""What etcd's failures mean, in words that name the fix."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
from contextlib import closing, suppress

import aiohttp

from ftrun.rendezvous.stores.contract import Credentials, Endpoint, StoreUnavailable

_ALERT_WAIT_S = 1.0
_LOGIN = "FTRUN_ETCD_USER and FTRUN_ETCD_PASSWORD"
_SPEAKS_TLS = "speaks TLS; add protocol=https to --rdzv-conf"
_SPEAKS_NO_TLS = "does not speak TLS; use protocol=http in --rdzv-conf"
_CLIENT_CERTIFICATE = "ssl_cert=FILE,ssl_cert_key=FILE in --rdzv-conf"


class Refused(StoreUnavailable):
    """Trying again will not help until someone changes the settings, ours or etcd's."""


class HungUp(StoreUnavailable):
    """etcd closed the connection. It does so when it dies, and also when our TLS settings do not match its own."""


class TokenExpired(StoreUnavailable):
    """etcd no longer takes our token, so we must log in again."""


class LoginNotNeeded(StoreUnavailable):
    """We tried to log in to an etcd that has no login."""


class LeaseLost(StoreUnavailable):
    """Our lease has run out, and etcd has deleted this agent's keys."""


class HistoryLost(StoreUnavailable):
    """etcd has compacted away the revision that we asked for."""


class FutureRevision(StoreUnavailable):
    """etcd has not reached a revision that we have seen before, so it has lost its data."""


class ReplyTooLarge(StoreUnavailable):
    """A reply exceeds our limit, or the gateway's. The gateway of etcd 3.4.16 takes only 4 MiB from its own server."""


_BY_PHRASE: tuple[tuple[str, type[StoreUnavailable], str], ...] = (
    ("invalid auth token", TokenExpired, "no longer takes our login"),
    ("revision of auth store is old", TokenExpired, "no longer takes our login"),
    ("authentication is not enabled", LoginNotNeeded, "takes no login"),
    ("lease not found", LeaseLost, "let this node's lease run out"),
    ("has been compacted", HistoryLost, "compacted the history that we followed"),
    ("received message larger than max", ReplyTooLarge, "cannot send so large a reply"),
    ("future revision", FutureRevision, "lost its data"),
    ("authentication failed", Refused, f"refused the user name or the password; check {_LOGIN}"),
    ("user name is empty", Refused, f"wants a login; set {_LOGIN}"),
    (
        "permission denied",
        Refused,
        "denies this user the job's keys; grant it readwrite on the prefix (/ftrun, or etcd_prefix in --rdzv-conf)",
    ),
    (
        "CommonName",
        Refused,
        f"takes no client certificate with a CN while login is on; issue one without a CN, and set {_LOGIN}",
    ),
    ("HTTP request to an HTTPS server", Refused, _SPEAKS_TLS),
    ("database space exceeded", StoreUnavailable, "is full; compact and defragment it, then disarm its alarm"),
)
_GATEWAY_LOCKED_OUT = (
    "refuses its own gateway; with --client-cert-auth, its server certificate needs the clientAuth usage too"
)


def from_reply(endpoint: Endpoint, status: int, text: str, credentials: Credentials) -> StoreUnavailable:
    """The exception for an error that etcd has answered with."""
    if "permission denied" in text and not credentials.user:
        text = "user name is empty"  # behind TLS, etcd takes the gateway's own certificate for the user
    for phrase, kind, meaning in _BY_PHRASE:
        if phrase in text:
            return kind(f"etcd at {endpoint} {meaning}")
    if status == 404:
        return Refused(
            f"{endpoint} serves no etcd v3 gateway; check the port, and if etcd runs with --config-file, "
            "add 'enable-grpc-gateway: true' to that file"
        )
    if status == 503 and credentials.tls and any(word in text for word in ("certificate", "connection", "transport")):
        # A member that is shutting down says much the same, so this one is worth trying again.
        kind = Refused if "certificate" in text else StoreUnavailable
        return kind(f"etcd at {endpoint} is stopping, or {_GATEWAY_LOCKED_OUT}")
    if credentials.password:
        text = text.replace(credentials.password, "***")
    return StoreUnavailable(f"etcd at {endpoint} answered {text.strip()[:120]!r} (HTTP {status})")


def from_exception(endpoint: Endpoint, error: Exception, credentials: Credentials) -> StoreUnavailable:
    """The exception for an error in reaching etcd."""
    cause = _root_cause(error)
    if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        return Refused(f"etcd at {endpoint} {_tls_problem(cause, credentials)}")
    if isinstance(cause, socket.gaierror):
        return StoreUnavailable(f"the name of etcd at {endpoint} cannot be resolved")
    if isinstance(error, aiohttp.ClientConnectorError) and error.errno:
        return StoreUnavailable(f"etcd at {endpoint} cannot be reached ({os.strerror(error.errno).lower()})")
    if isinstance(error, aiohttp.ClientResponseError):
        return StoreUnavailable(f"{endpoint} does not answer as etcd does")
    return HungUp(f"etcd at {endpoint} closed the connection")


async def explain_hang_up(
    endpoint: Endpoint, credentials: Credentials, tls: ssl.SSLContext | None, timeout_s: float
) -> Refused | None:
    """Find out whether etcd hung up because of our TLS settings, and if so return what to change.

    etcd hangs up without a word on the wrong protocol, so this tries the other one. Nothing secret is sent.
    """
    with suppress(OSError, asyncio.TimeoutError):
        if await asyncio.wait_for(_speaks(endpoint, tls=not credentials.tls), timeout_s):
            return Refused(f"etcd at {endpoint} {_SPEAKS_NO_TLS if credentials.tls else _SPEAKS_TLS}")
    with suppress(OSError, asyncio.TimeoutError):
        if tls and (alert := await asyncio.wait_for(_tls_alert(endpoint, tls), min(timeout_s, _ALERT_WAIT_S))):
            return Refused(f"etcd at {endpoint} {_tls_problem(alert, credentials)}")
    return None


async def _tls_alert(endpoint: Endpoint, tls: ssl.SSLContext) -> ssl.SSLError | None:
    """Connect without sending a request, and return the TLS alert with which etcd refuses us, if it does.

    TLS 1.3 refuses a client after the handshake, and a request that is sent meanwhile can wipe out the reason.
    """
    try:
        reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port, ssl=tls)
        with closing(writer):
            await reader.read(1)
    except ssl.SSLError as error:
        return error if "ALERT" in (error.reason or "") else None
    return None


async def _speaks(endpoint: Endpoint, tls: bool) -> bool:
    """Whether the endpoint answers over TLS or, with `tls` false, over plain HTTP."""
    trusts_nobody = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if tls else None
    try:
        reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port, ssl=trusts_nobody)
    except ssl.SSLCertVerificationError:
        return True  # it showed a certificate
    with closing(writer):
        writer.write(b"GET /version HTTP/1.0\r\n\r\n")
        return b" 200 " in await reader.read(100)


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _tls_problem(error: ssl.SSLError, credentials: Credentials) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"has a certificate that we cannot verify ({error.verify_message.rstrip('.')}); "
            "give its authority as ca_cert=FILE in --rdzv-conf, and use a name that the certificate holds"
        )
    if "ALERT" not in (error.reason or ""):
        return _SPEAKS_NO_TLS
    if credentials.cert:
        return (
            "refused our client certificate; give one that has not expired, from the authority in its --trusted-ca-file"
        )
    return f"wants a client certificate; give {_CLIENT_CERTIFICATE}"

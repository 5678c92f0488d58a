"""A client of etcd's JSON gateway. It talks to one server of the etcd cluster (a "member") at a time."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

import aiohttp
import msgspec

from ftrun.decoding import MALFORMED
from ftrun.errors import FtrunError, MachineError, UsageError
from ftrun.rendezvous.stores.contract import Credentials, Endpoint, StoreUnavailable
from ftrun.rendezvous.stores.etcd import errors as etcd_errors
from ftrun.rendezvous.stores.etcd.errors import HistoryLost, HungUp, LeaseLost, LoginNotNeeded, Refused, TokenExpired

MAX_REPLY_BYTES = 64 << 20
PAGE_KEYS = 500
_LOGIN_TIMEOUT_S = 30.0  # etcd hashes each password for 80 ms, and a whole job logs in at once
_TCP_PROBE_INTERVAL_S = 5

Request = dict[str, Any]  # bytes go as base64, which is what the gateway wants
T = TypeVar("T")


# The gateway leaves out every field that is zero, hence the defaults.
class ResponseHeader(msgspec.Struct):
    revision: int = 0


class KeyValue(msgspec.Struct):
    key: bytes
    value: bytes = b""
    mod_revision: int = 0
    lease: int = 0


class Range(msgspec.Struct):
    header: ResponseHeader
    kvs: list[KeyValue] = []
    more: bool = False


class Response(msgspec.Struct):
    response_range: Range | None = None


class Transaction(msgspec.Struct):
    header: ResponseHeader
    succeeded: bool = False
    responses: list[Response] = []


class Lease(msgspec.Struct, rename={"id": "ID", "ttl_s": "TTL"}):
    id: int = 0
    ttl_s: int = 0


class Event(msgspec.Struct):
    kv: KeyValue
    type: str = "PUT"

    @property
    def value(self) -> bytes | None:
        return None if self.type == "DELETE" else self.kv.value


class _Login(msgspec.Struct):
    token: str


class _Problem(msgspec.Struct):
    message: str = ""
    http_code: int = 200


class _Failure(msgspec.Struct):
    error: _Problem | str = ""
    message: str = ""


class _Renewal(msgspec.Struct):
    result: Lease


class _Changes(msgspec.Struct):
    events: list[Event] = []
    canceled: bool = False
    cancel_reason: str = ""
    compact_revision: int = 0


class _WatchReply(msgspec.Struct):
    result: _Changes


def under(prefix: bytes) -> Request:
    """Every key that starts with `prefix`, which ends in a slash."""
    return {"key": prefix, "range_end": prefix[:-1] + b"0"}


class Gateway:
    """The calls that ftrun makes to etcd. They raise StoreUnavailable, or one of its subclasses in `errors.py`."""

    def __init__(self, endpoints: Sequence[Endpoint], credentials: Credentials, timeout_s: float) -> None:
        self.endpoints = tuple(endpoints)
        self.endpoint = self.endpoints[0]
        self.local_address = ""  # known once a watch has started
        self._credentials = credentials
        self._timeout_s = timeout_s
        self._tls = _tls_context(credentials) if credentials.tls else None
        self._http: aiohttp.ClientSession | None = None
        self._token: str | None = None if credentials.user else ""  # None until we have logged in
        self._has_answered = False
        self._logging_in = asyncio.Lock()
        self._failures: dict[Endpoint, StoreUnavailable] = {}

    async def move_on(self, failure: StoreUnavailable) -> None:
        """Turn to the next member. Calls that still wait for this one fail now."""
        if isinstance(failure, HungUp) and not self._has_answered:
            refusal = await etcd_errors.explain_hang_up(self.endpoint, self._credentials, self._tls, self._timeout_s)
            failure = refusal or failure
        self._failures[self.endpoint] = failure
        self.endpoint = self.endpoints[(self.endpoints.index(self.endpoint) + 1) % len(self.endpoints)]
        await self.close()

    async def close(self) -> None:
        http, self._http = self._http, None
        if http is not None:
            await http.close()

    def is_refused(self) -> bool:
        """Whether every member has been tried, and one of them has said that our settings are wrong."""
        tried_all = len(self._failures) == len(set(self.endpoints))
        return tried_all and any(isinstance(failure, Refused) for failure in self._failures.values())

    def why_unusable(self, waited_s: float) -> FtrunError:
        """One line for the user, when no member could be used at the start."""
        failures = [
            self._failures.get(endpoint) or StoreUnavailable(f"etcd at {endpoint} did not answer")
            for endpoint in self.endpoints
        ]
        for failure in failures:
            if isinstance(failure, Refused):
                return UsageError(str(failure))
        hint = "check --rdzv-endpoint, and that etcd is running"
        return MachineError(f"{'; '.join(map(str, failures))}; gave up after {waited_s:g} s: {hint}")

    async def read(self, keys: Request, revision: int = 0, timeout_s: float | None = None) -> Range:
        """All of those keys as of one revision, a page at a time."""
        request = {**keys, "limit": PAGE_KEYS, "revision": revision}
        whole = page = await self._read_page(request, timeout_s)
        while page.more:
            request |= {"key": page.kvs[-1].key + b"\0", "revision": revision or whole.header.revision}
            page = await self._read_page(request, timeout_s)
            whole.kvs += page.kvs
        return whole

    async def _read_page(self, request: Request, timeout_s: float | None) -> Range:
        """Read one page, lowering the request's limit until the reply is small enough."""
        while request["limit"] > 1:
            with suppress(etcd_errors.ReplyTooLarge):
                return await self._call("kv/range", request, Range, timeout_s)
            request["limit"] = max(1, request["limit"] // 4)
        return await self._call("kv/range", request, Range, timeout_s)

    async def transact(
        self, compare: Sequence[Request], success: Sequence[Request], failure: Sequence[Request] = ()
    ) -> Transaction:
        return await self._call("kv/txn", {"compare": compare, "success": success, "failure": failure}, Transaction)

    async def grant(self, ttl_s: int, timeout_s: float | None = None) -> Lease:
        return await self._call("lease/grant", {"TTL": ttl_s}, Lease, timeout_s)

    async def renew(self, lease_id: int, timeout_s: float) -> None:
        renewal = await self._call("lease/keepalive", {"ID": str(lease_id)}, _Renewal, timeout_s)
        if renewal.result.ttl_s <= 0:
            raise LeaseLost(f"etcd at {self.endpoint} let this node's lease run out")

    async def revoke(self, lease_id: int, timeout_s: float) -> None:
        with suppress(LeaseLost):
            await self._call("lease/revoke", {"ID": str(lease_id)}, ResponseHeader, timeout_s)

    @asynccontextmanager
    async def watch(self, keys: Request, after_revision: int) -> AsyncIterator[AsyncIterator[list[Event]]]:
        """Watch these keys, and give an iterator over batches of events.

        The context is entered once etcd has accepted the watch. The iterator ends only by raising.
        """
        request = {"create_request": {**keys, "start_revision": after_revision + 1, "fragment": True}}
        for last_try in (False, True):
            token = await self._logged_in()
            with self._translated():
                posting = self._post("watch", request, token, None)
                response = await asyncio.wait_for(posting, self._timeout_s)
            try:
                events = self._events(response)
                try:
                    with self._translated():
                        await asyncio.wait_for(anext(events), self._timeout_s)
                except (TokenExpired, Refused):
                    # Some versions call an expired token "permission denied" here.
                    if last_try or not self._forget(token):
                        raise
                    continue
                self._adopt_socket(response)
                yield events
                return
            finally:
                response.close()

    def _adopt_socket(self, response: aiohttp.ClientResponse) -> None:
        """Note our own address on a watch's connection, and turn on TCP keep-alive for it."""
        if response.connection is None or response.connection.transport is None:
            raise HungUp(f"etcd at {self.endpoint} closed the connection")
        connection = response.connection.transport.get_extra_info("socket")
        with self._translated():
            self.local_address = connection.getsockname()[0]
            # A watch can be silent for days, and a firewall may forget it without a word.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _TCP_PROBE_INTERVAL_S)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _TCP_PROBE_INTERVAL_S)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)

    async def _events(self, response: aiohttp.ClientResponse) -> AsyncIterator[list[Event]]:
        pending = bytearray()
        while chunk := await self._read_more(response, pending):
            if b"\n" not in chunk:
                continue
            *lines, pending = pending.split(b"\n")
            for line in lines:
                changes = self._decode(response.status, line, _WatchReply).result
                if changes.compact_revision:
                    raise HistoryLost(f"etcd at {self.endpoint} compacted the history that we followed")
                if changes.canceled:
                    raise etcd_errors.from_reply(self.endpoint, 200, changes.cancel_reason, self._credentials)
                yield changes.events
        if pending:
            self._decode(response.status, pending, _WatchReply)
        raise HungUp(f"etcd at {self.endpoint} closed the connection")

    async def _call(self, path: str, request: Request, reply: type[T], timeout_s: float | None = None) -> T:
        token = await self._logged_in()
        try:
            return await self._exchange(path, request, reply, token, timeout_s or self._timeout_s)
        except (TokenExpired, Refused) as failure:
            # With no token, a refusal can mean that login has been turned on since we tried it.
            if (token and isinstance(failure, Refused)) or not self._forget(token):
                raise
        return await self._exchange(path, request, reply, await self._logged_in(), timeout_s or self._timeout_s)

    def _forget(self, token: str) -> bool:
        """Drop a token that etcd has refused. Returns whether logging in again may help."""
        if self._credentials.user and self._token == token:
            self._token = None
        return self._credentials.user is not None

    async def _logged_in(self) -> str:
        """Return the token for requests, logging in first if need be. It is "" where etcd needs no login."""
        async with self._logging_in:
            if self._token is None:
                # A frozen member must not get the long wait that a login needs.
                with suppress(Refused):
                    await self._exchange("maintenance/status", {}, ResponseHeader, "", self._timeout_s)
                login = {"name": self._credentials.user, "password": self._credentials.password}
                try:
                    self._token = (await self._exchange("auth/authenticate", login, _Login, "", _LOGIN_TIMEOUT_S)).token
                except LoginNotNeeded:
                    self._token = ""
            return self._token

    async def _exchange(self, path: str, request: Request, reply: type[T], token: str, timeout_s: float) -> T:
        body = bytearray()
        with self._translated():
            async with await self._post(path, request, token, timeout_s) as response:
                while await self._read_more(response, body):
                    pass
        self._has_answered = True
        return self._decode(response.status, body, reply)

    async def _post(self, path: str, request: Request, token: str, timeout_s: float | None) -> aiohttp.ClientResponse:
        if self._http is None:
            self._http = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=self._tls or False),
                # Without it, a member that is cut off from the others keeps a watch open and silent.
                headers={"Grpc-Metadata-hasleader": "true"},
                skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
                cookie_jar=aiohttp.DummyCookieJar(),
                trust_env=False,
            )
        return await self._http.post(
            f"{'https' if self._tls else 'http'}://{self.endpoint}/v3/{path}",
            data=msgspec.json.encode(request),
            headers={"Authorization": token} if token else None,
            timeout=aiohttp.ClientTimeout(total=timeout_s),
            allow_redirects=False,
        )

    async def _read_more(self, response: aiohttp.ClientResponse, into: bytearray) -> bytes:
        with self._translated():
            chunk = await response.content.readany()
        into += chunk
        if len(into) > MAX_REPLY_BYTES:
            problem = f"etcd at {self.endpoint} sent a reply of over {MAX_REPLY_BYTES >> 20} MiB"
            raise etcd_errors.ReplyTooLarge(problem)
        return chunk

    def _decode(self, status: int, body: bytearray, reply: type[T]) -> T:
        with suppress(*MALFORMED):
            if status == 200:
                return msgspec.json.decode(body, type=reply, strict=False)
        text = body[:1000].decode(errors="replace")
        with suppress(*MALFORMED):
            failure = msgspec.json.decode(body, type=_Failure)
            if isinstance(failure.error, _Problem):  # from inside a stream
                status, text = failure.error.http_code, failure.error.message
            else:
                text = failure.message or failure.error or text
        raise etcd_errors.from_reply(self.endpoint, status, text, self._credentials)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """Turn the errors of the network and of aiohttp into StoreUnavailable."""
        endpoint = self.endpoint
        try:
            yield
        except (asyncio.TimeoutError, TimeoutError):
            raise StoreUnavailable(f"etcd at {endpoint} did not answer") from None
        except (aiohttp.ClientError, OSError) as error:
            raise etcd_errors.from_exception(endpoint, error, self._credentials) from None
        except RuntimeError:  # how aiohttp tells a caller that move_on() closed the session under it
            raise HungUp(f"etcd at {endpoint} was given up on") from None


def _tls_context(credentials: Credentials) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=credentials.ca_cert)
    except OSError:
        raise UsageError(f"{credentials.ca_cert} holds no certificate; ca_cert must be a PEM file") from None
    if credentials.cert:
        try:
            context.load_cert_chain(credentials.cert, credentials.key, password="")  # never ask at the terminal
        except OSError:
            raise UsageError(
                f"cannot use the client certificate {credentials.cert}; "
                "ssl_cert and ssl_cert_key must be PEM files that belong together, the key without a passphrase"
            ) from None
    return context

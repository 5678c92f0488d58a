"""Blocking calls to the job's own etcd, for the guard and for reserves. Neither has an event loop."""

from __future__ import annotations

import base64
import http.client
import json
import ssl
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ftrun.rendezvous.stores.contract import Endpoint

_TIMEOUT_S = 2.0


class EtcdCalls:
    def __init__(self, cert: Path, key: Path) -> None:
        self._tls = ssl.create_default_context(cafile=cert)
        self._tls.load_cert_chain(cert, key)

    def post(self, endpoint: Endpoint, path: str, request: dict[str, Any]) -> dict[str, Any] | None:
        """Make one call, and return the reply.

        Returns None if that member refuses, does not answer, or has no leader.
        """
        connection = http.client.HTTPSConnection(endpoint.host, endpoint.port, timeout=_TIMEOUT_S, context=self._tls)
        with suppress(OSError, ValueError, http.client.HTTPException), closing(connection):
            connection.request("POST", f"/v3/{path}", json.dumps(request), {"Grpc-Metadata-hasleader": "true"})
            reply = connection.getresponse()
            return dict(json.load(reply)) if reply.status == 200 else None
        return None

    def count(self, endpoint: Endpoint, prefix: bytes) -> int | None:
        """How many keys there are under a prefix that ends in a slash, or None without an answer."""
        keys = {"key": encoded(prefix), "range_end": encoded(prefix[:-1] + b"0")}
        reply = self.post(endpoint, "kv/range", {**keys, "count_only": True, "serializable": True})
        return None if reply is None else int(reply.get("count", 0))


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()

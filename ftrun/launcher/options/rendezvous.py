"""From torchrun's rendezvous options to a store, its endpoints and its timeouts."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace

from ftrun.errors import UsageError
from ftrun.launcher.options import table, values
from ftrun.launcher.options.option import nearest
from ftrun.launcher.options.sources import OptionEntry, OptionValues
from ftrun.launcher.options.values import quoted
from ftrun.rendezvous.addresses import is_loopback
from ftrun.rendezvous.stores.contract import Credentials, Endpoint
from ftrun.schedulers.detect import detect_scheduler
from ftrun.schedulers.interface import GivenOptions, Placement
from ftrun.settings import ETCD_PASSWORD_VARIABLE, ETCD_USER_VARIABLE, OpenMeeting, Rendezvous

C10D_PORT, ETCD_PORT = 29400, 2379
# By arithmetic, 10,000 nodes would renew 6,700 leases a second and hold 20,000 connections to etcd. They would need a
# longer --node-timeout, a dedicated etcd of five members, and changes to the leader and to the listing of checkpoints.
MAX_NODES = 2048
_PLACED_LAST_CALL_S = 30.0  # the missing nodes are known to be on their way

_CONF_ALIASES = {"ssl_cert": "cert", "ssl_cert_key": "key", "cacert": "ca_cert"}
_COMMON_CONF = (
    "join_timeout",
    "timeout",
    "last_call_timeout",
    "read_timeout",
    "keep_alive_interval",
    "keep_alive_max_attempt",
)
CONF_KEYS = {
    "static": _COMMON_CONF,
    "c10d": (*_COMMON_CONF, "is_host", "store_type"),
    "etcd": (*_COMMON_CONF, "etcd_prefix", "protocol", "ca_cert", "cert", "key"),
}
_PASSWORD = re.compile(r"(?:^|[,;\s])password[=:\s][^,]*", re.IGNORECASE)  # however it was mistyped
_IDLE_CONF = ("close_timeout", "heartbeat_timeout", "rank")


def read_rendezvous(options: OptionValues, environ: Mapping[str, str], notices: list[str]) -> Rendezvous:
    """Work out from the options and the scheduler where the agents meet. Lines for the user are added to `notices`."""
    if "@" in options[table.RDZV_ENDPOINT]:  # before any other message can quote it
        raise UsageError(f"the endpoint must hold no login; set {ETCD_USER_VARIABLE} and {ETCD_PASSWORD_VARIABLE}")
    scheduler, given = detect_scheduler(environ), _given(options)
    if _leaves_meeting_open(options, given) and (placement := scheduler.placement(given)):
        return _from_placement(placement, options, notices)
    rendezvous = scheduler.amend(_from_options(options, environ, notices), given, notices)
    if rendezvous.store == "etcd" and not given.job_id and rendezvous.job_id == table.RDZV_ID.default:
        notices.append("no --rdzv-id was given, so every other job on this etcd without one counts as this job")
    login = rendezvous.credentials
    if login.password and not login.tls and not all(is_loopback(endpoint.host) for endpoint in rendezvous.endpoints):
        notices.append("etcd's password crosses the network in the clear; add protocol=https to --rdzv-conf")
    return rendezvous


def _given(options: OptionValues) -> GivenOptions:
    return GivenOptions(
        standalone=options[table.STANDALONE],
        address=table.RDZV_ENDPOINT in options or table.MASTER_ADDR in options,
        port=table.MASTER_PORT in options,
        job_id=table.RDZV_ID in options,
        node_rank=table.NODE_RANK in options,
    )


def _leaves_meeting_open(options: OptionValues, given: GivenOptions) -> bool:
    """Whether the options leave it to the scheduler where the agents meet.

    A command line that works under torchrun keeps its meaning, whatever started it.
    """
    if given.address or given.standalone or (table.NNODES in options and options[table.NNODES][1] == 1):
        return False
    return table.RDZV_BACKEND not in options or (options[table.RDZV_BACKEND] == "c10d" and table.NNODES in options)


def _from_placement(placement: Placement, options: OptionValues, notices: list[str]) -> Rendezvous:
    """The settings for nodes that a scheduler has placed. It chooses the store later, just before the agent starts."""
    nodes = len(placement.nodes)
    conf = _read_conf(options, "static", notices)
    base = _sized(options, options.get(table.NNODES, (nodes, nodes)))
    if base.max_nodes <= nodes:
        base = replace(base, last_call_s=_PLACED_LAST_CALL_S)
    return replace(
        _timed(base, options, conf),
        job_id=options.get(table.RDZV_ID, placement.job_id),
        node_rank=options.get(table.NODE_RANK, placement.node_index),
        node_name=placement.nodes[placement.node_index],
        expected_nodes=nodes,
        endpoint_option=table.MASTER_PORT.flag,
        meeting=OpenMeeting(
            size_given=table.NNODES in options,
            tcp_only=table.RDZV_BACKEND in options,
            port=options.get(table.MASTER_PORT, 0),
        ),
    )


def _from_options(options: OptionValues, environ: Mapping[str, str], notices: list[str]) -> Rendezvous:
    standalone = options[table.STANDALONE]
    backend = "c10d" if standalone else options[table.RDZV_BACKEND].removesuffix("-v2")
    conf = _read_conf(options, backend, notices)
    base = _timed(_sized(options, options[table.NNODES]), options, conf)
    if standalone:
        return _one_node(base, options, f"{options.origin(table.STANDALONE)} means one node")
    if backend == "static":
        return _static(base, options, conf)
    if table.MASTER_ADDR in options and table.RDZV_ENDPOINT not in options:
        notices.append(f"{options.origin(table.MASTER_ADDR)} has no effect with {backend}; use --rdzv-endpoint")
    if backend == "c10d":
        return _c10d(base, options, conf)
    return _etcd(base, options, conf, environ)


def _sized(options: OptionValues, node_range: tuple[int, int]) -> Rendezvous:
    """A Rendezvous with the job's id and size, and as yet no store."""
    least, most = node_range
    if least > MAX_NODES:
        raise UsageError(f"{options.origin(table.NNODES)} asks for {least} nodes, and ftrun's limit is {MAX_NODES}")
    most = min(most, MAX_NODES)  # people write a huge MAX to mean any number
    multiple = options[table.NODE_MULTIPLE]
    if most // multiple * multiple < least:
        raise UsageError(
            f"{options.origin(table.NNODES)} allows {least} to {most} nodes, "
            f"and none of these is a multiple of {multiple} ({options.origin(table.NODE_MULTIPLE)})"
        )
    return Rendezvous(
        job_id=options[table.RDZV_ID],
        min_nodes=least,
        max_nodes=most,
        node_multiple=multiple,
        node_rank=options[table.NODE_RANK],
        local_addr=options[table.LOCAL_ADDR],
    )


def _timed(base: Rendezvous, options: OptionValues, conf: OptionValues) -> Rendezvous:
    """Return `base` with the timeouts from --rdzv-conf and --node-timeout."""
    node_timeout_s = table.NODE_TIMEOUT.default
    if "keep_alive_interval" in conf or "keep_alive_max_attempt" in conf:
        interval_s = conf.read("keep_alive_interval", values.positive_duration_s, 5.0)
        node_timeout_s = interval_s * conf.read("keep_alive_max_attempt", values.positive_count, 3)
        node_timeout_s = min(node_timeout_s, values.LONGEST_DURATION_S)
    timeout_s = conf.read("timeout", values.positive_duration_s, base.join_timeout_s)
    return replace(
        base,
        join_timeout_s=conf.read("join_timeout", values.positive_duration_s, timeout_s),
        last_call_s=conf.read("last_call_timeout", values.duration_s, base.last_call_s),
        connect_timeout_s=conf.read("read_timeout", values.positive_duration_s, base.connect_timeout_s),
        node_timeout_s=options.get(table.NODE_TIMEOUT, node_timeout_s),
    )


def _one_node(base: Rendezvous, options: OptionValues, why: str) -> Rendezvous:
    if base.min_nodes > 1 or base.node_multiple > 1:
        raise UsageError(
            f"{why}, but {options.origin(table.NNODES)} asks for more; give a --rdzv-endpoint that all reach"
        )
    return replace(
        base,
        job_id=base.job_id if table.RDZV_ID in options else os.urandom(6).hex(),
        max_nodes=1,
        node_rank=None,
        master_port=options.get(table.MASTER_PORT, None) or None,
    )


def _static(base: Rendezvous, options: OptionValues, conf: OptionValues) -> Rendezvous:
    master = Endpoint(options[table.MASTER_ADDR], options[table.MASTER_PORT])
    endpoint = options.read(table.RDZV_ENDPOINT, lambda text: _single_endpoint(text, master.port), master)
    has_endpoint = table.RDZV_ENDPOINT in options
    option = options.origin(table.RDZV_ENDPOINT if has_endpoint else table.MASTER_PORT)
    if base.max_nodes == 1:
        has_port = has_endpoint or table.MASTER_PORT in options
        alone = _one_node(base, options, "this is one node")
        return replace(alone, endpoint_option=option, master_port=(endpoint.port or None) if has_port else None)
    if endpoint.port == 0:
        raise UsageError(f"{option} gives port 0, which other nodes cannot find; choose a port")
    node_rank = base.node_rank or 0
    if node_rank >= base.max_nodes:
        raise UsageError(
            f"{options.origin(table.NODE_RANK)} is {node_rank}, but {base.max_nodes} nodes count from 0 to "
            f"{base.max_nodes - 1}; check --nnodes"
        )
    return replace(
        _on_tcp_store(base, conf, endpoint, option), static=True, node_rank=node_rank, is_host=node_rank == 0
    )


def _c10d(base: Rendezvous, options: OptionValues, conf: OptionValues) -> Rendezvous:
    if conf.read("store_type", values.one_of("tcp", "file"), "tcp") == "file":
        if base.max_nodes > 1:
            raise UsageError("store_type=file cannot join several nodes; drop it, and give --rdzv-endpoint=HOST:PORT")
        return _one_node(base, options, "this is one node")
    endpoint = options.read(
        table.RDZV_ENDPOINT, lambda text: _single_endpoint(text, C10D_PORT), Endpoint("localhost", C10D_PORT)
    )
    option = options.origin(table.RDZV_ENDPOINT)
    if base.max_nodes == 1 or endpoint.port == 0:
        return _one_node(base, options, f"port 0 in {option} means one node")
    return replace(_on_tcp_store(base, conf, endpoint, option), is_host=conf.read("is_host", values.boolean, None))


def _on_tcp_store(base: Rendezvous, conf: OptionValues, endpoint: Endpoint, option: str) -> Rendezvous:
    # The host is one of the nodes, so it may be as late as any of them.
    wait_s = base.connect_timeout_s if "read_timeout" in conf else base.join_timeout_s
    return replace(base, store="tcp", endpoints=(endpoint,), endpoint_option=option, connect_timeout_s=wait_s)


def _single_endpoint(text: str, default_port: int) -> Endpoint:
    if "," in text or "://" in text:
        raise ValueError("one HOST:PORT; only --rdzv-backend=etcd takes several, or a URL")
    return values.endpoint(text, default_port)


def _etcd(base: Rendezvous, options: OptionValues, conf: OptionValues, environ: Mapping[str, str]) -> Rendezvous:
    option = options.origin(table.RDZV_ENDPOINT)
    scheme, endpoints = options.read(table.RDZV_ENDPOINT, _etcd_endpoints, (None, (Endpoint("localhost", ETCD_PORT),)))
    protocol = conf.read("protocol", values.one_of("http", "https"), scheme)
    if scheme and scheme != protocol:
        raise UsageError(f"{option} says {scheme}, but --rdzv-conf says protocol={protocol}; keep one")
    return replace(
        base,
        store="etcd",
        endpoints=endpoints,
        endpoint_option=option,
        credentials=_credentials(protocol, conf, environ),
        etcd_prefix=conf.read("etcd_prefix", str, base.etcd_prefix),
    )


def _etcd_endpoints(text: str) -> tuple[str | None, tuple[Endpoint, ...]]:
    """Read a list of etcd's endpoints, and return its scheme too. URLs are accepted, as etcd's own tools write them."""
    parts = [item.strip().removesuffix("/").rpartition("://") for item in text.split(",") if item.strip()]
    schemes = {scheme for scheme, _, _ in parts if scheme}
    if not parts or schemes not in (set(), {"http"}, {"https"}):
        raise ValueError("a comma list of HOST:PORT, either all http or all https")
    endpoints = dict.fromkeys(values.endpoint(address, ETCD_PORT) for _, _, address in parts)
    return next(iter(schemes), None), tuple(endpoints)


def _credentials(protocol: str | None, conf: OptionValues, environ: Mapping[str, str]) -> Credentials:
    ca_cert, cert, key = (conf.read(name, _readable_file, None) for name in ("ca_cert", "cert", "key"))
    if key and not cert:
        raise UsageError("--rdzv-conf has a key but no certificate; add ssl_cert=FILE")
    if protocol == "http" and (ca_cert or cert):
        raise UsageError("--rdzv-conf has TLS files, but the protocol is http; make it https")
    user, password = environ.get(ETCD_USER_VARIABLE) or None, environ.get(ETCD_PASSWORD_VARIABLE) or None
    if (user is None) != (password is None):
        raise UsageError(f"only one of {ETCD_USER_VARIABLE} and {ETCD_PASSWORD_VARIABLE} is set; set both")
    return Credentials(protocol == "https" or bool(ca_cert or cert), ca_cert, cert, key, user, password)


def _readable_file(text: str) -> str:
    file = values.path(text).absolute()
    if not os.path.isfile(file) or not os.access(file, os.R_OK):
        raise ValueError("a file that can be read")
    return str(file)


def _read_conf(options: OptionValues, backend: str, notices: list[str]) -> OptionValues:
    """Read --rdzv-conf. An odd entry is skipped with a notice, which never shows its value: that may be a secret."""
    origin = options.origin(table.RDZV_CONF)
    known = [*dict.fromkeys(key for keys in CONF_KEYS.values() for key in keys), *_CONF_ALIASES, *_IDLE_CONF]
    entries = {}
    text = _PASSWORD.sub(",password", options[table.RDZV_CONF].strip("'\""))
    for item in filter(str.strip, text.split(",")):
        typed, _, value = (part.strip() for part in item.partition("="))
        key = _CONF_ALIASES.get(typed, typed)
        if key in ("user", "username", "password"):
            why = f"set {ETCD_USER_VARIABLE} and {ETCD_PASSWORD_VARIABLE}, which others cannot see"
        elif typed not in known:
            why = f"the nearest known key is {nearest(typed, known)}"
        elif key not in CONF_KEYS[backend]:
            why = "it needs --rdzv-backend=etcd" if key in CONF_KEYS["etcd"] else "it has no effect here"
        elif oddity := _oddity(key, value):
            why = oddity
        else:
            entries[key] = OptionEntry(value, f"{typed} in {origin}")
            continue
        notices.append(f"ignoring {quoted(typed)} in {origin}: {why}")
    return OptionValues(entries)


def _oddity(key: str, value: str) -> str | None:
    if not value:
        return "it has no value"
    if key.endswith(("timeout", "interval")):
        try:
            (values.duration_s if key == "last_call_timeout" else values.positive_duration_s)(value)
        except ValueError as expected:
            return f"expected {expected}"
    return None

"""--metrics-addr: the journal's events as Prometheus metrics, and a health route."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import get_args

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, generate_latest

from ftrun import __version__
from ftrun.errors import UsageError
from ftrun.journal import events
from ftrun.journal.events import STAGES
from ftrun.rendezvous.client import PlanChange
from ftrun.rendezvous.protocol import policy
from ftrun.rendezvous.protocol.records import CauseKind, Phase, Plan
from ftrun.rendezvous.stores.contract import Endpoint
from ftrun.text import printable

LastProgress = Callable[[], tuple[float | None, int | None]]  # when, and at which step


class Metrics:
    """Keeps the Prometheus metrics up to date, from the plan's changes and the journal's events."""

    def __init__(
        self, run_id: str, node: str, last_progress: LastProgress, current_plan: Callable[[], Plan | None]
    ) -> None:
        self.registry = CollectorRegistry()

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"ftrun_{name}", meaning, labels, registry=self.registry)

        def counter(name: str, meaning: str, label: str, values: tuple[str, ...]) -> Counter:
            made = Counter(f"ftrun_{name}", meaning, [label], registry=self.registry)
            for value in values:
                made.labels(value)
            return made

        info = gauge("agent_info", "This agent.", "run_id", "node", "version")
        info.labels(printable(run_id), printable(node), __version__).set(1)
        self._phase = gauge("phase", "1 for the phase that the job is in.", "phase")
        self._stalled = gauge("stalled", "1 while all ranks stand still and ftrun has no proof of a hang.")
        self._diverged = gauge("not_finite", "1 once the training of this generation has turned to NaN or infinity.")
        self._generation = gauge("generation", "The last generation that was started.")
        self._nodes = gauge("nodes", "Nodes in that generation.")
        self._ranks = gauge("ranks", "Ranks in that generation.")
        self._left = gauge("restarts_left", "Restarts that the script may still cost without new progress.")
        self._checkpoint = gauge("checkpoint_timestamp_seconds", "When the newest checkpoint seen here was saved.")
        progress = gauge("progress_timestamp_seconds", "When this node's ranks last made progress.")
        progress.set_function(lambda: last_progress()[0] or 0)
        self._ended = counter("generations_ended_total", "Generations that ended early.", "cause", get_args(CauseKind))
        self._recovery = counter("recovery_seconds_total", "Time spent on recoveries.", "stage", STAGES)
        self._node_wait = Counter(
            "ftrun_recovery_node_wait_seconds_total",
            "The part of the rendezvous stage spent waiting for a dead or slow node.",
            registry=self.registry,
        )
        self._current_plan = current_plan

    def hear(self, event: events.Event) -> None:
        if isinstance(event, events.CheckpointSeen):
            self._checkpoint.set(event.saved_at)
            self._show_budget(event.name)
        elif isinstance(event, events.Recovered):
            for stage, seconds in event.stages().items():
                self._recovery.labels(stage).inc(seconds)
            self._node_wait.inc(event.node_wait_s or 0)

    def plan_changed(self, change: PlanChange) -> None:
        before, plan = change.before, change.plan
        self._stalled.set(plan.stalled)
        self._diverged.set(plan.divergence is not None and plan.diverged_in == plan.generation)
        for phase in get_args(Phase):
            self._phase.labels(phase).set(phase == plan.phase)
        self._generation.set(plan.generation)
        self._nodes.set(plan.nodes)
        self._ranks.set(plan.world_size)
        if before and before.phase == "stopping" != plan.phase and plan.cause:
            self._ended.labels(plan.cause.kind).inc()
        if not before or (before.phase, before.generation) != (plan.phase, plan.generation):
            self._show_budget(None)

    def _show_budget(self, saved: str | None) -> None:
        if plan := self._current_plan():
            left = policy.restarts_left(plan, saved)
            self._left.set(float("inf") if left is None else left)


def serve(address: Endpoint, metrics: Metrics, is_healthy: Callable[[], bool]) -> None:
    """Serve /metrics and /healthz.

    The server has its own threads, so a slow client holds nothing up, and /healthz still answers if the loop is stuck.
    """

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            route, kind = self.path.partition("?")[0], "text/plain; charset=utf-8"
            if route == "/metrics":
                status, body, kind = 200, generate_latest(metrics.registry), CONTENT_TYPE_LATEST
            elif route == "/healthz":
                status, body = (200, b"ok\n") if is_healthy() else (503, b"the agent is stuck\n")
            else:
                status, body = 404, b"there are /metrics and /healthz\n"
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Log nothing, because stderr belongs to the job."""

    class MetricsServer(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, *_: object) -> None:
            """Ignore errors, such as a client that hangs up."""

    try:
        server = MetricsServer((address.host, address.port), Handler)
    except OSError as error:
        raise UsageError(f"cannot listen on {address} ({error.strerror}); choose another --metrics-addr") from None
    threading.Thread(target=server.serve_forever, args=[3600], name="metrics", daemon=True).start()

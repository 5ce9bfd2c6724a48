"""Serves metrics and health probes. A worker's come from its supervisor, which runs no handler."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, override
from urllib.parse import parse_qs

from sendoff.errors import ConfigurationError
from sendoff.runtime.extras import require_extra
from sendoff.stores.protocol import Store
from sendoff.supervisor.supervisor import Supervisor

if TYPE_CHECKING:
    from prometheus_client.registry import Collector

type ProbeResponse = tuple[HTTPStatus, bytes]
# Takes the query string.
type ProbeRoute = Callable[[str], ProbeResponse]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def serve_probes(supervisor: Supervisor, host: str, port: int) -> AbstractContextManager[None]:
    """Serve /metrics, /health/live and /health/ready at `host` and `port`, in a thread."""
    health_routes: dict[str, ProbeRoute] = {
        "/health/live": lambda _: _build_health_response(supervisor.get_liveness_error()),
        "/health/ready": lambda _: _build_health_response(supervisor.get_readiness_error()),
    }
    return serve_metrics(lambda: supervisor.store, host, port, other_routes=health_routes)


@contextmanager
def serve_metrics(
    get_store: Callable[[], Store | None],
    host: str,
    port: int,
    *,
    collectors: Iterable[Collector] = (),
    other_routes: Mapping[str, ProbeRoute] | None = None,
) -> Iterator[None]:
    """Serve the metrics of the store and of `collectors` at /metrics, in a thread."""
    require_extra("--metrics-port", "metrics")
    from prometheus_client import CollectorRegistry, generate_latest

    from sendoff.monitoring.prometheus import StoreCollector

    registry = CollectorRegistry()
    for collector in (StoreCollector(get_store), *collectors):
        registry.register(collector)

    def render_metrics(query: str) -> ProbeResponse:
        names = parse_qs(query).get("name[]")
        return HTTPStatus.OK, generate_latest(
            registry.restricted_registry(names) if names else registry
        )

    routes: dict[str, ProbeRoute] = {"/metrics": render_metrics, **(other_routes or {})}

    class ProbeHandler(BaseHTTPRequestHandler):
        """Responds to a GET request with the result of the route for its path."""

        timeout = 10

        def do_GET(self) -> None:
            path, _, query = self.path.partition("?")
            route = routes.get(path)
            status, body = (
                route(query) if route else (HTTPStatus.NOT_FOUND, " ".join(routes).encode())
            )
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        @override
        def log_message(self, *_: object) -> None:
            """Log nothing, because probes arrive every few seconds."""

    class ProbeServer(ThreadingHTTPServer):
        """Serves the probes on the address family of `host`."""

        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        @override
        def handle_error(self, *_: object) -> None:
            """Log nothing when a client disconnects early."""

    try:
        server = ProbeServer((host, port), ProbeHandler)
    except OSError as error:
        raise ConfigurationError(
            f"cannot listen on {host}:{port} ({error.strerror}): choose another --metrics-port"
        ) from None
    with server:
        threading.Thread(None, server.serve_forever, "sendoff-probes", [0.1], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _build_health_response(error: str | None) -> ProbeResponse:
    status = HTTPStatus.SERVICE_UNAVAILABLE if error else HTTPStatus.OK
    return status, f"{error or 'ok'}\n".encode()

"""The shop on a PostgreSQL server, which each program reaches through a proxy of its own."""

from contextlib import ExitStack

from chaos.checker.report import Report
from chaos.faults import build_connection_faults, build_process_faults, build_server_faults
from chaos.settings import Settings
from chaos.shop.soak import PROGRAMS, Soak
from harness import Postgres, Proxy

# The end of a caller's transaction, and a field of every enqueue, claim and acknowledgement.
WRITE_MARKERS = (b"COMMIT", b'"queue"')


def run(settings: Settings) -> Report:
    with ExitStack() as stack:
        server = stack.enter_context(Postgres({"max_connections": 300}))
        stack.callback(lambda: (settings.directory / "postgres.log").write_text(server.log()))
        proxies = {name: stack.enter_context(Proxy(server.port)) for name in PROGRAMS}
        proxied_urls = {
            name: proxy.get_proxied_url(server.url()) for name, proxy in proxies.items()
        }
        soak = stack.enter_context(Soak(settings, server.url(), proxied_urls))
        return soak.run(
            [
                *build_process_faults(soak.process_group, soak.record),
                *build_server_faults("PostgreSQL", server),
                *build_connection_faults(proxies, WRITE_MARKERS),
            ]
        )

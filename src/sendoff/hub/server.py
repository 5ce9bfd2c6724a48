"""Serves a hub's API, and runs its background tasks for as long as the server runs."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import override

from sendoff.hub.api import build_app
from sendoff.hub.auth import AuthMiddleware
from sendoff.hub.request_log import RequestLogMiddleware
from sendoff.hub.service import Hub
from sendoff.web.server import WebServer

log = logging.getLogger("sendoff")

SHUTDOWN_TIMEOUT = 10
FILE_THREAD_COUNT = 64


class HubServer(WebServer):
    """The HTTP server of `hub`. `path_prefix` is the path under which a proxy exposes it."""

    def __init__(
        self,
        hub: Hub,
        host: str,
        port: int,
        allowed_hosts: Sequence[str] = (),
        certificate: Path | None = None,
        key: Path | None = None,
        path_prefix: str = "",
    ) -> None:
        api = AuthMiddleware(build_app(hub), hub.database, [host, *allowed_hosts], path_prefix)
        app = RequestLogMiddleware(api, hub.counters)
        super().__init__(
            app, host, port, shutdown_timeout=SHUTDOWN_TIMEOUT, certificate=certificate, key=key
        )
        self._hub = hub
        if not certificate and not ip_address(self.address).is_loopback:
            log.warning("tokens cross the network unencrypted: pass --certificate, or use a proxy")

    @override
    @asynccontextmanager
    async def run_background_tasks(self) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(FILE_THREAD_COUNT))
        async with self._hub.run_background_tasks():
            store_name = self._hub.database.store.display_name
            log.info("the hub of %s is at %s", store_name, self.build_url(self.address))
            yield

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """End the long polls, so that they do not delay the graceful shutdown."""
        self._hub.delivery.close()
        await super().shutdown(sockets)

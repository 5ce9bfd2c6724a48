"""Serves an ASGI application with uvicorn."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import override

import uvicorn

from sendoff.core import validation
from sendoff.errors import ConfigurationError

# Longer than the 60 s for which most proxies reuse an idle connection.
KEEP_ALIVE_TIMEOUT = 75
LISTEN_BACKLOG = 2048


class WebServer(uvicorn.Server):
    """A uvicorn server that listens from its construction, so that port 0 resolves before `run`.

    With `certificate` it serves HTTPS. Requests get `shutdown_timeout` seconds to finish.
    """

    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        host: str,
        port: int,
        *,
        shutdown_timeout: int,
        certificate: Path | None = None,
        key: Path | None = None,
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            # URLs contain the dashboard's token and the hub's attachment tickets.
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT,
            timeout_graceful_shutdown=shutdown_timeout,
            ssl_certfile=certificate,
            ssl_keyfile=key,
        )
        super().__init__(config)
        try:
            config.load()
        except OSError as error:
            raise ConfigurationError(
                f"cannot load the certificate ({error}): pass it and its key as PEM files"
            ) from None
        self._listener = _open_listener(host, port)
        self.address, self._port = self._listener.getsockname()[:2]

    def build_url(self, host: str) -> str:
        """Return the server's URL for clients that reach it as `host`, with no trailing slash."""
        scheme = "https" if self.config.is_ssl else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{self._port}"

    def run_background_tasks(self) -> AbstractAsyncContextManager[None]:
        """Return the context in which requests are served. A subclass starts its tasks there."""
        return nullcontext()

    @override
    async def _serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self.run_background_tasks():
            await super()._serve([self._listener])


def _open_listener(host: str, port: int) -> socket.socket:
    validation.validate_int("--port", port, 0, 65535)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise ConfigurationError(
            f"cannot listen on {host} port {port} ({reason}): give another --port or --host"
        ) from None
    # Connections inherit the option. Without it, a response body follows its headers by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

"""The `dashboard` command."""

import logging
import os
import secrets
from contextlib import suppress
from reprlib import repr as short_repr
from typing import Annotated

from cyclopts import Parameter

from sendoff.cli.connection import open_client
from sendoff.cli.options import Flag, Integer, Url
from sendoff.errors import ConfigurationError
from sendoff.web.security import LOOPBACK_HOSTS

TOKEN_VARIABLE = "SENDOFF_DASHBOARD_TOKEN"
SHUTDOWN_TIMEOUT = 5
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def dashboard(
    *,
    port: Integer = 8470,
    host: str = "127.0.0.1",
    allow_host: list[str] | None = None,
    read_only: Flag = False,
    no_token: Annotated[Flag, Parameter(name="--no-token")] = False,
    url: Url = None,
) -> None:
    """Serve the dashboard, and print a link to it.

    Parameters
    ----------
    port
        The port to listen on. 0 selects a free port.
    host
        The address to listen on.
    allow_host
        A host name under which browsers reach the dashboard. May be repeated.
    read_only
        Refuse every action that changes jobs or queues.
    no_token
        Admit every user of this machine. Otherwise the token is $SENDOFF_DASHBOARD_TOKEN, or new.
    """
    from sendoff.dashboard import Dashboard, Token
    from sendoff.web.server import WebServer

    if no_token and host not in LOOPBACK_HOSTS:
        raise ConfigurationError(
            f"--no-token would admit anyone who can reach {short_repr(host)}: "
            "keep the token, or omit --host"
        )
    configured_secret = os.environ.get(TOKEN_VARIABLE)
    secret = configured_secret or secrets.token_urlsafe(24)
    link_host = _LOOPBACK_BY_WILDCARD.get(host, host)
    app = Dashboard(
        open_client(url),
        auth="external" if no_token else Token(secret),
        read_only=read_only,
        hosts=[link_host, *(allow_host or ())],
    )
    server = WebServer(app, host, port, shutdown_timeout=SHUTDOWN_TIMEOUT)
    # A configured secret outlives the process, so it must not reach the service's log.
    printed_secret = f"${TOKEN_VARIABLE}" if configured_secret else secret
    link = f"{server.build_url(link_host)}/{'' if no_token else f'?token={printed_secret}'}"
    print(f"The {'read-only ' * read_only}dashboard is at {link}", flush=True)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    with suppress(KeyboardInterrupt):
        server.run()

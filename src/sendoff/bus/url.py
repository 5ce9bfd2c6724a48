"""Parses the `bus` URL of an App. It may contain a password, so errors never quote it."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Protocol
from urllib.parse import urlsplit

from sendoff.attachments.storage import FileStore
from sendoff.bus.hosts import split_bus_urls
from sendoff.bus.transport import Transport
from sendoff.errors import ConfigurationError
from sendoff.runtime.extras import require_extra

type BusUrl = str | Sequence[str]

TOKEN_VARIABLE = "SENDOFF_BUS_TOKEN"


class TransportFactory(Protocol):
    """Creates a transport, importing its client library on first use."""

    def __call__(
        self,
        files: FileStore | None = None,
        attachment_prefix: str = "",
        existing_exchanges: Collection[str] = (),
    ) -> Transport:
        """Return a transport. One that downloads attachments stores them in `attachment_prefix`.

        Its consumers never declare `existing_exchanges`.
        """


def parse_bus_url(bus: BusUrl, system: str) -> TransportFactory:
    """Validate `bus` without importing a client library, and return its transport's factory."""
    texts = bus if isinstance(bus, list | tuple) else [bus]
    urls = split_bus_urls([text if isinstance(text, str) else "" for text in texts])
    schemes = {url.partition("://")[0].lower() for url in urls}
    if schemes and schemes <= {"amqp", "amqps"}:
        return _create_amqp_factory(urls, system)
    if schemes and schemes <= {"http", "https"}:
        return _create_hub_factory(urls, system)
    raise ConfigurationError(
        "bus= takes RabbitMQ's URL, like amqp://user:password@host/, "
        "or a hub's, like https://hub.example.com. Separate the hosts of one bus with commas"
    )


def _create_amqp_factory(urls: list[str], system: str) -> TransportFactory:
    require_extra("RabbitMQ", "rabbitmq")

    def create_transport(
        files: FileStore | None = None,
        attachment_prefix: str = "",
        existing_exchanges: Collection[str] = (),
    ) -> Transport:
        from sendoff.bus.transports.rabbitmq.transport import AmqpTransport

        return AmqpTransport(urls, system, existing_exchanges)

    return create_transport


def _create_hub_factory(urls: list[str], system: str) -> TransportFactory:
    require_extra("a hub's client", "hub-client")
    addresses, tokens = zip(*map(_parse_hub_url, urls), strict=True)
    # A process that only publishes needs no token, so only a worker requires one.
    configured_token = next(filter(None, tokens), os.environ.get(TOKEN_VARIABLE))

    def create_transport(
        files: FileStore | None = None,
        attachment_prefix: str = "",
        existing_exchanges: Collection[str] = (),
    ) -> Transport:
        from sendoff.bus.transports.http.transport import HubTransport

        token = (configured_token or os.environ.get(TOKEN_VARIABLE, "")).strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise ConfigurationError(
                f'{TOKEN_VARIABLE} holds no token: set it to that of system "{system}", '
                "which `sendoff hub token add` prints"
            )
        return HubTransport(addresses, token, system, files, attachment_prefix)

    return create_transport


def _parse_hub_url(url: str) -> tuple[str, str | None]:
    """Return the hub's address, and the token if `url` has it as its password or user name."""
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        if parts.hostname and parts.port != 0 and not re.search(r"[@?#\s]", address):
            return address, parts.password or parts.username
    raise ConfigurationError(
        "a hub's URL cannot be read: write it like https://hub.example.com:8443, "
        f"and put the token in {TOKEN_VARIABLE}"
    )

"""Splits a bus URL with several hosts, and fails over between them."""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from sendoff.errors import BusError

_URL_SEPARATOR = re.compile(r"[,;]\s*(?=(?:amqp|http)s?://)", re.IGNORECASE)
# The scheme with any credentials, the hosts, and the rest.
_URL_PARTS = re.compile(r"(\w+://(?:[^/?#]*@)?)([^/?#]*)(.*)", re.DOTALL)


def split_bus_urls(urls: Sequence[str]) -> list[str]:
    """Return one URL for each host. Each of `urls` may list hosts or whole URLs, with commas."""
    single_host_urls = []
    for url in (part.strip() for text in urls for part in _URL_SEPARATOR.split(text)):
        if match := _URL_PARTS.fullmatch(url):
            single_host_urls += [match[1] + host.strip() + match[3] for host in match[2].split(",")]
        else:
            single_host_urls.append(url)
    return single_host_urls


class HostRotation[Host]:
    """Connects to one of `hosts`, which are keyed by display name, until that fails."""

    def __init__(self, hosts: dict[str, Host]) -> None:
        self.display_name = ", ".join(hosts)
        self._hosts = list(hosts.items())
        self._preferred_index = 0

    @asynccontextmanager
    async def connect[Connection](
        self, open_connection: Callable[[Host], AbstractAsyncContextManager[Connection]]
    ) -> AsyncIterator[Connection]:
        """Yield a connection to the first host that accepts one. Raises BusError if none does."""
        first_index, errors = self._preferred_index, []
        for offset in range(len(self._hosts)):
            index = (first_index + offset) % len(self._hosts)
            name, host = self._hosts[index]
            is_connected = False
            try:
                async with open_connection(host) as connection:
                    is_connected, self._preferred_index = True, index
                    yield connection
                return
            except BusError as error:
                # A node can accept connections and still be unable to serve them.
                self._preferred_index = index + 1
                if is_connected or len(self._hosts) == 1:
                    raise
                errors.append(f"{name}: {error}")
        raise BusError("; ".join(errors))

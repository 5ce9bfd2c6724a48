"""Checks of the Host, Origin and Authorization headers of a request."""

import re
from collections.abc import Iterable
from ipaddress import ip_address

from sendoff.core import validation
from sendoff.errors import ConfigurationError

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
ANY_HOST = "*"

_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^]]*:[^]]*)\]|(?P<name>[^]:[]*))(?::[0-9]+)?")


class HostAllowlist:
    """The Host headers that a server accepts, which prevents DNS rebinding.

    It contains LOOPBACK_HOSTS and `hosts`, in which "*" matches every host. With
    `allows_ip_addresses` it also contains every IP address, since only a name can be rebound.
    """

    def __init__(self, hosts: Iterable[str], *, allows_ip_addresses: bool = False) -> None:
        self._hosts = {*LOOPBACK_HOSTS, *map(_validate_host, hosts)}
        self._allows_ip_addresses = allows_ip_addresses

    def allows_host(self, header: str) -> bool:
        """Return whether the Host `header` is well-formed and allowed. Its port is ignored."""
        if not (match := _HOST_HEADER.fullmatch(header.lower())):
            return False
        if match["ipv6"] and not _is_ip_address(match["ipv6"]):
            return False
        host = match["ipv6"] or match["name"]
        if host in self._hosts or ANY_HOST in self._hosts:
            return True
        return self._allows_ip_addresses and _is_ip_address(host)


def is_foreign_origin(origin: str, host: str) -> bool:
    """Return whether the Origin header is present, and differs from the Host header."""
    return bool(origin) and origin.partition("://")[2] != host


def parse_bearer_token(authorization: str) -> str:
    """Return the token of an Authorization header, or "" unless its scheme is Bearer."""
    scheme, _, token = authorization.partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _validate_host(host: str) -> str:
    name = validation.validate_name("hosts", host).lower()
    if "/" in name or name.count(":") == 1 or (ANY_HOST in name and name != ANY_HOST):
        raise ConfigurationError(
            "an allowed host must be a bare name, with no scheme, port or pattern: "
            'write it like "example.com"'
        )
    return name.strip("[]")


def _is_ip_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True

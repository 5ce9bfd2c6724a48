"""Loopback ports, and URLs that point at them."""

import secrets
import socket
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"

# Below the range that the kernel gives to outgoing connections, which could otherwise take a
# server's port while it restarts.
SERVER_PORTS = range(20_000, 32_000)


def find_free_port() -> int:
    for _ in range(100):
        port = secrets.choice(SERVER_PORTS)
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        return port
    raise RuntimeError(f"found no free loopback port in {SERVER_PORTS}")


def replace_port(url: str, port: int) -> str:
    """Return the URL with another loopback port in place of its host and port."""
    parts = urlsplit(url)
    user, separator, _ = parts.netloc.rpartition("@")
    return parts._replace(netloc=f"{user}{separator}{LOOPBACK}:{port}").geturl()

"""One proxied connection: a client's socket and the matching socket to the server."""

import asyncio
import contextlib
import socket
import struct
import threading
from dataclasses import dataclass, field

CHUNK_BYTES = 65_536
MAX_RECORDED_BYTES = 1_048_576


@dataclass
class FaultRule:
    """Drops the response to the first request that contains `marker`."""

    marker: bytes
    triggered: threading.Event = field(default_factory=threading.Event)


@dataclass
class Endpoint:
    """One socket of a proxied connection."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def receive(self) -> bytes:
        """Return the next bytes, or none once the connection is closed or reset."""
        try:
            return await self.reader.read(CHUNK_BYTES)
        except OSError:
            return b""

    async def send(self, data: bytes) -> None:
        if not self.writer.is_closing():
            # A client that does not wait for replies may send more after `finish_sending`.
            with contextlib.suppress(OSError, RuntimeError):
                self.writer.write(data)
                await self.writer.drain()

    def finish_sending(self) -> None:
        with contextlib.suppress(OSError):
            self.writer.write_eof()

    def reset(self) -> None:
        # With a linger timeout of zero, closing sends RST instead of FIN.
        with contextlib.suppress(OSError):
            self.writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
        self.writer.transport.abort()


class ProxiedConnection:
    """Forwards bytes between `client` and `server`, and applies the first matching rule."""

    def __init__(self, client: Endpoint, server: Endpoint, rules: list[FaultRule]) -> None:
        self.silent = False
        self.first_bytes_sent = bytearray()
        self._client = client
        self._server = server
        self._rules = rules
        self._matched_rule: FaultRule | None = None

    async def run(self) -> None:
        await asyncio.gather(self._forward_requests(), self._forward_responses())
        self._client.writer.close()
        self._server.writer.close()

    def reset(self) -> None:
        self._client.reset()
        self._server.reset()

    async def _forward_requests(self) -> None:
        previous = b""
        while data := await self._client.receive():
            if self.silent:
                continue
            self.first_bytes_sent += data[: MAX_RECORDED_BYTES - len(self.first_bytes_sent)]
            self._matched_rule = self._matched_rule or self._match_rule(previous, data)
            previous = data
            await self._server.send(data)
        if not self.silent:
            self._server.finish_sending()

    async def _forward_responses(self) -> None:
        while data := await self._server.receive():
            if self._matched_rule:
                # A long response starts before the commit, so let the server finish and close.
                self._server.finish_sending()
            elif not self.silent:
                await self._client.send(data)
        if self._matched_rule:
            self._matched_rule.triggered.set()
            self.reset()
        elif not self.silent:
            self._client.writer.close()

    def _match_rule(self, previous: bytes, data: bytes) -> FaultRule | None:
        for rule in self._rules:
            # A marker may span two reads, but must end in the new one.
            start = max(0, len(previous) - len(rule.marker) + 1)
            if rule.marker in previous[start:] + data:
                self._rules.remove(rule)
                return rule
        return None

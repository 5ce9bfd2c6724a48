"""A loopback TCP proxy that breaks connections on request."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Self

from harness.ports import LOOPBACK, replace_port
from harness.proxied_connection import Endpoint, FaultRule, ProxiedConnection


class Proxy:
    """Forwards its own `port` to the given one, from a thread, while its `with` block lasts."""

    port: int

    def __init__(self, port: int) -> None:
        self._server_port = port
        self._connections: set[ProxiedConnection] = set()
        self._rules: list[FaultRule] = []
        self._is_refusing = False

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self._listener = self._call(asyncio.start_server(self._serve, LOOPBACK, 0))
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    def __exit__(self, *exception: object) -> None:
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def get_proxied_url(self, url: str) -> str:
        """Turn a direct URL into one that goes through the proxy."""
        return replace_port(url, self.port)

    def cut(self) -> int:
        """Reset every current connection, and return their number."""
        return self._call(self._cut())

    @contextmanager
    def refuse_connections(self) -> Iterator[None]:
        """Reset the current connections, and each new one until the block exits."""
        self._is_refusing = True
        self.cut()
        try:
            yield
        finally:
            self._is_refusing = False

    def silence(self, containing: bytes = b"") -> int:
        """Leave current connections open but forward nothing more, not even a close.

        `containing` selects those whose client sent these bytes in its first MiB. New connections
        work. Returns the number silenced.
        """
        return self._call(self._silence(containing))

    def cut_reply_to(self, marker: bytes) -> threading.Event:
        """Deliver the next request containing `marker`, then reset in place of the reply.

        Returns an event that is set once this has happened. Mark a value rather than SQL text:
        drivers prepare a statement in a request of its own, and do not send its text again.
        """
        rule = FaultRule(marker)
        self._rules.append(rule)
        return rule.triggered

    def _call[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = Endpoint(reader, writer)
        try:
            server = Endpoint(*await asyncio.open_connection(LOOPBACK, self._server_port))
        except OSError:
            client.reset()
            return
        connection = ProxiedConnection(client, server, self._rules)
        if self._is_refusing:
            connection.reset()
            return
        self._connections.add(connection)
        try:
            await connection.run()
        finally:
            self._connections.remove(connection)

    async def _cut(self) -> int:
        connections = list(self._connections)
        for connection in connections:
            connection.reset()
        # Sockets close on the loop's next iteration.
        await asyncio.sleep(0)
        return len(connections)

    async def _silence(self, containing: bytes) -> int:
        connections = [
            connection
            for connection in self._connections
            if containing in connection.first_bytes_sent
        ]
        for connection in connections:
            connection.silent = True
        return len(connections)

    async def _close(self) -> None:
        self._listener.close()
        # A connection that was being set up is registered only after the first cut.
        while serving := asyncio.all_tasks() - {asyncio.current_task()}:
            await self._cut()
            await asyncio.wait(serving, timeout=0.05)

"""The interface through which the store runs SQL, and the connection pool that implements it."""

import queue
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import psycopg

from sendoff.core.backoff import Backoff
from sendoff.core.text import escape_control_characters
from sendoff.errors import OutcomeUnknown, StoreError
from sendoff.stores.postgres.libpq import (
    CONNECT_TIMEOUT,
    PostgresConnection,
    TransactionConflict,
    summarize_error,
)
from sendoff.stores.postgres.url import parse_url

MAX_CONNECTIONS = 8
# The longest wait for a free connection. A statement with a shorter timeout waits only that long.
POOL_TIMEOUT = 30.0
MAX_CONFLICT_ATTEMPTS = 10
CONFLICT_BACKOFF = Backoff(0.001, 1.0)
# An idle socket accepts this many bytes without blocking.
MAX_NONBLOCKING_BYTES = 4096
DEFAULT_PARAMETERS = {
    "fallback_application_name": "sendoff",
    "connect_timeout": CONNECT_TIMEOUT,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}


class ConnectionSource(Protocol):
    """Runs a `PostgresStore`'s statements, on its own connections or on a framework's."""

    # Appears in logs and errors, so it never contains credentials.
    display_name: str
    # Whether the last new connection went through a pooler such as PgBouncer.
    is_pooled: bool

    @property
    def is_in_transaction(self) -> bool:
        """Whether this thread's statements join a transaction that the store must not commit."""

    def execute(self, sql: bytes, parameters: Sequence[bytes] | None, timeout: float) -> bytes:
        """Run a statement, or a script if `parameters` is None. Returns the last result's value."""

    async def try_execute_async(
        self, sql: bytes, parameters: Sequence[bytes], timeout: float
    ) -> bytes | None:
        """Run `execute` on the event loop. Does nothing and returns None if that would block."""

    def connect(self) -> PostgresConnection:
        """Open a dedicated connection, which the caller closes."""

    def close(self) -> None:
        """Close the idle connections."""


class ConnectionPool:
    """A `ConnectionSource` with up to MAX_CONNECTIONS autocommit connections of its own.

    `get_url`, if given, returns the URL with current credentials for each new connection.
    """

    def __init__(self, url: str, get_url: Callable[[], str] | None = None) -> None:
        url_parameters = parse_url(url)
        self._get_url = get_url
        self._parameters: dict[str, Any] = (
            DEFAULT_PARAMETERS | url_parameters | {"client_encoding": "UTF8"}
        )
        host, port = url_parameters.get("host", ""), url_parameters.get("port")
        if "," in host:
            self._parameters.setdefault("target_session_attrs", "read-write")
        address = f"{host}:{port}" if port else host
        database = url_parameters.get("dbname", "")
        self.display_name = escape_control_characters(f"postgresql://{address}/{database}")
        self.is_pooled = False
        self._idle_connections: list[PostgresConnection] = []
        # Faster than threading.Semaphore. The class is looked up late, since gevent replaces it.
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(MAX_CONNECTIONS):
            self._permits.put(None)

    @property
    def is_in_transaction(self) -> bool:
        """False, since every statement commits."""
        return False

    def connect(self) -> PostgresConnection:
        """Open a connection that does not count towards MAX_CONNECTIONS."""
        parameters = self._parameters | self._get_current_parameters()
        try:
            connection = PostgresConnection(parameters)
        except psycopg.Error as error:
            raise StoreError(
                f"cannot connect to {self.display_name} ({summarize_error(error)}): "
                "check the URL, and that the server is running"
            ) from None
        self.is_pooled = connection.is_pooled
        return connection

    def execute(self, sql: bytes, parameters: Sequence[bytes] | None, timeout: float) -> bytes:
        """Wait for a free connection, and run `sql` on it."""
        try:
            self._permits.get_nowait()
        except queue.Empty:
            self._wait_for_permit(min(timeout, POOL_TIMEOUT))
        try:
            connection = self._acquire_connection()
            try:
                value = connection.execute(sql, parameters, timeout)
            except BaseException as error:
                self._discard_and_raise(connection, error)
            self._idle_connections.append(connection)
            return value
        finally:
            self._permits.put(None)

    async def try_execute_async(
        self, sql: bytes, parameters: Sequence[bytes], timeout: float
    ) -> bytes | None:
        """Run `sql` if an idle connection can send it without blocking. Otherwise return None."""
        if sum(map(len, parameters)) > MAX_NONBLOCKING_BYTES:
            return None
        try:
            self._permits.get_nowait()
        except queue.Empty:
            return None
        try:
            if not (connection := self._pop_idle_connection()):
                return None
            value = None
            try:
                if connection.can_send_without_blocking(sql):
                    value = await connection.execute_async(sql, parameters, timeout)
            except BaseException as error:
                self._discard_and_raise(connection, error)
            self._idle_connections.append(connection)
            return value
        finally:
            self._permits.put(None)

    def close(self) -> None:
        """Close the idle connections."""
        while connection := self._pop_idle_connection():
            connection.close()

    def _wait_for_permit(self, timeout: float) -> None:
        try:
            self._permits.get(timeout=timeout)
        except queue.Empty:
            raise StoreError(
                f"all {MAX_CONNECTIONS} connections to {self.display_name} stayed busy for "
                f"{timeout:g} s, so the statement was not sent: "
                "look for slow or blocked queries in pg_stat_activity"
            ) from None

    def _get_current_parameters(self) -> dict[str, Any]:
        if self._get_url is None:
            return {}
        try:
            return parse_url(self._get_url()) | {"client_encoding": "UTF8"}
        except Exception as error:
            # The message is omitted, since it may contain credentials.
            raise StoreError(
                f"cannot connect to {self.display_name}: reading its credentials raised "
                f"{type(error).__name__}. Check the password_provider or the "
                "database backend that supplies them"
            ) from None

    def _discard_and_raise(self, connection: PostgresConnection, error: BaseException) -> NoReturn:
        connection.close()
        if not isinstance(error, psycopg.Error):
            raise error
        # The idle connections may lead to the same failed or read-only server.
        self.close()
        if isinstance(error, psycopg.OperationalError):
            raise OutcomeUnknown(
                f"the connection to {self.display_name} broke ({summarize_error(error)}), "
                "so it is unknown whether the write was stored"
            ) from None
        raise StoreError(f"{self.display_name} refused: {summarize_error(error)}") from None

    def _acquire_connection(self) -> PostgresConnection:
        while connection := self._pop_idle_connection():
            # An idle connection has input only if the server has closed it.
            if not connection.has_input(0):
                return connection
            connection.close()
        return self.connect()

    def _pop_idle_connection(self) -> PostgresConnection | None:
        try:
            return self._idle_connections.pop()
        except IndexError:
            return None


def execute_with_retries(
    connections: ConnectionSource, sql: bytes, parameters: Sequence[bytes] | None, timeout: float
) -> bytes:
    """Run `sql` up to MAX_CONFLICT_ATTEMPTS times, until it raises no `TransactionConflict`."""
    attempt = 1
    while True:
        try:
            return connections.execute(sql, parameters, timeout)
        except TransactionConflict as error:
            if attempt == MAX_CONFLICT_ATTEMPTS:
                raise StoreError(
                    f"{connections.display_name} rolled the statement back {attempt} times "
                    f"({error}), and nothing was stored: find the conflicting transaction in the "
                    "server's log"
                ) from None
        time.sleep(random.random() * CONFLICT_BACKOFF.get_delay(attempt))
        attempt += 1

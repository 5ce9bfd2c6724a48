"""A PostgreSQL connection on which every statement has a timeout.

Its only session state is prepared statements and `sendoff.notify`. Through a pooler it has none.
"""

import asyncio
import select
import time
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.pq import DiagnosticField, ExecStatus

from sendoff.core.text import escape_control_characters, get_first_line
from sendoff.errors import ConfigurationError, StoreError

CONNECT_TIMEOUT = 5
# An event loop's timer can fire this many seconds early.
TIMER_TOLERANCE = 0.01

_FATAL_ERROR = ExecStatus.FATAL_ERROR.value
# Serialization failure and deadlock.
_CONFLICT_SQLSTATES = (b"40001", b"40P01")
# A migration replaced a type or a function that the statement was using. These internal errors
# share one SQLSTATE, and the server never translates their messages.
_INTERNAL_ERROR = b"XX000"
_DROPPED_OBJECT_MESSAGES = ("could not open relation with OID", "cache lookup failed for")
_INSUFFICIENT_PRIVILEGE = b"42501"
_UNIQUE_VIOLATION = b"23505"
# Raised by upgrade/create_schema.sql.
_UNSUITABLE_DATABASE = b"SO002"

_PRIVILEGE_REMEDY = (
    "grant this role USAGE on schema sendoff, SELECT, INSERT, UPDATE and DELETE on its tables, "
    "USAGE on its sequences and EXECUTE on its routines. Run `sendoff migrate` as the tables' owner"
)
# Sendoff never prepares a two-phase transaction, so its own sessions may always send NOTIFY.
_ENABLE_NOTIFY = b"""
SELECT set_config('sendoff.notify', 'on', false)
WHERE current_setting('sendoff.notify', true) IS DISTINCT FROM 'off'"""


class TransactionConflict(StoreError):
    """Raised when a concurrent transaction aborts a statement. A retry may succeed."""


class UniqueViolation(StoreError):
    """Raised when a statement violates a unique constraint, and stores nothing."""


class PostgresConnection:
    """An autocommit connection on psycopg's libpq layer, which allows client-side timeouts."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._connection = psycopg.connect(**parameters, autocommit=True)
        self._pgconn = self._connection.pgconn
        self._socket = self._pgconn.socket
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._statement_names: dict[bytes, bytes] = {}
        try:
            backend_pid = self.execute(b"SELECT pg_backend_pid()", None, CONNECT_TIMEOUT)
            # A pooler reports a fake process id in the startup handshake.
            self.is_pooled = int(backend_pid) != self._pgconn.backend_pid
            if not self.is_pooled:
                self.execute(_ENABLE_NOTIFY, None, CONNECT_TIMEOUT)
        except BaseException:
            self.close()
            raise

    def has_input(self, timeout: float) -> bool:
        """Return whether the socket becomes readable within `timeout` seconds."""
        return bool(self._poll.poll(timeout * 1000))

    def execute(self, sql: bytes, parameters: Sequence[bytes] | None, timeout: float) -> bytes:
        """Run a statement, or a script if `parameters` is None. Returns the last result's value."""
        deadline = time.monotonic() + timeout
        self._send_statement(sql, parameters, deadline)
        return self._read_result(deadline)

    def can_send_without_blocking(self, sql: bytes) -> bool:
        """Return whether the connection is open and `sql` needs no round trip to prepare."""
        return (self.is_pooled or sql in self._statement_names) and not self.has_input(0)

    async def execute_async(self, sql: bytes, parameters: Sequence[bytes], timeout: float) -> bytes:
        """Like `execute`, but await the result. Sending blocks, so `parameters` must be small."""
        deadline, loop = time.monotonic() + timeout, asyncio.get_running_loop()
        self._send_statement(sql, parameters, deadline)
        waiter: asyncio.Future[None]

        def wake_waiter() -> None:
            if not waiter.done():
                waiter.set_result(None)

        loop.add_reader(self._socket, wake_waiter)
        timer = loop.call_later(timeout, wake_waiter)
        try:
            while self._pgconn.is_busy() and time.monotonic() < deadline - TIMER_TOLERANCE:
                waiter = loop.create_future()
                await waiter
                self._pgconn.consume_input()
        finally:
            timer.cancel()
            loop.remove_reader(self._socket)
        return self._read_result(deadline)

    def wait_for_notification(self, timeout: float) -> bool:
        """Consume the notifications that arrive within `timeout`. Returns whether any did."""
        if not self.has_input(timeout):
            return False
        self._pgconn.consume_input()
        return bool(list(iter(self._pgconn.notifies, None)))

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()

    def _send_statement(
        self, sql: bytes, parameters: Sequence[bytes] | None, deadline: float
    ) -> None:
        if parameters is None:
            self._pgconn.send_query(sql)
        elif self.is_pooled:
            self._pgconn.send_query_params(sql, parameters)
        else:
            name = self._statement_names.get(sql) or self._prepare_statement(sql, deadline)
            self._pgconn.send_query_prepared(name, parameters)

    def _prepare_statement(self, sql: bytes, deadline: float) -> bytes:
        name = self._statement_names[sql] = b"sendoff_%d" % len(self._statement_names)
        self._pgconn.send_prepare(name, sql)
        self._read_result(deadline)
        return name

    def _read_result(self, deadline: float) -> bytes:
        pgconn = self._pgconn
        while pgconn.flush():
            self._poll.modify(self._socket, select.POLLIN | select.POLLOUT)
            self._receive_input(deadline)
            self._poll.modify(self._socket, select.POLLIN)
        value = b""
        while True:
            while pgconn.is_busy():
                self._receive_input(deadline)
            if (result := pgconn.get_result()) is None:
                return value
            if result.status == _FATAL_ERROR:
                raise _create_error(result)
            if result.ntuples:
                value = result.get_value(0, 0) or b""

    def _receive_input(self, deadline: float) -> None:
        # The socket is polled even after the deadline, since this process may have been suspended.
        timeout = deadline - time.monotonic()
        if not self._poll.poll(timeout * 1000 if timeout > 0 else 0):
            raise psycopg.OperationalError("the server did not answer in time")
        self._pgconn.consume_input()


def summarize_error(error: object) -> str:
    """Return the first line of `error`, with control characters escaped."""
    return escape_control_characters(" ".join(get_first_line(str(error)).split()))


def _create_error(result: psycopg.pq.abc.PGresult) -> Exception:
    message = result.get_error_message()
    if result.error_field(DiagnosticField.SEVERITY_NONLOCALIZED) != b"ERROR":
        return psycopg.OperationalError(message)
    sqlstate = result.error_field(DiagnosticField.SQLSTATE)
    if sqlstate in _CONFLICT_SQLSTATES or (
        sqlstate == _INTERNAL_ERROR and message.startswith(_DROPPED_OBJECT_MESSAGES)
    ):
        return TransactionConflict(summarize_error(message))
    if sqlstate == _UNIQUE_VIOLATION:
        return UniqueViolation(summarize_error(message))
    if sqlstate == _UNSUITABLE_DATABASE:
        return ConfigurationError(summarize_error(message))
    if sqlstate == _INSUFFICIENT_PRIVILEGE:
        message = f"{get_first_line(message)}: {_PRIVILEGE_REMEDY}"
    return psycopg.DatabaseError(message)

"""Observes whether a transaction on the application's own database commits or rolls back.

No driver has a rollback callback in common with another, so each has its own observer. None of
them queries the connection afterwards, since it may be closed, asynchronous or back in its pool.
"""

import re
import sqlite3
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

from sendoff.errors import TransactionError
from sendoff.runtime.operations import Operation
from sendoff.stores.transactions import Query, TransactionAdapter, adapt_transaction

type WriteState = Literal["open", "committed", "rolled back"]
# Returns the current state of one write.
type WriteStateGetter = Callable[[], WriteState]

_TRANSACTION_CONTROL = re.compile(
    r"\s*(?:(?P<commit>COMMIT|END)\b"
    r"|(?P<verb>SAVEPOINT|RELEASE|ROLLBACK(?:\s+\w+)?\s+TO)\s+(?:SAVEPOINT\s+)?\W?(?P<name>\w+)"
    r"|(?:ROLLBACK|ABORT)\b)",
    re.IGNORECASE,
)
_CHANNEL = "sendoff_sandbox"


class TransactionObserver:
    """Attaches to each connection that it is given, until `cleanup` is closed."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._logs: dict[object, _StatementLog] = {}
        self._write_ids = count(1)
        self._postgres_writes: dict[int, tuple[Any, WriteState]] = {}

    def record_write(self, tx: object) -> Operation[WriteStateGetter]:
        """Begin a transaction on `tx` where an enqueue would, and track a write made in it now."""
        try:
            adapter = adapt_transaction(tx)
        except TransactionError:
            return _get_committed_state
        packages = {base.__module__.partition(".")[0] for base in type(tx).__mro__}
        if "django" in packages:
            return _observe_django(adapter.connection)
        if "sqlalchemy" in packages:
            return (yield from self._observe_sqlalchemy(adapter))
        if "asyncpg" in packages:
            return self._observe_asyncpg(adapter.cache_key)
        if "psycopg" in packages:
            return (yield from self._observe_psycopg(adapter))
        return (yield from self._observe_sqlite(adapter))

    def _observe_sqlite(self, adapter: TransactionAdapter) -> Operation[WriteStateGetter]:
        connection = adapter.connection
        if connection not in self._logs:
            self._logs[connection] = _StatementLog(partial(_is_in_sqlite_transaction, connection))
        log = self._logs[connection]
        yield _DriverCall(adapter, partial(connection.set_trace_callback, log.add_statement))
        # The driver begins its implicit transaction before a DELETE, as before an enqueue.
        yield Query(adapter, "CREATE TEMP TABLE IF NOT EXISTS sendoff_sandbox (unused)", {})
        yield Query(adapter, "DELETE FROM temp.sendoff_sandbox", {})
        return log.add_write()

    def _observe_sqlalchemy(self, adapter: TransactionAdapter) -> Operation[WriteStateGetter]:
        yield Query(adapter, "SELECT 1", {})
        connection = adapter.connection
        if hasattr(connection, "get_bind"):
            connection = yield _DriverCall(adapter, connection.connection)
        connection = getattr(connection, "sync_connection", connection)
        if connection._is_autocommit_isolation():
            return _get_committed_state
        if connection not in self._logs:
            log = self._logs[connection] = _StatementLog(connection.in_transaction)
            listen = partial(sys.modules["sqlalchemy"].event.listen, connection)
            listen("commit", lambda _: log.add_statement("COMMIT"))
            listen("rollback", lambda _: log.add_statement("ROLLBACK"))
            listen("after_cursor_execute", lambda *arguments: log.add_statement(arguments[2]))
        return self._logs[connection].add_write()

    def _observe_asyncpg(self, connection: Any) -> WriteStateGetter:
        # Its query loggers are called one loop iteration late, after the test's next assertion.
        if connection not in self._logs:
            log = self._logs[connection] = _StatementLog(
                lambda: not connection.is_closed() and connection.is_in_transaction()
            )
            execute = type(connection).execute

            async def execute_and_log(target: Any, sql: str, *args: Any, **kwargs: Any) -> Any:
                tag = await execute(target, sql, *args, **kwargs)
                if target is connection:
                    # COMMIT of an aborted transaction has the tag ROLLBACK.
                    is_aborted = tag == "ROLLBACK" and sql.upper().startswith("COMMIT")
                    for statement in [tag] if is_aborted else sql.split(";"):
                        log.add_statement(statement)
                return tag

            self._cleanup.enter_context(patch.object(type(connection), "execute", execute_and_log))
        return self._logs[connection].add_write()

    def _observe_psycopg(self, adapter: TransactionAdapter) -> Operation[WriteStateGetter]:
        """The server reports a commit by NOTIFY, and a rollback by resetting a parameter."""
        connection, write_id = adapter.connection, next(self._write_ids)
        # A new value of application_name would hide the rollback of an earlier write.
        for earlier_id in self._postgres_writes:
            self._get_psycopg_state(earlier_id)
        if all(other is not connection for other, _ in self._postgres_writes.values()):
            connection.add_notify_handler(self._receive_notification)
            self._cleanup.callback(connection.remove_notify_handler, self._receive_notification)
        self._postgres_writes[write_id] = (connection, "open")
        script = (
            f"LISTEN {_CHANNEL}; NOTIFY {_CHANNEL}, '{id(self)} {write_id}'; "
            f"SET LOCAL application_name = '{_CHANNEL} {write_id}'"
        )
        yield _DriverCall(adapter, partial(connection.execute, script, prepare=False))
        return partial(self._get_psycopg_state, write_id)

    def _receive_notification(self, notification: Any) -> None:
        observer_id, _, write_id = notification.payload.partition(" ")
        if notification.channel == _CHANNEL and observer_id == str(id(self)):
            connection, _ = self._postgres_writes[int(write_id)]
            self._postgres_writes[int(write_id)] = (connection, "committed")

    def _get_psycopg_state(self, write_id: int) -> WriteState:
        connection, state = self._postgres_writes[write_id]
        if state == "open":
            name = "" if connection.closed else connection.info.parameter_status("application_name")
            prefix, _, latest_id = (name or "").partition(" ")
            if prefix != _CHANNEL or int(latest_id) < write_id:
                state = "rolled back"
                self._postgres_writes[write_id] = (connection, state)
        return state


class _StatementLog:
    """Derives the state of writes from the transaction control statements of one connection."""

    def __init__(self, is_in_transaction: Callable[[], bool]) -> None:
        self._is_in_transaction = is_in_transaction
        self._states: list[WriteState] = []
        # Each savepoint's name, and the number of writes before it.
        self._savepoints: list[tuple[str, int]] = []

    def add_write(self) -> WriteStateGetter:
        self._states.append("open" if self._is_in_transaction() else "committed")
        return partial(self._get_state, len(self._states) - 1)

    def add_statement(self, sql: str) -> None:
        if not (match := _TRANSACTION_CONTROL.match(sql)):
            return
        if not match["verb"]:
            self._end_writes(0, "committed" if match["commit"] else "rolled back")
            self._savepoints.clear()
            return
        verb, name = match["verb"].upper(), match["name"].lower()
        if verb == "SAVEPOINT":
            self._savepoints.append((name, len(self._states)))
            return
        # A savepoint that is not on the stack is older than the first write.
        while self._savepoints and self._savepoints[-1][0] != name:
            self._savepoints.pop()
        if verb == "RELEASE":
            del self._savepoints[-1:]
        else:
            self._end_writes(self._savepoints[-1][1] if self._savepoints else 0, "rolled back")

    def _get_state(self, index: int) -> WriteState:
        if self._states[index] == "open" and not self._is_in_transaction():
            self.add_statement("ROLLBACK")
        return self._states[index]

    def _end_writes(self, start_index: int, end_state: WriteState) -> None:
        self._states[start_index:] = [
            end_state if state == "open" else state for state in self._states[start_index:]
        ]


class _DriverCall(NamedTuple):
    """A step that calls a driver's method, and awaits it if the driver is asynchronous."""

    adapter: TransactionAdapter
    function: Callable[[], Any]

    def run(self) -> Any:
        # Query has the error for an asynchronous connection in synchronous code.
        return Query(self.adapter, "", {}).run() if self.adapter.is_async else self.function()

    async def arun(self) -> Any:
        result: Awaitable[Any] = self.function()
        return await result if self.adapter.is_async else result


def _observe_django(connection: Any) -> WriteStateGetter:
    """Django drops an on_commit callback when its transaction or savepoint rolls back."""
    if not connection.in_atomic_block:
        return _get_committed_state
    commits: list[None] = []
    callback = partial(commits.append, None)
    connection.on_commit(callback)
    # `connection` may be a proxy that resolves to another connection in another thread.
    wrapper = connection.ops.connection

    def get_state() -> WriteState:
        if commits:
            return "committed"
        is_registered = any(entry[1] is callback for entry in wrapper.run_on_commit)
        return "open" if is_registered else "rolled back"

    return get_state


def _get_committed_state() -> WriteState:
    return "committed"


def _is_in_sqlite_transaction(connection: Any) -> bool:
    with suppress(sqlite3.ProgrammingError, ValueError):  # The connection is closed.
        return bool(connection.in_transaction)
    return False

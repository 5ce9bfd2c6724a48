"""The interface through which the SQLite store gets a connection, and its transaction wrapper."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from sendoff.stores.sqlite.sql import SQL
from sendoff.stores.transactions import TransactionAdapter, run_on_sqlite3


class LockPolicy(NamedTuple):
    """The seconds for which a call waits for the write lock, and between its tries."""

    timeout: float = 60.0
    retry_interval: float = 0.002


DEFAULT_LOCK_POLICY = LockPolicy()


class Session:
    """An open connection, on which statements are executed by name."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        # For the operations that also run in an application's transaction.
        self.adapter = TransactionAdapter("sqlite", run_on_sqlite3, connection, connection, False)

    def execute(self, statement_name: str, /, **parameters: object) -> Any:
        """Execute a statement of `SQL`, and return its result as `run_on_sqlite3` does."""
        return run_on_sqlite3(self.connection, SQL[statement_name], parameters)


class SessionProvider(ABC):
    """Supplies the store's connection. An implementation needs only `run`."""

    @abstractmethod
    def run[T](self, function: Callable[[Session], T], policy: LockPolicy = ...) -> T:
        """Call `function` with exclusive use of a session, without beginning a transaction."""

    def read[T](self, function: Callable[[Session], T]) -> T:
        """Call `function` in a transaction, so that all its queries see one snapshot."""
        return self.run(partial(run_in_transaction, "BEGIN", function))

    def write[T](
        self, function: Callable[[Session], T], policy: LockPolicy = DEFAULT_LOCK_POLICY
    ) -> T:
        """Call `function` in a transaction that holds the write lock."""
        return self.run(partial(run_in_transaction, "BEGIN IMMEDIATE", function), policy)

    def owns_connection(self, transaction: TransactionAdapter) -> bool:
        """Return whether `transaction` is on the connection that this provider supplies."""
        return False

    def close(self) -> None:  # noqa: B027 - a borrowed or in-memory connection stays open
        """Close the connection, if a later call can open it again."""


def run_in_transaction[T](begin: str, function: Callable[[Session], T], session: Session) -> T:
    """Call `function` atomically: after `begin`, or in a savepoint if a transaction is open."""
    connection = session.connection
    is_nested = connection.in_transaction
    if is_nested:
        connection.execute("SAVEPOINT sendoff")
    try:
        if not is_nested:
            # Inside the try block, so that a KeyboardInterrupt cannot leave it open.
            connection.execute(begin)
        result = function(session)
        connection.execute("RELEASE sendoff" if is_nested else "COMMIT")
    except BaseException:
        if connection.in_transaction:
            connection.execute("ROLLBACK TO sendoff" if is_nested else "ROLLBACK")
            if is_nested:
                connection.execute("RELEASE sendoff")
        raise
    return result

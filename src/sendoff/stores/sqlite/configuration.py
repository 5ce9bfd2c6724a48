"""Makes the application's own SQLite transactions start with BEGIN IMMEDIATE."""

import sqlite3
import sys
from typing import Any

from sendoff.errors import ConfigurationError
from sendoff.stores.transactions import TransactionAdapter, get_class_names

DEFERRED_TRANSACTION_WARNING = (
    "tx is a sqlite3 connection with autocommit=False, so a transaction that reads before it "
    'writes fails with "database is locked" if a worker commits in between. '
    "Pass the connection to sendoff.configure_sqlite, which uses BEGIN IMMEDIATE"
)


def has_deferred_transactions(adapter: TransactionAdapter) -> bool:
    """Return whether `adapter` is a sqlite3 connection with autocommit=False."""
    connection = adapter.connection
    return isinstance(connection, sqlite3.Connection) and connection.autocommit is False


def configure_sqlite[T](target: T) -> T:
    """Make the transactions of `target` take the write lock when they begin, and return it.

    A transaction that reads before it writes otherwise fails with "database is locked" whenever a
    worker commits in between. `target` is a new sqlite3 or aiosqlite connection, or a sync or async
    SQLAlchemy engine. An engine for another database is left as it is.
    """
    class_names = get_class_names(type(target))
    if isinstance(target, sqlite3.Connection):
        _configure_sqlite3(target)
    elif "aiosqlite.Connection" in class_names:
        _set_isolation_level(target)
    elif "sqlalchemy.Engine" in class_names or "sqlalchemy.AsyncEngine" in class_names:
        engine: Any = getattr(target, "sync_engine", target)
        event = sys.modules["sqlalchemy"].event
        if engine.name == "sqlite" and not event.contains(engine, "begin", _begin_immediate):
            event.listen(engine, "begin", _begin_immediate)
    else:
        raise ConfigurationError(
            f"configure_sqlite got a {class_names[0]}: "
            "pass a sqlite3 or aiosqlite connection, or a SQLAlchemy engine"
        )
    return target


def _configure_sqlite3(connection: sqlite3.Connection) -> None:
    # With autocommit=False the driver keeps a deferred transaction open, whatever isolation_level.
    if connection.autocommit is False and not connection.total_changes:
        connection.autocommit = True
    if not connection.in_transaction:
        connection.autocommit = sqlite3.LEGACY_TRANSACTION_CONTROL
    _set_isolation_level(connection)


def _set_isolation_level(connection: Any) -> None:
    if connection.in_transaction:
        raise ConfigurationError(
            "configure_sqlite got a connection with an open transaction: call it right after "
            "connecting, and open an aiosqlite connection without autocommit=False"
        )
    connection.isolation_level = "IMMEDIATE"


def _begin_immediate(connection: Any) -> None:
    driver_connection = connection.connection.driver_connection
    if driver_connection.in_transaction:
        # It is the empty deferred transaction of autocommit=False, or of an earlier listener.
        connection.exec_driver_sql("COMMIT")
    elif driver_connection.isolation_level is None:
        return  # SQLAlchemy's AUTOCOMMIT level.
    connection.exec_driver_sql("BEGIN IMMEDIATE")

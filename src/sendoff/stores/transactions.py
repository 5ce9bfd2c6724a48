"""Executes the store's statements on the connection that was passed as `tx`, for every driver.

A statement has `:name` parameters and one result: the last column of a query's first row, or for a
write on SQLite, the last row id if any row changed. Drivers are recognized by class name, so this
module imports none.
"""

import asyncio
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from msgspec import Struct

from sendoff.errors import TransactionError

type Parameters = Mapping[str, object]

CANCEL_TIMEOUT = 2.0

_PARAMETER_PATTERN = re.compile(r":(\w+)")


class TransactionAdapter(Struct, frozen=True):
    """A connection, with the function that executes a statement on it."""

    dialect: str
    execute: Callable[[Any, str, Parameters], Any]
    connection: Any
    # An object that is bound to one database for life, by which the database check is cached.
    cache_key: object
    is_async: bool

    @property
    def holds_write_lock(self) -> bool:
        """Whether a write keeps SQLite's lock, without which no worker can free capacity."""
        is_autocommit = self.execute is _run_on_django and self.connection.autocommit
        return self.dialect == "sqlite" and not is_autocommit


class Query(Struct, frozen=True):
    """An operation step that executes one statement through `adapter`."""

    adapter: TransactionAdapter
    sql: str
    parameters: Parameters

    def run(self) -> Any:
        """Execute the statement on a sync connection."""
        adapter = self.adapter
        if adapter.is_async:
            raise TransactionError(
                f"tx is an async connection ({type(adapter.connection).__name__}): "
                "await aenqueue, aenqueue_many or acomplete instead"
            )
        return adapter.execute(adapter.connection, self.sql, self.parameters)

    async def arun(self) -> Any:
        """Execute the statement on a sync or async connection."""
        if self.adapter.execute is _run_on_django:
            # Django keeps its connections in the thread that runs its synchronous code.
            return await sys.modules["asgiref.sync"].sync_to_async(self._execute)()
        if not self.adapter.is_async:
            return self._execute()
        # Drivers pass a cancellation on to the server, which would abort the transaction.
        statement = asyncio.ensure_future(self._execute())
        try:
            return await asyncio.shield(statement)
        except asyncio.CancelledError:
            await asyncio.wait([statement], timeout=CANCEL_TIMEOUT)
            statement.cancel()
            raise

    def _execute(self) -> Any:
        return self.adapter.execute(self.adapter.connection, self.sql, self.parameters)


def adapt_transaction(tx: object) -> TransactionAdapter:
    """Return the adapter for `tx`. Raises TransactionError if its type is not supported."""
    return _find_adapter_factory(type(tx))(tx)  # type: ignore[arg-type]


def run_on_sqlite3(connection: Any, sql: str, parameters: Parameters) -> Any:
    """Execute `sql`, and return its one result. The connection's row factory is ignored."""
    cursor = connection.cursor()
    cursor.row_factory = None
    cursor.execute(sql, parameters)
    return cursor.fetchall()[0][-1] if cursor.description else _get_write_result(cursor)


async def _run_on_aiosqlite(connection: Any, sql: str, parameters: Parameters) -> Any:
    cursor = await connection.execute(sql, parameters)
    cursor.row_factory = None
    return (await cursor.fetchall())[0][-1] if cursor.description else _get_write_result(cursor)


def _get_write_result(cursor: Any) -> int | None:
    return cursor.lastrowid if cursor.rowcount > 0 else None


def _open_psycopg_cursor(class_name: str, connection: Any) -> Any:
    # The connection's own cursor and row factories may be anything.
    psycopg = sys.modules["psycopg"]
    return getattr(psycopg, class_name)(connection, row_factory=psycopg.rows.tuple_row)


def _run_on_psycopg(connection: Any, sql: str, parameters: Parameters) -> Any:
    with _open_psycopg_cursor("Cursor", connection) as cursor:
        return cursor.execute(_to_pyformat(sql), parameters).fetchone()[0]


async def _run_on_async_psycopg(connection: Any, sql: str, parameters: Parameters) -> Any:
    async with _open_psycopg_cursor("AsyncCursor", connection) as cursor:
        await cursor.execute(_to_pyformat(sql), parameters)
        return (await cursor.fetchone())[0]


def _run_on_asyncpg(connection: Any, sql: str, parameters: Parameters) -> Any:
    return connection.fetchval(_to_numbered_parameters(sql, *parameters), *parameters.values())


def _run_on_sqlalchemy(connection: Any, sql: str, parameters: Parameters) -> Any:
    # Through SQLAlchemy itself, which begins its transactions lazily.
    return _get_sqlalchemy_result(connection.execute(_build_sqlalchemy_text(sql), parameters))


async def _run_on_async_sqlalchemy(connection: Any, sql: str, parameters: Parameters) -> Any:
    return _get_sqlalchemy_result(await connection.execute(_build_sqlalchemy_text(sql), parameters))


def _get_sqlalchemy_result(result: Any) -> Any:
    return result.first()[-1] if result.returns_rows else _get_write_result(result)


@contextmanager
def borrow_django_connection(connection: Any) -> Iterator[Any]:
    """Yield the driver's connection, after the checks that Django makes before each query."""
    connection.validate_no_broken_transaction()
    with connection.cursor(), connection.wrap_database_errors:
        yield connection.connection


def _run_on_django(connection: Any, sql: str, parameters: Parameters) -> Any:
    execute = run_on_sqlite3 if connection.vendor == "sqlite" else _run_on_psycopg
    with borrow_django_connection(connection) as driver_connection:
        return execute(driver_connection, sql, parameters)


def _adapt_django(tx: Any) -> TransactionAdapter:
    return TransactionAdapter(tx.vendor, _run_on_django, tx, tx.ops, False)


@cache
def _build_sqlalchemy_text(sql: str) -> Any:
    return sys.modules["sqlalchemy"].text(sql)


@cache
def _to_pyformat(sql: str) -> str:
    return _PARAMETER_PATTERN.sub(r"%(\1)s", sql)


@cache
def _to_numbered_parameters(sql: str, *names: str) -> str:
    return _PARAMETER_PATTERN.sub(lambda match: f"${names.index(match[1]) + 1}", sql)


def _adapt_sqlalchemy(tx: Any, is_async: bool) -> TransactionAdapter:
    try:
        bind = tx.get_bind() if hasattr(tx, "get_bind") else tx
    except sys.modules["sqlalchemy"].exc.UnboundExecutionError:
        raise TransactionError(
            "tx is a session with no single engine: pass its connection to the store's database, "
            'as session.connection(bind_arguments={"mapper": Model})'
        ) from None
    execute = _run_on_async_sqlalchemy if is_async else _run_on_sqlalchemy
    return TransactionAdapter(bind.dialect.name, execute, tx, bind.engine, is_async)


_ADAPTER_FACTORIES: dict[str, Callable[[Any], TransactionAdapter]] = {
    "sqlite3.Connection": lambda tx: TransactionAdapter("sqlite", run_on_sqlite3, tx, tx, False),
    "aiosqlite.Connection": lambda tx: TransactionAdapter(
        "sqlite", _run_on_aiosqlite, tx, tx, True
    ),
    "psycopg.Connection": lambda tx: TransactionAdapter(
        "postgresql", _run_on_psycopg, tx, tx, False
    ),
    "psycopg.AsyncConnection": lambda tx: TransactionAdapter(
        "postgresql", _run_on_async_psycopg, tx, tx, True
    ),
    "asyncpg.Connection": lambda tx: TransactionAdapter(
        "postgresql", _run_on_asyncpg, tx, tx, True
    ),
    # A pool creates a new proxy each time that a connection is acquired.
    "asyncpg.PoolConnectionProxy": lambda tx: TransactionAdapter(
        "postgresql", _run_on_asyncpg, tx, tx._con, True
    ),
    "sqlalchemy.Connection": lambda tx: _adapt_sqlalchemy(tx, False),
    "sqlalchemy.Session": lambda tx: _adapt_sqlalchemy(tx, False),
    "sqlalchemy.scoped_session": lambda tx: _adapt_sqlalchemy(tx(), False),
    "sqlalchemy.AsyncConnection": lambda tx: _adapt_sqlalchemy(tx, True),
    "sqlalchemy.AsyncSession": lambda tx: _adapt_sqlalchemy(tx, True),
    "sqlalchemy.async_scoped_session": lambda tx: _adapt_sqlalchemy(tx(), True),
    "django.BaseDatabaseWrapper": _adapt_django,
    "django.ConnectionProxy": _adapt_django,
}


def get_class_names(cls: type) -> list[str]:
    """Return "package.Class" for `cls` and each of its bases."""
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__]


@cache
def _find_adapter_factory(cls: type) -> Callable[[Any], TransactionAdapter]:
    names = get_class_names(cls)
    for name in names:
        if name in _ADAPTER_FACTORIES:
            return _ADAPTER_FACTORIES[name]
    raise TransactionError(
        f"tx is a {names[0]}: pass the connection that your transaction runs on "
        "(psycopg, asyncpg, sqlite3 or aiosqlite), a SQLAlchemy session or connection, "
        "or a Django connection"
    )

"""The application's own connections and tables, in the same database as its jobs."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg

UNAVAILABLE_ERRORS = (sqlite3.OperationalError, psycopg.OperationalError)


class Database:
    """A pool of the application's connections to SQLite or PostgreSQL."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.is_sqlite = url.startswith("sqlite")
        self._idle: list[Any] = []
        # The prefix of Sendoff's table names.
        self.prefix = "sendoff_" if self.is_sqlite else "sendoff."

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        """Commits at the end of the block, unless it raises."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            yield connection
            connection.commit()
        except BaseException:
            with suppress(*UNAVAILABLE_ERRORS):
                connection.rollback()
            connection.close()
            raise
        self._idle.append(connection)

    def create_tables(self) -> None:
        serial = "INTEGER" if self.is_sqlite else "bigserial"
        with self.transaction() as connection:
            connection.execute("CREATE TABLE orders (name text)")
            # No unique constraint, so that a duplicate effect is visible to the checker.
            for table in "effects", "revisions", "workflow_starts", "workflow_effects":
                connection.execute(
                    f"CREATE TABLE {table} (position {serial} PRIMARY KEY, name text)"
                )

    def insert(self, connection: Any, table: str, name: str) -> None:
        placeholder = "?" if self.is_sqlite else "%s"
        connection.execute(f"INSERT INTO {table} (name) VALUES ({placeholder})", [name])

    def fetch_rows(self, query: str) -> list[Any]:
        with self.transaction() as connection:
            return connection.execute(query).fetchall()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _connect(self) -> Any:
        if self.is_sqlite:
            path = self._url.removeprefix("sqlite:///")
            return sqlite3.connect(path, timeout=60, check_same_thread=False)
        return psycopg.connect(self._url, connect_timeout=10)

"""Supplies Django's database connection and its settings to the store."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.parse import quote, unquote, urlencode, urlsplit

import django.db
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from sendoff.core.text import get_first_line
from sendoff.errors import ConfigurationError, StoreError
from sendoff.stores.backends import StoreUrl
from sendoff.stores.transactions import TransactionAdapter, borrow_django_connection

# These connection parameters are psycopg's. All others are passed to libpq.
_DRIVER_PARAMETERS = ("context", "cursor_factory", "prepare_threshold", "row_factory")


class DjangoConnectionProvider(NamedTuple):
    """The ConnectionProvider for the entry `alias` of DATABASES."""

    alias: str

    @property
    def settings(self) -> dict[str, Any]:
        """The live settings dictionary, whose NAME a test run changes."""
        try:
            return cast(dict[str, Any], connections.settings[self.alias])
        except KeyError:
            raise ConfigurationError(
                f'SENDOFF["DATABASE"] is {self.alias!r}, which is not in DATABASES: '
                f"name one of {', '.join(connections)}"
            ) from None

    @property
    def connection(self) -> BaseDatabaseWrapper:
        """The calling thread's connection."""
        return connections[self.alias]

    @property
    def is_in_transaction(self) -> bool:
        """Whether the calling thread's connection has autocommit off."""
        connection = self.connection
        return connection.connection is not None and not connection.autocommit

    @property
    def is_in_memory(self) -> bool:
        """Whether this is an in-memory SQLite database, which no other connection can open."""
        connection: Any = self.connection
        return bool(connection.vendor == "sqlite" and connection.is_in_memory_db())

    @property
    def is_test_database(self) -> bool:
        """Whether a test run has replaced the project's database."""
        return is_test_run()

    @property
    def store_url(self) -> StoreUrl:
        """The URL with which Sendoff opens its own connections to this database."""
        name, connection = str(self.settings["NAME"]), self.connection
        if self.is_in_memory:
            return StoreUrl("sqlite", name)
        if connection.vendor == "sqlite":
            path = unquote(urlsplit(name).path) if name.startswith("file:") else name
            return StoreUrl("sqlite", str(Path(path).resolve()))
        if connection.vendor != "postgresql":
            raise ConfigurationError(
                f'database "{self.alias}" is {connection.display_name}, and Sendoff keeps jobs in '
                'SQLite or PostgreSQL: add one of those, and name it in SENDOFF["DATABASE"]'
            )
        from django.db.backends.postgresql.psycopg_any import is_psycopg3

        if not is_psycopg3:
            raise ConfigurationError(
                f'database "{self.alias}" uses psycopg2, and Sendoff requires psycopg 3: '
                'install "sendoff[postgres]". Django then uses psycopg 3 with the same settings'
            )
        return StoreUrl("postgresql", self._build_postgres_url(), self._build_postgres_url)

    @contextmanager
    def borrow_connection(self) -> Iterator[Any]:
        """Yield the driver's connection, and raise Django's database errors as StoreError."""
        try:
            with borrow_django_connection(self.connection) as connection:
                yield connection
        except transaction.TransactionManagementError:
            raise
        except django.db.Error as error:
            message = f'database "{self.alias}" refused: {get_first_line(str(error))}'
            raise StoreError(message) from error

    def owns_connection(self, transaction: TransactionAdapter) -> bool:
        """Whether `transaction` is on a Django connection to this database."""
        return getattr(transaction.connection, "alias", None) == self.alias

    def call_after_commit(self, callback: Callable[[], None]) -> None:
        """Register `callback` with `on_commit`, which Django supports only inside `atomic()`."""
        if self.connection.in_atomic_block:
            transaction.on_commit(callback, self.alias, robust=True)

    def _build_postgres_url(self) -> str:
        all_parameters = self.connection.get_connection_params()
        parameters = {
            key: all_parameters[key] for key in all_parameters if key not in _DRIVER_PARAMETERS
        }
        if role := self.settings["OPTIONS"].get("assume_role"):
            escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
            parameters["options"] = f"{parameters.get('options', '')} -c role={escaped}"
        set_parameters = {key: value for key, value in parameters.items() if value is not None}
        return f"postgresql://?{urlencode(set_parameters, quote_via=quote)}"


def is_test_run() -> bool:
    """Whether Django's test environment is set up, by its own runner or by pytest-django."""
    test_utils = sys.modules.get("django.test.utils")
    return hasattr(getattr(test_utils, "_TestState", None), "saved_data")

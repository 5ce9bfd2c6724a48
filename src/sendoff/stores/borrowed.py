"""Stores that run on a framework's connection instead of opening their own.

Such a store sees the caller's transaction, and leaves no connection open on a test database.
"""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import cached_property
from time import monotonic
from typing import Any, Protocol, override

from sendoff.stores.backends import StoreUrl
from sendoff.stores.protocol import Store
from sendoff.stores.transactions import TransactionAdapter

INSTANCE_ID_TTL = 10.0


class ConnectionProvider(Protocol):
    """Supplies the calling thread's database connection, which a framework owns."""

    @property
    def store_url(self) -> StoreUrl:
        """The URL for a separate connection to the same database."""

    @property
    def is_in_memory(self) -> bool:
        """Whether the database is in memory, so that no separate connection can open it."""

    @property
    def is_in_transaction(self) -> bool:
        """Whether the calling thread has a transaction open."""

    @property
    def is_test_database(self) -> bool:
        """Whether the schema and the queue settings may roll back with the caller's transaction."""

    def borrow_connection(self) -> AbstractContextManager[Any]:
        """Yield the sqlite3 or psycopg connection, and raise database errors as StoreError."""

    def owns_connection(self, transaction: TransactionAdapter) -> bool:
        """Whether `transaction` is on this provider's connection."""

    def call_after_commit(self, callback: Callable[[], None]) -> None:
        """Call `callback` when the open transaction commits, if the framework can detect that."""


class BorrowedStore(Store):
    """The behaviour that both engines add when `provider` supplies their connection."""

    provider: ConnectionProvider
    # The instance id, and the monotonic time at which it expires.
    _cached_instance_id = ("memory", 0.0)

    @property
    @override
    def is_in_caller_transaction(self) -> bool:
        return self.provider.is_in_transaction

    @override
    def get_store_id(self) -> str:
        return self._store_id

    @override
    def get_instance_id(self) -> str:
        # It changes at a failover, but reading it opens a connection.
        instance_id, expires_at = self._cached_instance_id
        if monotonic() >= expires_at and not self.provider.is_in_memory:
            with self._open_separate_store() as store:
                instance_id = store.get_instance_id()
            self._cached_instance_id = (instance_id, monotonic() + INSTANCE_ID_TTL)
        return instance_id

    @override
    def is_instance(self, instance_id: str) -> bool:
        return self.provider.is_in_memory or super().is_instance(instance_id)

    @override
    def check_schema(self, *, create: bool = True) -> None:
        if self._must_survive_rollback():
            self._check_schema_during_transaction()
        else:
            super().check_schema(create=create)

    @override
    def prepare(self, *, create: bool = True) -> None:
        if self._must_survive_rollback():
            self._prepare_during_transaction()
        else:
            super().prepare(create=create)

    def prepare_for_enqueue(self) -> None:
        """Do as much of `prepare` as must precede an enqueue on the provider's connection."""
        self.prepare()

    @abstractmethod
    def _check_schema_during_transaction(self) -> None:
        """Like `check_schema`, without caching a result that a rollback could invalidate."""

    @abstractmethod
    def _prepare_during_transaction(self) -> None:
        """Like `prepare`, without caching a result that a rollback could invalidate."""

    def _must_survive_rollback(self) -> bool:
        return self.provider.is_in_transaction and not self.provider.is_test_database

    def _open_separate_store(self) -> AbstractContextManager[Store]:
        return closing(self.provider.store_url.open_store())

    @cached_property
    def _store_id(self) -> str:
        if self.provider.is_in_memory:
            return "memory"
        # Uploads call this from threads in which the framework would never close its connection.
        with self._open_separate_store() as store:
            return store.get_store_id()


def open_borrowed_store(provider: ConnectionProvider) -> BorrowedStore:
    """Return the store of `provider`'s database. Only the engine in use is imported."""
    if provider.store_url.backend == "sqlite":
        from sendoff.stores.sqlite.borrowed import BorrowedSqliteStore

        return BorrowedSqliteStore(provider)
    from sendoff.stores.postgres.borrowed import BorrowedPostgresStore

    return BorrowedPostgresStore(provider)

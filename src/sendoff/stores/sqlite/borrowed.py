"""The SQLite store on a framework's connection."""

from collections.abc import Callable
from pathlib import Path
from typing import override

from sendoff.core.stats import DatabaseHealth
from sendoff.stores.borrowed import BorrowedStore, ConnectionProvider
from sendoff.stores.sqlite.session import DEFAULT_LOCK_POLICY, LockPolicy, Session, SessionProvider
from sendoff.stores.sqlite.store import SqliteStore
from sendoff.stores.transactions import TransactionAdapter


class BorrowedSqliteStore(BorrowedStore, SqliteStore):
    """Runs on `provider`'s connection, which may hold the file's only write lock."""

    def __init__(self, provider: ConnectionProvider) -> None:
        self.provider = provider
        super().__init__(Path(provider.store_url.target), _BorrowedSessionProvider(provider))

    @override
    def prepare_for_enqueue(self) -> None:
        if self._must_survive_rollback():
            # Until the commit, each enqueue prepares the store within its own transaction.
            self.provider.call_after_commit(self.prepare)
        else:
            self.prepare()

    @override
    def get_health(self) -> DatabaseHealth:
        return DatabaseHealth("memory") if self.provider.is_in_memory else super().get_health()

    @override
    def _check_schema_during_transaction(self) -> None:
        (self.get_version() or self.migrate()).check_compatible(self.display_name)

    @override
    def _prepare_during_transaction(self) -> None:
        self._check_schema_during_transaction()


class _BorrowedSessionProvider(SessionProvider):
    """Runs sessions on connections that are borrowed from `provider`."""

    def __init__(self, provider: ConnectionProvider) -> None:
        self._provider = provider

    @override
    def run[T](
        self, function: Callable[[Session], T], policy: LockPolicy = DEFAULT_LOCK_POLICY
    ) -> T:
        with self._provider.borrow_connection() as connection:
            return function(Session(connection))

    @override
    def owns_connection(self, transaction: TransactionAdapter) -> bool:
        return self._provider.owns_connection(transaction)

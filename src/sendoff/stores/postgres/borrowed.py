"""The PostgreSQL store on a framework's connection."""

from collections.abc import Sequence
from typing import override

from psycopg import RawCursor
from psycopg.rows import tuple_row

from sendoff.runtime.operations import Operation
from sendoff.stores.borrowed import BorrowedStore, ConnectionProvider
from sendoff.stores.postgres.connections import ConnectionPool
from sendoff.stores.postgres.store import PostgresStore
from sendoff.stores.transactions import TransactionAdapter


class BorrowedPostgresStore(BorrowedStore, PostgresStore):
    """Runs on `provider`'s connection, and opens a separate one for writes that must commit."""

    def __init__(self, provider: ConnectionProvider) -> None:
        self.provider = provider
        super().__init__(_BorrowedConnectionSource(provider))

    @override
    def apply_migrations(self) -> None:
        # The migration script commits, which would end the caller's transaction.
        with self._open_separate_store() as store:
            store.apply_migrations()

    @override
    def check_transaction(self, transaction: TransactionAdapter) -> Operation[None]:
        if not self.provider.owns_connection(transaction):
            yield from super().check_transaction(transaction)

    @override
    def _check_schema_during_transaction(self) -> None:
        if not self._is_schema_checked:
            with self._open_separate_store() as store:
                store.check_schema()
            self._is_schema_checked = True

    @override
    def _prepare_during_transaction(self) -> None:
        with self._preparing, self._open_separate_store() as store:
            if not self.is_prepared:
                store.pending_queue_configs = self.pending_queue_configs
                store.pending_history_policies = self.pending_history_policies
                store.prepare()
                self.pending_history_policies = {}
                self.pending_queue_configs, self.is_prepared = {}, True


class _BorrowedConnectionSource(ConnectionPool):
    """A pool that stays empty, since it executes every statement on `provider`'s connection."""

    def __init__(self, provider: ConnectionProvider) -> None:
        super().__init__(provider.store_url.url, provider.store_url.get_url)
        self._provider = provider

    @property
    @override
    def is_in_transaction(self) -> bool:
        return self._provider.is_in_transaction

    @override
    def execute(self, sql: bytes, parameters: Sequence[bytes] | None, timeout: float) -> bytes:
        values = [parameter.decode() for parameter in parameters or ()]
        with (
            self._provider.borrow_connection() as connection,
            RawCursor(connection, row_factory=tuple_row) as cursor,
        ):
            result = cursor.execute(sql, values).pgresult
            return (result.get_value(0, 0) or b"") if result and result.ntuples else b""

"""Runs the store's writes in a transaction that the application passed as `tx`."""

import logging
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path
from weakref import WeakSet

from sendoff.runtime.operations import Operation
from sendoff.stores.protocol import Store
from sendoff.stores.sqlite import enqueue, history, schema
from sendoff.stores.sqlite.configuration import (
    DEFERRED_TRANSACTION_WARNING,
    has_deferred_transactions,
)
from sendoff.stores.sqlite.session import SessionProvider
from sendoff.stores.sqlite.sql import SQL
from sendoff.stores.transactions import Query, TransactionAdapter

log = logging.getLogger("sendoff")


class ApplicationTransactions:
    """Checks each `tx` of the `store` at `path`, and prepares the store within it if necessary."""

    def __init__(self, store: Store, path: Path, provider: SessionProvider) -> None:
        self._store = store
        self._path = path
        self._provider = provider
        self._has_warned = False
        self._first_declared_at: float | None = None
        self._checked_connections: WeakSet[object] = WeakSet()

    def check_database(self, adapter: TransactionAdapter) -> Operation[None]:
        """Raise TransactionError unless `adapter` is connected to the store's file."""
        if self._provider.owns_connection(adapter):
            return
        if adapter.dialect != "sqlite" or not self._store.is_durable:
            raise self._store.create_foreign_database_error(adapter.dialect)
        # A sqlite3.Connection has no weak references, so it is checked on every call.
        is_cacheable = not isinstance(adapter.cache_key, sqlite3.Connection)
        if is_cacheable and adapter.cache_key in self._checked_connections:
            return
        path = os.fsdecode((yield Query(adapter, SQL["get_database_path"], {})))
        if path != self._store.display_name and not (path and Path(path).resolve() == self._path):
            raise self._store.create_foreign_database_error(path or "an in-memory one")
        if not self._has_warned and has_deferred_transactions(adapter):
            self._has_warned = True
            log.warning(DEFERRED_TRANSACTION_WARNING)
        if is_cacheable:
            self._checked_connections.add(adapter.cache_key)

    def run_writes[T](
        self, adapter: TransactionAdapter, writes: Operation[T], clock: Callable[[], float]
    ) -> Operation[T]:
        """Check `adapter` and run `writes` on it, leaving its last_insert_rowid() unchanged."""
        yield from self.check_database(adapter)
        # Django in autocommit mode would pay for a second commit, and reads ids with RETURNING.
        restores_rowid = adapter.holds_write_lock
        rowid = (yield Query(adapter, SQL["get_last_rowid"], {})) if restores_rowid else None
        if not self._store.is_prepared:
            yield from self._prepare_store(adapter, clock)
        result = yield from writes
        if restores_rowid:
            yield Query(adapter, SQL["set_last_rowid"], {"rowid": rowid})
        return result

    def _prepare_store(
        self, adapter: TransactionAdapter, clock: Callable[[], float]
    ) -> Operation[None]:
        """Prepare the store on the application's connection, which may hold the write lock.

        That transaction can roll back, so this repeats until `Store.prepare` has run.
        """
        if version := (yield from schema.create_if_missing(adapter)):
            version.check_compatible(self._store.display_name)
        if configs := self._store.pending_queue_configs:
            now = clock()
            self._first_declared_at = self._first_declared_at or now
            yield from enqueue.upsert_queues(adapter, configs, self._first_declared_at, now)
        if policies := self._store.pending_history_policies:
            yield from history.upsert_policies(adapter, policies)

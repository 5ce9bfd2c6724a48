"""What the roles of the SQLite store share: its connections, and running functions on them."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import override

from sendoff.runtime.operations import Operation, run_operation
from sendoff.stores.protocol import Store
from sendoff.stores.sqlite import (
    store_identity,
    task_index,
)
from sendoff.stores.sqlite.application_transactions import ApplicationTransactions
from sendoff.stores.sqlite.connection import FileSessionProvider
from sendoff.stores.sqlite.session import DEFAULT_LOCK_POLICY, LockPolicy, Session, SessionProvider
from sendoff.stores.sqlite.workflows import SqliteWorkflowStore
from sendoff.stores.transactions import TransactionAdapter

# A worker's calls time out sooner than an enqueue, since the worker retries them itself.
WORKER_POLICY = LockPolicy(timeout=2.0)
# Claims retry slowly, which leaves gaps in which the application gets the write lock.
CLAIM_POLICY = LockPolicy(timeout=2.0, retry_interval=0.02)


class SqliteStoreBase(Store):
    """The store at `path`. It opens its own connections, unless a `provider` supplies one."""

    def __init__(self, path: Path, provider: SessionProvider | None = None) -> None:
        super().__init__(str(path))
        self.clock: Callable[[], float] = time.time
        self._path = path
        self._has_provider = provider is not None
        # The workers that this process has registered.
        self._worker_ids: set[int] = set()
        on_replaced = partial(store_identity.adopt_replacement, str(path), self._worker_ids)
        self._writer = provider or FileSessionProvider(
            path, is_writer=True, on_replaced=on_replaced
        )
        self._reader = provider or FileSessionProvider(path, is_writer=False)
        self._task_index = task_index.TaskIndexManager(self._writer, WORKER_POLICY)
        self._transactions = ApplicationTransactions(self, path, self._writer)
        self.workflows: SqliteWorkflowStore = SqliteWorkflowStore(
            self._reader, self._writer, self._transactions, self.get_time
        )

    @override
    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _read[*A, T](self, function: Callable[[Session, *A, float], T], *args: *A) -> T:
        """Call `function(session, *args, now)` in a read transaction."""
        return self._reader.read(lambda session: function(session, *args, self.clock()))

    def _poll[*A, T](self, function: Callable[[Session, *A, float], T], *args: *A) -> T:
        """Call `function(session, *args, now)` on the writer, without taking the write lock."""
        return self._writer.run(
            lambda session: function(session, *args, self.clock()), WORKER_POLICY
        )

    def _write[*A, T](
        self,
        function: Callable[[Session, *A, float], T],
        *args: *A,
        policy: LockPolicy = DEFAULT_LOCK_POLICY,
    ) -> T:
        """Call `function(session, *args, now)` in a write transaction."""
        return self._writer.write(lambda session: function(session, *args, self.clock()), policy)

    def _write_operation[*A, T](
        self, function: Callable[[TransactionAdapter, *A], Operation[T]], *args: *A
    ) -> T:
        """Run the operation `function(adapter, *args)` in a write transaction."""
        return self._writer.write(lambda session: run_operation(function(session.adapter, *args)))

    def _notify_after[T](self, result: T) -> T:
        """Wake this process's pollers after the commit that produced `result`, and return it."""
        self.notify_listeners()
        return result

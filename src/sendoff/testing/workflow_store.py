"""The workflows of the sandbox's default store, whose writes follow a `tx` on any database."""

from collections.abc import Callable
from functools import partial
from typing import Self, override

from sendoff.core.workflows import Checkpoint, SignalTarget
from sendoff.runtime.operations import Operation, run_operation
from sendoff.stores.sqlite.workflows import SqliteWorkflowStore
from sendoff.stores.transactions import TransactionAdapter

type DeferChange = Callable[[TransactionAdapter, Callable[[], object]], Operation[None]]


class SandboxWorkflowStore(SqliteWorkflowStore):
    """Passes each write in a `tx` to `defer_change`, which drops it if that `tx` rolls back."""

    _defer_change: DeferChange
    _apply_changes: Callable[[], None]

    @classmethod
    def from_store(
        cls,
        store: SqliteWorkflowStore,
        defer_change: DeferChange,
        apply_changes: Callable[[], None],
    ) -> Self:
        """Return a copy of `store`. `apply_changes` also applies those of open transactions."""
        copy = cls(store.reader, store.writer, store.transactions, store.clock)
        copy._defer_change, copy._apply_changes = defer_change, apply_changes
        return copy

    @override
    def write_checkpoint_in_transaction(
        self, transaction: TransactionAdapter, checkpoint: Checkpoint
    ) -> Operation[bool]:
        yield from self._defer_change(
            transaction, partial(self.write_checkpoints, [], [checkpoint])
        )
        return True

    @override
    def is_step_done(self, workflow_id: int, key: str) -> bool:
        # The step has returned, so a transaction that is still open belongs to the test.
        self._apply_changes()
        return super().is_step_done(workflow_id, key)

    @override
    def find_signal_target(
        self, transaction: TransactionAdapter | None, workflow_id: int, name: str
    ) -> Operation[SignalTarget | None]:
        return super().find_signal_target(None, workflow_id, name)

    @override
    def insert_signal(
        self, transaction: TransactionAdapter | None, workflow_id: int, name: str, value: str
    ) -> Operation[None]:
        insert = super().insert_signal(None, workflow_id, name, value)
        if transaction is None:
            return insert
        return self._defer_change(transaction, partial(run_operation, insert))

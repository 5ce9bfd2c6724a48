"""The SQLite store's methods for the bus: messages, leases and metadata."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import override

from sendoff.core.history import HistoryRow
from sendoff.core.message_move import (
    SUBSCRIPTIONS,
    DeadLetter,
    FinalState,
    InsertMessagesRequest,
    LeaseRequest,
    MessageBatch,
    MetadataSection,
    MoveMessagesRequest,
    MoveResult,
    PeekRequest,
    SubscriptionPlanner,
    SubscriptionUpdate,
)
from sendoff.runtime.operations import Operation, run_operation
from sendoff.stores.roles import MAX_KEY
from sendoff.stores.schema import SCHEMA_VERSION, SchemaVersion
from sendoff.stores.sqlite import (
    messages,
    metadata,
)
from sendoff.stores.sqlite.base import SqliteStoreBase
from sendoff.stores.sqlite.session import Session
from sendoff.stores.transactions import TransactionAdapter


class SqliteMessageStore(SqliteStoreBase):
    """Implements `MessageStore`, `LeaseStore` and `SubscriptionStore`."""

    @override
    def peek_messages(self, request: PeekRequest) -> MessageBatch:
        return self._read_messages(messages.peek_messages, request)

    @override
    def lease_messages(self, request: LeaseRequest) -> MessageBatch:
        return self._read_messages(messages.lease_messages, request)

    @override
    def count_delivery_attempt(self, job_id: int) -> int:
        return self._writer.write(partial(messages.count_delivery_attempt, job_id=job_id))

    @override
    def ack_messages(
        self,
        queue: str,
        deleted_ids: Sequence[int],
        final_states: Sequence[FinalState] = (),
        history: HistoryRow | None = None,
    ) -> None:
        self._write(messages.ack_messages, queue, deleted_ids, final_states, history)

    @override
    def move_messages(self, request: MoveMessagesRequest) -> MoveResult:
        return self._write(messages.move_messages, request)

    @override
    def insert_messages(self, request: InsertMessagesRequest) -> MoveResult:
        return self._write(messages.insert_messages, request)

    @override
    def dead_letter_message(self, request: DeadLetter) -> None:
        self._write(messages.dead_letter_message, request)

    @override
    def defer_messages(self, queue: str, order_keys: Mapping[int, str]) -> None:
        self._writer.write(lambda session: messages.defer_messages(session, queue, order_keys))

    @override
    def find_dedup_keys(self, scope: str, keys: Sequence[str]) -> set[str]:
        find_keys = partial(messages.find_dedup_keys, scope=scope, keys=dict.fromkeys(keys))
        return set(self._reader.run(find_keys))

    @override
    def acquire_lease(self, name: str, holder_id: int, duration: float) -> bool:
        return self._write(messages.acquire_lease, name, holder_id, duration)

    @override
    def release_lease(self, name: str, holder_id: int) -> None:
        self._writer.write(lambda session: messages.release_lease(session, name, holder_id))

    @override
    def read_entries(self, section: str, start: str = "", stop: str = MAX_KEY) -> MetadataSection:
        read = partial(metadata.read_entries, section=section, start=start, stop=stop)
        return self._reader.run(
            lambda session: run_operation(read(session.adapter, now=self.clock()))
        )

    @override
    def get_revision(self, section: str) -> int:
        return self._reader.run(partial(metadata.get_revision, section=section))

    @override
    def write_entries(
        self, section: str, entries: Mapping[str, str | None], expected_revision: int | None = None
    ) -> bool:
        return self._writer.write(
            lambda session: metadata.write_entries(session, section, entries, expected_revision)
        )

    @override
    def update_subscriptions(self, update: SubscriptionUpdate) -> None:
        self._write_operation(metadata.update_subscriptions, update)
        self.notify_listeners()

    @override
    def update_subscriptions_in_transaction(
        self, transaction: TransactionAdapter, plan: SubscriptionPlanner
    ) -> Operation[bool]:
        if not self.is_durable:
            return (yield from super().update_subscriptions_in_transaction(transaction, plan))
        yield from self._transactions.check_database(transaction)
        is_current = self.get_version() == SchemaVersion(SCHEMA_VERSION, SCHEMA_VERSION)
        if is_current and not plan(self.read_entries(SUBSCRIPTIONS)):
            return True
        # The application may hold the write lock, so the update joins its transaction.
        update = metadata.apply_subscription_plan(transaction, plan)
        yield from self._transactions.run_writes(transaction, update, self.clock)
        return False

    def _read_messages[R](
        self, function: Callable[[Session, R, float], MessageBatch | None], request: R
    ) -> MessageBatch:
        """Call `function` without the write lock, and again with it if it has to write."""
        batch = self._poll(function, request) or self._write(function, request)
        assert batch
        return batch

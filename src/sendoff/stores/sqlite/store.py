"""The store on a SQLite file. Each method picks a connection and calls one sibling module."""

import time
from collections.abc import Sequence
from functools import partial
from typing import override

from sendoff.core.admission import EnqueueResult
from sendoff.core.debounce import DebounceGroup
from sendoff.core.job import InsertBatch, InsertResult
from sendoff.runtime.operations import Operation, run_operation
from sendoff.stores.schedules import (
    NamedSchedules,
    SchedulePage,
    ScheduleQuery,
    ScheduleWrite,
    ScheduleWriteResult,
)
from sendoff.stores.schema import SchemaVersion
from sendoff.stores.sqlite import (
    debounce,
    enqueue,
    schedules,
    schema,
    store_identity,
)
from sendoff.stores.sqlite.admin_store import SqliteAdmin
from sendoff.stores.sqlite.base import WORKER_POLICY
from sendoff.stores.sqlite.consumer_store import SqliteConsumer
from sendoff.stores.sqlite.message_store import SqliteMessageStore
from sendoff.stores.sqlite.session import DEFAULT_LOCK_POLICY
from sendoff.stores.transactions import TransactionAdapter


class SqliteStore(SqliteConsumer, SqliteMessageStore, SqliteAdmin):
    """Combines the role classes, and implements the schema, enqueues, schedules and debounce."""

    @override
    def set_clock(self, now: float | None) -> None:
        self.clock = time.time if now is None else lambda: now

    @override
    def delete_all_rows(self) -> None:
        self._writer.write(schema.delete_all_rows)

    @override
    def get_version(self) -> SchemaVersion | None:
        if not self._has_provider and not self._path.exists():
            return None
        return self._reader.run(lambda session: run_operation(schema.read_version(session.adapter)))

    @override
    def apply_migrations(self) -> None:
        self._write_operation(schema.apply_migrations)

    @override
    def get_store_id(self) -> str:
        if not self._path.exists():
            self.prepare()
        store_id = self._reader.run(store_identity.read_store_id)
        return store_id or store_identity.create_store_id(self._writer, self._path)

    @override
    def get_instance_id(self) -> str:
        return store_identity.get_instance_id(self._path)

    @override
    def is_instance(self, instance_id: str) -> bool:
        # Migration 2 records the store id, which only the original file derives.
        return instance_id in (self.get_instance_id(), store_identity.derive_store_id(self._path))

    @override
    def get_time(self) -> float:
        return self.clock()

    @override
    def insert_jobs(self, batches: Sequence[InsertBatch]) -> EnqueueResult:
        statement = enqueue.build_single_insert(batches, self.clock())
        if statement and (
            job_id := self._writer.run(partial(enqueue.insert_single_job, statement))
        ):
            return [InsertResult([job_id])]
        return self._write_operation(enqueue.insert_jobs, batches, self.clock)

    @override
    def insert_jobs_in_transaction(
        self, transaction: TransactionAdapter, batches: Sequence[InsertBatch], lock_timeout: float
    ) -> Operation[EnqueueResult]:
        insert = enqueue.insert_jobs_in_transaction(transaction, batches, self.clock)
        return self._transactions.run_writes(transaction, insert, self.clock)

    @override
    def read_schedules(self, query: ScheduleQuery) -> SchedulePage:
        return self._reader.run(
            lambda session: run_operation(
                schedules.read_schedules(session.adapter, query, self.clock)
            )
        )

    @override
    def write_schedules(
        self, writes: Sequence[ScheduleWrite], *, skip_locked: bool = False
    ) -> ScheduleWriteResult:
        write = partial(schedules.write_schedules, writes=writes, clock=self.clock)
        policy = WORKER_POLICY if skip_locked else DEFAULT_LOCK_POLICY
        result = self._writer.write(lambda session: run_operation(write(session.adapter)), policy)
        return self._notify_after(result)

    @override
    def read_schedules_in_transaction(
        self, transaction: TransactionAdapter, query: NamedSchedules
    ) -> Operation[SchedulePage]:
        read = schedules.lock_and_read_schedules(transaction, query, self.clock)
        return self._transactions.run_writes(transaction, read, self.clock)

    @override
    def write_schedule_in_transaction(
        self, transaction: TransactionAdapter, write: ScheduleWrite
    ) -> Operation[ScheduleWriteResult]:
        operation = schedules.write_schedules(transaction, [write], self.clock)
        return self._transactions.run_writes(transaction, operation, self.clock)

    @override
    def merge_debounced_jobs(self) -> bool:
        return self._notify_after(self._write(debounce.merge_jobs))

    @override
    def resolve_debounced_job(self, job_id: int) -> DebounceGroup:
        return self._reader.run(partial(debounce.resolve_job, job_id=job_id))

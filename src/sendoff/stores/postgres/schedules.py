"""Reads and writes schedules on PostgreSQL, through schedules.sql."""

from collections.abc import Callable, Sequence
from typing import override

from msgspec import json

from sendoff.runtime.operations import Operation
from sendoff.stores.postgres.base import PostgresStoreBase
from sendoff.stores.postgres.insert_request import InsertRequest
from sendoff.stores.schedules import (
    NamedSchedules,
    SchedulePage,
    ScheduleQuery,
    ScheduleWrite,
    ScheduleWriteResult,
    decode_page,
)
from sendoff.stores.transactions import Query, TransactionAdapter

_CALL_IN_TRANSACTION = (
    "SELECT sendoff.dispatch_operation(:operation, CAST(CAST(:request AS text) AS json))"
)

_decode_result: Callable[[bytes | str], ScheduleWriteResult] = json.Decoder(
    ScheduleWriteResult
).decode


class PostgresScheduleStore(PostgresStoreBase):
    """Implements `ScheduleStore`."""

    @override
    def read_schedules(self, query: ScheduleQuery) -> SchedulePage:
        return decode_page(self._call_function("read_schedules", query))

    @override
    def write_schedules(
        self, writes: Sequence[ScheduleWrite], *, skip_locked: bool = False
    ) -> ScheduleWriteResult:
        request = _build_request(writes, skip_locked=skip_locked)
        return _decode_result(self._call_function("write_schedules", request))

    @override
    def read_schedules_in_transaction(
        self, transaction: TransactionAdapter, query: NamedSchedules
    ) -> Operation[SchedulePage]:
        yield from self.check_transaction(transaction)
        return decode_page((yield _build_call(transaction, "read_schedules", query)))

    @override
    def write_schedule_in_transaction(
        self, transaction: TransactionAdapter, write: ScheduleWrite
    ) -> Operation[ScheduleWriteResult]:
        yield from self.check_transaction(transaction)
        request = _build_request([write], skip_locked=False)
        return _decode_result((yield _build_call(transaction, "write_schedules", request)))


def _build_call(transaction: TransactionAdapter, operation: str, request: object) -> Query:
    parameters = {"operation": operation, "request": json.encode(request).decode()}
    return Query(transaction, _CALL_IN_TRANSACTION, parameters)


def _build_request(writes: Sequence[ScheduleWrite], *, skip_locked: bool) -> dict[str, object]:
    """Return the request of `sendoff.write_schedules`, whose writes are `schedule_write`s."""
    return {
        "skip_locked": skip_locked,
        "writes": [
            {
                "index": index,
                "schedule": write.record,
                "batch": write.batch and InsertRequest([write.batch]).batches[0],
                "payload": write.batch and write.batch.payloads[0],
                "is_deletion": write.is_deletion,
            }
            for index, write in enumerate(writes)
        ],
    }

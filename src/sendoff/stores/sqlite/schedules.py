"""Reads and writes schedules, on the store's connection or on an application's."""

from collections.abc import Callable, Sequence

from msgspec import json
from msgspec.structs import replace

from sendoff.core.schedules import ScheduleRecord
from sendoff.runtime.operations import Operation
from sendoff.stores.schedules import (
    AppliedWrites,
    SchedulePage,
    ScheduleQuery,
    ScheduleWrite,
    ScheduleWriteResult,
    decode_page,
)
from sendoff.stores.sqlite import enqueue
from sendoff.stores.sqlite.sql import SQL, encode_json, fill_placeholders
from sendoff.stores.transactions import Query, TransactionAdapter

# Each field of ScheduleRecord is stored in the column of the same name.
_COLUMNS = [name for name in ScheduleRecord.__struct_fields__ if name != "revision"]
_JSON_COLUMNS = ("app_tasks", "handled_ranges")
_FRAGMENTS = {
    "schedule_columns": ", ".join(_COLUMNS),
    "schedule_values": ", ".join(f"value ->> '{name}'" for name in _COLUMNS),
    "schedule_fields": ", ".join(
        f"'{name}', json({name})" if name in _JSON_COLUMNS else f"'{name}', {name}"
        for name in _COLUMNS
    ),
}
_STATEMENTS = {
    name: fill_placeholders(sql, _FRAGMENTS) for name, sql in SQL.items() if "schedules" in name
}


def read_schedules(
    adapter: TransactionAdapter, query: ScheduleQuery, clock: Callable[[], float]
) -> Operation[SchedulePage]:
    """Implement `ScheduleStore.read_schedules`."""
    statement = _STATEMENTS[f"read_{query.__struct_config__.tag}_schedules"]
    response = yield Query(adapter, statement, {"query": encode_json(query), "now": clock()})
    return replace(decode_page(response), now=clock())


def lock_and_read_schedules(
    adapter: TransactionAdapter, query: ScheduleQuery, clock: Callable[[], float]
) -> Operation[SchedulePage]:
    """Take the write lock, which a transaction that has read cannot wait for, and then read."""
    yield Query(adapter, SQL["acquire_write_lock"], {})
    return (yield from read_schedules(adapter, query, clock))


def write_schedules(
    adapter: TransactionAdapter, writes: Sequence[ScheduleWrite], clock: Callable[[], float]
) -> Operation[ScheduleWriteResult]:
    """Implement `ScheduleStore.write_schedules`."""
    keys = [
        {"app": record.app, "name": record.name, "revision": record.revision}
        for record in (write.record for write in writes)
    ]
    response = yield Query(adapter, SQL["find_current_schedules"], {"records": encode_json(keys)})
    indexes: list[int] = sorted(json.decode(response))
    writes = [writes[index] for index in indexes]
    batches = [write.batch for write in writes if write.batch]
    results = (yield from enqueue.insert_jobs(adapter, batches, clock)) if batches else []
    if not isinstance(results, list):
        return results
    job_ids = (result.ids[0] if result.ids else None for result in results)
    records = [
        replace(write.record, last_job_id=next(job_ids)) if write.batch else write.record
        for write in writes
        if not write.is_deletion
    ]
    deletions = [write.record for write in writes if write.is_deletion]
    for name, rows in ("write_schedules", records), ("delete_schedules", deletions):
        # On an autocommit connection, or one that coroutines share, a row may have changed since.
        query = Query(adapter, _STATEMENTS[name], {"records": encode_json(rows)})
        if rows and (yield query) is None and not batches:
            return AppliedWrites([], [])
    return AppliedWrites(indexes, results)

"""Inserts jobs and stores queue settings, on the store's connection or on an application's."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from msgspec import Struct, json, to_builtins
from msgspec.structs import asdict

from sendoff.core.admission import (
    SINGLE_INSERT_FIELDS,
    CapacityExceeded,
    EnqueueResult,
    QueueCapacity,
    admit_batches,
    get_idempotency_entry,
    list_idempotency_entries,
)
from sendoff.core.job import InsertBatch, InsertResult, JobAttributes, get_fast_path_fields
from sendoff.core.queue import QueueConfig
from sendoff.runtime.operations import Operation
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, encode_json, fill_placeholders
from sendoff.stores.transactions import Query, TransactionAdapter

# The SQL and its parameters.
type Statement = tuple[str, dict[str, object]]

# Every other field of JobAttributes is copied to the sendoff_jobs column of the same name.
_INTERPRETED_FIELDS = {
    "priority",
    "order_key",
    "sequence_key",
    "partition_key",
    "idempotency_key",
    "idempotency_window",
    "delay",
    "at",
    "expires_in",
    "expires_at",
}
_COPIED_FIELDS = [
    name for name in JobAttributes.__struct_fields__ if name not in _INTERPRETED_FIELDS
]
# insert_jobs reads these copied fields even if no job has them.
_REQUIRED_FIELDS = frozenset({"task", "queue", "debounce_key", "order_group"})


class _AdmissionState(Struct):
    """What `admit_batches` needs to know about the store."""

    last_id: int
    capacities: dict[str, QueueCapacity]
    # (task, idempotency key, job id)
    existing_keys: list[tuple[str, str, int]]


class _AdmittedBatch(Struct, omit_defaults=True, gc=False):
    """Jobs to insert. Times are offsets from now, since JSON would round a timestamp."""

    first_id: int
    due_in: float
    # The JobAttributes that do not have their default values.
    attributes: dict[str, Any]
    payloads: list[str]
    expires_in: float | None = None
    idempotency_key: str | None = None


def upsert_queues(
    adapter: TransactionAdapter, configs: Mapping[str, QueueConfig], declared_at: float, now: float
) -> Operation[None]:
    """Store each queue's settings, unless others were stored between `declared_at` and `now`."""
    parameters = {"configs": encode_json(configs), "declared_at": declared_at, "now": now}
    yield Query(adapter, SQL["insert_queues"], parameters)
    yield Query(adapter, SQL["update_queue_settings"], parameters)


def build_fast_path_parameters(
    batches: Sequence[InsertBatch], now: float
) -> dict[str, object] | None:
    """Return the parameters of `insert_simple_job`, or None if `batches` do not qualify."""
    if parameters := get_fast_path_fields(batches):
        parameters["now"] = now
    return parameters


def build_single_insert(batches: Sequence[InsertBatch], now: float) -> Statement | None:
    """Return a statement that inserts the only job of `batches`, or None if there is none."""
    if parameters := build_fast_path_parameters(batches, now):
        return SQL["insert_simple_job"], parameters
    attributes, payloads = batches[0].attributes, batches[0].payloads
    if (
        len(batches) > 1
        or len(payloads) > 1
        or to_builtins(attributes).keys() - SINGLE_INSERT_FIELDS
    ):
        return None
    return SQL["insert_job_with_options"], asdict(attributes) | {
        "payload": payloads[0],
        "now": now,
        "due_at": attributes.get_due_time(now),
        "expires_at": attributes.get_expiry_time(now),
    }


def insert_single_job(statement: Statement, session: Session) -> int | None:
    """Return the id of the job that `statement` inserts, or None if it needs `insert_jobs`."""
    cursor = session.connection.execute(*statement)
    return cursor.lastrowid if cursor.rowcount else None


def insert_jobs_in_transaction(
    adapter: TransactionAdapter, batches: Sequence[InsertBatch], clock: Callable[[], float]
) -> Operation[EnqueueResult]:
    """Insert `batches` on an application's connection, by the fast path if they qualify."""
    statement = build_single_insert(batches, clock())
    if statement and (job_id := (yield Query(adapter, *statement))):
        return [InsertResult([job_id])]
    yield Query(adapter, SQL["acquire_write_lock"], {})
    return (yield from insert_jobs(adapter, batches, clock))


def insert_jobs(
    adapter: TransactionAdapter, batches: Sequence[InsertBatch], clock: Callable[[], float]
) -> Operation[EnqueueResult]:
    """Insert `batches`, subject to the queues' capacities and the idempotency keys."""
    all_attributes = [batch.attributes for batch in batches]
    keys = [
        (*entry, attributes.idempotency_key)
        for attributes in all_attributes
        if attributes.idempotency_key
        for entry in list_idempotency_entries(attributes)
    ]
    task_queues = {(attributes.task, attributes.queue): 0 for attributes in all_attributes}
    lookup = {"queues": encode_json({queue for _, queue in task_queues}), "keys": encode_json(keys)}
    # First, because workers discover queues by these rows, and memory:// sets a capacity on them.
    yield upsert_task_queues(adapter, task_queues)
    # The loop repeats only on a connection that is in autocommit mode or that coroutines share.
    while True:
        now = clock()
        response = yield Query(adapter, SQL["get_admission_state"], {**lookup, "now": now})
        state = json.decode(response, type=_AdmissionState)
        existing_keys = {(task, key): job_id for task, key, job_id in state.existing_keys}
        results = admit_batches(batches, state.capacities, existing_keys, state.last_id + 1)
        if isinstance(results, CapacityExceeded):
            return results
        admitted, shed_counts = _split_admitted(batches, results, now)
        parameters = {"batches": encode_json(admitted), "last_id": state.last_id, "now": now}
        sql = _build_insert(_REQUIRED_FIELDS.union(*[batch.attributes for batch in admitted]))
        if not admitted or (yield Query(adapter, sql, parameters)):
            if shed_counts:
                yield upsert_task_queues(adapter, shed_counts)
            return results


def upsert_task_queues(
    adapter: TransactionAdapter, shed_counts: Mapping[tuple[str, str], int]
) -> Query:
    """Return the query that records each (task, queue) pair and adds to its shed count."""
    entries = [(*pair, shed_count) for pair, shed_count in shed_counts.items()]
    return Query(adapter, SQL["upsert_task_queues"], {"task_queues": encode_json(entries)})


@cache
def _build_insert(used_fields: frozenset[str]) -> str:
    """Return the statement insert_jobs with only those copied columns that are in `used_fields`."""
    names = [name for name in _COPIED_FIELDS if name in used_fields]
    values = [f"value ->> '$.attributes.{name}' AS {name}" for name in names]
    fragments = {"copied_columns": ", ".join(names), "copied_values": ", ".join(values)}
    return fill_placeholders(SQL["insert_jobs"], fragments)


def _split_admitted(
    batches: Sequence[InsertBatch], results: list[InsertResult], now: float
) -> tuple[list[_AdmittedBatch], Counter[tuple[str, str]]]:
    """Return the jobs to insert, and the number of shed jobs for each (task, queue) pair."""
    admitted = []
    shed_counts: Counter[tuple[str, str]] = Counter()
    for batch, result in zip(batches, results, strict=True):
        attributes, accepted_count = batch.attributes, len(result.ids)
        if shed_count := len(batch.payloads) - accepted_count:
            shed_counts[attributes.task, attributes.queue] += shed_count
        if accepted_count and not result.duplicate:
            expires_at = attributes.get_expiry_time(now)
            admitted.append(
                _AdmittedBatch(
                    first_id=result.ids[0],
                    due_in=attributes.get_due_time(now) - now,
                    attributes=to_builtins(attributes),
                    payloads=batch.payloads[:accepted_count],
                    expires_in=None if expires_at is None else expires_at - now,
                    idempotency_key=attributes.idempotency_key
                    and get_idempotency_entry(attributes)[1],
                )
            )
    return admitted, shed_counts

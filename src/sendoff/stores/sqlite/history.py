"""Writes, reads and compacts the history, and scans stored jobs for a search."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any

from msgspec import json
from msgspec.structs import asdict, replace

from sendoff.core.claim import AckBatch
from sendoff.core.history import (
    POLICIES_SECTION,
    HistoryChunk,
    HistoryCompaction,
    HistoryEntry,
    HistoryIndex,
    HistoryRow,
    StoredPolicies,
    build_row,
)
from sendoff.core.message_move import MetadataSection
from sendoff.core.search import JobQuery, JobScan
from sendoff.runtime.operations import Operation
from sendoff.stores.history import HistoryText
from sendoff.stores.roles import MAX_KEY
from sendoff.stores.sqlite.id_ranges import build_id_query
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, encode_json
from sendoff.stores.transactions import Query, TransactionAdapter

# Cancelled jobs are read with their whole payloads, so few are read at once.
CANCELLED_READ_COUNT = 100

_decode_cancelled_jobs = json.Decoder(list[tuple[str, str | None, HistoryEntry]]).decode


def record_successes(
    adapter: TransactionAdapter, batch: AckBatch, precondition: Mapping[str, object]
) -> Operation[None]:
    """Insert the row of `batch`, for the jobs that meet `precondition` and are about to end."""
    if (row := batch.history) is None:
        return
    job_ids = batch.finished_ids + [outcome.id for outcome in batch.outcomes]
    job_ids.sort()
    parameters = {**asdict(row), **precondition, "job_count": len(job_ids)}
    if (yield build_id_query(adapter, "insert_history_row_if_held", job_ids, **parameters)):
        return
    held_ids = yield Query(
        adapter, SQL["filter_claimed_ids"], parameters | {"ids": encode_json(job_ids)}
    )
    if held_count := len(json.decode(held_ids)):
        records = f'{{"ended_ids":{held_ids},{row.records[1:]}'
        row = replace(row, record_count=min(row.record_count, held_count), records=records)
        yield Query(adapter, SQL["insert_history_row"], asdict(row))


def record_cancellations(
    adapter: TransactionAdapter,
    job_ids: Sequence[int],
    precondition: Mapping[str, object],
    now: float,
) -> Operation[None]:
    """Insert the records of the pending jobs among `job_ids`, which are about to be deleted."""
    parameters = {"section": POLICIES_SECTION, "start": "", "stop": MAX_KEY, "now": now}
    section = yield Query(adapter, SQL["read_entries"], parameters)
    stored_policies = StoredPolicies(json.decode(section, type=MetadataSection).entries)
    for index in range(0, len(job_ids), CANCELLED_READ_COUNT):
        read_ids = job_ids[index : index + CANCELLED_READ_COUNT]
        response = yield build_id_query(adapter, "list_cancelled_jobs", read_ids, **precondition)
        groups: defaultdict[tuple[str, str | None, str], list[HistoryEntry]] = defaultdict(list)
        for queue, app, entry in _decode_cancelled_jobs(response):
            groups[queue, app, entry.task].append(entry)
        for (queue, app, task), entries in groups.items():
            if (policy := stored_policies.get_policy(task, app)).retention:
                chunk = HistoryChunk(queue, "cancelled", now, policy.retention, entries, app)
                row = build_row(chunk, {task: policy})
                yield Query(adapter, SQL["insert_history_row"], asdict(row))


def upsert_policies(adapter: TransactionAdapter, entries: Mapping[str, str]) -> Operation[None]:
    """Store those `entries` of POLICIES_SECTION that are new or have changed."""
    parameters = {"section": POLICIES_SECTION, "entries": encode_json(entries)}
    yield Query(adapter, SQL["upsert_history_policies"], parameters)


def list_rows(session: Session, job_id: int | None, now: float) -> HistoryIndex:
    """Return every row without its records, or only those whose id range has `job_id`."""
    rows = _fetch_rows(session, "list_history_rows", job_id=job_id)
    return HistoryIndex(now, list(starmap(HistoryRow, rows)))


def read_rows(session: Session, row_ids: Sequence[int], terms: Sequence[str]) -> HistoryText:
    """Return the records of those of `row_ids` that have any of `terms`."""
    rows = [row[0] for row in _fetch_rows(session, "read_history_rows", ids=encode_json(row_ids))]
    # Python finds a substring several times faster than SQLite's LIKE or instr.
    encoded_terms = [term.encode() for term in terms or [""]]
    matches = (text for text in rows if any(map(text.lower().__contains__, encoded_terms)))
    return HistoryText(b"\n".join(matches), len(rows))


def apply_compaction(session: Session, compaction: HistoryCompaction) -> None:
    """Merge and delete the rows that `compaction` lists."""
    # Each merged row is inserted first, so that it cannot reuse the id of a deleted row.
    for row_ids in compaction.merged_groups:
        session.execute("merge_history_rows", ids=encode_json(row_ids))
    for row_ids in (*compaction.merged_groups, compaction.deleted_ids):
        session.execute("delete_history_rows", ids=encode_json(row_ids))


def scan_jobs(
    session: Session, query: JobQuery, terms: Sequence[str], scan_limit: int, now: float
) -> JobScan:
    """Return the ids that may match, among up to `scan_limit` jobs below `query.before`."""
    min_id = session.execute("find_scan_start", before=query.before, scan_limit=scan_limit)
    first_term, *other_terms = terms or [""]
    parameters = asdict(query) | {"states": " ".join(query.states)}
    parameters |= {"first_term": first_term, "other_terms": encode_json(other_terms)}
    job_ids = json.decode(session.execute("scan_jobs", **parameters, min_id=min_id, now=now))
    return JobScan.from_batch(job_ids, query.limit, min_id)


def _fetch_rows(session: Session, statement_name: str, **parameters: object) -> list[Any]:
    cursor = session.connection.cursor()
    # A borrowed connection may have any row factory.
    cursor.row_factory = None
    return cursor.execute(SQL[statement_name], parameters).fetchall()

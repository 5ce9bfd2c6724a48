"""Stores progress, makes scheduled jobs due, and changes jobs in an application's transaction."""

from collections.abc import Sequence

from msgspec import json

from sendoff.core.job import JobFilter
from sendoff.core.progress import ProgressUpdate
from sendoff.runtime.operations import Operation
from sendoff.stores.lifecycle import JobAction
from sendoff.stores.sqlite import cancellation, queries
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, encode_json
from sendoff.stores.transactions import Query, TransactionAdapter


def write_progress(session: Session, worker_id: int, updates: Sequence[ProgressUpdate]) -> None:
    """Implement `LifecycleStore.write_progress`."""
    session.execute("write_progress", worker_id=worker_id, updates=encode_json(updates))


def run_jobs_now(session: Session, job_filter: JobFilter, now: float) -> list[int]:
    """Implement `LifecycleStore.run_jobs_now`."""
    job_ids = queries.find_modifiable_ids(session, job_filter, now)
    session.execute("run_jobs_now", ids=encode_json(job_ids), now=now)
    return job_ids


def change_jobs(
    adapter: TransactionAdapter, action: JobAction, job_filter: JobFilter, now: float
) -> Operation[list[int]]:
    """Implement `LifecycleStore.change_jobs_in_transaction`."""
    yield Query(adapter, SQL["acquire_write_lock"], {})
    candidate_ids = job_filter.ids if job_filter.id is None else [job_filter.id]
    parameters = queries.build_parameters(job_filter, now) | {
        "candidate_ids": encode_json(candidate_ids),
    }
    statement_name = "scan_changeable_ids" if candidate_ids is None else "filter_changeable_ids"
    job_ids = json.decode((yield Query(adapter, SQL[statement_name], parameters)), type=list[int])
    if action == "cancel":
        yield from cancellation.interrupt_jobs(adapter, job_ids, now)
    else:
        yield Query(adapter, SQL["run_jobs_now"], {"ids": encode_json(job_ids), "now": now})
    return job_ids

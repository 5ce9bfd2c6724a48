"""Expires jobs, rescues orphaned ones, and prunes results, keys and attachment prefixes."""

from collections import Counter
from collections.abc import Sequence

from msgspec import json

from sendoff.core.claim import Deregistration, MaintenanceResult
from sendoff.core.outcome import EXPIRED_ERROR
from sendoff.runtime.operations import run_operation
from sendoff.stores.protocol import MAINTENANCE_BATCH_SIZE
from sendoff.stores.sqlite import debounce, task_index, transitions, workflow_events
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import encode_json
from sendoff.stores.sqlite.transitions import RetainedJob

# The expired key of a pending job is checked again this long after the job is due.
KEY_RECHECK_DELAY = 3600.0


def is_maintenance_due(session: Session, now: float) -> bool:
    """Return whether `run_maintenance` has work to do. Needs no write lock."""
    return bool(
        session.execute("has_full_buckets", now=now)
        or debounce.has_unmerged_jobs(session)
        or workflow_events.has_events(session)
        or session.execute("list_stopped_job_ids")
        or _list_unregistered_worker_ids(session)
        or _list_expired_jobs(session, now)
    )


def run_maintenance(session: Session, full_scan: bool, now: float) -> MaintenanceResult:
    """Rescue, merge and expire one batch of jobs. With `full_scan`, prune idempotency keys too."""
    run_operation(transitions.end_interrupted_jobs(session.adapter, now))
    has_more = debounce.merge_jobs(session, now)
    rows = _list_expired_jobs(session, now)
    for worker_id in _list_unregistered_worker_ids(session):
        transitions.release_worker_jobs(session, Deregistration(worker_id, crashed=True), now)
    queue_by_id = {job_id: queue for job_id, state, queue in rows if state != "done"}
    expired_jobs = [RetainedJob(job_id, "dead", EXPIRED_ERROR) for job_id in queue_by_id]
    expired_ids = encode_json([*queue_by_id])
    if deaths := session.execute("list_expiry_deaths", ids=expired_ids, error=EXPIRED_ERROR):
        precondition = transitions.NO_PRECONDITION
        run_operation(transitions.insert_callback_jobs(session.adapter, now, deaths, precondition))
    run_operation(transitions.end_jobs(session.adapter, now, retained_jobs=expired_jobs))
    # A done job has ended already, so this only prunes its result.
    done_ids = encode_json([job_id for job_id, state, _ in rows if state == "done"])
    session.execute("delete_jobs", ids=done_ids, **transitions.NO_PRECONDITION._asdict())
    has_more |= len(rows) == MAINTENANCE_BATCH_SIZE
    has_more |= workflow_events.process_events(session, now)
    session.execute("prune_full_buckets", now=now, limit=MAINTENANCE_BATCH_SIZE)
    has_more |= session.execute("get_changed_row_count") == MAINTENANCE_BATCH_SIZE
    if full_scan:
        task_index.drop_unused_index(session)
        session.execute("delete_expired_cancellations", now=now)
        has_more |= _prune_idempotency_keys(session, now)
    return MaintenanceResult([*queue_by_id], has_more, Counter(queue_by_id.values()))


def list_queued_prefixes(session: Session) -> list[str]:
    """Return one batch of the attachment garbage collection queue."""
    response = session.execute("list_queued_prefixes", limit=MAINTENANCE_BATCH_SIZE)
    return json.decode(response, type=list[str])


def pop_unreferenced_prefixes(session: Session) -> list[str]:
    """Remove one batch from the garbage collection queue, and return its unreferenced prefixes."""
    prefixes = list_queued_prefixes(session)
    session.execute("delete_queued_prefixes", prefixes=encode_json(prefixes))
    return find_unreferenced_prefixes(session, prefixes)


def find_unreferenced_prefixes(session: Session, prefixes: Sequence[str]) -> list[str]:
    """Return the `prefixes` that no job references. The write lock excludes uncommitted jobs."""
    response = session.execute("filter_unreferenced_prefixes", prefixes=encode_json(prefixes))
    return json.decode(response, type=list[str])


def _prune_idempotency_keys(session: Session, now: float) -> bool:
    """Delete one batch of expired keys, or defer those of pending jobs. Returns if more remain."""
    keys = session.execute("list_expired_keys", now=now, limit=MAINTENANCE_BATCH_SIZE)
    session.execute("prune_idempotency_keys", keys=keys)
    session.execute("defer_idempotency_key_checks", keys=keys, now=now, delay=KEY_RECHECK_DELAY)
    return len(json.decode(keys)) == MAINTENANCE_BATCH_SIZE


def _list_unregistered_worker_ids(session: Session) -> list[int]:
    return json.decode(session.execute("list_unregistered_worker_ids"), type=list[int])


def _list_expired_jobs(session: Session, now: float) -> list[tuple[int, str, str]]:
    """Return (id, state, queue) for one batch of unclaimed jobs that are past `expires_at`."""
    response = session.execute("list_expired_jobs", now=now, limit=MAINTENANCE_BATCH_SIZE)
    return json.decode(response, type=list[tuple[int, str, str]])

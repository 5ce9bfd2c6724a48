"""Finds the queues that have work, and deletes empty ones."""

from msgspec import json

from sendoff.stores.sqlite.session import Session

_DELETE_STATEMENTS = (
    "delete_queue_settings",
    "delete_queue_tasks",
    "delete_queue_overrides",
    "delete_queue_buckets",
    "delete_queue_pending_keys",
)


def list_active_queues(session: Session, due_within: float, now: float) -> list[str]:
    """Return the queues with a ready job, a pending key, or a job due within `due_within`."""
    response = session.execute("list_active_queues", due_by=now + due_within)
    return json.decode(response, type=list[str])


def delete_queue(session: Session, queue: str) -> bool:
    """Delete the settings and counters of `queue`, unless it has a job. Returns whether it did."""
    if session.execute("has_jobs", queue=queue):
        return False
    for statement_name in _DELETE_STATEMENTS:
        session.execute(statement_name, queue=queue)
    return True

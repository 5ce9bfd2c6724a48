"""Registers workers, records their heartbeats and finds their queues."""

from collections.abc import Sequence

from msgspec import json

from sendoff.core.claim import Deregistration, DiscoveredQueues, WorkerRecord
from sendoff.stores.sqlite import transitions
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import encode_json


def register_worker(session: Session, worker_id: int, name: str, now: float) -> None:
    """Insert a worker, or record a heartbeat if it exists."""
    session.execute("upsert_worker", worker_id=worker_id, name=name, now=now)


def send_heartbeat(session: Session, worker_ids: Sequence[int], now: float) -> list[WorkerRecord]:
    """Record a heartbeat for `worker_ids`, and return all workers."""
    session.execute("record_heartbeat", worker_ids=encode_json(worker_ids), now=now)
    return list_workers(session)


def list_workers(session: Session) -> list[WorkerRecord]:
    """Return all registered workers."""
    return json.decode(session.execute("list_workers"), type=list[WorkerRecord])


def deregister_worker(session: Session, deregistration: Deregistration, now: float) -> bool:
    """Delete a worker and release its jobs and leases, unless it has sent a newer heartbeat."""
    worker_id, heartbeat_count = deregistration.worker_id, deregistration.heartbeat_count
    session.execute("delete_worker", worker_id=worker_id, heartbeat_count=heartbeat_count)
    if heartbeat_count is not None and not session.execute("get_changed_row_count"):
        return False
    session.execute("delete_worker_leases", worker_id=worker_id)
    transitions.release_worker_jobs(session, deregistration, now)
    return True


def discover_queues(session: Session, tasks: Sequence[str], app: str | None) -> DiscoveredQueues:
    """Return the queues that have been used for `tasks`."""
    response = session.execute("discover_queues", tasks=encode_json(tasks), app=app)
    return json.decode(response, type=DiscoveredQueues)

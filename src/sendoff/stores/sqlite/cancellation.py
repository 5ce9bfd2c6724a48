"""Deletes cancelled and purged jobs, and stores the requests to cancel claimed ones."""

from collections.abc import Sequence

from msgspec import json

from sendoff.core.cancellation import REQUEST_RETENTION, CancellationRequest, CancellationResponse
from sendoff.core.job import JobFilter
from sendoff.runtime.operations import Operation, run_operation
from sendoff.stores.sqlite import queries, transitions
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, encode_json
from sendoff.stores.transactions import Query, TransactionAdapter

_decode_requests = json.Decoder(list[CancellationRequest], strict=False).decode


def delete_jobs(session: Session, job_filter: JobFilter, now: float) -> list[int]:
    """Delete the jobs that match `job_filter` and are not being sent, and return their ids."""
    job_ids = queries.find_modifiable_ids(session, job_filter, now)
    run_operation(transitions.end_jobs(session.adapter, now, cancelled_ids=job_ids))
    return job_ids


def insert_requests(
    session: Session, request_id: int, job_ids: Sequence[int], interrupts: bool, now: float
) -> None:
    """Store a request for each of `job_ids`, and delete the expired requests."""
    session.execute("delete_expired_cancellations", now=now)
    session.execute(
        "request_cancellation",
        request_id=request_id,
        job_ids=encode_json(job_ids),
        expires_at=now + REQUEST_RETENTION,
        interrupts=interrupts,
    )


def interrupt_jobs(
    adapter: TransactionAdapter, job_ids: Sequence[int], now: float
) -> Operation[None]:
    """Cancel `job_ids` without waiting: unclaimed jobs now, and claimed ones once they stop."""
    request = {"request_id": 0, "job_ids": encode_json(job_ids), "expires_at": 0, "interrupts": 1}
    yield Query(adapter, SQL["request_cancellation"], request)
    yield from transitions.end_interrupted_jobs(adapter, now)


def list_requests(session: Session, worker_id: int | None, now: float) -> list[CancellationRequest]:
    """Return the requests that have no response: all, or those for the jobs of `worker_id`."""
    response = session.execute("list_cancellation_requests", worker_id=worker_id, now=now)
    return _decode_requests(response)


def store_response(session: Session, response: CancellationResponse, now: float) -> None:
    """Store a worker's `response`, and delete the jobs of the accepted requests that are open."""
    accepted = session.execute(
        "filter_open_cancellations",
        requests=encode_json(response.accepted),
        worker_id=response.worker_id,
    )
    declined = encode_json(response.declined)
    session.execute("respond_to_cancellation", requests=accepted, response="accepted")
    session.execute("respond_to_cancellation", requests=declined, response="declined")
    interrupted = encode_json(response.interrupted)
    session.execute("respond_to_cancellation", requests=interrupted, response="interrupted")
    job_ids = [request.job_id for request in _decode_requests(accepted)]
    run_operation(transitions.end_jobs(session.adapter, now, cancelled_ids=job_ids))


def close_requests(session: Session, request_id: int) -> int:
    """Implement `CancellationStore.close_cancellation`."""
    accepted_count: int = session.execute("count_accepted_cancellations", request_id=request_id)
    session.execute("close_cancellation", request_id=request_id)
    session.execute("delete_expired_cancellations", now=0)
    return accepted_count

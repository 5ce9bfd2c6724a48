"""Changes the state of stored jobs. Every job ends in `end_jobs`.

The triggers on sendoff_jobs update queue depths, pending keys and the attachment garbage
collection queue within the statements that this module executes.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, json

from sendoff.core.claim import AckBatch, Deregistration, Outcome
from sendoff.core.job import MAX_FAILURE_COUNT, JobFilter
from sendoff.core.outcome import CRASHES_BEFORE_ISOLATION
from sendoff.runtime.operations import Operation, run_operation
from sendoff.stores.sqlite import history, queries, workflow_transitions
from sendoff.stores.sqlite.id_ranges import build_id_query
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, encode_json
from sendoff.stores.transactions import Query, TransactionAdapter

# Below this job count, the per-row triggers cost less than one update of the queue's depth.
MIN_BULK_DELETE_COUNT = 20


class Precondition(NamedTuple):
    """What must hold for a job, or else it is skipped. The default holds for every job."""

    # The job is claimed by this worker with this token.
    worker_id: int | None = None
    claim_token: int | None = None
    # The job is a waiting message of this queue.
    waiting_in: str | None = None


NO_PRECONDITION = Precondition()


class RetainedJob(Struct, omit_defaults=True, gc=False):
    """A job that ends and stays stored. `attempts`, `task` and `payload` replace stored values."""

    id: int
    state: Literal["dead", "done"]
    error: str | None = None
    # The attempt number that is recorded with `error`. It defaults to the stored attempts plus 1.
    failed_attempt: int | None = None
    attempts: int | None = None
    # Seconds until a done job is deleted.
    retention: float | None = None
    # Whether it keeps blocking its sequence key.
    holds_key: bool = False
    result: str | None = None
    task: str | None = None
    payload: str | None = None


def end_jobs(
    adapter: TransactionAdapter,
    now: float,
    precondition: Precondition = NO_PRECONDITION,
    *,
    succeeded_ids: Sequence[int] = (),
    cancelled_ids: Sequence[int] = (),
    replaced_ids: Sequence[int] = (),
    retained_jobs: Sequence[RetainedJob] = (),
    bulk_queue: str | None = None,
) -> Operation[None]:
    """End the jobs that meet `precondition`.

    `succeeded_ids` are deleted. `cancelled_ids`, which include purged jobs, are deleted with their
    idempotency keys, so that the same work can be enqueued again. `replaced_ids` are debounced
    jobs, and are deleted. `retained_jobs` become dead or done. If all `succeeded_ids` are in one
    queue and `adapter` is certain to be in a transaction, pass that queue as `bulk_queue` to update
    its depth once instead of for each row.
    """
    parameters = precondition._asdict()
    if succeeded_ids:
        delete = build_id_query(adapter, "delete_jobs", succeeded_ids, **parameters)
        if bulk_queue is not None and len(succeeded_ids) >= MIN_BULK_DELETE_COUNT:
            yield from _delete_in_bulk(adapter, delete, bulk_queue)
        else:
            yield delete
    if cancelled_ids:
        yield from history.record_cancellations(adapter, cancelled_ids, parameters, now)
        yield from workflow_transitions.record_cancellations(adapter, cancelled_ids)
        job_ids = {"ids": encode_json(cancelled_ids)}
        yield Query(adapter, SQL["release_held_keys"], job_ids)
        yield Query(adapter, SQL["delete_idempotency_keys"], job_ids)
        yield Query(adapter, SQL["delete_jobs"], parameters | job_ids)
    if replaced_ids:
        yield build_id_query(adapter, "delete_jobs", replaced_ids, **parameters)
    if retained_jobs:
        parameters |= {"now": now, "max_failure_count": MAX_FAILURE_COUNT}
        yield Query(adapter, SQL["retain_jobs"], parameters | {"jobs": encode_json(retained_jobs)})


def apply_ack_batch(
    adapter: TransactionAdapter,
    worker_id: int,
    batch: AckBatch,
    now: float,
    *,
    is_atomic: bool = False,
) -> Operation[None]:
    """End, release or reschedule the jobs of `batch` that `worker_id` still holds.

    `is_atomic` says that `adapter` is certain to be in a transaction.
    """
    precondition = Precondition(worker_id, batch.claim_token)
    if batch.child_results:
        results = {"results": encode_json(batch.child_results)}
        yield Query(adapter, SQL["store_child_results"], precondition._asdict() | results)
    yield from history.record_successes(adapter, batch, precondition._asdict())
    if deaths := [outcome for outcome in batch.outcomes if outcome.callbacks]:
        yield from insert_callback_jobs(adapter, now, encode_json(deaths), precondition)
    yield from end_jobs(
        adapter,
        now,
        precondition,
        succeeded_ids=batch.finished_ids,
        retained_jobs=[job for outcome in batch.outcomes if (job := _to_retained_job(outcome))],
        bulk_queue=batch.queue if is_atomic else None,
    )
    if batch.released_ids:
        parameters = precondition._asdict() | {"ids": encode_json(batch.released_ids)}
        yield Query(adapter, SQL["release_jobs"], parameters)
    if retries := [outcome for outcome in batch.outcomes if outcome.state == "scheduled"]:
        parameters = precondition._asdict() | {"now": now, "max_failure_count": MAX_FAILURE_COUNT}
        yield Query(
            adapter, SQL["reschedule_jobs"], parameters | {"outcomes": encode_json(retries)}
        )
    if batch.released_ids or retries:
        yield from end_interrupted_jobs(adapter, now)


def insert_callback_jobs(
    adapter: TransactionAdapter, now: float, deaths: str, precondition: Precondition
) -> Operation[None]:
    """Insert the failure callbacks of the jobs that meet `precondition`, and are about to die.

    `deaths` is a JSON array of their outcomes.
    """
    parameters = precondition._asdict() | {"deaths": deaths, "now": now}
    yield Query(adapter, SQL["insert_callback_task_queues"], parameters)
    yield Query(adapter, SQL["insert_callback_jobs"], parameters)


def end_interrupted_jobs(adapter: TransactionAdapter, now: float) -> Operation[None]:
    """Cancel the unclaimed pending jobs that have a request to interrupt them."""
    if job_ids := (yield Query(adapter, SQL["list_stopped_job_ids"], {})):
        yield Query(adapter, SQL["accept_interruptions"], {"ids": job_ids})
        yield from end_jobs(adapter, now, cancelled_ids=json.decode(job_ids))


def release_worker_jobs(
    session: Session, deregistration: Deregistration, now: float, held_tokens: Sequence[int] = ()
) -> None:
    """Make a worker's jobs claimable again, except those claimed with one of `held_tokens`."""
    session.execute(
        "release_worker_jobs",
        worker_id=deregistration.worker_id,
        held_tokens=encode_json(held_tokens),
        crashed=deregistration.crashed,
        timed_out_ids=encode_json(deregistration.timed_out_ids),
        crashes_before_isolation=CRASHES_BEFORE_ISOLATION,
    )
    run_operation(end_interrupted_jobs(session.adapter, now))


def retry_jobs(session: Session, job_filter: JobFilter, now: float) -> list[int]:
    """Requeue the dead jobs that match `job_filter` with no attempts, and return their ids."""
    job_ids = queries.find_modifiable_ids(session, job_filter, now)
    # A debounced job must not run after a later job of its key.
    superseded_ids = json.decode(session.execute("filter_superseded_ids", ids=encode_json(job_ids)))
    run_operation(end_jobs(session.adapter, now, replaced_ids=superseded_ids))
    session.execute("delete_interruptions", ids=encode_json(job_ids))
    session.execute("retry_jobs", ids=encode_json(job_ids), now=now)
    workflow_transitions.reopen_workflows(
        session, job_ids, restarts=job_filter.rerun_mode == "restart"
    )
    session.execute("release_held_keys", ids=encode_json(job_ids))
    return job_ids


def _delete_in_bulk(adapter: TransactionAdapter, delete: Query, queue: str) -> Operation[None]:
    """Execute `delete` with the triggers' depth updates suspended, and then update the depth."""
    depth = yield Query(adapter, SQL["get_depth"], {"queue": queue})
    if depth is None:
        yield delete
        return
    yield Query(adapter, SQL["set_depth"], {"queue": queue, "depth": None})
    yield delete
    depth -= yield Query(adapter, SQL["get_changed_row_count"], {})
    yield Query(adapter, SQL["set_depth"], {"queue": queue, "depth": depth})


def _to_retained_job(outcome: Outcome) -> RetainedJob | None:
    """Convert `outcome`, or return None if it schedules another attempt."""
    if outcome.state == "scheduled":
        return None
    return RetainedJob(
        outcome.id,
        outcome.state,
        outcome.error,
        attempts=outcome.attempts,
        retention=outcome.delay if outcome.state == "done" else None,
        holds_key=outcome.holds_key,
        result=outcome.result,
        payload=outcome.payload,
    )

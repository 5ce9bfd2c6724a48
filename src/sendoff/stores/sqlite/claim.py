"""Acknowledges a worker's finished jobs and claims new ones."""

from math import inf

from msgspec import Struct, json

from sendoff.core.claim import (
    MAX_CLAIM_BYTES,
    AckAndClaimRequest,
    AckAndClaimResult,
    AckBatch,
    ClaimedJob,
    ClaimRequest,
    ClaimResult,
    Deregistration,
)
from sendoff.core.partitions import MAX_SKIPPED_PARTITIONS
from sendoff.core.queue import QueueConfig
from sendoff.core.rate_limit import Quota, compute_quota
from sendoff.runtime.operations import Operation, run_operation
from sendoff.stores.sqlite import debounce, ordering, task_index, transitions, workflow_events
from sendoff.stores.sqlite.id_ranges import build_id_query
from sendoff.stores.sqlite.partition_claim import PartitionSelection
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, encode_json
from sendoff.stores.transactions import Query, TransactionAdapter

_decode_claimed_jobs = json.Decoder(list[ClaimedJob]).decode


class _QueueState(Struct):
    """What a claim needs to know about its queue. SQLite encodes booleans as integers."""

    settings: QueueConfig
    tokens: float | None
    # Seconds since `tokens` was stored.
    tokens_age: float
    due_in: float | None
    has_pending_keys: int
    # Whether a job with no partition key can be claimed, and whether a job with one is ready.
    has_ready_jobs: int
    has_partitioned_jobs: int
    has_partition_rate: int
    running_count: int

    @property
    def has_due_jobs(self) -> bool:
        return self.due_in is not None and self.due_in <= 0

    @property
    def needs_promotion(self) -> bool:
        return bool(self.has_pending_keys) or self.has_due_jobs

    def compute_quota(self, limit: int) -> Quota:
        quota = compute_quota(
            self.settings, limit, self.running_count, self.tokens, self.tokens_age
        )
        return quota._replace(is_limited=True) if self.has_partition_rate else quota


class _ReadyJobs(Struct):
    """The ids of the jobs selected for a claim, with their total size and wait time."""

    ids: list[int]
    total_size: float
    total_wait: float
    has_more: bool = False


def get_empty_result(
    session: Session, round_trip: AckAndClaimRequest, now: float
) -> AckAndClaimResult | None:
    """Return the result if `round_trip` can claim nothing, or else None. Needs no write lock."""
    if session.execute("has_pending_group_keys") or debounce.has_unmerged_jobs(session):
        return None
    if workflow_events.has_events(session):
        return None
    results = []
    for request in round_trip.claim_requests:
        state = _get_queue_state(session, request, now)
        quota = state.compute_quota(request.limit)
        if state.settings.get("paused"):
            results.append(ClaimResult())
        elif state.needs_promotion or (state.has_ready_jobs and quota.start_count):
            return None
        elif state.has_partitioned_jobs:
            selection = _select_partitioned_jobs(session, request, state, round_trip.full_scan, now)
            if selection.jobs:
                return None
            results.append(_build_partitioned_result(state, quota, selection, []))
        else:
            results.append(quota.build_claim_result([], bool(state.has_ready_jobs), state.due_in))
    return AckAndClaimResult(results)


def ack_and_claim(session: Session, request: AckAndClaimRequest, now: float) -> AckAndClaimResult:
    """Apply the acknowledgements of `request` and make its claims, in the open transaction."""
    adapter, worker_id = session.adapter, request.worker_id
    stored_ids = []
    for batch in request.ack_batches:
        if batch.outcomes:
            job_ids = [outcome.id for outcome in batch.outcomes]
            stored_ids += run_operation(_filter_claimed_ids(adapter, worker_id, batch, job_ids))
        run_operation(transitions.apply_ack_batch(adapter, worker_id, batch, now, is_atomic=True))
    if request.held_tokens is not None:
        transitions.release_worker_jobs(
            session, Deregistration(worker_id), now, request.held_tokens
        )
    if has_merged := debounce.has_unmerged_jobs(session):
        debounce.merge_jobs(session, now)
    has_group_wakeups = workflow_events.process_events(session, now)
    has_group_wakeups |= ordering.forward_pending_group_keys(session) or has_merged
    results = [
        _claim_jobs(session, worker_id, claim, request.full_scan, now)
        for claim in request.claim_requests
    ]
    return AckAndClaimResult(results, stored_ids, has_group_wakeups=has_group_wakeups, now=now)


def complete_jobs(
    adapter: TransactionAdapter, worker_id: int, batch: AckBatch, now: float
) -> Operation[bool]:
    """Apply `batch` in an application's transaction. Returns False if any job's claim is lost."""
    job_ids = batch.finished_ids + [outcome.id for outcome in batch.outcomes]
    yield Query(adapter, SQL["acquire_write_lock"], {})
    if len((yield from _filter_claimed_ids(adapter, worker_id, batch, job_ids))) < len(job_ids):
        return False
    yield from transitions.apply_ack_batch(adapter, worker_id, batch, now)
    return True


def _filter_claimed_ids(
    adapter: TransactionAdapter, worker_id: int, batch: AckBatch, job_ids: list[int]
) -> Operation[list[int]]:
    """Return those of `job_ids` that `worker_id` still holds with the token of `batch`."""
    claim = {"worker_id": worker_id, "claim_token": batch.claim_token}
    response = yield Query(
        adapter, SQL["filter_claimed_ids"], {**claim, "ids": encode_json(job_ids)}
    )
    return json.decode(response, type=list[int])


def _claim_jobs(
    session: Session, worker_id: int, request: ClaimRequest, full_scan: bool, now: float
) -> ClaimResult:
    queue = request.queue
    state = _get_queue_state(session, request, now)
    if state.settings.get("paused"):
        return ClaimResult()
    if state.has_due_jobs:
        ordering.promote_due_jobs(session, queue, now)
        state = _get_queue_state(session, request, now)
    if state.has_due_jobs:
        ordering.promote_by_priority(session, queue, now)
        state = _get_queue_state(session, request, now)
    # Heads are promoted only after every due job, so that none of those is overtaken.
    if state.has_pending_keys and not state.has_due_jobs:
        ordering.promote_heads(session, queue, now, is_ordered=bool(state.settings.get("ordered")))
        state = _get_queue_state(session, request, now)
    quota = state.compute_quota(request.limit)
    if state.has_partitioned_jobs:
        selection = _select_partitioned_jobs(session, request, state, full_scan, now)
        selection.consume_tokens()
        job_ids = [job.id for job in selection.jobs]
        jobs = _assign_jobs(session, worker_id, request, job_ids, quota, now)
        return _build_partitioned_result(state, quota, selection, jobs)
    ready = _ReadyJobs([], 0, 0, bool(state.has_ready_jobs))
    if state.has_ready_jobs and quota.start_count:
        ready = _select_ready_jobs(session, request, quota.start_count, now)
    jobs = _assign_jobs(session, worker_id, request, ready.ids, quota, now)
    has_more = ready.has_more or state.needs_promotion
    return quota.build_claim_result(jobs, has_more, state.due_in, ready.total_wait)


def _assign_jobs(
    session: Session,
    worker_id: int,
    request: ClaimRequest,
    job_ids: list[int],
    quota: Quota,
    now: float,
) -> list[ClaimedJob]:
    """Claim `job_ids`, take their tokens from the queue's bucket, and return the jobs in order."""
    if not job_ids:
        return []
    claim = {"worker_id": worker_id, "claim_token": request.claim_token}
    build_id_query(session.adapter, "claim_jobs", job_ids, **claim).run()
    if quota.tokens is not None:
        tokens = quota.tokens - len(job_ids)
        session.execute("set_tokens", queue=request.queue, tokens=tokens, now=now)
    read_jobs = build_id_query(session.adapter, "read_claimed_jobs", job_ids, now=now)
    return _decode_claimed_jobs(read_jobs.run())


def _select_partitioned_jobs(
    session: Session, request: ClaimRequest, state: _QueueState, full_scan: bool, now: float
) -> PartitionSelection:
    parameters = _get_filter_parameters(request) | {"now": now}
    selection = PartitionSelection(session, state.settings, parameters, request.partition_cursor)
    if limit := state.compute_quota(request.limit).start_count:
        selection.select_jobs(limit, inf if full_scan else MAX_SKIPPED_PARTITIONS)
    else:
        selection.has_more = True
    return selection


def _build_partitioned_result(
    state: _QueueState, quota: Quota, selection: PartitionSelection, jobs: list[ClaimedJob]
) -> ClaimResult:
    delays = selection.retry_delays + ([] if state.due_in is None else [state.due_in])
    result = quota.build_claim_result(
        jobs,
        selection.has_more or state.needs_promotion,
        min(delays, default=None),
        sum(job.wait_microseconds for job in selection.jobs) / 1e6,
    )
    result.partition_cursor = selection.cursor
    return result


def _select_ready_jobs(
    session: Session, request: ClaimRequest, limit: int, now: float
) -> _ReadyJobs:
    """Select up to `limit` jobs, halving the count until they fit in MAX_CLAIM_BYTES."""
    parameters = _get_filter_parameters(request)
    statement_name = "select_ready_jobs" + task_index.get_statement_suffix(session)
    while True:
        response = session.execute(statement_name, **parameters, limit=limit, now=now)
        ready = json.decode(response, type=_ReadyJobs)
        if ready.total_size <= MAX_CLAIM_BYTES or len(ready.ids) == 1:
            ready.has_more = len(ready.ids) == limit
            return ready
        limit = len(ready.ids) // 2


def _get_queue_state(session: Session, request: ClaimRequest, now: float) -> _QueueState:
    response = session.execute("get_queue_state", **_get_filter_parameters(request), now=now)
    return json.decode(response, type=_QueueState)


def _get_filter_parameters(request: ClaimRequest) -> dict[str, object]:
    return {
        "queue": request.queue,
        "is_isolated": request.isolated,
        "tasks": encode_json(request.tasks),
        "app": request.app,
    }

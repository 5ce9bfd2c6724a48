"""The `MessageStore` and `LeaseStore` operations, each within one session."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate

from msgspec import Struct, json
from msgspec.structs import asdict

from sendoff.core.admission import EnqueueResult
from sendoff.core.claim import MAX_CLAIM_BYTES
from sendoff.core.history import HistoryRow
from sendoff.core.job import InsertBatch
from sendoff.core.message import OVERFLOW_PREFIX
from sendoff.core.message_move import (
    DeadLetter,
    DedupKeys,
    DuplicateKeys,
    FinalState,
    InsertMessagesRequest,
    LeaseRequest,
    MessageBatch,
    MoveMessagesRequest,
    MoveResult,
    PeekRequest,
    StaleRequest,
)
from sendoff.core.validation import RESERVED_PREFIX
from sendoff.runtime.operations import run_operation
from sendoff.stores.protocol import MAINTENANCE_BATCH_SIZE
from sendoff.stores.sqlite import enqueue, ordering, transitions
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import encode_json
from sendoff.stores.sqlite.transitions import Precondition, RetainedJob


class _MessageQueueState(Struct):
    """Whether a message queue is paused or has messages, and when it is next due."""

    is_paused: int
    due_in: float | None
    has_messages: int

    @property
    def is_readable(self) -> bool:
        return bool(self.has_messages and not self.is_paused)


def peek_messages(session: Session, request: PeekRequest, now: float) -> MessageBatch | None:
    """Return the batch, or None if that needs a write and `session` has no transaction."""
    state = _promote_messages(session, request, now)
    return _select_batch(session, request, state, now) if state else None


def lease_messages(session: Session, request: LeaseRequest, now: float) -> MessageBatch | None:
    """Return the batch, or None if that needs a write and `session` has no transaction."""
    if not (state := _promote_messages(session, request, now)):
        return None
    if state.is_readable and request.limit:
        if _is_leased_by_other(session, request.queue, request.holder_id, now):
            return MessageBatch(now, is_leased_by_other=True)
        if not session.connection.in_transaction:
            return None
        acquire_lease(session, request.queue, request.holder_id, request.duration, now)
    return _select_batch(session, request, state, now)


def acquire_lease(session: Session, name: str, holder_id: int, duration: float, now: float) -> bool:
    """Acquire or renew the lease `name`. Returns False if another holder has it."""
    if _is_leased_by_other(session, name, holder_id, now):
        return False
    session.execute("upsert_lease", name=name, holder_id=holder_id, duration=duration, now=now)
    return True


def release_lease(session: Session, name: str, holder_id: int) -> None:
    """Delete the lease `name` if `holder_id` holds it."""
    session.execute("delete_lease", name=name, holder_id=holder_id)


def count_delivery_attempt(session: Session, job_id: int) -> int:
    """Increment the attempt count of `job_id`. Returns the previous count, or 0 if it is gone."""
    previous_attempts: int = session.execute("get_attempts", id=job_id)
    session.execute("count_delivery_attempt", id=job_id)
    return previous_attempts


def ack_messages(
    session: Session,
    queue: str,
    deleted_ids: Sequence[int],
    final_states: Sequence[FinalState],
    history: HistoryRow | None,
    now: float,
) -> None:
    """Delete or finish those of the listed messages that are still waiting in `queue`."""
    retained_jobs = [RetainedJob(**asdict(state), failed_attempt=1) for state in final_states]
    end_messages = transitions.end_jobs(
        session.adapter,
        now,
        Precondition(waiting_in=queue),
        succeeded_ids=deleted_ids,
        retained_jobs=retained_jobs,
        bulk_queue=queue,
    )
    run_operation(end_messages)
    if history:
        session.execute("insert_history_row", **asdict(history))


def dead_letter_message(session: Session, request: DeadLetter, now: float) -> None:
    """Make a waiting message dead and the holder of its order key, unless that key is held."""
    session.execute(
        "hold_message_key", id=request.id, queue=request.queue, order_key=request.order_key
    )
    if session.execute("get_changed_row_count"):
        attempts = request.attempts
        job = RetainedJob(
            request.id,
            "dead",
            request.error,
            failed_attempt=attempts,
            attempts=attempts,
            holds_key=True,
        )
        run_operation(transitions.end_jobs(session.adapter, now, retained_jobs=[job]))


def defer_messages(session: Session, queue: str, order_keys: Mapping[int, str]) -> None:
    """Move each message in `order_keys` behind the dead message that holds its key."""
    session.execute("defer_messages", queue=queue, order_keys=encode_json(order_keys))


def move_messages(session: Session, request: MoveMessagesRequest, now: float) -> MoveResult:
    """Insert the batches of `request` and remove its messages, unless it is stale."""
    if _is_revision_outdated(session, request.expected_revision):
        return StaleRequest(is_revision_outdated=True)
    removed_ids = request.removed_ids
    if session.execute("count_waiting_messages", ids=encode_json(removed_ids)) < len(removed_ids):
        return StaleRequest(is_revision_outdated=False)
    result = _insert_batches(session, request.batches, now)
    if isinstance(result, list):
        ack_messages(session, request.queue, request.finished_ids, request.final_states, None, now)
    return result


def insert_messages(session: Session, request: InsertMessagesRequest, now: float) -> MoveResult:
    """Insert the batches, rejected messages and keys of `request`, unless a key is stored."""
    if _is_revision_outdated(session, request.expected_revision):
        return StaleRequest(is_revision_outdated=True)
    dedup_keys = request.dedup_keys
    if dedup_keys and (stored := find_dedup_keys(session, dedup_keys.scope, dedup_keys.keys)):
        return DuplicateKeys(stored)
    result = _insert_batches(session, request.batches, now)
    if not isinstance(result, list):
        return result
    if request.rejected_messages:
        _insert_rejected_messages(session, request, now)
    if dedup_keys:
        _store_dedup_keys(session, dedup_keys)
    return result


def find_dedup_keys(
    session: Session, scope: str, keys: dict[str, int | None]
) -> dict[str, int | None]:
    """Return the stored fingerprint of each of `keys` that `scope` has."""
    response = session.execute("find_dedup_keys", scope=scope, keys=encode_json(keys))
    return json.decode(response, type=dict[str, int | None])


def _promote_messages(
    session: Session, request: PeekRequest | LeaseRequest, now: float
) -> _MessageQueueState | None:
    """Promote the due messages, and return the queue's state. None if that needs a transaction."""
    parameters = {"queue": request.queue, "skip_ids": encode_json(request.skip_ids), "now": now}
    while True:
        response = session.execute("get_message_queue_state", **parameters)
        state = json.decode(response, type=_MessageQueueState)
        if state.due_in is None or state.due_in > 0:
            return state
        if not session.connection.in_transaction:
            return None
        ordering.promote_due_jobs(session, request.queue, now)


def _select_batch(
    session: Session, request: PeekRequest | LeaseRequest, state: _MessageQueueState, now: float
) -> MessageBatch:
    parameters = {"queue": request.queue, "skip_ids": encode_json(request.skip_ids)}
    limit = request.limit if state.is_readable else 0
    if limit:
        sizes = json.decode(session.execute("list_message_sizes", **parameters, limit=limit))
        limit = min(len(sizes), 1 + bisect_left(list(accumulate(sizes)), MAX_CLAIM_BYTES))
    response = session.execute(
        "select_message_batch", **parameters, limit=limit, overflow_prefix=OVERFLOW_PREFIX
    )
    batch = json.decode(response, type=MessageBatch)
    batch.now, batch.due_in = now, state.due_in
    return batch


def _is_leased_by_other(session: Session, name: str, holder_id: int, now: float) -> bool:
    return session.execute("get_lease_holder", name=name, now=now) not in (None, holder_id)


def _is_revision_outdated(session: Session, expected_revision: tuple[str, int] | None) -> bool:
    if expected_revision is None:
        return False
    section, revision = expected_revision
    return bool(session.execute("get_revision", section=section) != revision)


def _insert_batches(session: Session, batches: list[InsertBatch], now: float) -> EnqueueResult:
    if not batches:
        return []
    return run_operation(enqueue.insert_jobs(session.adapter, batches, lambda: now))


def _insert_rejected_messages(session: Session, request: InsertMessagesRequest, now: float) -> None:
    queue, rejected = request.dead_letter_queue, request.rejected_messages
    last_id = session.execute(
        "insert_rejected_messages",
        queue=queue,
        rejected_messages=encode_json(rejected),
        app=request.app,
        now=now,
    )
    dead_jobs = [
        RetainedJob(job_id, "dead", message.error)
        for job_id, message in enumerate(rejected, last_id - len(rejected) + 1)
    ]
    run_operation(transitions.end_jobs(session.adapter, now, retained_jobs=dead_jobs))
    enqueue.upsert_task_queues(session.adapter, {(RESERVED_PREFIX, queue): 0}).run()


def _store_dedup_keys(session: Session, dedup_keys: DedupKeys) -> None:
    scope, keys = dedup_keys.scope, dedup_keys.keys
    session.execute(
        "insert_dedup_keys", scope=scope, keys=encode_json(keys), stored_at=dedup_keys.stored_at
    )
    if dedup_keys.duplicate_count:
        session.execute("count_duplicates", scope=scope, count=dedup_keys.duplicate_count)
    # More keys are pruned than inserted, so pruning keeps up with any rate.
    batch_size = MAINTENANCE_BATCH_SIZE + len(keys)
    session.execute(
        "prune_dedup_keys", scope=scope, before=dedup_keys.prune_before, batch_size=batch_size
    )

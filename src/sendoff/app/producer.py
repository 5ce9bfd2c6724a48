"""Inserts jobs into the store, and waits or raises on a full queue or a locked idempotency key."""

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from sendoff.app.group_commit import GroupCommit, PendingCommit
from sendoff.app.overflow import OverflowReporter
from sendoff.core.admission import CapacityExceeded, LockConflict
from sendoff.core.backoff import Backoff
from sendoff.core.job import InsertBatch, InsertResult
from sendoff.errors import InvalidJob, QueueFull, TransactionError
from sendoff.runtime.operations import BlockingCall, Operation, Sleep, run_operation
from sendoff.stores.protocol import Store
from sendoff.stores.transactions import TransactionAdapter

if TYPE_CHECKING:
    from sendoff.app.waits import HandlerWait

DEFAULT_BLOCK_FOR = 10.0
# The database can report a brief lock conflict even for a key that no other transaction holds.
MIN_LOCK_TIMEOUT = 0.5
INSERT_BACKOFF = Backoff(0.001, 0.1)
MAX_COMMIT_BYTES = 256 * 1024 * 1024


class Producer:
    """Enqueues jobs into `store`, and counts refused jobs in `overflow_store` or else `store`."""

    def __init__(self, store: Store, overflow_store: Store | None = None) -> None:
        self.store = store
        self._group_commit = GroupCommit(store)
        self._overflows = OverflowReporter(overflow_store or store)

    def submit(
        self, batches: list[InsertBatch], tx: object, block_for: float
    ) -> Operation[list[InsertResult]]:
        """Insert `batches` atomically, in `tx` or else in a new transaction.

        Waits up to `block_for` seconds, then raises QueueFull or TransactionError.
        Returns one result for each batch.
        """
        transaction = None if tx is None else self.store.adapt_transaction(tx)
        started_at, elapsed, delay = monotonic(), 0.0, 0.0
        # A failed call releases the keys that it took, so a deadlock on those is retried once.
        may_retry_deadlock = len(batches) > 1
        handler_wait, has_merged = None, False
        while True:
            if transaction:
                result = yield from self.store.insert_jobs_in_transaction(
                    transaction, batches, block_for - elapsed
                )
            else:
                result = yield PendingCommit(self._group_commit, batches)
            if isinstance(result, list):
                break
            elapsed = monotonic() - started_at
            if isinstance(result, LockConflict):
                timeout = max(block_for, MIN_LOCK_TIMEOUT)
                if result.deadlock and may_retry_deadlock:
                    result, may_retry_deadlock = LockConflict(), False
                if result.deadlock or elapsed >= timeout:
                    raise _build_lock_error(result, elapsed)
            elif not (has_merged or transaction) and _has_debounce_key(batches):
                # Debounced jobs count toward the capacity until they are merged.
                yield BlockingCall(self.store.merge_debounced_jobs)
                has_merged = True
                continue
            else:
                timeout = block_for
                is_final = elapsed >= timeout or not _can_wait_for_capacity(result, transaction)
                handler_wait = self._track_wait(result.queue, handler_wait)
                yield from self._check_capacity_wait(result, handler_wait, is_final)
            delay = INSERT_BACKOFF.get_next_delay(delay)
            yield Sleep(min(delay, timeout - elapsed))
        # One fully accepted batch skips the loop, whose cost is measurable in a single enqueue.
        if len(batches) > 1 or len(batches[0].payloads) > len(result[0].ids):
            for batch, batch_result in zip(batches, result, strict=True):
                if shed_count := len(batch.payloads) - len(batch_result.ids):
                    self._overflows.record_overflow(batch.attributes.queue, shed=shed_count)
        return result

    def run_in_transaction[T](
        self, write: Callable[[TransactionAdapter | None], Operation[T]], tx: object
    ) -> Operation[T]:
        """Run `write` with the adapter of `tx`, or else with None in a thread that may block."""
        if tx is not None:
            return (yield from write(self.store.adapt_transaction(tx)))
        result: T = yield BlockingCall(lambda: run_operation(write(None)))
        return result

    def close(self) -> None:
        """Report pending overflow counts, stop the commit thread and close idle connections."""
        self._overflows.close()
        self._group_commit.close()
        self.store.close()

    def _track_wait(self, queue: str, previous: HandlerWait | None) -> HandlerWait | None:
        """Return the calling handler's wait for capacity in `queue`, or None outside a handler."""
        from sendoff.app.waits import create_handler_wait

        if previous and previous.wait.full_queue == queue:
            return previous
        return create_handler_wait(self.store, full_queue=queue)

    def _check_capacity_wait(
        self, refusal: CapacityExceeded, handler_wait: HandlerWait | None, is_final: bool
    ) -> Operation[None]:
        """Raise QueueFull if this attempt `is_final`, or if the calling handler is deadlocked."""
        error = refusal.to_error()
        if handler_wait and refusal.can_ever_fit:
            if not is_final:
                cause = yield from handler_wait.find_deadlock()
            elif refusal.queue == handler_wait.wait.queue:
                cause = "the handler's own job counts toward that capacity"
            else:
                cause = None
            if cause:
                message = (
                    f'a handler cannot enqueue into queue "{refusal.queue}", which is full '
                    f"(capacity={refusal.capacity}), and {cause}: "
                    "enqueue follow-up jobs into a separate queue, or raise capacity"
                )
                handler_wait.record_deadlock(message)
                error, is_final = QueueFull(message, error.queue, error.retry_after), True
        if is_final:
            self._overflows.record_overflow(refusal.queue, refused=refusal.requested_count)
            raise error


def check_commit_size(byte_count: int) -> None:
    """Raise InvalidJob if `byte_count` is too large for one request to the database."""
    if byte_count > MAX_COMMIT_BYTES:
        raise InvalidJob(
            f"these jobs exceed the limit of {MAX_COMMIT_BYTES:,} bytes for one commit: "
            "enqueue them in parts"
        )


def _has_debounce_key(batches: list[InsertBatch]) -> bool:
    return any(batch.attributes.debounce_key for batch in batches)


def _can_wait_for_capacity(
    refusal: CapacityExceeded, transaction: TransactionAdapter | None
) -> bool:
    # No worker can finish a job while the caller holds SQLite's write lock.
    blocks_workers = transaction is not None and transaction.holds_write_lock
    return refusal.overflow == "block" and refusal.can_ever_fit and not blocks_workers


def _build_lock_error(conflict: LockConflict, elapsed: float) -> TransactionError:
    cause = (
        "is deadlocked with this transaction"
        if conflict.deadlock
        else f"has not ended in {elapsed:.0f} s"
    )
    return TransactionError(
        f"another transaction has taken this idempotency key, and {cause}. Nothing was enqueued: "
        "end this transaction and retry, and use keys in the same order in every transaction"
    )

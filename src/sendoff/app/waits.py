"""Tracks the handlers of this process that wait for a result or for a queue's capacity."""

import threading
from contextlib import suppress
from time import monotonic
from weakref import WeakKeyDictionary, WeakSet

from sendoff.errors import StoreError
from sendoff.monitoring import deadlocks
from sendoff.monitoring.deadlocks import CHECK_INTERVAL, Wait, WaitGraph
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.runtime.operations import BlockingCall, Operation
from sendoff.stores.protocol import Store
from sendoff.worker.attempt import current_attempt
from sendoff.worker.context import current_worker
from sendoff.worker.limiter import ConcurrencyLimiter


class _WorkerWaits:
    """The active waits on one store. One handler at a time checks all of them for deadlocks."""

    def __init__(self) -> None:
        self.active: WeakSet[HandlerWait] = WeakSet()
        self.checked_at = self.recorded_at = float("-inf")
        self.check_lock = threading.Lock()


_waits_by_store: WeakKeyDictionary[Store, _WorkerWaits] = WeakKeyDictionary()


class HandlerWait:
    """One call of `result` or `enqueue` in which a handler is blocked."""

    def __init__(self, store: Store, wait: Wait, limiter: ConcurrencyLimiter | None) -> None:
        self.wait = wait
        self._store = store
        # None for an async handler, which holds no permit.
        self._limiter = limiter
        self._started_at = self._polled_at = monotonic()
        self._deadlock_cause: str | None = None
        self._waits = _waits_by_store.setdefault(store, _WorkerWaits())
        self._waits.active.add(self)

    def find_deadlock(self, job_queue: str | None = None) -> Operation[str | None]:
        """Return the cause if this wait cannot end. A short wait does not access the store.

        `job_queue` is the queue of the awaited job, if there is one.
        """
        if self._limiter and (awaited_queue := job_queue or self.wait.full_queue):
            self._limiter.record_wait(self, self.wait.queue, awaited_queue)
        self._polled_at = monotonic()
        last_event_at = max(self._started_at, self._waits.checked_at)
        if self._deadlock_cause is None and monotonic() - last_event_at >= CHECK_INTERVAL:
            yield BlockingCall(self._check_waits)
        return self._deadlock_cause

    def record_deadlock(self, message: str) -> None:
        """Store `message` for `doctor`, at most once per check interval."""
        if monotonic() - self._waits.recorded_at >= CHECK_INTERVAL:
            self._waits.recorded_at = monotonic()
            # This thread's open transaction may hold SQLite's write lock, so another one writes.
            threading.Thread(target=self._store_deadlock, args=[message], daemon=True).start()

    def _store_deadlock(self, message: str) -> None:
        with suppress(StoreError):
            deadlocks.record_deadlock(self._store, self.wait, message)

    def _check_waits(self) -> None:
        if not self._waits.check_lock.acquire(blocking=False):
            return
        try:
            # A traceback can keep an ended wait alive, but that one has stopped polling.
            active = [
                handler_wait
                for handler_wait in self._waits.active
                if handler_wait._deadlock_cause is None
                and monotonic() - handler_wait._polled_at < CHECK_INTERVAL
            ]
            local_waits = list({handler_wait.wait for handler_wait in active})
            # An outage only postpones the check.
            with suppress(StoreError):
                waits = deadlocks.publish_waits(self._store, self.wait.worker_id, local_waits)
                causes = WaitGraph(StoreSnapshot(self._store), waits).find_deadlocks()
                for handler_wait in active:
                    handler_wait._deadlock_cause = causes.get(handler_wait.wait)
        finally:
            self._waits.checked_at = monotonic()
            self._waits.check_lock.release()


def create_handler_wait(
    store: Store, *, awaited_job_id: int | None = None, full_queue: str | None = None
) -> HandlerWait | None:
    """Register the calling handler's wait. Returns None unless it runs a job of `store`."""
    if (attempt := current_attempt.get(None)) is None:
        return None
    context = current_worker.get()
    if context.store is not store and not (
        store.is_durable and context.store.display_name == store.display_name
    ):
        return None
    job_ids = tuple(member.job.id for member in attempt.all_attempts)
    wait = Wait(context.worker_id, attempt.claim.queue, job_ids, awaited_job_id, full_queue)
    return HandlerWait(context.store, wait, None if attempt.handler.is_async else context.limiter)

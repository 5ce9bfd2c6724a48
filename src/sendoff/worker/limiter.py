"""Limits the sync handlers that a process runs at once, and shares that limit among its queues."""

import threading
from collections import Counter
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from sendoff.worker.config import WorkerConfig

if TYPE_CHECKING:
    from sendoff.worker.executor import QueueExecutor

# With a connection for each handler, this leaves a quarter of PostgreSQL's default 100 free.
DEFAULT_MAX_CONCURRENCY = 64
# The part of the default that is only for queues with no running handler, so that a few queues of
# slow jobs cannot delay the others.
RESERVED_PERMIT_COUNT = 16
# While other queues wait, a thread keeps its permit for this long, plus its current job.
TIME_SLICE = 0.05
# A blocked handler repeats `record_wait` more often than this.
WAIT_TTL = 2.0


class ConcurrencyLimiter:
    """Issues a permit for each thread that runs sync handlers. Thread-safe.

    A free permit is granted to the waiting executor that holds the fewest, and among those to the
    one that has waited longest. A waiting executor claims no jobs, so it may have none when it is
    granted a permit. The dispatcher then claims for it, and revokes the grant if it stays unused.
    """

    def __init__(self, config: WorkerConfig, wake_dispatcher: Callable[[], None]) -> None:
        # An ordered set.
        self.waiting: dict[QueueExecutor, None] = {}
        self.granted: set[QueueExecutor] = set()
        self._limit = config.max_concurrency or DEFAULT_MAX_CONCURRENCY
        self._reserved_count = 0 if config.max_concurrency else RESERVED_PERMIT_COUNT
        # The default never overrides a declared concurrency.
        self._exempt_queues = set() if config.max_concurrency else set(config.concurrency)
        self._wake_dispatcher = wake_dispatcher
        self._permit_counts: Counter[QueueExecutor] = Counter()
        self._total_count = 0
        # For each blocked handler: the queue that it waits for, and when that record expires.
        self._waits: WeakKeyDictionary[object, tuple[str, float]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def acquire_permit(self, executor: QueueExecutor) -> bool:
        """Take a permit for `executor`, or else add it to `waiting` and return False."""
        if executor.queue in self._exempt_queues:
            return True
        with self._lock:
            if executor in self.granted:
                self.granted.remove(executor)
            elif executor not in self.waiting and self._has_permit_for(executor):
                self._count_permits(executor, 1)
            else:
                self.waiting.setdefault(executor)
                return False
            return True

    def release_permit(self, executor: QueueExecutor) -> None:
        """Return a permit that `acquire_permit` issued."""
        if executor.queue in self._exempt_queues:
            return
        with self._lock:
            self._count_permits(executor, -1)
            if not self.waiting:
                return
            # Its queue may have more jobs, so it competes for the permit too.
            if executor not in self.granted:
                self.waiting.setdefault(executor)
        self._grant_permits()

    def revoke_grants(self, executors: set[QueueExecutor]) -> None:
        """Pass on the permits that were granted to `executors` and are still unused."""
        with self._lock:
            for executor in executors & self.granted:
                self.granted.remove(executor)
                self._count_permits(executor, -1)
        self._grant_permits()

    def record_wait(self, wait: object, own_queue: str, awaited_queue: str) -> None:
        """Lend the permit of a handler of `own_queue` to `awaited_queue`, while `wait` exists.

        Otherwise blocked handlers could hold every permit, and the awaited jobs would never start.
        """
        if own_queue not in self._exempt_queues:
            with self._lock:
                self._waits[wait] = (awaited_queue, monotonic() + WAIT_TTL)
            self._grant_permits()

    def _grant_permits(self) -> None:
        grantees = []
        with self._lock:
            while candidates := list(filter(self._has_permit_for, self.waiting)):
                grantees.append(executor := min(candidates, key=self._permit_counts.__getitem__))
                del self.waiting[executor]
                self.granted.add(executor)
                self._count_permits(executor, 1)
        for executor in grantees:
            executor.start_buffered_jobs()
        if grantees:
            self._wake_dispatcher()

    def _has_permit_for(self, executor: QueueExecutor) -> bool:
        limit = self._limit - (self._reserved_count if self._permit_counts[executor] else 0)
        if self._total_count < limit:
            return True
        if not self._waits:
            return False
        now = monotonic()
        awaited_queues = [queue for queue, expires_at in self._waits.values() if expires_at > now]
        lent_count = len(awaited_queues)
        return executor.queue in awaited_queues and self._total_count < self._limit + lent_count

    def _count_permits(self, executor: QueueExecutor, delta: int) -> None:
        self._permit_counts[executor] += delta
        self._total_count += delta

"""Finds which of a worker's queues have jobs, so that it does not poll each idle queue."""

from collections.abc import Sequence
from math import inf
from time import monotonic

from sendoff.stores.roles import JobConsumer
from sendoff.worker.poller import MAX_POLL_INTERVAL, POLL_BACKOFF

# Polling this many queues costs little, and saves a round trip before their jobs start.
ALWAYS_POLLED_COUNT = 16
# A queue is active from this long before a scheduled job is due, so that the job starts on time.
DUE_HORIZON = 2 * MAX_POLL_INTERVAL
# Notifications can be continuous, so checks get at most this fraction of the dispatcher's time.
CHECK_TIME_FRACTION = 0.05


class QueueActivityMonitor:
    """Checks all monitored queues with one query, whose cost does not depend on the idle ones."""

    def __init__(self, store: JobConsumer) -> None:
        self.next_check_at = inf
        self._store = store
        self._always_polled: list[str] = []
        self._monitored: set[str] = set()
        self._check_interval = self._earliest_check_at = 0.0

    def set_queues(self, queues: Sequence[str]) -> None:
        """Set the queues that the worker serves. A check is then due."""
        self._always_polled = list(queues[:ALWAYS_POLLED_COUNT])
        self._monitored = set(queues[ALWAYS_POLLED_COUNT:])
        self.next_check_at = 0

    def reset_backoff(self) -> None:
        """Check as soon as possible, because a queue may have new jobs."""
        if self._monitored:
            self.next_check_at = min(self.next_check_at, self._earliest_check_at)
            self._check_interval = 0

    def list_polled_queues(self) -> list[str]:
        """Return the queues that need a poller, and schedule the next check."""
        if not self._monitored:
            self.next_check_at = inf
            return self._always_polled
        started_at = monotonic()
        active_queues = self._monitored.intersection(self._store.list_active_queues(DUE_HORIZON))
        now = monotonic()
        min_interval = min((now - started_at) / CHECK_TIME_FRACTION, MAX_POLL_INTERVAL)
        self._check_interval = POLL_BACKOFF.get_next_delay(self._check_interval)
        self._earliest_check_at = now + min_interval
        self.next_check_at = now + max(self._check_interval, min_interval)
        return [*self._always_polled, *sorted(active_queues)]

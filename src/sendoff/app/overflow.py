"""Logs and stores periodic totals of the jobs that full queues shed or refused."""

import logging
import threading
from collections import defaultdict
from contextlib import suppress

from sendoff.core.counters import QueueCounters
from sendoff.errors import Error
from sendoff.monitoring import timeseries
from sendoff.stores.protocol import Store

log = logging.getLogger("sendoff")

REPORT_INTERVAL = 10.0
FINAL_REPORT_TIMEOUT = 1.0


class OverflowReporter:
    """Accumulates overflow counts, and reports them at most once per `REPORT_INTERVAL`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._counters: defaultdict[str, QueueCounters] = defaultdict(QueueCounters)
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def record_overflow(self, queue: str, *, shed: int = 0, refused: int = 0) -> None:
        """Count `shed` and `refused` jobs. An interval's first shed jobs are logged at once."""
        with self._lock:
            is_first = self._timer is None
            self._counters[queue] += QueueCounters(shed=0 if is_first else shed, refused=refused)
            if is_first:
                self._timer = threading.Timer(REPORT_INTERVAL, self._report_counters)
                self._timer.daemon = True
                self._timer.start()
        if is_first and shed:
            _log_shed_jobs(queue, shed)

    def close(self) -> None:
        """Report the pending counts, waiting up to `FINAL_REPORT_TIMEOUT` seconds."""
        if self._timer:
            # This thread's open transaction may hold SQLite's write lock, so another one writes.
            with suppress(RuntimeError):  # The interpreter is shutting down.
                thread = threading.Thread(target=self._report_counters, daemon=True)
                thread.start()
                thread.join(FINAL_REPORT_TIMEOUT)

    def _report_counters(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            pending, self._counters, self._timer = self._counters, defaultdict(QueueCounters), None
        for queue, counters in pending.items():
            if counters.shed:
                _log_shed_jobs(queue, counters.shed)
        # The store counts shed jobs itself. A refused insert rolls back, so it is counted here.
        refused = {
            queue: QueueCounters(refused=counters.refused)
            for queue, counters in pending.items()
            if counters.refused
        }
        with suppress(Error):
            if refused and self._store.get_version():
                timeseries.submit_counters(self._store, refused)
                timeseries.run_rollup(self._store, 0)


def _log_shed_jobs(queue: str, job_count: float) -> None:
    log.warning(
        'queue "%s" is full, and shed %d more of its jobs: raise capacity or add workers',
        queue,
        job_count,
    )

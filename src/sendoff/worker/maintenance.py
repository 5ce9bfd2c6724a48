"""A worker's periodic maintenance. There is no leader: all workers may run it concurrently."""

import logging
import threading
from collections.abc import Callable
from time import monotonic

from sendoff.core import validation
from sendoff.core.claim import DiscoveredQueues, Outcome
from sendoff.core.job import JobFilter
from sendoff.core.outcome import EXPIRED_ERROR
from sendoff.core.queue_patterns import select_queues
from sendoff.errors import SchemaError, StoreError
from sendoff.worker.ack_buffer import log_failure
from sendoff.worker.context import WorkerContext
from sendoff.worker.failure_callbacks import store_failure_callbacks
from sendoff.worker.scheduler import Scheduler

log = logging.getLogger("sendoff")

MAINTENANCE_INTERVAL = 1.0
FULL_SCAN_INTERVAL = 30.0
# The batches of a full scan get this fraction of the time, so that producers get the write lock.
FULL_SCAN_TIME_FRACTION = 0.25


class MaintenanceLoop:
    """Enqueues scheduled runs, discovers queues, and runs the store's maintenance."""

    def __init__(self, context: WorkerContext) -> None:
        self._store = context.store
        self._config = context.config
        self._metrics = context.metrics
        self._history = context.history
        self._handler_count = 0
        self._next_full_scan_at = monotonic() + MAINTENANCE_INTERVAL
        self._scheduler = Scheduler(context.store, context.config)

    def run(self, stopped: threading.Event, set_queues: Callable[[DiscoveredQueues], None]) -> None:
        """Run each step periodically until `stopped` is set. `set_queues` receives the queues."""
        delay = 0.0
        while not stopped.wait(delay):
            delay = MAINTENANCE_INTERVAL
            try:
                if full_scan := monotonic() >= self._next_full_scan_at:
                    self._check_schema()
                if not self._config.drain:
                    delay = min(delay, self.enqueue_due_schedules())
                set_queues(self.discover_queues())
                started_at = monotonic()
                has_more = self.run_maintenance(full_scan=full_scan)
                now = monotonic()
                if full_scan:
                    batch_interval = (now - started_at) / FULL_SCAN_TIME_FRACTION
                    interval = batch_interval if has_more else FULL_SCAN_INTERVAL
                    self._next_full_scan_at = started_at + interval
                delay = 0 if has_more else max(0, min(delay, self._next_full_scan_at - now))
            except StoreError:
                # The dispatcher logs outages, but the cause may also be a changed schema.
                self._next_full_scan_at = 0

    def discover_queues(self) -> DiscoveredQueues:
        """Return the queues to serve: the configured ones, or by default all known ones."""
        known = self._discover_known_queues()
        patterns = self._config.queues
        queues = select_queues(patterns, known.queues) if patterns else known.queues
        return DiscoveredQueues(
            queues, [queue for queue in known.isolated_queues if queue in queues]
        )

    def warn_of_unknown_queues(self) -> None:
        """Log each configured queue that no task or job uses. The worker still serves it."""
        config = self._config
        if config.queues and config.runs_ordinary and not config.is_dedicated:
            known_queues = [*self._discover_known_queues().queues, *config.dedicated_queues]
            selected_queues = select_queues(config.queues, known_queues)
            unknown_queues = {*selected_queues} - {*known_queues, *config.concurrency}
            for queue in sorted(unknown_queues) if known_queues else ():
                suggestion = validation.suggest_name(queue, known_queues)
                log.warning("no task or job has queue %r: %s", queue, suggestion)

    def run_maintenance(self, *, full_scan: bool = False) -> bool:
        """Run one batch of maintenance, and log the expired jobs. Returns whether work remains."""
        if self._history.consume_compaction_request() or full_scan:
            self._store.compact_history()
        has_new_handlers = len(self._config.handlers) > self._handler_count
        # A worker of an earlier deploy that restarts removes the callbacks that it lacks.
        if has_new_handlers or full_scan:
            store_failure_callbacks(self._store, self._config, prunes=has_new_handlers)
            self._handler_count = len(self._config.handlers)
        result = self._store.run_maintenance(full_scan=full_scan)
        self._metrics.expired_counts.update(result.expired_by_queue)
        if job_ids := result.expired_ids:
            for job in self._store.list_jobs(
                JobFilter(ids=job_ids, limit=len(job_ids), preview_only=True)
            ):
                outcome = Outcome(job.id, "dead", job.attempts, error=EXPIRED_ERROR)
                propagator = self._config.propagator
                context = propagator.create_context(job) if propagator else None
                log_failure(outcome, job.task, job.queue, None, context)
        return result.has_more

    def enqueue_due_schedules(self) -> float:
        """Enqueue a job for each schedule that is due. Returns the seconds to the next due time."""
        return self._scheduler.enqueue_due_runs()

    def _discover_known_queues(self) -> DiscoveredQueues:
        """Return every queue that a handler declares or has had a job in."""
        config = self._config
        stored = self._store.discover_queues(list(config.handlers), config.app_name)
        if new_handlers := config.discover_handlers(stored.unknown_tasks):
            config.handlers.update(new_handlers)
            stored = self._store.discover_queues(list(config.handlers), config.app_name)
        declared_queues = [handler.queue for handler in list(config.handlers.values())]
        return DiscoveredQueues(sorted({*declared_queues, *stored.queues}), stored.isolated_queues)

    def _check_schema(self) -> None:
        if (version := self._store.get_version()) is None:
            raise SchemaError(f"the store at {self._store.display_name} has been removed")
        version.check_compatible(self._store.display_name)

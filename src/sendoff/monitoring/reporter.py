"""The background service that stores a worker's profile and counters."""

import threading
from contextlib import suppress
from time import monotonic, sleep
from typing import override

from msgspec import json

from sendoff.core.counters import QueueCounters
from sendoff.errors import StoreError
from sendoff.monitoring import timeseries, worker_info
from sendoff.monitoring.task_statistics import submit_task_counters
from sendoff.monitoring.worker_info import PROFILES_SECTION, WorkerProfile
from sendoff.runtime.background_service import BackgroundService
from sendoff.worker.context import WorkerContext

REPORT_INTERVAL = 2.0
IDLE_REPORT_INTERVAL = 10.0
PROFILE_INTERVAL = 30.0
STARTUP_TIMEOUT = 1.0
FLUSH_TIMEOUT = 1.0
DRAIN_FLUSH_TIMEOUT = 10.0
ROLLUP_RETRY_DELAY = 0.05


class MetricsReporter(BackgroundService):
    """Periodically stores the worker's profile and counter increments, and runs rollups."""

    def __init__(self, context: WorkerContext, app_name: str) -> None:
        self._context = context
        self._store = context.store
        self._app_name = app_name
        self._reported_totals: dict[str, QueueCounters] = {}
        self._reported_at = monotonic()
        self._needs_rollup = False
        self._profile: WorkerProfile | None = None
        self._profile_refresh_at = 0.0
        self._started = threading.Event()
        self._lock = threading.Lock()

    @override
    def run(self, stopped: threading.Event) -> None:
        while True:
            with suppress(StoreError):  # The dispatcher logs outages.
                self._store_profile()
            self._started.set()
            with self._lock, suppress(StoreError):
                self._report_counters()
            if stopped.wait(REPORT_INTERVAL):
                break
        if self._profile and self._profile.queues and not self._context.served_queues:
            # A process that only finishes its running jobs no longer adds slots to its queues.
            with suppress(StoreError):
                self._store_profile()

    @override
    def notify(self) -> None:
        """Do nothing, because reports run on a timer."""

    @override
    def process_pending(self) -> bool:
        return False

    @override
    def wait_until_started(self) -> None:
        self._started.wait(STARTUP_TIMEOUT)

    @override
    def flush(self) -> None:
        # A thread bounds the wait, so that statistics do not delay shutdown during an outage.
        thread = threading.Thread(target=self._report_final_counters, daemon=True)
        thread.start()
        thread.join(DRAIN_FLUSH_TIMEOUT if self._context.config.drain else FLUSH_TIMEOUT)

    def _report_counters(self) -> None:
        is_busy = self._submit_increments()
        min_interval = REPORT_INTERVAL * 0.75 if is_busy else IDLE_REPORT_INTERVAL
        if timeseries.run_rollup(self._store, min_interval):
            self._needs_rollup = False

    def _report_final_counters(self) -> None:
        """Submit the last report and run a rollup, since no other worker may remain to run one."""
        with self._lock, suppress(StoreError):
            self._submit_increments()
            deadline = monotonic() + timeseries.ROLLUP_LEASE_DURATION
            while self._needs_rollup and not timeseries.run_rollup(self._store, 0):
                if monotonic() > deadline:
                    return
                sleep(ROLLUP_RETRY_DELAY)

    def _submit_increments(self) -> bool:
        """Submit a report if one is due. Returns whether jobs ran since the previous report."""
        totals, elapsed = self._context.get_totals(), monotonic() - self._reported_at
        increments = {
            queue: total
            - self._reported_totals.get(queue, QueueCounters())
            + QueueCounters(served_seconds=elapsed)
            for queue, total in totals.items()
        }
        is_busy = any(
            counters.claimed or counters.runs or counters.ended or counters.failures
            for counters in increments.values()
        )
        if is_busy or (increments and elapsed >= IDLE_REPORT_INTERVAL):
            # Updated before the write: if its outcome is unknown, a retry could count jobs twice.
            self._reported_totals, self._reported_at = totals, monotonic()
            self._needs_rollup |= is_busy
            timeseries.submit_counters(self._store, increments)
            if task_counters := self._context.metrics.tasks.pop_counters():
                self._needs_rollup = True
                submit_task_counters(self._store, task_counters)
        return is_busy

    def _store_profile(self) -> None:
        store, config = self._store, self._context.config
        if not config.runs_ordinary:
            return
        # Handlers may be discovered while the worker runs.
        tasks = [*config.handlers]
        if self._profile is None or tasks != self._profile.tasks:
            worker_info.store_task_info(store, dict(config.handlers), config.app_name)
        queues = {queue: config.get_concurrency(queue) for queue in self._context.served_queues}
        started_at = self._profile.started_at if self._profile else store.get_time()
        profile = WorkerProfile(self._app_name, queues, tasks, store.is_listening, started_at)
        if profile != self._profile or monotonic() >= self._profile_refresh_at:
            # A worker registers before it stores its profile, so the profiles are read first.
            profile_keys = store.read_entries(PROFILES_SECTION).entries.keys()
            stale_keys = profile_keys - {str(worker.id) for worker in store.list_workers()}
            own_entry = {str(self._context.worker_id): json.encode(profile).decode()}
            store.write_entries(PROFILES_SECTION, dict.fromkeys(stale_keys) | own_entry)
            self._profile, self._profile_refresh_at = profile, monotonic() + PROFILE_INTERVAL

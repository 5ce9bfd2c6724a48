"""The dispatcher thread's loops: claiming until a stop or the end of a drain, then shutdown."""

import logging
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic, sleep

from sendoff.core.backoff import Backoff
from sendoff.core.claim import DiscoveredQueues
from sendoff.errors import ClaimLost, StoreError
from sendoff.runtime.background_service import BackgroundService
from sendoff.worker.async_runner import CLEANUP_TIMEOUT
from sendoff.worker.context import WorkerContext
from sendoff.worker.dispatcher import Dispatcher
from sendoff.worker.maintenance import MaintenanceLoop
from sendoff.worker.quarantine import Assignment
from sendoff.worker.watchdog import Watchdog

log = logging.getLogger("sendoff")

RECONNECT_BACKOFF = Backoff(0.02, 1.0)
# The interval between checks of whether a drain or a shutdown is complete.
COMPLETION_POLL_INTERVAL = 0.05


class DispatchLoop:
    """Calls the dispatcher repeatedly, and retries during store outages.

    `request_isolation` is called whenever a job must run in an isolation process.
    """

    def __init__(
        self,
        context: WorkerContext,
        maintenance: MaintenanceLoop,
        watchdog: Watchdog,
        request_isolation: Callable[[], None],
    ) -> None:
        self.dispatcher = Dispatcher(context)
        self._context = context
        self._ack_buffer = self.dispatcher.ack_buffer
        self._maintenance = maintenance
        self._watchdog = watchdog
        self._request_isolation = request_isolation
        self._discovered = DiscoveredQueues([], [])
        self._assignment = Assignment()
        self._grace_deadline = inf
        self._reconnect_delay = 0.0
        self._has_shut_down = False

    @property
    def is_stopping(self) -> bool:
        """Whether `request_stop` was called."""
        return self._context.is_stopping

    @property
    def holds_jobs(self) -> bool:
        """Whether any claimed job has no stored outcome yet, or a claim is in flight."""
        return bool(self._ack_buffer.claims) or self.dispatcher.has_round_trips

    @property
    def is_waiting_only_for_store(self) -> bool:
        """Whether it is stopping with a stuck attempt, and has no other job to wait for."""
        return (
            self.is_stopping
            and not self._has_shut_down
            and bool(self._watchdog.health.stuck_attempts)
            and (monotonic() > self._grace_deadline or self._runs_only_stuck_jobs())
        )

    def set_assignment(self, assignment: Assignment) -> None:
        """Set the slots and tasks to serve. Thread-safe."""
        self._assignment = assignment
        self._context.wakeup.set()

    def set_queues(self, discovered: DiscoveredQueues) -> None:
        """Set the queues to serve. Thread-safe."""
        if discovered.isolated_queues:
            self._request_isolation()
        if discovered != self._discovered:
            self._discovered = discovered
            # A quarantine process adds no capacity: its slots are taken from the main process.
            if not self.is_stopping and not self._assignment.is_quarantine:
                self._context.served_queues = tuple(discovered.queues)
            self._context.wakeup.set()

    def request_stop(self, grace: float) -> None:
        """Stop claiming, and allow running jobs `grace` seconds. Safe in a signal handler."""
        self._grace_deadline = min(self._grace_deadline, monotonic() + grace)
        self._context.is_stopping = True
        self._context.wakeup.set()

    def claim_jobs(self, services: Sequence[BackgroundService]) -> None:
        """Claim jobs until `request_stop` or, in a drain, until no work is due."""
        applied = None
        while not self.is_stopping:
            if applied != (self._discovered, self._assignment):
                applied = (self._discovered, self._assignment)
                self.dispatcher.update_queues(*applied)
            delay = self._retry_on_store_error(lambda: self._run_iteration(services))
            if delay is None:
                return
            self._context.wakeup.wait(delay)
        while self.dispatcher.has_round_trips:
            self._retry_on_store_error(self.dispatcher.finish_round_trips)
        if self._grace_deadline == inf:
            # A supervisor is retiring this process, whose slots count towards its replacement's.
            self._context.served_queues = ()

    def shut_down(self) -> None:
        """Wait for running jobs for the grace period, and then cancel the async ones."""
        executors = self._context.executors
        for executor in executors:
            executor.release_buffered_jobs()
        self._context.deadline_table.mark_closed()
        self.store_outcomes_until(
            lambda: monotonic() > self._grace_deadline or self._has_only_stuck_jobs()
        )
        if not self.holds_jobs:
            return
        for executor in executors:
            executor.async_runner.cancel_jobs()
        deadline = monotonic() + CLEANUP_TIMEOUT

        def is_cleanup_finished() -> bool:
            is_pending = self._ack_buffer.has_unstored_outcomes or any(
                executor.async_runner.has_tasks for executor in executors
            )
            return monotonic() > deadline or self._has_only_stuck_jobs() or not is_pending

        self.store_outcomes_until(is_cleanup_finished)
        self._has_shut_down = True

    def store_outcomes_until(self, condition: Callable[[], bool]) -> None:
        """Store outcomes without claiming, until no job is held or `condition()` is true."""
        while self.holds_jobs:
            for executor in self._context.executors:
                executor.release_buffered_jobs()
            self._retry_on_store_error(lambda: self.dispatcher.run_iteration(claims_jobs=False))
            if condition() or not self.holds_jobs:
                return
            self._context.wakeup.wait(COMPLETION_POLL_INTERVAL)

    def _run_iteration(self, services: Sequence[BackgroundService]) -> float | None:
        """Return the seconds until the next iteration, or None if a drain is complete."""
        if self._context.lease.is_lost:
            self._handle_lost_lease()
        delay = self.dispatcher.run_iteration(claims_jobs=True)
        if self._context.config.drain and self.dispatcher.is_idle:
            return None if self._check_drained(services) else min(delay, COMPLETION_POLL_INTERVAL)
        return delay

    def _check_drained(self, services: Sequence[BackgroundService]) -> bool:
        """Run maintenance, `services` and a full scan. Returns whether none found due work."""
        context = self._context
        # A slot is freed just after its outcome is buffered.
        if any(executor.running_count for executor in context.executors):
            return False
        queues = self._discovered.queues
        if context.config.runs_ordinary and context.lease.has_unverified_peer(queues):
            return False
        while self._maintenance.run_maintenance():
            pass
        if any(service.process_pending() for service in services):
            return False
        self.set_queues(discovered := self._maintenance.discover_queues())
        self.dispatcher.update_queues(discovered, self._assignment)
        can_claim = monotonic() < context.lease.valid_until
        self.dispatcher.run_iteration(claims_jobs=True, full_scan=True)
        return can_claim and self.dispatcher.is_idle and not discovered.isolated_queues

    def _handle_lost_lease(self) -> None:
        context = self._context
        message = (
            f"worker {context.worker_id} lost its lease (no heartbeat for "
            f"{context.config.lease:g} s), and its jobs were released"
        )
        if context.is_supervised:
            # Only the exit of the process stops its sync handlers.
            raise ClaimLost(message)
        self.dispatcher.finish_round_trips()
        for executor in context.executors:
            executor.release_buffered_jobs()
            executor.async_runner.cancel_jobs()
        context.lease.acquire()
        log.warning(message)

    def _has_only_stuck_jobs(self) -> bool:
        return self._runs_only_stuck_jobs() and not self._ack_buffer.has_unstored_outcomes

    def _runs_only_stuck_jobs(self) -> bool:
        running_count = sum(executor.running_count for executor in self._context.executors)
        health = self._watchdog.health
        stuck_count = self._watchdog.count_stuck_attempts()
        # Async jobs cannot finish on a blocked loop, which has the grace period to recover.
        if monotonic() > (health.loop_stalled_since or inf) + self._context.config.grace:
            stuck_count += len(health.suspended_job_ids)
        return 0 < running_count <= stuck_count

    def _retry_on_store_error(self, run_iteration: Callable[[], float | None]) -> float | None:
        """Return `run_iteration()`. After a StoreError, back off and return a delay of 0."""
        try:
            delay = run_iteration()
        except StoreError as error:
            if not self._reconnect_delay:
                log.warning("the store is unavailable, and the worker keeps trying: %s", error)
            self._reconnect_delay = RECONNECT_BACKOFF.get_next_delay(self._reconnect_delay)
            sleep(self._reconnect_delay)
            return 0
        if self._reconnect_delay and monotonic() < self._context.lease.valid_until:
            log.info("the store is available again")
            self._reconnect_delay = 0
        return delay

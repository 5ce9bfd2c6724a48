"""Detects attempts that run past their timeout and a blocked event loop, in a thread of its own."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf
from time import monotonic

from msgspec import Struct

from sendoff.worker.attempt import Attempt, current_attempt
from sendoff.worker.context import WorkerContext
from sendoff.worker.executor import Slot

log = logging.getLogger("sendoff")

CHECK_INTERVAL = 0.1
# The event loop has this long past a deadline to cancel the handler.
TIMEOUT_MARGIN = 0.15
# A handler has this long to return after its subprocess was killed.
KILL_MARGIN = 1.0
# The event loop counts as blocked once a callback has waited this long.
LOOP_BLOCKED_THRESHOLD = 0.5
HOOK_TIMEOUT = 1.0


class StuckAttempt(Struct, frozen=True):
    """An attempt that is overdue, and that only the end of its process can stop."""

    job_id: int
    queue: str
    task: str
    is_cancelled: bool = False

    def describe(self) -> str:
        """Return a clause that says why the attempt is overdue."""
        cause = "ignored its cancellation" if self.is_cancelled else "exceeded its timeout"
        return f"job {self.job_id} has {cause}"


class ProcessHealth(Struct, tag=True):
    """The result of one check, which a child process sends to its supervisor."""

    stuck_attempts: list[StuckAttempt] = []
    # Async jobs that cannot run or be cancelled because other code blocks the event loop.
    suspended_job_ids: list[int] = []
    # Since when the event loop is blocked, unless by an attempt that is within its timeout.
    loop_stalled_since: float | None = None
    # Subprocesses of running attempts that lead their own session.
    detached_pids: list[int] = []


class Watchdog:
    """Checks the running attempts periodically, and calls `report_health` with each change."""

    def __init__(
        self, context: WorkerContext, report_health: Callable[[ProcessHealth], None]
    ) -> None:
        self.health = ProcessHealth()
        self._context = context
        self._deadline_table = context.deadline_table
        self._report_health = report_health
        self._ping_sent_at: float | None = None
        self._stuck_attempts: list[Attempt] = []
        self._stalled_since: float | None = None

    def run(self, stopped: threading.Event) -> None:
        """Check the process's health until `stopped` is set."""
        try:
            while not stopped.wait(CHECK_INTERVAL):
                health = self._check_health(monotonic())
                if health != self.health:
                    self._log_new_stuck_attempts(health)
                    self.health = health
                    self._report_health(health)
                self._deadline_table.heartbeat = monotonic()
        finally:
            self._deadline_table.heartbeat = 0

    def count_stuck_attempts(self) -> int:
        """Return how many stuck attempts still run. `health` can list some that have just ended."""
        stuck_ids = set(map(id, self._stuck_attempts))
        return sum(id(attempt) in stuck_ids for _, attempt, _ in self._list_running_attempts())

    def abort_stuck_hooks(self) -> None:
        """Raise JobTimeout in the hooks of stuck attempts. The process must exit afterwards."""
        threads = [
            threading.Thread(None, attempt.abort_hooks, "sendoff-hooks", daemon=True)
            for attempt in self._stuck_attempts
        ]
        for thread in threads:
            thread.start()
        deadline = monotonic() + HOOK_TIMEOUT
        for thread in threads:
            thread.join(max(0, deadline - monotonic()))

    def _check_health(self, now: float) -> ProcessHealth:
        is_blocked = self._ping_loop(now)
        loop_task = asyncio.current_task(self._context.loop)
        attempt_on_loop = loop_task.get_context().get(current_attempt) if loop_task else None
        health, stuck, suspended = ProcessHealth(), [], []
        is_stalled = is_blocked
        for slot, attempt, deadline in self._list_running_attempts():
            is_overdue = now > deadline + TIMEOUT_MARGIN
            if attempt is attempt_on_loop and not is_overdue:
                is_stalled = False
            uses_loop = attempt.handler.is_async or slot.is_awaiting
            if uses_loop and attempt is not attempt_on_loop and not attempt.cancelled_by:
                if is_overdue or is_blocked:
                    suspended.append(attempt)
            elif is_overdue and _check_stuck(attempt, now):
                stuck.append(attempt)
            health.detached_pids += _list_detached_pids(attempt)
        for attempt in suspended:
            health.suspended_job_ids.append(attempt.job.id)
            was_stuck = any(attempt is other for other in self._stuck_attempts)
            # If the loop recovers after this job's timeout, it is released instead of failed.
            if is_stalled and attempt.has_timed_out and not was_stuck:
                attempt.deadline = inf
        self._stuck_attempts = stuck
        self._stalled_since = (self._stalled_since or now) if is_stalled else None
        health.loop_stalled_since = self._stalled_since
        health.stuck_attempts = [
            StuckAttempt(
                attempt.job.id, attempt.claim.queue, attempt.job.task, bool(attempt.interrupted_at)
            )
            for attempt in stuck
        ]
        return health

    def _list_running_attempts(self) -> Iterator[tuple[Slot, Attempt, float]]:
        for executor in self._context.executors:
            for slot in executor.slots if executor.running_count else ():
                attempt, deadline = slot.attempt, self._deadline_table.deadlines[slot.index]
                # The slot may have started its next attempt between the two reads.
                if attempt and deadline and attempt is slot.attempt:
                    grace_deadline = (attempt.interrupted_at or inf) + self._context.config.grace
                    yield slot, attempt, min(deadline, grace_deadline)

    def _ping_loop(self, now: float) -> bool:
        """Return whether the event loop is blocked."""
        if (sent_at := self._ping_sent_at) is not None:
            return now - sent_at > LOOP_BLOCKED_THRESHOLD
        self._ping_sent_at = now
        with suppress(RuntimeError):  # The application has closed its loop.
            self._context.loop.call_soon_threadsafe(setattr, self, "_ping_sent_at", None)
        return False

    def _log_new_stuck_attempts(self, health: ProcessHealth) -> None:
        for attempt in health.stuck_attempts:
            if attempt not in self.health.stuck_attempts:
                log.warning(
                    "%s, and task %s is still running: the job "
                    "keeps its slot and order key until the handler or its process ends",
                    attempt.describe(),
                    attempt.task,
                )


def _check_stuck(attempt: Attempt, now: float) -> bool:
    """Kill the subprocesses of an overdue attempt. Returns whether that has failed to end it."""
    if not attempt.spawned_work:
        return True
    attempt.spawned_work.terminate()
    return now > attempt.spawned_work.killed_at + KILL_MARGIN


def _list_detached_pids(attempt: Attempt) -> Iterator[int]:
    for pid in attempt.spawned_work.list_pids() if attempt.spawned_work else ():
        with suppress(OSError):  # It has just exited.
            if os.getsid(pid) == pid:
                yield pid

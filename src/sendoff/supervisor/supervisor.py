"""Keeps worker processes running. The supervisor runs no handler, so no job can block it."""

import logging
import os
from collections.abc import Sequence
from math import inf
from multiprocessing.connection import wait
from time import monotonic

from sendoff.core.backoff import Backoff
from sendoff.errors import Error
from sendoff.runtime.process_tree import reap_orphans
from sendoff.stores.backends import parse_store_url
from sendoff.stores.protocol import Store
from sendoff.supervisor.child import (
    Ended,
    IsolationRequest,
    ReplacementLimits,
    Role,
    Started,
    Stopping,
    UrlChanged,
)
from sendoff.supervisor.dedicated_pool import DedicatedPool
from sendoff.supervisor.heartbeat import HeartbeatThread
from sendoff.supervisor.process import EXIT_TIMEOUT, ChildProcess
from sendoff.supervisor.replica import Replica
from sendoff.supervisor.store_url import StoreUrlCache
from sendoff.worker.quarantine import Assignment

log = logging.getLogger("sendoff")

POLL_INTERVAL = 0.1
LIVENESS_TIMEOUT = 30.0
# A child that exits within this many seconds counts towards the restart backoff.
MIN_STABLE_UPTIME = 5.0
MAX_IMMEDIATE_RESTARTS = 3
RESTART_BACKOFF = Backoff(0.1, 3.0)
# A long job can occupy an isolation process. If isolated jobs are still ready this many seconds
# after the newest one started, another one starts.
ISOLATION_WAIT_TIMEOUT = 10.0
MAX_ISOLATION_PROCESS_COUNT = 4
START_MESSAGES: dict[Role, str] = {
    "main": "has started",
    "quarantine": "runs tasks that have exceeded their timeout",
    "isolation": "runs the jobs that were held in repeated crashes",
    "dedicated": "runs the tasks that have a dedicated process, one job at a time",
}

# After a used attempt: one pass may only suspend a workflow, and the next runs its children.
MAX_EXTRA_DRAIN_PASSES = 2


class RestartThrottle:
    """Delays the restart of a child process that keeps exiting soon after its start."""

    def __init__(self) -> None:
        self.next_start_at = 0.0
        self._early_exit_count = 0

    def record_exit(self, uptime: float) -> None:
        """Set `next_start_at` after the exit of a child that ran for `uptime` seconds."""
        self._early_exit_count = self._early_exit_count + 1 if uptime < MIN_STABLE_UPTIME else 0
        excess_count = self._early_exit_count - MAX_IMMEDIATE_RESTARTS
        self.next_start_at = monotonic() + (
            RESTART_BACKOFF.get_delay(excess_count) if excess_count > 0 else 0
        )


class Supervisor:
    """Runs `command` in `process_count` replicas, and replaces the processes that fail.

    With `waits_for_reload`, a fatal error suspends restarts until `request_reload` is called.
    """

    def __init__(
        self,
        command: Sequence[str],
        process_count: int,
        grace: float,
        limits: ReplacementLimits,
        *,
        max_dedicated_count: int,
        waits_for_reload: bool,
    ) -> None:
        self._command = command
        self._grace = grace
        self._waits_for_reload = waits_for_reload
        self._replicas = [Replica() for _ in range(process_count)]
        # When a child last found a ready isolated job, or None once those have been drained.
        self._isolation_requested_at: float | None = None
        self._limits = limits
        self._dedicated_pool = DedicatedPool(max_dedicated_count, process_count)
        # With `--drain`: whether a job has run since every process last found none due.
        self._has_run_jobs = False
        # A snoozing job can be due in every pass, so only a used attempt permits further passes.
        self._remaining_pass_count = MAX_EXTRA_DRAIN_PASSES
        self._store_url = StoreUrlCache()
        self._throttles = {role: RestartThrottle() for role in START_MESSAGES}
        self._children: list[ChildProcess] = []
        self._heartbeat: HeartbeatThread | None = None
        # If the first child cannot use the store, the likely cause is configuration.
        self._first_child: ChildProcess | None = None
        self._signal_count = self._handled_signal_count = 0
        self._is_reload_requested = False
        self._polled_at = monotonic()
        self._error: Error | None = None

    def handle_signal(self) -> None:
        """Stop gracefully at the first call, and at once at the second. Signal-safe."""
        self._signal_count += 1

    def request_stop(self) -> None:
        """Stop gracefully, however often this is called. Safe in a signal handler."""
        self._signal_count = max(self._signal_count, 1)

    def request_reload(self) -> None:
        """Replace every child, so that the application is imported again. Thread-safe."""
        self._is_reload_requested = True

    @property
    def store(self) -> Store | None:
        """The workers' store, or None until a child has loaded the application."""
        return self._heartbeat.store if self._heartbeat else None

    def get_liveness_error(self) -> str | None:
        """Return why the liveness probe fails, or None. An outage is no reason to restart."""
        return (
            "the supervisor is stuck" if monotonic() - self._polled_at > LIVENESS_TIMEOUT else None
        )

    def get_readiness_error(self) -> str | None:
        """Return why the readiness probe fails, or None."""
        if self._signal_count:
            return "the worker is stopping"
        if not self._heartbeat or not any(
            child.has_started and child.is_active for child in self._children
        ):
            return "no process has loaded the application"
        if not any(child.is_ready for child in self._children):
            return "every process is frozen or has a blocked event loop"
        return None if self._heartbeat.is_store_reachable else "the store does not answer"

    def run(self) -> None:
        """Supervise the children until they have stopped or drained. Raises a fatal `Error`."""
        while self._children or (self._list_missing_processes() and not self._signal_count):
            self._polled_at = monotonic()
            self._process_requests()
            self._start_missing_processes()
            channels = [child.channel for child in self._children if not child.channel.closed]
            # A closed channel means that its process is about to exit.
            wait(
                channels,
                POLL_INTERVAL if len(channels) == len(self._children) else POLL_INTERVAL / 20,
            )
            for child in self._children[:]:
                self._poll_child(child)
            for replica in self._replicas:
                replica.rebalance()
            self._dedicated_pool.rebalance()
            self._repeat_drain_if_needed()
            if os.getpid() == 1:
                reap_orphans({child.pid for child in self._children})
            if self._heartbeat:
                self._forward_cancellations(self._heartbeat)
                self._heartbeat.worker_ids = [
                    child.worker_id for child in self._children if not child.is_frozen
                ]
        self._store_url.is_rotating = False  # No child is left to answer.
        if self._heartbeat:
            self._heartbeat.close(EXIT_TIMEOUT)
        if self._error:
            raise self._error

    def _forward_cancellations(self, heartbeat: HeartbeatThread) -> None:
        """Apply cancel(interrupt=True) for the children that cannot read the requests."""
        heartbeat.unresponsive_job_ids = [
            job_id for child in self._children for job_id in child.list_unresponsive_jobs()
        ]
        for child in self._children:
            child.limit_cancelled_jobs(heartbeat.cancelled_job_ids)

    def _process_requests(self) -> None:
        if (signal_count := self._signal_count) > self._handled_signal_count:
            self._handled_signal_count = signal_count
            if signal_count > 1:
                log.info("stopping now, and releasing running jobs")
            elif not self._error:
                log.info("stopping: running jobs have %g s; signal again to stop now", self._grace)
            self._stop_children(self._grace if signal_count == 1 else 0)
        if self._is_reload_requested:
            self._is_reload_requested = False
            log.info("the code has changed: reloading")
            self._throttles = {role: RestartThrottle() for role in START_MESSAGES}
            self._stop_children(self._grace)

        if self._store_url.is_requested:
            self._store_url.is_requested = False
            for child in self._children:
                child.request_url()

    def _repeat_drain_if_needed(self) -> None:
        """Main and dedicated processes drain separately, and can enqueue jobs for each other."""
        may_have_new_jobs = self._has_run_jobs and self._remaining_pass_count > 0
        if self._dedicated_pool and may_have_new_jobs and not self._children:
            self._has_run_jobs = False
            self._remaining_pass_count -= 1
            self._dedicated_pool.resume()
            for replica in self._replicas:
                replica.is_drained = False

    def _stop_children(self, grace: float) -> None:
        for child in self._children:
            child.stop(grace)

    def _list_missing_processes(self) -> list[tuple[Role, Replica | None]]:
        missing: list[tuple[Role, Replica | None]] = [
            (role, replica) for replica in self._replicas for role in replica.list_missing_roles()
        ]
        if self._needs_isolation_process():
            missing.append(("isolation", None))
        if self._dedicated_pool.needs_process():
            missing.append(("dedicated", None))
        return missing

    def _needs_isolation_process(self) -> bool:
        if (requested_at := self._isolation_requested_at) is None:
            return False
        ages = [
            requested_at - child.spawned_at
            for child in self._children
            if child.role == "isolation" and child.is_active
        ]
        is_overdue = all(age > ISOLATION_WAIT_TIMEOUT for age in ages)
        return is_overdue and len(ages) < MAX_ISOLATION_PROCESS_COUNT

    def _start_missing_processes(self) -> None:
        for role, replica in self._list_missing_processes():
            # Until one child has started, the others could only repeat its error.
            if self._signal_count or (
                not self._heartbeat and any(child.is_active for child in self._children)
            ):
                return
            if monotonic() >= self._throttles[role].next_start_at:
                child = ChildProcess(
                    self._command,
                    role,
                    self._grace,
                    self._limits,
                    sends_summary=not self._heartbeat,
                )
                self._children.append(child)
                self._first_child = self._first_child if self._heartbeat else child
                if replica:
                    replica.processes.append(child)
                elif role == "dedicated":
                    self._dedicated_pool.add_process(child)

    def _poll_child(self, child: ChildProcess) -> None:
        # A child that was told to stop may report an error in code that has changed since.
        has_exited, was_stopping = child.check_exited(), child.is_stopping
        child.interrupt_blocked_loop()
        for message in child.receive_messages():
            match message:
                case Started():
                    self._handle_started(child, message)
                case UrlChanged():
                    self._store_url.set_url(message.url)
                case IsolationRequest():
                    self._isolation_requested_at = monotonic()
                case Stopping():
                    log.info("process %d has stopped claiming jobs", child.pid)
                case Ended() if not was_stopping:
                    self._handle_ended(child, message.reason, message.message)
        if has_exited and child.kill_subprocesses():
            self._reap_child(child)
        elif child.role == "isolation" and child.is_active and (fault := child.describe_fault()):
            child.retire(fault)

    def _handle_started(self, child: ChildProcess, started: Started) -> None:
        self._store_url.set_url(started.url)
        self._store_url.is_rotating = started.is_url_rotating
        self._dedicated_pool.set_queues(started.dedicated_queues)
        store = parse_store_url(started.url)._replace(get_url=self._store_url.get_url).open_store()
        if not self._heartbeat or self._heartbeat.store.display_name != store.display_name:
            log.info(
                "serving %s, queues: %s", store.display_name, ", ".join(started.queues) or "none"
            )
            self._log_summary(started)
            if self._heartbeat:
                self._heartbeat.close(EXIT_TIMEOUT)
            self._heartbeat = HeartbeatThread(store, started.lease)
        log.info("process %d %s", child.pid, START_MESSAGES[child.role])
        if child.role == "isolation":
            child.set_assignment(Assignment())

    def _log_summary(self, started: Started) -> None:
        options = {
            "processes": len(self._replicas),
            "dedicated-processes": started.dedicated_queues and self._dedicated_pool.max_size,
            "grace": f"{self._grace:g}s",
            "max-jobs-per-process": self._limits.max_job_count,
            "max-memory": self._limits.max_memory and f"{self._limits.max_memory / 2**20:.0f}MiB",
        }
        flags = " ".join(f"--{name} {value}" for name, value in options.items() if value)
        for line in [*started.summary.lines, f"options: {flags}"]:
            log.info("%s", line)
        for warning in started.summary.warnings:
            log.warning("%s", warning)

    def _handle_ended(self, child: ChildProcess, reason: str, message: str) -> None:
        if reason == "drained":
            if child.role == "isolation":
                self._isolation_requested_at = None
        elif reason == "fatal" or (reason == "unavailable" and child is self._first_child):
            self._handle_fatal_error(message)
        elif reason != "stopped":
            log.warning("process %d is exiting: %s", child.pid, message)
            self._throttles[child.role].record_exit(monotonic() - child.spawned_at)

    def _reap_child(self, child: ChildProcess) -> None:
        self._children.remove(child)
        deregistration = child.reap()
        if self._heartbeat:
            ack_batches = child.ended.ack_batches if child.ended else []
            self._heartbeat.deregister_worker(deregistration, ack_batches)
        for replica in self._replicas:
            if child in replica.processes:
                replica.remove_process(child)
        if child.role == "dedicated":
            self._dedicated_pool.remove_process(child)
        self._has_run_jobs |= bool(child.ended and child.ended.has_run_jobs)
        if child.ended and child.ended.has_used_attempts:
            self._remaining_pass_count = MAX_EXTRA_DRAIN_PASSES
        if child.role == "isolation" and not child.is_drained:
            # Other processes may have finished draining while it still held jobs.
            self._replicas[0].is_drained = False
            self._dedicated_pool.resume()
        # A signal to the whole group can end a child before it has been told to stop.
        if child.is_stopping or self._signal_count:
            return
        message = f"process {child.pid} died ({child.describe_exit()})"
        if self._heartbeat:
            log.warning("%s: its jobs run again", message)
            self._throttles[child.role].record_exit(monotonic() - child.spawned_at)
        else:
            self._handle_fatal_error(f"{message} while loading the application")

    def _handle_fatal_error(self, message: str) -> None:
        if self._waits_for_reload:
            log.error("%s; waiting for the code to change", message)
            for throttle in self._throttles.values():
                throttle.next_start_at = inf
        elif not self._error:
            self._error = Error(message)
            self.request_stop()

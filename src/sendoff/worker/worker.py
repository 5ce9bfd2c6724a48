"""Starts and stops a worker's threads."""

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from sendoff.core.claim import AckBatch, Deregistration
from sendoff.errors import StoreError
from sendoff.runtime.background_service import BackgroundService
from sendoff.runtime.event_loop import LoopThread
from sendoff.runtime.greenlets import reject_monkey_patching
from sendoff.stores.protocol import Store
from sendoff.worker.async_runner import CLEANUP_TIMEOUT
from sendoff.worker.config import WorkerConfig
from sendoff.worker.context import WorkerContext
from sendoff.worker.deadline_table import DeadlineTable
from sendoff.worker.dispatch_loop import DispatchLoop
from sendoff.worker.heartbeat import create_worker_id
from sendoff.worker.lifespans import LifespanRunner, get_teardown_timeout
from sendoff.worker.logs import enable_logger
from sendoff.worker.maintenance import MaintenanceLoop
from sendoff.worker.quarantine import Assignment
from sendoff.worker.spawn_tracking import install_tracking
from sendoff.worker.watchdog import ProcessHealth, Watchdog

log = logging.getLogger("sendoff")


class Supervision(NamedTuple):
    """A worker's link to its supervisor, which releases its jobs after the process has exited."""

    worker_id: int
    deadline_table: DeadlineTable | None = None
    request_isolation: Callable[[], None] = lambda: None
    report_health: Callable[[ProcessHealth], None] = lambda _: None


class Worker:
    """Claims jobs from `store` and runs them in this process.

    `on_thread_exit` is called in each of its background threads, just before that thread exits.
    """

    def __init__(
        self,
        store: Store,
        config: WorkerConfig,
        supervision: Supervision | None = None,
        *,
        on_thread_exit: Callable[[], None] = lambda: None,
    ) -> None:
        reject_monkey_patching()
        # Resolves when the worker has stopped. The result is False if a handler is still running.
        self.stopped: Future[bool] = Future()
        self.stopped.set_running_or_notify_cancel()
        # Once this is true, jobs may be running, and `stopped` is certain to resolve.
        self.has_started = False
        worker_id, deadline_table, request_isolation, report_health = supervision or Supervision(
            create_worker_id()
        )
        self._context = context = WorkerContext(store, config, worker_id, deadline_table)
        self.maintenance = MaintenanceLoop(context)
        self._watchdog = Watchdog(context, report_health)
        self._dispatch_loop = DispatchLoop(
            context, self.maintenance, self._watchdog, request_isolation
        )
        self._on_thread_exit = on_thread_exit
        self._services: Sequence[BackgroundService] = ()
        self._claiming_ended = threading.Event()
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._pid = os.getpid()
        self._loop_thread: LoopThread | None = None
        self.lifespans = LifespanRunner(config.lifespans, self._stop_with_error)
        context.resources = self.lifespans.resources

    @property
    def was_stopped(self) -> bool:
        """Whether `stop` was called, as opposed to a drain having completed."""
        return self._dispatch_loop.is_stopping

    @property
    def has_run_jobs(self) -> bool:
        """Whether any attempt has ended."""
        return any(executor.finished_count for executor in self._context.all_executors)

    @property
    def has_used_attempts(self) -> bool:
        """Whether any job has succeeded or failed, as opposed to being deferred."""
        finished_count = sum(executor.finished_count for executor in self._context.all_executors)
        return finished_count > self._dispatch_loop.dispatcher.ack_buffer.deferral_count

    @property
    def has_stuck_attempts(self) -> bool:
        """Whether an attempt is past its timeout and cannot be interrupted."""
        return bool(self._watchdog.health.stuck_attempts)

    @property
    def is_waiting_only_for_store(self) -> bool:
        """Whether it is stopping with a stuck attempt, and has no other job to wait for."""
        return self._dispatch_loop.is_waiting_only_for_store

    def abort_stuck_hooks(self) -> None:
        """Raise JobTimeout in the hooks of stuck attempts. The process must exit afterwards."""
        self._watchdog.abort_stuck_hooks()

    def list_unstored_batches(self) -> list[AckBatch]:
        """Return the outcomes that are not known to be stored. Thread-safe."""
        return self._dispatch_loop.dispatcher.ack_buffer.list_unstored_batches()

    def start(self, loop: asyncio.AbstractEventLoop | None = None) -> list[str]:
        """Start the threads, and return the queues served.

        Async handlers run on `loop`, or by default on a loop in a thread of the worker's.
        """
        if loop is None:
            self._loop_thread = LoopThread()
            loop = self._loop_thread.loop
        self._context.loop = loop
        try:
            if self.lifespans.is_pending:
                asyncio.run_coroutine_threadsafe(self.lifespans.start(), loop).result()
            queues = self._prepare()
        except BaseException:
            self._release_loop()
            raise
        self._start_threads()
        for service in self._services:
            service.wait_until_started()
        return queues

    def set_assignment(self, assignment: Assignment) -> None:
        """Set the slots and tasks that this worker serves. Thread-safe."""
        self._dispatch_loop.set_assignment(assignment)

    def stop(self, grace: float | None = None) -> None:
        """Stop claiming, and allow running jobs `grace` seconds. Safe in a signal handler."""
        self._dispatch_loop.request_stop(self._context.config.grace if grace is None else grace)
        if os.getpid() != self._pid and not self.stopped.done():
            # A forked child has none of the threads, and must not release its parent's jobs.
            self.stopped.set_result(True)

    def _prepare(self) -> list[str]:
        context, store = self._context, self._context.store
        enable_logger()
        install_tracking()
        store.prepare()
        # Cached now, so that current().uid never blocks a handler on the store.
        _ = store.uid_namespace
        self.maintenance.enqueue_due_schedules()
        self._dispatch_loop.set_queues(discovered := self.maintenance.discover_queues())
        self.maintenance.warn_of_unknown_queues()
        self._services = context.config.create_services(context)
        context.lease.acquire()
        context.handler_variables = context.copy_variables()
        # The first job may take the GIL before the watchdog's first check.
        context.deadline_table.heartbeat = monotonic()
        store.listeners.append(self._notify)
        if not context.is_supervised:
            atexit.register(self._deregister)
        return discovered.queues

    def _start_threads(self) -> None:
        context, ended = self._context, self._ended
        self._start_thread("watchdog", self._watchdog.run, ended)
        self._start_thread("heartbeat", context.lease.send_heartbeats, ended)
        set_queues = self._dispatch_loop.set_queues
        self._start_thread("maintenance", self.maintenance.run, ended, set_queues)
        self._start_thread("listener", context.store.listen_for_jobs, self._notify, ended)
        self._service_threads = [
            self._start_thread(type(service).__name__.lower(), service.run, self._claiming_ended)
            for service in self._services
        ]
        self._start_thread("dispatcher", self._run_dispatcher)

    def _start_thread(
        self, name: str, function: Callable[..., None], *arguments: object
    ) -> threading.Thread:
        def run_function() -> None:
            try:
                try:
                    function(*arguments)
                finally:
                    self._on_thread_exit()
            except BaseException as error:
                self._stop_with_error(error)

        thread = threading.Thread(None, run_function, f"sendoff-{name}", daemon=True)
        thread.start()
        return thread

    def _notify(self) -> None:
        self._dispatch_loop.dispatcher.notify()
        for service in self._services:
            service.notify()

    def _stop_with_error(self, error: BaseException) -> None:
        if self._error is None and not self._context.is_supervised:
            log.critical("the worker is stopping after an unrecoverable error", exc_info=error)
        self._error = self._error or error
        self.stop()

    def _run_dispatcher(self) -> None:
        self.has_started = True
        try:
            try:
                self._dispatch_loop.claim_jobs(self._services)
            finally:
                self._claiming_ended.set()
                self._notify()
            self._shut_down()
        except BaseException as error:
            self._stop_with_error(error)
            self._resolve_stopped(is_clean=False)
            # Handlers may still be running, so their jobs are released only by lease expiry.
            atexit.unregister(self._deregister)
        else:
            self._ended.set()
            self._deregister()
        finally:
            self._ended.set()
            self._context.store.listeners.remove(self._notify)
            self._context.thread_pool.close()
            self._release_loop()
            self._resolve_stopped(is_clean=True)

    def _release_loop(self) -> None:
        """End the lifespans, and stop the event loop if it is the worker's own."""
        loop, grace = self._context.loop, self._context.config.grace
        if self.lifespans.is_running and loop.is_running():
            teardown = asyncio.run_coroutine_threadsafe(self.lifespans.stop(grace), loop)
            # The loop may be blocked, or the application may stop it.
            wait([teardown], get_teardown_timeout(grace) + CLEANUP_TIMEOUT)
        if self._loop_thread:
            self._loop_thread.stop()

    def _shut_down(self) -> None:
        deadline = monotonic() + CLEANUP_TIMEOUT
        self._dispatch_loop.shut_down()
        for thread in self._service_threads:
            thread.join(max(0, deadline - monotonic()))
        for service in self._services:
            service.flush()
        if self._dispatch_loop.holds_jobs:
            # A thread cannot be stopped, so its job stays claimed until it or the process ends.
            self._resolve_stopped(is_clean=False)
            self._dispatch_loop.store_outcomes_until(lambda: False)

    def _deregister(self) -> None:
        atexit.unregister(self._deregister)
        if os.getpid() == self._pid:
            context = self._context
            timed_out_ids = context.deadline_table.list_overdue_jobs(monotonic())
            with suppress(StoreError):  # Its lease then expires instead.
                context.store.deregister_worker(
                    Deregistration(context.worker_id, timed_out_ids=timed_out_ids)
                )

    def _resolve_stopped(self, *, is_clean: bool) -> None:
        if self.stopped.done():
            return
        if self._error:
            self.stopped.set_exception(self._error)
        else:
            self.stopped.set_result(is_clean)

"""Runs due jobs sequentially in the caller's thread or task, with a worker's outcomes."""

import asyncio
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from contextvars import Context
from inspect import isawaitable
from itertools import batched, count, groupby
from math import inf
from typing import Any, NamedTuple, Protocol

from sendoff.core.claim import AckAndClaimRequest, ClaimRequest, ClaimResult, Deregistration
from sendoff.core.retry import Snooze
from sendoff.errors import Error
from sendoff.runtime.background_service import BackgroundService
from sendoff.runtime.operations import Operation
from sendoff.stores.protocol import Store
from sendoff.worker.ack_buffer import AckBuffer, Claim
from sendoff.worker.attempt import Attempt, HookedAwaitable
from sendoff.worker.cancellation import build_response, interrupt_attempts
from sendoff.worker.config import Handler, WorkerConfig
from sendoff.worker.context import WorkerContext
from sendoff.worker.heartbeat import create_worker_id
from sendoff.worker.inline_lifespans import InlineLifespans
from sendoff.worker.logs import enable_logger
from sendoff.worker.maintenance import MaintenanceLoop
from sendoff.worker.propagation import have_equal_variables
from sendoff.worker.scheduler import Scheduler


class JobObserver(Protocol):
    """Is called by an `InlineWorker` before jobs and messages leave the store."""

    def before_routing(self) -> list[float | None]:
        """Return the seconds until each outbox has a delayed message due."""

    def before_running(self, job_ids: list[int], /) -> None:
        """Observe the claimed jobs whose handlers are about to run."""


class InlineWorker:
    """A worker with no threads, for tests. `router` routes the published messages."""

    # Set by `run`.
    _ack_buffer: AckBuffer

    def __init__(
        self,
        store: Store,
        router: BackgroundService,
        observer: JobObserver | None = None,
        *,
        runs_schedules: bool = True,
    ) -> None:
        self.errors: list[BaseException] = []
        # Seconds from the end of the last run until more work is due.
        self.next_due_in = inf
        self._store = store
        self._router = router
        self._observer = observer
        self._runs_schedules = runs_schedules
        # Kept between runs, since a new one would store deleted declarations again.
        self._scheduler: Scheduler | None = None
        self._worker_id = create_worker_id()
        self._partition_cursors: dict[str, str] = {}
        self._claim_tokens = count(1)
        self._asyncio_runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.lifespans = InlineLifespans(self._asyncio_runner)
        self._running_call: _CallHandler | None = None

    def run(self, config: WorkerConfig) -> Operation[int]:
        """Run jobs until none is due, and return the number that were claimed."""
        yield _RejectRunningLoop()
        context = WorkerContext(self._store, config, self._worker_id)
        enable_logger()
        yield from self.lifespans.start(context)
        self._ack_buffer = AckBuffer(context.metrics, context.history)
        maintenance, job_count = MaintenanceLoop(context), 0
        self._store.register_worker(self._worker_id, "test")
        scheduler = self._get_scheduler(config)
        schedule_delay = scheduler.enqueue_due_runs() if self._runs_schedules else inf
        self._store.cancellation_listeners.append(self._process_cancellations)
        try:
            while True:
                outbox_delays = self._observer.before_routing() if self._observer else []
                delays = [schedule_delay, *outbox_delays]
                is_busy = self._router.process_pending() | maintenance.run_maintenance()
                for queue in maintenance.discover_queues().queues:
                    attempts, result = self._claim_jobs(config, queue)
                    yield from self._run_attempts(context, attempts)
                    job_count += len(attempts)
                    is_busy |= bool(attempts)
                    delays += [result.rate_delay, result.due_in]
                if not is_busy:
                    if job_count and self._runs_schedules:  # A handler may have upserted one.
                        delays.append(scheduler.get_upserted_delay())
                    self.next_due_in = min(filter(None, delays))
                    return job_count
        finally:
            self._store.cancellation_listeners.remove(self._process_cancellations)
            self._store.deregister_worker(Deregistration(self._worker_id))

    def store_schedules(self, config: WorkerConfig) -> None:
        """Store the schedules that `config` declares, as a starting worker does."""
        self._get_scheduler(config).store_declarations()

    def close(self) -> None:
        """End the lifespans, and close the event loop on which sync callers' async handlers ran."""
        self.lifespans.close()
        self._asyncio_runner.close()

    def _get_scheduler(self, config: WorkerConfig) -> Scheduler:
        self._scheduler = self._scheduler or Scheduler(self._store, config)
        return self._scheduler

    def _claim_jobs(self, config: WorkerConfig, queue: str) -> tuple[list[Attempt], ClaimResult]:
        claim_token, limit = next(self._claim_tokens), config.get_max_batch_size(queue)
        tasks, cursor = tuple(config.handlers), self._partition_cursors.get(queue, "")
        claim_request = ClaimRequest(
            claim_token, queue, tasks, limit, app=config.app_name, partition_cursor=cursor
        )
        request = AckAndClaimRequest(self._worker_id, [], [claim_request], full_scan=True)
        response = self._store.ack_and_claim(request)
        (result,) = response.claim_results
        self._partition_cursors[queue] = result.partition_cursor or cursor
        claim = Claim(claim_token, queue, len(result.jobs), False, 0)
        claim.store_time = response.now
        if result.jobs:
            self._ack_buffer.claims[claim_token] = claim
            if self._observer:
                self._observer.before_running([job.id for job in result.jobs])
        return [Attempt(claim, job, config.handlers[job.task]) for job in result.jobs], result

    def _run_attempts(self, context: WorkerContext, attempts: list[Attempt]) -> Operation[None]:
        startable = [attempt for attempt in attempts if attempt.check_can_start(0)]
        for task, task_attempts in groupby(startable, lambda attempt: attempt.job.task):
            for first_attempt, *members in _split_batches(
                list(task_attempts), context.config.handlers[task]
            ):
                first_attempt.batch_members = tuple(members)
                yield from self._run_attempt(context, first_attempt)
        if ack_batches := self._ack_buffer.collect_batches():
            context.progress.flush(ack_batches)
            request = AckAndClaimRequest(self._worker_id, ack_batches, [])
            self._ack_buffer.confirm_batches(self._store.ack_and_claim(request))

    def _run_attempt(self, context: WorkerContext, attempt: Attempt) -> Operation[None]:
        variables = context.copy_variables()
        self._running_call = _CallHandler(attempt, variables, self._asyncio_runner, [])
        try:
            result = yield self._running_call
            if attempt.interrupted_at:
                raise attempt.create_stop_error()
        except Exception as raised:
            error = raised.args[0] if isinstance(raised, _HandlerExit) else raised
            unbatched_attempts = variables.run(attempt.record_failure, error)
            if not (unbatched_attempts or attempt.interrupted_at or isinstance(error, Snooze)):
                self.errors.append(error)
            for unbatched_attempt in unbatched_attempts:
                yield from self._run_attempt(context, unbatched_attempt)
        else:
            attempt.record_success(result)
        finally:
            self._running_call = None

    def _process_cancellations(self) -> None:
        """Respond in the thread that called `cancel`, since this worker has no dispatcher."""
        requests = self._store.list_cancellation_requests(self._worker_id)
        job_ids = {request.job_id for request in requests if request.interrupts}
        if (call := self._running_call) and interrupt_attempts([call.attempt], job_ids):
            for task in call.tasks:
                call.attempt.cancelled_by = "interrupt"
                task.get_loop().call_soon_threadsafe(task.cancel)
        response = build_response(self._worker_id, requests, self._ack_buffer)
        self._store.respond_to_cancellation(response)


def _split_batches(attempts: list[Attempt], handler: Handler) -> Iterator[tuple[Attempt, ...]]:
    while attempts:
        group: list[Attempt] = []
        others: list[Attempt] = []
        for attempt in attempts:
            is_separate = handler.separates_contexts and not have_equal_variables(
                attempt.job, attempts[0].job
            )
            (others if is_separate else group).append(attempt)
        yield from batched(group, handler.batch_size or 1, strict=False)
        attempts = others


class _CallHandler(NamedTuple):
    """The step that calls a handler. For an async caller, a sync handler runs in a thread."""

    attempt: Attempt
    variables: Context
    asyncio_runner: asyncio.Runner
    # Holds the task of an async handler once that has started.
    tasks: list[asyncio.Task[Any]]

    def run(self) -> Any:
        with _wrap_system_exit():
            result = self.variables.run(self.attempt.call_handler)
            if not isawaitable(result):
                return result
            hooks, awaitable = self._detach_hooks(result)
            outcome = self.asyncio_runner.run(
                self._await_handler(awaitable), context=self.variables
            )
            return self.variables.run(_exit_hooks, hooks, outcome)

    async def arun(self) -> Any:
        with _wrap_system_exit():
            if self.attempt.handler.is_async:
                result = self.variables.run(self.attempt.call_handler)
            else:
                result = await asyncio.to_thread(self.variables.run, self.attempt.call_handler)
            if not isawaitable(result):
                return result
            hooks, awaitable = self._detach_hooks(result)
            task = asyncio.create_task(self._await_handler(awaitable), context=self.variables)
            return await asyncio.to_thread(self.variables.run, _exit_hooks, hooks, await task)

    def _detach_hooks(self, result: Awaitable[Any]) -> tuple[ExitStack[Any], Awaitable[Any]]:
        """The hooks of a sync handler must exit outside the event loop, where they were entered."""
        if isinstance(result, HookedAwaitable) and not self.attempt.handler.is_async:
            return result.hooks, result.awaitable
        return ExitStack(), result

    async def _await_handler(self, awaitable: Awaitable[Any]) -> Future[Any]:
        self.tasks.extend(filter(None, [asyncio.current_task()]))
        outcome: Future[Any] = Future()
        try:
            outcome.set_result(await awaitable)
        except (Exception, SystemExit) as error:
            outcome.set_exception(error)
        except asyncio.CancelledError:
            if not self.attempt.interrupted_at:
                raise
            outcome.set_exception(self.attempt.create_stop_error())
        return outcome


class _RejectRunningLoop:
    """The step that rejects a sync run on an event loop, where each async handler would fail."""

    def run(self) -> None:
        if asyncio._get_running_loop():
            raise Error("this test is async: await sandbox.arun() or sandbox.aadvance() instead")

    async def arun(self) -> None: ...


class _HandlerExit(Exception):
    """Raised when a handler raises SystemExit, which would stop the event loop and the test."""


def _exit_hooks(hooks: ExitStack[Any], outcome: Future[Any]) -> Any:
    with hooks:
        return outcome.result()


@contextmanager
def _wrap_system_exit() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise _HandlerExit(error) from None

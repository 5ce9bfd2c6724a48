"""Runs one queue's async handlers as asyncio tasks, and cancels them at their timeout."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

from sendoff.worker.attempt import Attempt
from sendoff.worker.context import WorkerContext

if TYPE_CHECKING:
    from sendoff.worker.executor import QueueExecutor, Slot

# Handlers that never suspend yield to the event loop at this interval.
YIELD_INTERVAL = 0.003
# A cancelled handler counts as stuck if it has not ended after this many seconds.
CLEANUP_TIMEOUT = 2.0


class AsyncRunner:
    """The asyncio tasks of `executor`. Private methods run in the event loop's thread."""

    def __init__(self, executor: QueueExecutor, context: WorkerContext) -> None:
        self._executor = executor
        self._loop = context.loop
        self._handler_variables = context.handler_variables
        self._deadlines = context.deadline_table.deadlines
        self._tasks: dict[asyncio.Task[None], tuple[Slot, Attempt, asyncio.TimerHandle]] = {}
        self._is_wakeup_pending = False

    @property
    def has_tasks(self) -> bool:
        """Whether any handler is suspended on the event loop."""
        return bool(self._tasks)

    def wake_loop(self) -> None:
        """Make the event loop start buffered async jobs. Thread-safe."""
        if not self._is_wakeup_pending:
            self._is_wakeup_pending = True
            self._loop.call_soon_threadsafe(self._start_jobs)

    def cancel_jobs(self) -> None:
        """Cancel every running task, so that its job is released. Thread-safe."""

        def cancel_tasks() -> None:
            for task in self._tasks:
                self._cancel_task(task, "shutdown")

        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(cancel_tasks)

    def cancel_interrupted_jobs(self) -> None:
        """Cancel the tasks of the attempts that have `interrupted_at`. Thread-safe."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._cancel_interrupted_tasks)

    def run_awaitable(
        self, slot: Slot, attempt: Attempt, awaitable: Awaitable[Any], variables: Context
    ) -> Future[Any]:
        """Block the thread of `slot` until `awaitable` has ended, and return its outcome."""
        outcome: Future[Any] = Future()
        # Only one thread at a time can enter `variables`, so waiting for `outcome` is too early.
        task_ended = threading.Event()

        async def capture_outcome() -> None:
            try:
                outcome.set_result(await awaitable)
            except BaseException as error:
                outcome.set_exception(error)

        def start_task() -> None:
            task = asyncio.Task(
                capture_outcome(), loop=self._loop, context=variables, eager_start=True
            )
            self._track_task(task, slot, attempt)
            task.add_done_callback(finish_task)
            if attempt.interrupted_at:
                self._cancel_interrupted_tasks()

        def finish_task(task: asyncio.Task[None]) -> None:
            self._tasks.pop(task)[2].cancel()
            task_ended.set()

        slot.is_awaiting = True
        self._loop.call_soon_threadsafe(start_task)
        task_ended.wait()
        slot.is_awaiting = False
        return outcome

    def _start_jobs(self) -> None:
        self._is_wakeup_pending = False
        executor, loop, now = self._executor, self._loop, monotonic()
        yield_at = now + YIELD_INTERVAL
        slot = executor.acquire_slot()
        while slot and now < yield_at and (attempt := executor.begin_attempt(slot, True, now)):
            # Each job has its own task and context. One that never suspends ends within this call.
            variables = self._handler_variables.copy()
            task = asyncio.Task(
                self._run_attempt(attempt), loop=loop, context=variables, eager_start=True
            )
            if task.done():
                now = executor.end_attempt(slot, attempt, now)
                continue
            now = monotonic()
            self._track_task(task, slot, attempt)
            task.add_done_callback(partial(self._finish_task, now))
            slot = executor.acquire_slot()
        if slot:
            executor.free_slots.append(slot)
        executor.start_buffered_jobs()

    async def _run_attempt(self, attempt: Attempt) -> None:
        try:
            result = await attempt.call_handler()
            if (now := monotonic()) > attempt.deadline or attempt.interrupted_at:
                raise attempt.create_stop_error()
        except BaseException as error:
            if attempt.spawned_work and attempt.was_stopped:
                # This keeps `_cancel_task` from interrupting the wait.
                attempt.cancelled_by = attempt.cancelled_by or "timeout"
                await attempt.spawned_work.aterminate_and_wait()
            self._executor.unbatched += attempt.record_failure(error)
        else:
            attempt.record_success(result, now)

    def _track_task(self, task: asyncio.Task[None], slot: Slot, attempt: Attempt) -> None:
        timeout = attempt.deadline - monotonic()
        timer = self._loop.call_later(timeout, self._cancel_task, task, "timeout")
        self._tasks[task] = (slot, attempt, timer)

    def _finish_task(self, started_at: float, task: asyncio.Task[None]) -> None:
        slot, attempt, timer = self._tasks.pop(task)
        timer.cancel()
        self._executor.end_attempt(slot, attempt, started_at)
        self._executor.free_slots.append(slot)
        self._start_jobs()

    def _cancel_interrupted_tasks(self) -> None:
        for task, (_, attempt, _) in self._tasks.items():
            if attempt.interrupted_at and attempt.cancelled_by is None and task.cancel():
                attempt.cancelled_by = "interrupt"

    def _cancel_task(
        self, task: asyncio.Task[None], reason: Literal["timeout", "shutdown"]
    ) -> None:
        slot, attempt, _ = self._tasks[task]
        if attempt.cancelled_by is not None or not task.cancel():
            return
        # The watchdog removes the deadline of a job that other code kept from running.
        is_timeout = attempt.has_timed_out or (reason == "timeout" and attempt.deadline != inf)
        attempt.cancelled_by = "timeout" if is_timeout else "shutdown"
        attempt.deadline = -inf if is_timeout else inf
        is_watched = is_timeout or reason == "timeout"
        self._deadlines[slot.index] = monotonic() + CLEANUP_TIMEOUT if is_watched else 0

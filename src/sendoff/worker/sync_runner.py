"""Runs one queue's sync handlers, with a thread for each occupied slot."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from contextvars import Context
from functools import partial
from inspect import isawaitable
from time import monotonic
from typing import TYPE_CHECKING, Any

from sendoff.worker.attempt import Attempt, HookedAwaitable
from sendoff.worker.context import WorkerContext
from sendoff.worker.limiter import TIME_SLICE

if TYPE_CHECKING:
    from sendoff.worker.executor import QueueExecutor, Slot


class SyncRunner:
    """Runs the sync jobs of `executor` in the worker's thread pool."""

    def __init__(self, executor: QueueExecutor, context: WorkerContext) -> None:
        self._executor = executor
        self._context = context
        self._limiter = context.limiter
        self._is_wakeup_pending = False

    def wake_thread(self) -> None:
        """Give a free slot a thread, unless one is waking already or the limiter refuses."""
        executor = self._executor
        if self._is_wakeup_pending or not (slot := executor.acquire_slot()):
            return
        if self._limiter.acquire_permit(executor):
            self._is_wakeup_pending = True
            self._context.thread_pool.submit_work(partial(self._run_slot, slot))
        else:
            executor.free_slots.append(slot)

    def _run_slot(self, slot: Slot) -> Callable[[], None]:
        executor, waiting = self._executor, self._limiter.waiting
        # Looked up once, because this loop is the per-job hot path.
        copy_variables = self._context.handler_variables.copy
        run_attempt, call_handler = self._run_attempt, Attempt.call_handler
        self._is_wakeup_pending = False
        now = monotonic()
        yield_at = now + TIME_SLICE
        while attempt := executor.begin_attempt(slot, False, now):
            # Each thread wakes only the next, which limits GIL contention for short jobs.
            if not self._is_wakeup_pending and executor.free_slots and executor not in waiting:
                executor.start_buffered_jobs()
            variables = copy_variables()
            awaitable = variables.run(run_attempt, attempt, call_handler)
            while awaitable is not None:
                resume = self._await_on_loop(slot, attempt, awaitable, variables)
                awaitable = variables.run(run_attempt, attempt, resume)
            now = executor.end_attempt(slot, attempt, now)
            if waiting and now > yield_at:
                break
        return partial(self._release_slot, slot)

    def _release_slot(self, slot: Slot) -> None:
        self._executor.free_slots.append(slot)
        self._limiter.release_permit(self._executor)
        self._executor.start_buffered_jobs()
        self._context.wakeup.set()

    def _run_attempt(
        self, attempt: Attempt, function: Callable[[Attempt], Any]
    ) -> Awaitable[Any] | None:
        """Record the outcome of `function(attempt)`. If it is an awaitable, return that instead."""
        try:
            result = function(attempt)
            # A sync decorator around an async handler returns its coroutine.
            if result is not None and isawaitable(result):
                return result
            if (now := monotonic()) > attempt.deadline or attempt.interrupted_at:
                raise attempt.create_stop_error()
        except BaseException as error:
            if attempt.spawned_work and attempt.was_stopped:
                attempt.spawned_work.terminate_and_wait()
            self._executor.unbatched += attempt.record_failure(error)
        else:
            attempt.record_success(result, now)
        return None

    def _await_on_loop(
        self, slot: Slot, attempt: Attempt, awaitable: Awaitable[Any], variables: Context
    ) -> Callable[[Attempt], Any]:
        """Run `awaitable` on the event loop with `variables`, and block until it ends.

        Returns a function that exits the hooks, in the thread that entered them, with its outcome.
        """
        hooks: ExitStack[Any] = ExitStack()
        if isinstance(awaitable, HookedAwaitable):
            hooks, awaitable = awaitable.hooks, awaitable.awaitable
        outcome = self._executor.async_runner.run_awaitable(slot, attempt, awaitable, variables)

        def exit_hooks(_attempt: Attempt) -> Any:
            with hooks:
                return outcome.result()

        return exit_hooks

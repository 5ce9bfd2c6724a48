"""Calls a workflow's function, and unwinds it when the workflow is suspended."""

import asyncio
from collections.abc import Callable
from inspect import isawaitable
from typing import Any

from sendoff.app.workflows.child_results import ChildResults
from sendoff.app.workflows.run import Suspension, WorkflowRun
from sendoff.runtime.operations import Operation, arun_operation, run_operation

# A result passes through a few event loop iterations for each level of `gather` or `TaskGroup`.
IDLE_ITERATION_COUNT = 32


class WorkflowRunner:
    """Drives one `run`.

    A sync operation that must wait raises `Suspension` through the function. An async one blocks
    only its own task, so that concurrent steps can finish. Once every operation is blocked and no
    other starts, the function's task is cancelled.
    """

    def __init__(self, run: WorkflowRun) -> None:
        self.run = run
        self._task: asyncio.Task[Any] | None = None
        self._active_count = self._started_count = 0
        self._blocked_futures: list[asyncio.Future[None]] = []
        self._idle_future: asyncio.Future[None] | None = None

    def call_function(self, function: Callable[[], Any]) -> Any:
        """Return the result of `function`, or an awaitable if a decorator hid that it is async."""
        run = self.run
        _run_until_stopped(run, run.load_steps())
        try:
            if isawaitable(result := function()):
                return self._await_result(lambda: result)
            result = _load_child_results(result)
        except (Exception, Suspension) as error:
            return run_operation(run.finish(None, error))
        return run_operation(run.finish(result, None))

    async def await_function(self, function: Callable[[], Any]) -> Any:
        """Like `call_function`, for an async `function`."""
        try:
            await arun_operation(self.run.load_steps())
        except Suspension as suspension:
            return await arun_operation(self.run.finish(None, suspension))
        return await self._await_result(function)

    def run_operation[T](self, operation: Operation[T]) -> T:
        """Run one of the workflow's operations in this thread."""
        try:
            return run_operation(operation)
        except Suspension:
            self.run.is_closed = True
            raise

    async def await_operation[T](self, operation: Operation[T]) -> T:
        """Run one of the workflow's operations. If it must wait, block until the suspension."""
        self._active_count += 1
        self._started_count += 1
        try:
            return await arun_operation(operation)
        except Suspension as suspension:
            key = suspension.key
            if self.run.is_closed:
                raise asyncio.CancelledError from None
            self._blocked_futures.append(future := asyncio.get_running_loop().create_future())
        finally:
            self._active_count -= 1
            if not self._active_count:
                self._handle_idle()
        try:
            await future
        finally:
            if not self.run.is_closed:
                # The workflow's own code has cancelled this wait.
                self._blocked_futures.remove(future)
                self.run.awaited.pop(key or "", None)
        raise asyncio.CancelledError

    async def _await_result(self, function: Callable[[], Any]) -> Any:
        run = self.run
        self._task = task = asyncio.current_task()
        assert task
        try:
            try:
                result = await function()
                if isinstance(result, ChildResults):
                    result = [item async for item in result]
            except asyncio.CancelledError:
                if self._task or task.uncancel():
                    raise
                result = None
            except (Exception, Suspension) as error:
                await self._wait_for_active_operations()
                return await arun_operation(run.finish(None, error))
            await self._wait_for_active_operations()
            return await arun_operation(run.finish(result, None))
        finally:
            run.is_closed, self._task = True, None
            for future in self._blocked_futures:
                future.cancel()

    async def _wait_for_active_operations(self) -> None:
        """Let the steps of tasks that outlive the function store their results."""
        self._task = None
        if self._active_count:
            self._idle_future = asyncio.get_running_loop().create_future()
            await self._idle_future

    def _handle_idle(self) -> None:
        if self._idle_future and not self._idle_future.done():
            self._idle_future.set_result(None)
        elif self._blocked_futures:
            self._suspend_if_idle(self._started_count, IDLE_ITERATION_COUNT)

    def _suspend_if_idle(self, started_count: int, iteration_count: int) -> None:
        if started_count != self._started_count or not (self._task and self._blocked_futures):
            return
        if iteration_count:
            loop = self._task.get_loop()
            loop.call_soon(self._suspend_if_idle, started_count, iteration_count - 1)
        else:
            task, self._task, self.run.is_closed = self._task, None, True
            task.cancel()


def _run_until_stopped(run: WorkflowRun, operation: Operation[None]) -> None:
    try:
        run_operation(operation)
    except Suspension as suspension:
        run_operation(run.finish(None, suspension))


def _load_child_results(result: object) -> object:
    """Return `result`, or its items if it is the lazy sequence of a step's results."""
    return list(result) if isinstance(result, ChildResults) else result

"""Adapts an async `around_job` hook to both async and sync handlers."""

from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from typing import Any

from sendoff.runtime.context_task import ContextTask, run_on_loop
from sendoff.worker.context import current_worker


class AsyncHook:
    """Enters `manager` in an async handler's task, or on the event loop for a sync handler."""

    def __init__(self, manager: AbstractAsyncContextManager[object]) -> None:
        self._manager = manager

    async def __aenter__(self) -> None:
        await self._manager.__aenter__()

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._manager.__aexit__(*exc_info)

    def __enter__(self) -> None:
        self._loop, variables = current_worker.get().loop, copy_context()
        self._context_task = ContextTask(self._manager, variables)
        run_on_loop(self._context_task.enter(), self._loop)
        # The handler sees the context variables that the hook has set.
        for variable, value in variables.items():
            variable.set(value)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if raised := run_on_loop(self._context_task.exit(error), self._loop):
            raise raised

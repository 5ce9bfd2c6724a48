"""Keeps an async context manager open in an asyncio task of its own."""

import asyncio
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from typing import Any


class ContextTask[T]:
    """Enters and exits `manager` in one task with `variables`, as task groups and timeouts need."""

    # Set by `enter`. Its result is the exception that `manager` raised, if any.
    task: asyncio.Task[BaseException | None]

    def __init__(self, manager: AbstractAsyncContextManager[T], variables: Context) -> None:
        self._manager = manager
        self._variables = variables

    async def enter(self) -> T:
        """Enter the manager and return its value. Cancellation also cancels the task."""
        loop = asyncio.get_running_loop()
        entered: asyncio.Future[T] = loop.create_future()
        self._exit_error: asyncio.Future[BaseException | None] = loop.create_future()
        self.task = loop.create_task(self._hold_open(entered), context=self._variables)
        futures: list[asyncio.Future[Any]] = [entered, self.task]
        try:
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        if not entered.done() and (error := self.task.result()):
            raise error
        return entered.result()

    async def exit(self, error: BaseException | None = None) -> BaseException | None:
        """Exit the manager with `error`. Returns any other exception that it has raised."""
        if not self._exit_error.done():
            self._exit_error.set_result(error)
        raised = await self.task
        return None if raised is error else raised

    async def _hold_open(self, entered: asyncio.Future[T]) -> BaseException | None:
        try:
            async with self._manager as value:
                entered.set_result(value)
                if error := await self._exit_error:
                    raise error
        except BaseException as raised:
            # Returned, because a task that raises SystemExit stops its event loop.
            return raised
        return None


def run_on_loop[T](coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Block until `coroutine` has run on `loop`, which is idle or else runs in another thread."""
    if loop.is_running():
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()
    return loop.run_until_complete(coroutine)

"""Runs the `worker_lifespan` generators, and collects the resources that they yield."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from contextvars import copy_context
from inspect import isasyncgenfunction
from typing import Any

from sendoff.core.text import format_exception, get_first_line
from sendoff.errors import ConfigurationError, LifespanError
from sendoff.runtime.context_task import ContextTask

log = logging.getLogger("sendoff")

MIN_TEARDOWN_TIMEOUT = 5.0

# A sync or async generator function.
type Lifespan = Callable[[], Any]


class LifespanRunner:
    """Starts `lifespans` in order, and ends them in reverse order.

    `on_error` is called if one ends early, as it does when a task of its task group fails.
    """

    def __init__(
        self,
        lifespans: Sequence[Lifespan],
        on_error: Callable[[LifespanError], None] = lambda _: None,
    ) -> None:
        self.resources: dict[str, Any] = {}
        # Whether `start` has yet to be called, and has work to do.
        self.is_pending = bool(lifespans)
        self.is_running = False
        self._lifespans = lifespans
        self._on_error = on_error
        self._context_task = ContextTask(self._run_all(), copy_context())

    async def start(self) -> None:
        """Run each lifespan up to its `yield`. After an error, end those that have started."""
        self.is_pending = False
        try:
            await self._context_task.enter()
        except ConfigurationError:
            raise
        except (Exception, SystemExit) as error:
            raise _create_error("failed to start", error) from error
        self.is_running = True
        self._context_task.task.add_done_callback(self._report_early_end)

    async def stop(self, grace: float) -> None:
        """Run the rest of each lifespan. An error is logged, since the jobs have finished."""
        if not self.is_running:
            return
        self.is_running = False
        self._context_task.task.remove_done_callback(self._report_early_end)
        timeout = get_teardown_timeout(grace)
        teardown = asyncio.create_task(self._context_task.exit())
        if not (await asyncio.wait([teardown], timeout=timeout))[0]:
            log.error("a worker_lifespan has not ended after %g s, and is cancelled", timeout)
            teardown.cancel()
        elif error := teardown.result():
            log.error("a worker_lifespan failed after its `yield`", exc_info=error)

    @asynccontextmanager
    async def _run_all(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for lifespan in self._lifespans:
                resources = await stack.enter_async_context(_create_manager(lifespan))
                self._add_resources(lifespan.__qualname__, resources)
            yield

    def _add_resources(self, name: str, resources: object) -> None:
        if not isinstance(resources, Mapping | None):
            raise ConfigurationError(
                f"worker_lifespan {name} yielded an object of type {type(resources).__name__}: "
                'yield a dict of named resources, like {"client": client}, or nothing'
            )
        if duplicates := self.resources.keys() & (resources or {}).keys():
            raise ConfigurationError(
                f"worker_lifespan {name} yielded the resource {duplicates.pop()!r}, which an "
                "earlier lifespan also yields: rename one of them"
            )
        self.resources |= resources or {}

    def _report_early_end(self, task: asyncio.Task[BaseException | None]) -> None:
        self.is_running = False
        if not isinstance(error := task.result(), asyncio.CancelledError | None):
            self._on_error(_create_error("has ended while the worker was running", error))


def get_teardown_timeout(grace: float) -> float:
    """Return the seconds that the lifespans have to end, in a worker whose grace is `grace`."""
    return max(grace, MIN_TEARDOWN_TIMEOUT)


def _create_error(event: str, cause: BaseException) -> LifespanError:
    error = LifespanError(f"a worker_lifespan {event}: {get_first_line(format_exception(cause))}")
    error.__cause__ = cause
    return error


def _create_manager(lifespan: Lifespan) -> AbstractAsyncContextManager[object]:
    if isasyncgenfunction(lifespan):
        return asynccontextmanager(lifespan)()
    return _run_in_thread(lifespan)


@asynccontextmanager
async def _run_in_thread(lifespan: Lifespan) -> AsyncIterator[object]:
    """Run both halves of a sync generator in one thread, where it may block and use an ORM."""
    manager, variables = contextmanager(lifespan)(), copy_context()
    loop, executor = asyncio.get_running_loop(), ThreadPoolExecutor(1, "sendoff-lifespan")
    try:
        resources: object = await loop.run_in_executor(executor, variables.run, manager.__enter__)
        try:
            yield resources
        finally:
            exit_arguments = (manager.__exit__, None, None, None)
            await loop.run_in_executor(executor, variables.run, *exit_arguments)
    finally:
        executor.shutdown(wait=False)

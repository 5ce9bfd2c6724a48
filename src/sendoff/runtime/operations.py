"""Lets sync and async callers share one implementation.

Logic that must wait is a generator of steps. `run_operation` performs them in the caller's
thread, and `arun_operation` without blocking its event loop.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NamedTuple, Protocol


class Step(Protocol):
    """A wait that an operation yields, with a sync and an async implementation."""

    def run(self) -> Any: ...
    def arun(self) -> Awaitable[Any]: ...


type Operation[T] = Generator[Step, Any, T]


class Sleep(NamedTuple):
    """The step that waits for `seconds`."""

    seconds: float

    def run(self) -> None:
        time.sleep(self.seconds)

    def arun(self) -> Awaitable[None]:
        return asyncio.sleep(self.seconds)


class BlockingCall(NamedTuple):
    """The step that calls `function`, in a thread if the caller is async."""

    function: Callable[[], Any]

    def run(self) -> Any:
        return self.function()

    def arun(self) -> Awaitable[Any]:
        return asyncio.to_thread(self.function)


def run_operation[T](operation: Operation[T]) -> T:
    """Run each step of `operation` in this thread, and return its result."""
    try:
        step = next(operation)
        while True:
            try:
                result = step.run()
            except BaseException as error:
                step = operation.throw(error)
            else:
                step = operation.send(result)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


async def arun_operation[T](operation: Operation[T]) -> T:
    """Await each step of `operation`, and return its result."""
    try:
        step = next(operation)
        while True:
            try:
                result = await step.arun()
            except BaseException as error:
                step = operation.throw(error)
            else:
                step = operation.send(result)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]

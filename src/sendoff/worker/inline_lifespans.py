"""Runs an App's lifespans for an `InlineWorker`, on the event loop of its handlers."""

import asyncio
from collections import ChainMap
from typing import Any

from sendoff.runtime.operations import Operation
from sendoff.worker.context import WorkerContext
from sendoff.worker.lifespans import LifespanRunner


class InlineLifespans:
    """A sync caller's lifespans run on the loop of `asyncio_runner`, and last until `close`.

    An async caller's run on its own loop, which may be closed by then, and last until `release`.
    """

    def __init__(self, asyncio_runner: asyncio.Runner) -> None:
        self.is_enabled = True
        # Handlers see these instead of the resources with the same names.
        self.overrides: dict[str, Any] = {}
        self._asyncio_runner = asyncio_runner
        self._runners: dict[asyncio.AbstractEventLoop, LifespanRunner] = {}

    def start(self, context: WorkerContext) -> Operation[None]:
        """Start the lifespans unless they run already. Set the loop and resources of `context`."""
        loop = context.loop = asyncio._get_running_loop() or self._asyncio_runner.get_loop()
        lifespans = context.config.lifespans if self.is_enabled else ()
        runner = self._runners.get(loop)
        if not (runner and runner.is_running):
            runner = self._runners[loop] = LifespanRunner(lifespans)
            if runner.is_pending:
                yield _StartLifespans(runner, loop)
        context.resources = ChainMap(self.overrides, runner.resources)

    async def release(self) -> None:
        """End the lifespans that run on the caller's event loop."""
        if runner := self._runners.pop(asyncio.get_running_loop(), None):
            await runner.stop(0)

    def close(self) -> None:
        """End the lifespans of sync callers."""
        while self._runners:
            loop, runner = self._runners.popitem()
            if runner.is_running:
                loop.run_until_complete(runner.stop(0))


class _StartLifespans:
    def __init__(self, runner: LifespanRunner, loop: asyncio.AbstractEventLoop) -> None:
        self._runner = runner
        self._loop = loop

    def run(self) -> None:
        self._loop.run_until_complete(self._runner.start())

    async def arun(self) -> None:
        await self._runner.start()

"""Runs a worker inside the application's own process."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Self

from sendoff.errors import Error

if TYPE_CHECKING:
    from sendoff.worker.worker import Worker


class EmbeddedWorker:
    """A context manager that runs a worker for the duration of its block.

    Under `async with`, async handlers run on the caller's event loop.
    """

    def __init__(self, create_worker: Callable[[], Worker]) -> None:
        self._create_worker = create_worker
        self._worker: Worker | None = None

    def __enter__(self) -> Self:
        with _stop_on_interrupt(worker := self._attach_worker()):
            worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        with _stop_on_interrupt(worker := self._request_stop()):
            worker.stopped.result()

    async def __aenter__(self) -> Self:
        await astart_worker(self._attach_worker())
        return self

    async def __aexit__(self, *_: object) -> None:
        await await_worker_exit(self._request_stop())

    def _attach_worker(self) -> Worker:
        if self._worker:
            raise Error("this worker is running already: call app.worker() to create another")
        self._worker = self._create_worker()
        return self._worker

    def _request_stop(self) -> Worker:
        worker, self._worker = self._worker, None
        assert worker
        worker.stop()
        return worker


def run_worker(worker: Worker) -> None:
    """Start `worker`, and block until it has stopped."""
    with _stop_on_interrupt(worker):
        worker.start()
        worker.stopped.result()


async def astart_worker(worker: Worker) -> None:
    """Start `worker` with async handlers on the running loop. Cancellation stops the worker."""
    startup = asyncio.ensure_future(asyncio.to_thread(worker.start, asyncio.get_running_loop()))
    try:
        await asyncio.shield(startup)
    except asyncio.CancelledError:
        worker.stop(grace=0)
        # Handlers may already be running on this loop.
        with suppress(Error):
            await startup
            await asyncio.wrap_future(worker.stopped)
        raise


async def await_worker_exit(worker: Worker) -> None:
    """Wait until `worker` has stopped. Cancellation stops it with no grace period."""
    try:
        await asyncio.wrap_future(worker.stopped)
    except asyncio.CancelledError:
        worker.stop(grace=0)
        await asyncio.wrap_future(worker.stopped)
        raise


@contextmanager
def _stop_on_interrupt(worker: Worker) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        worker.stop(grace=0)
        if worker.has_started:
            worker.stopped.result()
        raise

"""Runs an async worker on its own thread and event loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import uvloop

type Work = Callable[[asyncio.Task[bool]], Coroutine[Any, Any, None]]


@contextmanager
def run_in_background_thread(work: Work) -> Iterator[None]:
    """Run `work`, giving it a task that finishes when it should stop."""
    stopping = threading.Event()

    async def run() -> None:
        await work(asyncio.create_task(asyncio.to_thread(stopping.wait)))

    with ThreadPoolExecutor(max_workers=1) as thread:
        running = thread.submit(uvloop.run, run())
        try:
            yield
        finally:
            stopping.set()
            running.result()

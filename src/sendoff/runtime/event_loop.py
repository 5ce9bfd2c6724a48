"""The event loop of a worker that does not use the application's loop."""

import asyncio
import atexit
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import override

from sendoff.runtime.forks import ProcessLocal

log = logging.getLogger("sendoff")

# Threads start on demand. With asyncio's default of CPUs + 4, a few hung `to_thread` calls would
# stall those of every other job.
MAX_EXECUTOR_THREADS = 256
STOP_TIMEOUT = 2.0

# The next worker resumes one of these, since the application's async pools may be bound to it.
_idle_loops = ProcessLocal[list[asyncio.AbstractEventLoop]]()


class LoopRunner:
    """Runs `loop` until it is stopped. It reuses an idle loop of this process if there is one."""

    def __init__(self) -> None:
        try:
            self.loop = _idle_loops.get(list).pop()
        except IndexError:
            self.loop = asyncio.new_event_loop()
            self.loop.set_default_executor(ThreadPoolExecutor(MAX_EXECUTOR_THREADS, "asyncio"))
        self._is_stopping = False

    def run(self) -> None:
        """Run the loop in this thread until `stop`, and keep it open for the next worker."""
        while not self._is_stopping:
            try:
                self.loop.run_forever()
            except SystemExit, KeyboardInterrupt:
                # asyncio lets these two out of any task that a handler has started.
                log.exception("a handler's task raised SystemExit or KeyboardInterrupt")
        _idle_loops.get(list).append(self.loop)

    def stop(self) -> None:
        """Make `run` return. Thread-safe."""
        self.loop.call_soon_threadsafe(self._stop_loop)

    def _stop_loop(self) -> None:
        self._is_stopping = True
        self.loop.stop()


class LoopThread(LoopRunner):
    """Runs `loop` in a daemon thread."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.Thread(None, self.run, "sendoff-loop", daemon=True)
        self._thread.start()

    @override
    def stop(self) -> None:
        super().stop()
        self._thread.join(STOP_TIMEOUT)


@atexit.register
def close_idle_loops() -> None:
    """Close the idle loops and cancel their tasks, in a thread since a task may ignore that."""
    while loops := _idle_loops.get(list):
        thread = threading.Thread(target=_close_loop, args=[loops.pop()], daemon=True)
        thread.start()
        thread.join(STOP_TIMEOUT)


def _close_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        pass

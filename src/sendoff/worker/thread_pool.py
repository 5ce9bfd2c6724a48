"""The threads that run sync handlers, which all of a worker's queues share."""

import threading
from collections.abc import Callable

from sendoff.runtime.wakeup import WakeupEvent

# It runs in a thread of the pool, and returns a callback for when that thread is reusable.
type Work = Callable[[], Callable[[], None]]


class _HandlerThread:
    """A pool thread's wakeup event and the work that is assigned to it."""

    def __init__(self) -> None:
        self.wakeup = WakeupEvent()
        self.work: Work | None = None


class HandlerThreadPool:
    """Starts a thread only if none is idle, so it has as many as were ever busy at once."""

    def __init__(self) -> None:
        # Last in, first out, so that few threads use their database connections.
        self._idle_threads: list[_HandlerThread] = []
        self._threads: list[_HandlerThread] = []
        self._is_closed = False

    def submit_work(self, work: Work) -> None:
        """Run `work` in an idle thread, or in a new one. Thread-safe."""
        try:
            thread = self._idle_threads.pop()
        except IndexError:
            self._threads.append(thread := _HandlerThread())
            threading.Thread(None, self._run_thread, "sendoff-job", [thread], daemon=True).start()
        thread.work = work
        thread.wakeup.set()

    def close(self) -> None:
        """Make each thread exit when it is idle."""
        self._is_closed = True
        for thread in self._threads:
            thread.wakeup.set()

    def _run_thread(self, thread: _HandlerThread) -> None:
        while True:
            thread.wakeup.wait()
            if self._is_closed or not thread.work:
                return
            on_idle = thread.work()
            self._idle_threads.append(thread)
            on_idle()

"""The threads, executor calls and processes of an attempt, which cancelling it does not stop."""

import asyncio
import logging
import selectors
import subprocess
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from math import inf
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from sendoff.runtime.process_tree import kill_processes, list_process_trees

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

log = logging.getLogger("sendoff")

POLL_INTERVAL = 0.02


class SpawnedWork:
    """The work that one attempt has started.

    `terminate` waits for threads for `thread_timeout` seconds from its first call. Several
    threads change each collection, one atomic operation at a time.
    """

    def __init__(self, job_id: int, thread_timeout: float) -> None:
        # When a process of this attempt was first killed.
        self.killed_at = -inf
        self._job_id = job_id
        self._thread_timeout = thread_timeout
        self._thread_deadline = inf
        self._futures: set[Future[Any]] = set()
        self._subprocesses: set[subprocess.Popen[Any]] = set()
        # Keyed by id. They are weak because a subclass may refer to the attempt, which has no GC.
        self._threads: dict[int, weakref.ref[threading.Thread]] = {}
        self._processes: dict[int, weakref.ref[BaseProcess]] = {}
        self._killed_pids: list[int] = []

    def add_future(self, future: Future[Any]) -> None:
        """Track a call that was submitted to an executor."""
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)

    def add_thread(self, thread: threading.Thread) -> None:
        """Track a started thread."""
        _add_weak_reference(self._threads, thread)

    def add_process(self, process: BaseProcess) -> None:
        """Track a started `multiprocessing` process."""
        _add_weak_reference(self._processes, process)

    def add_subprocess(self, process: subprocess.Popen[Any]) -> None:
        """Track a started subprocess."""
        self._subprocesses -= {
            tracked for tracked in self._subprocesses.copy() if tracked.returncode is not None
        }
        self._subprocesses.add(process)

    def list_pids(self) -> list[int]:
        """Return the pids of the processes that are not reaped, which cannot have been reused."""
        pids = [process.pid for process in self._subprocesses.copy() if process.returncode is None]
        for process in _list_referents(self._processes):
            # `is_alive` reaps the process, which would race with the handler's `join`.
            with suppress(ValueError, OSError), selectors.PollSelector() as selector:  # Closed.
                selector.register(process.sentinel, selectors.EVENT_READ)
                if not selector.select(0) and process.pid:
                    pids.append(process.pid)
        return pids

    def terminate(self) -> bool:
        """Kill processes and cancel queued executor calls. Returns whether all work has ended."""
        for future in self._futures.copy():
            future.cancel()
        if root_pids := [*self.list_pids(), *self._killed_pids]:
            # In an empty context, since listing may start a subprocess that must not be tracked.
            self._killed_pids = Context().run(list_process_trees, root_pids)
            if self._killed_pids and self.killed_at == -inf:
                self.killed_at = monotonic()
            kill_processes(self._killed_pids)
        return not self._futures and not self._killed_pids and self._check_threads_ended()

    def terminate_and_wait(self) -> None:
        """Call `terminate` until all work has ended."""
        while not self.terminate():
            sleep(POLL_INTERVAL)

    async def aterminate_and_wait(self) -> None:
        """Like `terminate_and_wait`, without blocking the event loop."""
        while not self.terminate():
            await asyncio.sleep(POLL_INTERVAL)

    def _check_threads_ended(self) -> bool:
        """Return whether every thread has ended, or the thread timeout has passed."""
        names = [thread.name for thread in _list_referents(self._threads) if thread.is_alive()]
        self._thread_deadline = min(self._thread_deadline, monotonic() + self._thread_timeout)
        if names and monotonic() > self._thread_deadline:
            self._threads.clear()
            log.warning(
                "job %d no longer waits for the threads %r, which still run %g s after its "
                "timeout or cancellation. Pass daemon=True to a thread that outlives its job",
                self._job_id,
                names,
                self._thread_timeout,
            )
            return True
        return not names


def _add_weak_reference[T](references: dict[int, weakref.ref[T]], referent: T) -> None:
    key = id(referent)
    references[key] = weakref.ref(referent, lambda _: references.pop(key, None))


def _list_referents[T](references: dict[int, weakref.ref[T]]) -> list[T]:
    referents = [reference() for reference in references.copy().values()]
    return [referent for referent in referents if referent is not None]

"""Adds the threads, executor calls and processes that a handler starts to its `SpawnedWork`.

No hook yields the thread, future or pid, so the methods that start them are wrapped.
"""

import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import cache, wraps
from math import inf
from types import ModuleType
from typing import Any

from sendoff.runtime.import_hooks import call_after_import
from sendoff.worker.attempt import current_attempt
from sendoff.worker.context import current_worker
from sendoff.worker.spawned_work import SpawnedWork

# How long an unsupervised worker waits for the threads of an attempt that has timed out. A library
# may have started one that never ends. A supervisor stops such a thread by replacing the process.
THREAD_TIMEOUT = 60.0
# The threads and processes of these modules serve a pool, which later attempts may also use.
POOL_MODULES = ("concurrent.futures.", "multiprocessing.", "loky.", "joblib.", "billiard.")

# Attributes that are added to `threading.Thread` objects.
_INHERITS_DAEMON = "_sendoff_inherits_daemon"
_SPAWNED_WORK = "_sendoff_spawned_work"


@cache
def install_tracking() -> None:
    """Wrap the methods that start work, once for each process."""
    # These also cover asyncio's `to_thread`, `run_in_executor` and subprocesses, and asgiref.
    _track_executor(ThreadPoolExecutor)
    _track_subprocesses()
    _track_threads()
    # Importing these three would add about 50 ms to the start of every worker.
    call_after_import(
        "concurrent.futures.process", lambda module: _track_executor(module.ProcessPoolExecutor)
    )
    call_after_import("multiprocessing.process", _track_processes)
    call_after_import("anyio._backends._asyncio", _track_anyio_calls)


def _get_spawned_work() -> SpawnedWork | None:
    """Return the `SpawnedWork` of the attempt that is running or that started this thread."""
    if (attempt := current_attempt.get(None)) is None:
        return getattr(threading.current_thread(), _SPAWNED_WORK, None)
    if attempt.spawned_work is None:
        thread_timeout = inf if current_worker.get().is_supervised else THREAD_TIMEOUT
        attempt.spawned_work = SpawnedWork(attempt.job.id, thread_timeout)
    return attempt.spawned_work


def _serves_pool(runnable: object) -> bool:
    """Return whether the unstarted thread or process `runnable` runs code of `POOL_MODULES`."""
    target = getattr(runnable, "_target", None) or type(runnable)
    return str(getattr(target, "__module__", "")).startswith(POOL_MODULES)


def _track_executor(executor_class: Any) -> None:
    submit = executor_class.submit

    @wraps(submit)
    def submit_and_track(*args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = submit(*args, **kwargs)
        if spawned_work := _get_spawned_work():
            spawned_work.add_future(future)
        return future

    executor_class.submit = submit_and_track


def _track_subprocesses() -> None:
    start = subprocess.Popen.__init__

    @wraps(start)
    def start_and_track(process: subprocess.Popen[Any], /, *args: Any, **kwargs: Any) -> None:
        start(process, *args, **kwargs)
        if spawned_work := _get_spawned_work():
            spawned_work.add_subprocess(process)

    subprocess.Popen.__init__ = start_and_track  # type: ignore[assignment,method-assign]


def _track_processes(module: ModuleType) -> None:
    start = module.BaseProcess.start

    @wraps(start)
    def start_and_track(process: Any) -> None:
        spawned_work = None if _serves_pool(process) else _get_spawned_work()
        start(process)
        if spawned_work:
            spawned_work.add_process(process)

    module.BaseProcess.start = start_and_track


def _track_threads() -> None:
    """Track each thread that its creator did not make a daemon explicitly.

    Handlers run in daemon threads, so `Thread.daemon` is true by inheritance for most others.
    """
    thread_class: Any = threading.Thread
    initialize, start, daemon = thread_class.__init__, thread_class.start, thread_class.daemon

    @wraps(initialize)
    def initialize_and_mark(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
        initialize(thread, *args, **kwargs)
        vars(thread)[_INHERITS_DAEMON] = kwargs.get("daemon") is None

    def set_daemon(thread: threading.Thread, is_daemon: bool) -> None:
        daemon.fset(thread, is_daemon)
        vars(thread)[_INHERITS_DAEMON] = False

    @wraps(start)
    def start_and_track(thread: threading.Thread) -> None:
        is_background = thread.daemon and not vars(thread).get(_INHERITS_DAEMON)
        spawned_work = None if is_background or _serves_pool(thread) else _get_spawned_work()
        if spawned_work:
            # A new thread has no context variables, so this attributes the work that it starts.
            vars(thread)[_SPAWNED_WORK] = spawned_work
            spawned_work.add_thread(thread)
        start(thread)

    thread_class.__init__, thread_class.start = initialize_and_mark, start_and_track
    thread_class.daemon = daemon.setter(set_daemon)


def _track_anyio_calls(module: ModuleType) -> None:
    """Track `anyio.to_thread.run_sync`, which Starlette and FastAPI use, however it is imported."""
    # In AnyIO 3, the module is the backend.
    backend: Any = getattr(module, "backend_class", module)
    run_in_thread = backend.run_sync_in_worker_thread

    async def run_and_track(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (spawned_work := _get_spawned_work()):
            return await run_in_thread(function, *args, **kwargs)
        future: Future[None] = Future()
        spawned_work.add_future(future)

        def call_function(*arguments: Any) -> Any:
            if not future.set_running_or_notify_cancel():
                raise CancelledError
            try:
                return function(*arguments)
            finally:
                future.set_result(None)

        try:
            return await run_in_thread(call_function, *args, **kwargs)
        finally:
            future.cancel()  # This has no effect once the call has started.

    backend.run_sync_in_worker_thread = staticmethod(run_and_track)

"""The main function of a supervisor's child process, and the messages between the two."""

import fcntl
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from math import inf
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Literal, NoReturn

from msgspec import Struct, json
from msgspec.structs import replace

from sendoff.core.claim import AckBatch
from sendoff.errors import ClaimLost, Error, LifespanError, StoreError
from sendoff.runtime.event_loop import LoopRunner, close_idle_loops
from sendoff.runtime.process_tree import list_process_trees
from sendoff.stores.backends import StoreUrl
from sendoff.stores.protocol import Store
from sendoff.supervisor.forced_exit import wait_until_stopped
from sendoff.supervisor.loop_interrupt import INTERRUPT_SIGNAL, LoopInterrupter
from sendoff.supervisor.summary import StartupSummary, build_summary
from sendoff.worker.config import WorkerConfig
from sendoff.worker.deadline_table import DeadlineTable
from sendoff.worker.dedicated import list_dedicated_queues, select_tasks
from sendoff.worker.process_limits import ProcessLimits
from sendoff.worker.quarantine import Assignment, QueueLayout
from sendoff.worker.watchdog import ProcessHealth
from sendoff.worker.worker import Supervision, Worker

type Role = Literal["main", "quarantine", "isolation", "dedicated"]

# Unrequested updates cover a request that arrives while a handler holds the GIL.
URL_POLL_INTERVAL = 300.0


class ReplacementLimits(Struct):
    """A process is replaced after `max_job_count` jobs, or above `max_memory` resident bytes."""

    max_job_count: int | None = None
    max_memory: int | None = None


class ChildConfig(Struct):
    """The supervisor's first message. The second is an `Assignment`, which starts the worker."""

    worker_id: int
    role: Role
    limits: ReplacementLimits
    # Whether to include a `StartupSummary` in `Started`.
    sends_summary: bool
    # File descriptors that the child inherits.
    deadline_table_fd: int
    parent_death_fd: int


class Started(Struct, tag=True):
    """The child has loaded the application.

    It waits for an `Assignment` before it runs a job, because that job may kill or block it.
    """

    url: str
    queues: list[str]
    lease: float
    layout: QueueLayout
    is_url_rotating: bool
    # The queues of the `dedicated_process` tasks, each with its declared concurrency.
    dedicated_queues: dict[str, int | None]
    summary: StartupSummary


class UrlChanged(Struct, tag=True):
    """The URL with the current credentials, which the supervisor needs for its own connections."""

    url: str


class LimitReached(Struct, tag=True):
    """The child has reached one of its `ReplacementLimits`, and has stopped claiming jobs."""

    reason: str


class Stopping(Struct, tag=True):
    """The response to `Stop`."""


class IsolationRequest(Struct, tag=True):
    """A job that was held in repeated crashes needs an isolation process."""


class Ended(Struct, tag=True):
    """The child's last message. An exit without it is a crash, whatever the exit status."""

    reason: Literal["drained", "stopped", "lost", "unavailable", "fatal"]
    message: str = ""
    # The subprocesses of the handlers that were still running.
    leftover_pids: list[int] = []
    # The outcomes that the supervisor must store before it releases the child's jobs.
    ack_batches: list[AckBatch] = []
    has_run_jobs: bool = False
    has_used_attempts: bool = False


class UrlRequest(Struct, tag=True):
    """Send `UrlChanged`."""


class Stop(Struct, tag=True):
    """Stop claiming jobs. If `grace` is None, wait until only stuck attempts remain."""

    grace: float | None = None


type ChildMessage = (
    Started | UrlChanged | LimitReached | Stopping | IsolationRequest | ProcessHealth | Ended
)
type Command = Assignment | Stop | UrlRequest


def run_child(
    channel_fd: int, load: Callable[[], tuple[StoreUrl, Store, WorkerConfig]]
) -> NoReturn:
    """Run a worker on the store and config that `load` returns, and exit the process."""
    channel = Connection(channel_fd)
    send_lock = threading.Lock()

    def send(message: ChildMessage) -> None:
        with send_lock:
            channel.send_bytes(json.encode(message))

    child_config = json.decode(channel.recv_bytes(), type=ChildConfig)
    _exit_with_supervisor(child_config.parent_death_fd)
    for inherited_fd in (channel_fd, child_config.deadline_table_fd, child_config.parent_death_fd):
        os.set_inheritable(inherited_fd, False)
    # The supervisor counts these signals, even if one is sent to every process of a service.
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        store_url, store, app_config = load()
        dedicated_queues = list_dedicated_queues(app_config)
        config = _build_role_config(app_config, child_config, dedicated_queues, send)
        supervision = Supervision(
            child_config.worker_id,
            DeadlineTable(child_config.deadline_table_fd),
            lambda: send(IsolationRequest()),
            send,
        )
        worker = Worker(store, config, supervision)
        signal.signal(signal.SIGTERM, lambda *_: worker.stop())
        # A process that a handler forks must exit on SIGTERM, as multiprocessing expects.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        store.prepare()
        runner = LoopRunner()
        # Before `Started`, so that the readiness probe waits for them.
        if worker.lifespans.is_pending:
            runner.loop.run_until_complete(worker.lifespans.start())
        queues = sorted({*worker.maintenance.discover_queues().queues, *dedicated_queues})
        send(
            Started(
                _read_current_url(store_url) or store_url.url,
                queues,
                config.lease,
                _build_queue_layout(config),
                store_url.get_url is not None,
                {queue: app_config.concurrency.get(queue) for queue in dedicated_queues},
                build_summary(store, app_config, queues)
                if child_config.sends_summary
                else StartupSummary(),
            )
        )
        worker.set_assignment(json.decode(channel.recv_bytes(), type=Assignment))
        url_requested = threading.Event()
        arguments = [channel, worker, url_requested, send]
        threading.Thread(
            None, _receive_commands, "sendoff-commands", arguments, daemon=True
        ).start()
        if store_url.get_url:
            arguments = [store_url, url_requested, send]
            threading.Thread(None, _report_urls, "sendoff-url", arguments, daemon=True).start()
    except Error as error:
        _exit_immediately(_describe_error(error), send)
    signal.signal(INTERRUPT_SIGNAL, LoopInterrupter(runner.loop).handle_signal)
    sqlite_path = Path(store_url.target) if store_url.backend == "sqlite" else None
    arguments = [worker, runner, sqlite_path, send]
    threading.Thread(None, _run_worker, "sendoff-worker", arguments, daemon=True).start()
    runner.run()
    close_idle_loops()
    sys.exit()


def _build_role_config(
    config: WorkerConfig,
    child_config: ChildConfig,
    dedicated_queues: list[str],
    send: Callable[[ChildMessage], None],
) -> WorkerConfig:
    if child_config.role == "isolation":
        return replace(config, drain=True, runs_ordinary=False)
    if dedicated_queues:
        is_dedicated = child_config.role == "dedicated"
        config = select_tasks(config, dedicated_queues, is_dedicated=is_dedicated)
    limits, process_limits = child_config.limits, None
    if limits != ReplacementLimits():
        process_limits = ProcessLimits(
            limits.max_job_count, limits.max_memory, lambda reason: send(LimitReached(reason))
        )
    return replace(config, runs_isolated=False, process_limits=process_limits)


def _run_worker(
    worker: Worker,
    runner: LoopRunner,
    sqlite_path: Path | None,
    send: Callable[[ChildMessage], None],
) -> None:
    """Run `worker` on the loop of `runner`. Then stop `runner`, or else end the process."""
    try:
        worker.start(runner.loop)
        has_stopped = wait_until_stopped(worker, sqlite_path)
        ended = Ended("drained" if has_stopped and not worker.was_stopped else "stopped")
        ended.has_run_jobs, ended.has_used_attempts = worker.has_run_jobs, worker.has_used_attempts
        if has_stopped and worker.stopped.result():
            send(ended)
            runner.stop()
            return
        worker.abort_stuck_hooks()
    except Error as error:
        ended = _describe_error(error)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    ended.ack_batches = worker.list_unstored_batches()
    _exit_immediately(ended, send)


def _describe_error(error: Error) -> Ended:
    if isinstance(error, ClaimLost):
        return Ended("lost", str(error))
    if isinstance(error, LifespanError):
        logging.getLogger("sendoff").error("%s", error, exc_info=error.__cause__)
    is_transient = isinstance(error, StoreError | LifespanError)
    return Ended("unavailable" if is_transient else "fatal", str(error))


def _exit_immediately(ended: Ended, send: Callable[[ChildMessage], None]) -> NoReturn:
    """Handlers may still be running, and must have ended before their jobs are released."""
    ended.leftover_pids = list_process_trees([os.getpid()])[1:]
    try:
        send(ended)
        logging.shutdown()
        sys.stdout.flush()
    finally:
        os._exit(1)


def _build_queue_layout(config: WorkerConfig) -> QueueLayout:
    layout = QueueLayout(config.concurrency)
    for task, handler in config.handlers.items():
        layout.tasks.setdefault(handler.queue, []).append(task)
    return layout


def _read_current_url(store_url: StoreUrl) -> str | None:
    with suppress(Exception):  # The worker reports this error when it needs a connection.
        return store_url.get_url() if store_url.get_url else None
    return None


def _report_urls(
    store_url: StoreUrl, requested: threading.Event, send: Callable[[ChildMessage], None]
) -> None:
    while True:
        requested.wait(URL_POLL_INTERVAL)
        requested.clear()
        if url := _read_current_url(store_url):
            send(UrlChanged(url))


def _receive_commands(
    channel: Connection,
    worker: Worker,
    url_requested: threading.Event,
    send: Callable[[ChildMessage], None],
) -> None:
    try:
        while True:
            command: Command = json.decode(channel.recv_bytes(), type=Command)
            if isinstance(command, Assignment):
                worker.set_assignment(command)
            elif isinstance(command, UrlRequest):
                url_requested.set()
            else:
                worker.stop(inf if command.grace is None else command.grace)
                send(Stopping())
    except EOFError, OSError:
        os.killpg(os.getpid(), signal.SIGKILL)


def _exit_with_supervisor(parent_death_fd: int) -> None:
    # When the pipe's other end closes, Linux kills this process group even while a handler holds
    # the GIL. On macOS, `_receive_commands` does.
    if sys.platform == "linux":
        fcntl.fcntl(parent_death_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent_death_fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(parent_death_fd, fcntl.F_SETFL, os.O_ASYNC)
    if wait([parent_death_fd], 0):  # It has closed already.
        os._exit(1)

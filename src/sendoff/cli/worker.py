"""The `worker` command."""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, Token, convert

from sendoff.app.options import MAX_CONCURRENCY
from sendoff.cli.child import WorkerOptions, start_logging
from sendoff.cli.options import Flag, Integer, Seconds, Size
from sendoff.cli.probes import serve_probes
from sendoff.core import validation
from sendoff.core.job import MAX_JOB_ID
from sendoff.runtime.extras import require_extra
from sendoff.runtime.resources import count_usable_cpus
from sendoff.supervisor.child import ReplacementLimits
from sendoff.supervisor.supervisor import Supervisor
from sendoff.worker.config import DEFAULT_GRACE

MAX_PROCESS_COUNT = 256
# Each process has its own database connections.
MAX_DEFAULT_DEDICATED_COUNT = 16
MIN_MEMORY_LIMIT = 1_000_000


def _convert_lowercase(annotation: Any, tokens: Sequence[Token]) -> object:
    return convert(annotation, [token.evolve(value=token.value.lower()) for token in tokens])


LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], Parameter(converter=_convert_lowercase)
]


def worker(
    target: Annotated[str, Parameter(name="MODULE:APP", env_var="SENDOFF_APP")],
    /,
    *,
    factory: Flag = False,
    queues: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    processes: Integer = 1,
    max_concurrency: Integer | None = None,
    dedicated_processes: Integer | None = None,
    max_jobs_per_process: Integer | None = None,
    max_memory: Size | None = None,
    drain: Flag = False,
    grace: Seconds = DEFAULT_GRACE,
    reload: Flag = False,
    log_level: LogLevel = "info",
    log_format: Literal["text", "json"] = "text",
    metrics_port: Integer | None = None,
    metrics_host: str = "127.0.0.1",
) -> None:
    """Run jobs, in processes that are restarted if they die.

    Each option can also be set by an environment variable, such as SENDOFF_MAX_MEMORY.

    Parameters
    ----------
    target
        The App's module and attribute, such as shop.tasks:app.
    factory
        APP is a function that returns the App.
    queues
        The queues to serve, separated by commas: names, or patterns such as 'tenant.*'. By
        default, all that have the App's jobs.
    processes
        The number of processes that run handlers.
    max_concurrency
        The most sync handlers that each process runs at once, across all queues. By default 64,
        not counting the queues that declare a concurrency.
    dedicated_processes
        The most processes for tasks with dedicated_process=True. By default one for each CPU, up
        to 16.
    max_jobs_per_process
        Replace a process after this many jobs. Its running jobs finish first.
    max_memory
        Replace a process whose resident memory exceeds this size, such as 512MiB.
    drain
        Run what is due, then exit.
    grace
        The time that running jobs have to finish when the worker is stopped.
    reload
        Restart when a Python file under this directory changes. For development.
    log_level
        The minimum level to log, unless the application configures logging.
    log_format
        The same goes for this. With json, each line is one object.
    metrics_port
        Serve /metrics for Prometheus, /health/live and /health/ready on this port.
    metrics_host
        The address that --metrics-port listens on. 0.0.0.0 accepts remote connections.
    """
    validation.validate_int("--processes", processes, 1, MAX_PROCESS_COUNT)
    if max_concurrency is not None:
        validation.validate_int("--max-concurrency", max_concurrency, 1, MAX_CONCURRENCY)
    if dedicated_processes is None:
        dedicated_processes = min(count_usable_cpus(), MAX_DEFAULT_DEDICATED_COUNT)
    validation.validate_int("--dedicated-processes", dedicated_processes, 1, MAX_PROCESS_COUNT)
    if max_jobs_per_process is not None:
        validation.validate_int("--max-jobs-per-process", max_jobs_per_process, 1, MAX_JOB_ID)
    if max_memory is not None:
        validation.validate_int("--max-memory", max_memory, MIN_MEMORY_LIMIT, sys.maxsize)
    if factory:
        target = f"{target.removesuffix('()')}()"
    grace = validation.validate_duration("--grace", grace)
    if queues is not None:
        queues = [name.strip() for value in queues for name in value.split(",") if name.strip()]
    command = WorkerOptions(
        target, queues, grace, drain, log_level, log_format, max_concurrency
    ).build_command()
    supervisor = Supervisor(
        command,
        processes,
        grace,
        ReplacementLimits(max_jobs_per_process, max_memory),
        max_dedicated_count=dedicated_processes,
        waits_for_reload=reload,
    )
    start_logging(log_level, log_format)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: supervisor.handle_signal())
    # A terminal that closes can send SIGHUP twice. Under nohup it is ignored, and stays so.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: supervisor.request_stop())
    with ExitStack() as stack:
        if reload:
            stack.enter_context(_watch_code(supervisor.request_reload))
        if metrics_port is not None:
            port = validation.validate_int("--metrics-port", metrics_port, 1, 65535)
            stack.enter_context(serve_probes(supervisor, metrics_host, port))
        supervisor.run()


@contextmanager
def _watch_code(on_change: Callable[[], None]) -> Iterator[None]:
    require_extra("--reload", "reload")
    from watchfiles import PythonFilter, watch

    # The supervisor logs each reload itself.
    logging.getLogger("watchfiles").setLevel(logging.WARNING)

    def forward_changes() -> None:
        for _ in watch(Path.cwd(), watch_filter=PythonFilter(), stop_event=stopped):
            on_change()

    stopped = threading.Event()
    thread = threading.Thread(target=forward_changes)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()

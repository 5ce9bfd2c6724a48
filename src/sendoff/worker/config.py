"""A worker's configuration: its handlers, schedules, queues and limits."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from msgspec import Struct

from sendoff.attachments.storage import FileStore
from sendoff.core.codec import Codec
from sendoff.core.history import DEFAULT_POLICY, HistoryPolicy
from sendoff.core.liveness import LEASE_DURATION
from sendoff.core.outcome import TaskPolicy
from sendoff.core.queue import QueueConfig
from sendoff.core.schedules import ScheduleDefinition
from sendoff.runtime.background_service import BackgroundService

if TYPE_CHECKING:
    from sendoff.worker.context import WorkerContext
    from sendoff.worker.lifespans import Lifespan
    from sendoff.worker.process_limits import ProcessLimits
    from sendoff.worker.propagation import ContextPropagator

type Hook = Callable[[], AbstractContextManager[object]]
type ServiceFactory = Callable[[WorkerContext], Sequence[BackgroundService]]

DEFAULT_CONCURRENCY = 20
DEFAULT_GRACE = 25.0


class Handler(Struct, frozen=True):
    """A task's function, wrapped in its codec, and the options with which a worker runs it."""

    queue: str
    codec: Codec
    policy: TaskPolicy
    is_async: bool
    batch_size: int | None
    # If false, a retained job's result is null.
    stores_result: bool
    # The worker only publishes these two, for producers that do not have the task's code.
    priority: int
    idempotency_window: float
    # Entered around the handler, in its thread or asyncio task.
    hooks: tuple[Hook, ...] = ()
    # Whether an async handler has an `AsyncHook`, which its task must await.
    awaits_hooks: bool = False
    # None if no job has a context to restore.
    propagator: ContextPropagator | None = None
    # Whether a batch takes only jobs whose propagated variables are equal.
    separates_contexts: bool = False
    # Whether `sendoff worker` gives each of its jobs a process to itself.
    is_dedicated: bool = False
    is_workflow: bool = False
    history: HistoryPolicy = DEFAULT_POLICY
    aliases: tuple[str, ...] = ()


class WorkerConfig(Struct, frozen=True):
    """The configuration of one worker, built from an App's declarations."""

    handlers: dict[str, Handler]
    concurrency: dict[str, int]
    # Keyed by name, or else by declaration. It is the App's own dict, which can grow at any time.
    schedules: dict[str, ScheduleDefinition]
    # Names and patterns. None selects every queue that has had a job of one of the tasks.
    queues: list[str] | None = None
    grace: float = DEFAULT_GRACE
    # Whether to stop when no job is due.
    drain: bool = False
    # A supervisor runs ordinary jobs and crash-isolated jobs in different processes.
    runs_ordinary: bool = True
    runs_isolated: bool = True
    lease: float = LEASE_DURATION
    # The limit on running sync handlers across all queues. None selects the limiter's default.
    max_concurrency: int | None = None
    files: FileStore | None = None
    # Empty for an unnamed App. Jobs of Apps with other names are never claimed.
    app_name: str = ""
    # Identifies the App to a TaskRegistry that several Apps include.
    app_state: object = None
    # The queue settings that the App declares.
    queue_configs: dict[str, QueueConfig] = {}
    # Whether this process runs the `dedicated_process` tasks, or else the queues that they declare.
    is_dedicated: bool = False
    is_workflow: bool = False
    dedicated_queues: list[str] = []
    process_limits: ProcessLimits | None = None
    lifespans: tuple[Lifespan, ...] = ()
    propagator: ContextPropagator | None = None
    create_services: ServiceFactory = lambda _: ()
    # Takes the names of stored tasks that have no handler, and returns the handlers that it finds.
    discover_handlers: Callable[[list[str]], dict[str, Handler]] = lambda _: {}

    def get_concurrency(self, queue: str) -> int:
        """Return the number of slots that `queue` has in this worker."""
        return 1 if self.is_dedicated else self.concurrency.get(queue, DEFAULT_CONCURRENCY)

    def get_max_batch_size(self, queue: str) -> int:
        """Return the largest `batch_size` among the handlers of `queue`, or 1."""
        # A copy, because the maintenance thread can add a handler at any time.
        handlers = [handler for handler in list(self.handlers.values()) if handler.queue == queue]
        return max((handler.batch_size or 1 for handler in handlers), default=1)

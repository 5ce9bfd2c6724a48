"""The state that a worker shares with its components, background services and handlers."""

import asyncio
from collections.abc import Mapping
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any

from sendoff.core.counters import QueueCounters
from sendoff.runtime.wakeup import WakeupEvent
from sendoff.stores.protocol import Store
from sendoff.worker.config import WorkerConfig
from sendoff.worker.deadline_table import DeadlineTable
from sendoff.worker.heartbeat import WorkerLease
from sendoff.worker.history import HistoryWriter
from sendoff.worker.limiter import ConcurrencyLimiter
from sendoff.worker.metrics import WorkerMetrics
from sendoff.worker.progress import ProgressBuffer
from sendoff.worker.thread_pool import HandlerThreadPool

if TYPE_CHECKING:
    from sendoff.worker.executor import QueueExecutor


class WorkerContext:
    """The shared state of one worker. A supervisor supplies `deadline_table`."""

    # Set by `Worker.start`: the loop of async handlers, and the variables that each job copies.
    loop: asyncio.AbstractEventLoop
    handler_variables: Context

    def __init__(
        self,
        store: Store,
        config: WorkerConfig,
        worker_id: int,
        deadline_table: DeadlineTable | None = None,
    ) -> None:
        self.store = store
        self.config = config
        self.worker_id = worker_id
        # What the lifespans have yielded.
        self.resources: Mapping[str, Any] = {}
        self.is_supervised = deadline_table is not None
        self.deadline_table = deadline_table or DeadlineTable()
        # Wakes the dispatcher thread.
        self.wakeup = WakeupEvent()
        self.lease = WorkerLease(store, worker_id, config.lease, self.wakeup.set)
        self.metrics = WorkerMetrics()
        self.history = HistoryWriter(config)
        self.progress = ProgressBuffer(store, worker_id)
        # Whether the worker has stopped claiming jobs, and waits for the running ones.
        self.is_stopping = False
        self.thread_pool = HandlerThreadPool()
        self.limiter = ConcurrencyLimiter(config, self.wakeup.set)
        self.all_executors: list[QueueExecutor] = []
        # The dispatcher replaces the next two, so that any thread can iterate over them.
        # `executors` omits those of idle queues.
        self.executors: tuple[QueueExecutor, ...] = ()
        # The queues whose concurrency this worker adds to the store's capacity.
        self.served_queues: tuple[str, ...] = ()

    def get_totals(self) -> dict[str, QueueCounters]:
        """Return each queue's counters since the worker started. Thread-safe."""
        return self.metrics.get_totals(self.all_executors.copy())

    def copy_variables(self) -> Context:
        """Return the caller's context variables, with `current_worker` set to this worker."""
        propagator = self.config.propagator
        variables = propagator.copy_without_variables() if propagator else copy_context()
        variables.run(current_worker.set, self)
        return variables


current_worker: ContextVar[WorkerContext] = ContextVar("sendoff.current_worker")

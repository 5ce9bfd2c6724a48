"""The processes that each run one job of a `dedicated_process` task at a time."""

from collections.abc import Mapping
from itertools import count
from math import inf
from time import monotonic

from sendoff.supervisor.process import ChildProcess
from sendoff.worker.quarantine import Assignment

# Every process except the first exits after this many seconds without a job.
IDLE_TIMEOUT = 60.0
# With `--drain`, the first process restarts at this interval while other processes run jobs, since
# one of those may be waiting for a job that it has enqueued.
DRAIN_RESTART_INTERVAL = 5.0


class DedicatedPool:
    """Keeps one process, and adds one whenever all are busy, up to `max_size`.

    A queue's declared concurrency applies once for each of the `replica_count` replicas.
    """

    def __init__(self, max_size: int, replica_count: int) -> None:
        self.max_size = max_size
        self._replica_count = replica_count
        # The number of processes that may serve each queue. Those with the lowest indexes do.
        self._queue_limits: dict[str, int] = {}
        self._processes: dict[int, ChildProcess] = {}
        self._last_busy_at: dict[int, float] = {}
        # With `--drain`: when the first process found no due job, and whether any process has.
        self._drained_at = inf
        self._can_grow = True

    def __bool__(self) -> bool:
        return bool(self._queue_limits)

    def set_queues(self, concurrency: Mapping[str, int | None]) -> None:
        """Set the queues of the dedicated tasks, each with its declared `concurrency` or None."""
        self._queue_limits = {
            queue: limit * self._replica_count if limit else self.max_size
            for queue, limit in concurrency.items()
        }

    def needs_process(self) -> bool:
        """Return whether a process must be started."""
        if 0 not in self._processes:
            return bool(self) and self._drained_at == inf
        size = min(self.max_size, max(self._queue_limits.values(), default=0))
        return (
            self._can_grow
            and len(self._processes) < size
            and all(process.deadline_table.running_count for process in self._processes.values())
        )

    def add_process(self, process: ChildProcess) -> None:
        """Add `process`, which has just been spawned, at the lowest free index."""
        index = next(index for index in count() if index not in self._processes)
        self._processes[index] = process

    def remove_process(self, process: ChildProcess) -> None:
        """Remove `process`, which has exited."""
        index = next(index for index, other in self._processes.items() if other is process)
        del self._processes[index]
        self._last_busy_at.pop(index, None)
        if not process.is_drained:
            self.resume()
            return
        self._can_grow = False
        if index == 0:
            self._drained_at = monotonic()

    def resume(self) -> None:
        """Start processes again after they have drained, because more jobs may be due."""
        self._drained_at, self._can_grow = inf, True

    def rebalance(self) -> None:
        """Start the workers of new processes, and retire the faulty and the idle ones."""
        now = monotonic()
        if now > self._drained_at + DRAIN_RESTART_INTERVAL:
            self.resume()
        for index, process in self._processes.items():
            if not process.is_active or not process.startup:
                continue
            if not process.has_started or process.deadline_table.running_count:
                self._last_busy_at[index] = now
            if not process.startup.dedicated_queues:  # A reload has removed the last such task.
                process.stop(0)
            elif not process.has_started:
                limits = self._queue_limits.items()
                slot_counts = {queue: 0 for queue, limit in limits if index >= limit}
                process.set_assignment(Assignment(False, slot_counts))
            elif (fault := process.describe_fault()) or process.reached_limit:
                process.retire(fault)
            elif index and now > self._last_busy_at[index] + IDLE_TIMEOUT:
                process.retire(None)

"""A worker's counters for each queue, updated once per round trip and never per job."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING

from sendoff.core.claim import ClaimRequest, ClaimResult
from sendoff.core.counters import QueueCounters
from sendoff.worker.task_metrics import TaskMetrics

if TYPE_CHECKING:
    from sendoff.worker.executor import QueueExecutor
    from sendoff.worker.poller import QueuePoller


class WorkerMetrics:
    """Cumulative counters by queue name, and recent counters by task."""

    def __init__(self) -> None:
        # The dispatcher thread writes `counters`, and the maintenance thread `expired_counts`.
        self.counters: defaultdict[str, QueueCounters] = defaultdict(QueueCounters)
        self.expired_counts: Counter[str] = Counter()
        self.tasks = TaskMetrics()
        # For each queue whose last claim left due jobs: the time, and its count of ended jobs.
        self._saturation_samples: dict[str, tuple[float, float]] = {}

    def record_claims(
        self, requests: Sequence[ClaimRequest], results: Sequence[ClaimResult], duration: float
    ) -> None:
        """Count the claims of one round trip, which took `duration` seconds."""
        for request, result in zip(requests, results, strict=True):
            counters = self.counters[request.queue]
            counters.claims += 1
            counters.collisions += result.has_more and not result.jobs and not result.is_limited
            counters.claimed += len(result.jobs)
            counters.wait_seconds += result.total_wait
            counters.store_time += duration / len(requests)

    def record_saturation(self, poller: QueuePoller, now: float) -> None:
        """Measure the throughput of `poller`'s queue while it has more due jobs than slots."""
        counters = self.counters[poller.queue]
        if sample := self._saturation_samples.pop(poller.queue, None):
            sampled_at, ended_count = sample
            counters.saturated_slot_seconds += (now - sampled_at) * poller.executor.concurrency
            counters.ended_while_saturated += counters.ended - ended_count
        if poller.has_more:
            self._saturation_samples[poller.queue] = (now, counters.ended)

    def end_saturation(self, queue: str) -> None:
        """Stop measuring the throughput of `queue`, which has become idle."""
        self._saturation_samples.pop(queue, None)

    def get_totals(self, executors: Iterable[QueueExecutor]) -> dict[str, QueueCounters]:
        """Return a copy of the counters, including those of `executors`. Thread-safe."""
        copies = {queue: copy(counters) for queue, counters in self.counters.copy().items()}
        totals = defaultdict(QueueCounters, copies)
        for executor in executors:
            totals[executor.queue] += QueueCounters(
                runs=executor.finished_count, run_seconds=executor.busy_seconds
            )
        for queue, expired_count in self.expired_counts.copy().items():
            totals[queue] += QueueCounters(dead=expired_count)
        return totals

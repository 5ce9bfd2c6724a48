"""Sums of job counts for the templates, each marked as exact or estimated."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from sendoff.core.job import JobRecord
from sendoff.core.stats import JobCount
from sendoff.core.validation import RESERVED_PREFIX
from sendoff.monitoring.snapshot import StoreSnapshot

_SCHEDULED_PARTS = frozenset({"retrying", "delayed"})


class Total(NamedTuple):
    """A sum of job counts, and whether any of them is an estimate."""

    value: int = 0
    estimated: bool = False


def get_display_state(job: JobRecord) -> str:
    """Return the state of `job`, or a more specific word for it."""
    if job.is_cancelled and job.state == "running":
        return "stopping"
    if job.state == "scheduled":
        return "retrying" if job.attempts else "suspended" if job.workflow_state else "delayed"
    return job.state


def sum_counts(counts: list[JobCount]) -> Total:
    """Add up `counts`, which may cover only some of their queues' tasks."""
    is_estimated = any(count.estimated or count.apportioned for count in counts)
    return Total(sum(count.job_count for count in counts), is_estimated)


def _count_in_states(count: JobCount, states: tuple[str, ...]) -> int:
    if not states or count.state in states:
        return count.job_count
    parts = {"retrying": count.retrying_count, "delayed": count.job_count - count.retrying_count}
    return sum(parts.get(state, 0) for state in states) if count.state == "scheduled" else 0


class JobTotals:
    """Aggregates the job counts of a snapshot. In every method, `queue=None` means all queues."""

    def __init__(self, snapshot: StoreSnapshot) -> None:
        self.snapshot = snapshot

    def list_counts(self, queue: str | None = None) -> list[JobCount]:
        """Return the job counts of `queue` by task and state."""
        return self.snapshot.stats.counts if queue is None else self._counts_by_queue[queue]

    def count_jobs(self, *states: str, queue: str | None = None, task: str | None = None) -> Total:
        """Return the number of jobs of `queue` and `task` in `states`, or in any state.

        The states "retrying" and "delayed" are the two parts of "scheduled".
        """
        counts = self.list_counts(queue) if task is None else self._counts_by_task[task]
        job_count = sum(
            _count_in_states(count, states) for count in counts if queue in (None, count.queue)
        )
        is_split = task is not None or not _SCHEDULED_PARTS.isdisjoint(states)
        stored_states = {"scheduled" if state in _SCHEDULED_PARTS else state for state in states}
        # A sample can miss a task, so the counts of the queue's other tasks matter too.
        is_estimated = any(
            (count.estimated or is_split)
            and (not states or count.state in stored_states)
            and (task in (None, count.task) or task in self._get_queue_tasks(count.queue))
            for count in self._inexact_counts
            if queue in (None, count.queue)
        )
        return Total(job_count, is_estimated)

    def list_tasks(self, queue: str | None = None) -> list[str]:
        """Return the sorted names of the tasks that have or have had jobs in `queue`."""
        queues = self.snapshot.queues if queue is None else [queue]
        tasks = {task for name in queues for task in self._get_queue_tasks(name)}
        return sorted(tasks | {count.task for count in self.list_counts(queue)})

    @property
    def has_estimates(self) -> bool:
        """Whether any count is an estimate."""
        return sum_counts(self.list_counts()).estimated

    @cached_property
    def held_keys(self) -> Total:
        """The number of order keys that dead jobs hold."""
        counts = [count for count in self.list_counts() if count.state == "dead"]
        is_estimated = any(count.estimated or count.apportioned for count in counts)
        return Total(sum(count.head_count for count in counts), is_estimated)

    def get_completion_rate(self, queue: str | None = None) -> float | None:
        """Return the completions per second in the last minute, or None if no worker reported."""
        recent = [self.snapshot.recent_counters[name] for name in self.select_queues(queue)]
        rates = [
            rate
            for counters in recent
            if (rate := counters.get_rate(counters.completions)) is not None
        ]
        return sum(rates) if rates else None

    def select_queues(self, queue: str | None) -> list[str]:
        """Return `[queue]`, or the names of all queues that are not reserved.

        Otherwise a message would count twice: in the outbox, and as its deliveries.
        """
        if queue is not None:
            return [queue]
        return [name for name in self.snapshot.queues if not name.startswith(RESERVED_PREFIX)]

    def _get_queue_tasks(self, queue: str) -> list[str]:
        return self.snapshot.stats.tasks_by_queue.get(queue, [])

    @cached_property
    def _inexact_counts(self) -> list[JobCount]:
        return [count for count in self.list_counts() if count.estimated or count.apportioned]

    @cached_property
    def _counts_by_task(self) -> defaultdict[str, list[JobCount]]:
        return self._group_counts("task")

    @cached_property
    def _counts_by_queue(self) -> defaultdict[str, list[JobCount]]:
        return self._group_counts("queue")

    def _group_counts(self, field: str) -> defaultdict[str, list[JobCount]]:
        groups = defaultdict(list)
        for count in self.snapshot.stats.counts:
            groups[getattr(count, field)].append(count)
        return groups

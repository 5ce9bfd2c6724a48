"""A worker's counters for each task, updated once for each acknowledged batch."""

import random
import threading
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from sendoff.core.claim import Outcome
from sendoff.core.history import HistoryEntry
from sendoff.core.task_counters import TaskCounters

# A task with more successes in one batch has its times sampled, with weights that keep the count.
MAX_SAMPLE_SIZE = 32

_get_task = attrgetter("task")


class TaskMetrics:
    """The counters by task since the last call of `pop_counters`. Thread-safe."""

    def __init__(self) -> None:
        self._counters: defaultdict[str, TaskCounters] = defaultdict(TaskCounters)
        self._lock = threading.Lock()

    def record_successes(self, base_time: float, entries: list[HistoryEntry]) -> None:
        """Count the successful attempts in `entries`, whose times are relative to `base_time`."""
        with self._lock:
            if len(entries) > MAX_SAMPLE_SIZE:
                entries = sorted(entries, key=_get_task)
            for task, group in groupby(entries, _get_task):
                task_entries, counters = list(group), self._counters[task]
                counters.completions += len(task_entries)
                _add_sample(counters, base_time, task_entries)

    def record_outcome(
        self, base_time: float, entry: HistoryEntry, outcome: Outcome | None
    ) -> None:
        """Count the attempt in `entry`. `outcome` is None if `complete(tx=...)` ended its job."""
        with self._lock:
            counters = self._counters[entry.task]
            counters.completions += outcome is None or outcome.state == "done"
            counters.failures += outcome is not None and outcome.error is not None
            counters.dead += outcome is not None and outcome.state == "dead"
            # A job that expired or crashed has no attempt to measure.
            if entry.run_time:
                _add_times(counters, base_time, entry, 1)

    def pop_counters(self) -> dict[str, TaskCounters]:
        """Return the counters, and reset them."""
        with self._lock:
            counters, self._counters = self._counters, defaultdict(TaskCounters)
        return counters


def _add_sample(counters: TaskCounters, base_time: float, entries: Sequence[HistoryEntry]) -> None:
    """Add the times of one random entry from each run of consecutive `entries`."""
    stride = -(-len(entries) // MAX_SAMPLE_SIZE)
    for start in range(0, len(entries), stride):
        weight = min(stride, len(entries) - start)
        _add_times(counters, base_time, entries[start + int(random.random() * weight)], weight)


def _add_times(counters: TaskCounters, base_time: float, entry: HistoryEntry, weight: int) -> None:
    due_at = entry.created_at / 1e6 + (entry.details.due_after if entry.details else 0)
    counters.wait.add_duration(max(0, base_time + entry.started_after / 1e6 - due_at), weight)
    counters.run.add_duration(entry.run_time / 1e6, weight)

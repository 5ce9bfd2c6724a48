"""A Prometheus collector. Its metrics describe the whole store, in any process that serves them."""

import threading
from collections.abc import Callable, Iterator
from heapq import nlargest
from time import monotonic

from msgspec.structs import asdict
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sendoff.core.job import JOB_STATES
from sendoff.core.task_counters import Histogram, TaskCounters
from sendoff.errors import Error
from sendoff.monitoring.partitions import is_blocked
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.monitoring.task_statistics import read_task_totals
from sendoff.stores.protocol import Store

CACHE_DURATION = 1.0
# Bounds the values of the `partition` label in one scrape, across all queues.
MAX_EXPORTED_PARTITIONS = 100

# The metric name and description for each field of QueueCounters.
_QUEUE_COUNTERS = {
    "arrivals": ("arrivals", "Jobs that were enqueued or re-run."),
    "completions": ("completions", "Jobs that succeeded."),
    "failures": ("failures", "Attempts that failed."),
    "dead": ("deaths", "Jobs that were dead-lettered."),
    "shed": ("shed", "Jobs that a full queue dropped."),
    "refused": ("refused", "Jobs that a full queue rejected."),
    "claimed": ("claimed", "Jobs that workers claimed."),
    "wait_seconds": ("wait_seconds", "Total time for which claimed jobs had been ready."),
    "runs": ("runs", "Attempts that ended."),
    "run_seconds": ("run_seconds", "Total duration of the attempts that ended."),
}
# The same for the counters and the histograms of TaskCounters.
_TASK_COUNTERS = {
    "completions": ("task_completions", "The task's jobs that succeeded."),
    "failures": ("task_failures", "The task's attempts that failed."),
    "dead": ("task_deaths", "The task's jobs that a worker dead-lettered."),
}
_TASK_HISTOGRAMS = {
    "wait": ("task_wait_seconds", "The time from an attempt's due time to its start."),
    "run": ("task_run_seconds", "The duration of an attempt."),
}
# The metric name and description for each field of QueueStatus.
_QUEUE_GAUGES = {
    "oldest_age": ("queue_lag_seconds", "The age of the oldest job that is due."),
    "held_keys": ("queue_held_keys", "Order keys that dead jobs hold."),
    "paused": ("queue_paused", "Whether the queue is paused."),
    "capacity": ("queue_capacity", "The queue's capacity, or 0 if it is unbounded."),
    "estimated": ("queue_estimated", "Whether the queue's job counts are estimates."),
}
_PARTITION_LABELS = ("queue", "partition")
_DUPLICATES = ("sendoff_duplicate_messages", "Messages that were discarded as duplicates.")
# The description and label names of every gauge.
_GAUGE_FAMILIES = {
    "store_up": ("Whether the store is reachable.", ()),
    "jobs": ("Stored jobs.", ("queue", "state")),
    **{name: (description, ("queue",)) for name, description in _QUEUE_GAUGES.values()},
    "queue_workers": ("Live worker processes that serve the queue.", ("queue",)),
    "partition_jobs": ("A partition's ready or running jobs.", (*_PARTITION_LABELS, "state")),
    "partition_lag_seconds": ("The age of the partition's next ready job.", _PARTITION_LABELS),
    "partition_paused": ("Whether the partition is paused.", _PARTITION_LABELS),
    "partition_throttled": ("Whether the partition is at one of its limits.", _PARTITION_LABELS),
    "workers": ("Live worker processes.", ()),
    "messages": ("Messages by delivery status.", ("passage",)),
    "bus_up": ("Whether the bus connection is up.", ("system", "role")),
}


class StoreCollector(Collector):
    """Exports the metrics of the store that `get_store` returns."""

    def __init__(self, get_store: Callable[[], Store | None]) -> None:
        self._get_store = get_store
        self._metrics: list[Metric] = []
        self._expires_at = 0.0
        self._lock = threading.Lock()

    def describe(self) -> list[Metric]:
        """List the metrics without querying the store. A registry filters `name[]` by these."""
        counters = [
            CounterMetricFamily(f"sendoff_{name}", description)
            for name, description in _QUEUE_COUNTERS.values()
        ]
        gauges = [_build_gauge(name, {}) for name in _GAUGE_FAMILIES]
        return [*gauges, *counters, *_build_task_metrics({}), CounterMetricFamily(*_DUPLICATES)]

    def collect(self) -> list[Metric]:
        """Return the metrics, querying the store at most once per `CACHE_DURATION` seconds."""
        with self._lock:
            if monotonic() >= self._expires_at:
                try:
                    store = self._get_store()
                    metrics = list(_build_metrics(StoreSnapshot(store))) if store else []
                except Error:
                    metrics = []
                self._metrics = [_build_gauge("store_up", {(): bool(metrics)}), *metrics]
                self._expires_at = monotonic() + CACHE_DURATION
            return self._metrics


def _build_metrics(snapshot: StoreSnapshot) -> Iterator[Metric]:
    queues = snapshot.queues
    job_counts = {
        (name, state): getattr(queue, state)
        for name, queue in queues.items()
        for state in JOB_STATES
    }
    yield _build_gauge("jobs", job_counts)
    for field, (metric_name, _) in _QUEUE_GAUGES.items():
        values = {(name,): getattr(queue, field) or 0 for name, queue in queues.items()}
        yield _build_gauge(metric_name, values)
    yield from _build_partition_metrics(snapshot)
    worker_counts = {(name,): len(snapshot.list_queue_workers(name)) for name in queues}
    yield _build_gauge("queue_workers", worker_counts)
    yield _build_gauge("workers", {(): len(snapshot.live_workers)})
    for field, (metric_name, description) in _QUEUE_COUNTERS.items():
        counter = CounterMetricFamily(f"sendoff_{metric_name}", description, labels=["queue"])
        for name, total in snapshot.total_counters.items():
            counter.add_metric([name], getattr(total, field))
        yield counter
    yield from _build_task_metrics(read_task_totals(snapshot.store))
    messages = snapshot.messages
    message_counts = {
        (status,): count for status, count in asdict(messages).items() if type(count) is int
    }
    yield CounterMetricFamily(*_DUPLICATES, message_counts.pop(("duplicates",)))
    yield _build_gauge("messages", message_counts)
    link_states: dict[tuple[str, str], bool] = {}
    for link in messages.links:  # A system has one more link for each queue that it consumes.
        labels = (link.system, link.role)
        link_states[labels] = link_states.get(labels, True) and link.state == "connected"
    yield _build_gauge("bus_up", link_states)


def _build_task_metrics(totals: dict[str, TaskCounters]) -> Iterator[Metric]:
    for field, (metric_name, description) in _TASK_COUNTERS.items():
        counter = CounterMetricFamily(f"sendoff_{metric_name}", description, labels=["task"])
        for task, counters in totals.items():
            counter.add_metric([task], getattr(counters, field))
        yield counter
    for field, (metric_name, description) in _TASK_HISTOGRAMS.items():
        family = HistogramMetricFamily(f"sendoff_{metric_name}", description, labels=["task"])
        for task, counters in totals.items():
            histogram: Histogram = getattr(counters, field)
            buckets = [
                (floatToGoString(bound), count)  # type: ignore[no-untyped-call]
                for bound, count in histogram.list_cumulative_counts()
            ]
            family.add_metric([task], buckets, histogram.total_seconds)
        yield family


def _build_partition_metrics(snapshot: StoreSnapshot) -> Iterator[Metric]:
    exported = nlargest(
        MAX_EXPORTED_PARTITIONS,
        snapshot.partitions,
        key=lambda partition: (is_blocked(partition), partition.paused, partition.ready),
    )
    partitions = {(partition.queue, partition.key): partition for partition in exported}
    job_counts = {
        (*labels, state): getattr(partition, state)
        for labels, partition in partitions.items()
        for state in ("ready", "running")
    }
    yield _build_gauge("partition_jobs", job_counts)
    lags = {labels: partition.oldest_age or 0 for labels, partition in partitions.items()}
    yield _build_gauge("partition_lag_seconds", lags)
    paused = {labels: partition.paused for labels, partition in partitions.items()}
    yield _build_gauge("partition_paused", paused)
    throttled = {labels: bool(partition.throttled_by) for labels, partition in partitions.items()}
    yield _build_gauge("partition_throttled", throttled)


def _build_gauge[Labels: tuple[str, ...], Value: float](
    name: str, values: dict[Labels, Value]
) -> Metric:
    description, label_names = _GAUGE_FAMILIES[name]
    gauge = GaugeMetricFamily(f"sendoff_{name}", description, labels=label_names)
    for label_values, value in values.items():
        gauge.add_metric(label_values, value)
    return gauge

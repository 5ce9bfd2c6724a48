"""A Prometheus collector of one hub process's counters, and of each system's state."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sendoff.errors import Error
from sendoff.hub.service import Hub
from sendoff.monitoring.hub_status import SystemStatus, list_system_statuses, read_registry
from sendoff.monitoring.snapshot import StoreSnapshot

# The metric name and description for each field of SystemStatus.
_STATUS_GAUGES = {
    "waiting_count": ("backlog_events", "Events that the system has yet to acknowledge."),
    "oldest_age": ("backlog_age_seconds", "The age of the oldest event that waits for the system."),
    "dead_count": ("dead_letters", "Dead letters in the system's queue."),
    "sent_waiting_count": ("source_backlog_events", "Pending deliveries of the system's events."),
}


class HubCollector(Collector):
    """Exports the `sendoff_hub_` metrics of `hub`."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def describe(self) -> list[Metric]:
        """List the metrics without querying the store. A registry filters `name[]` by these."""
        return [*self._build_counters(), *self._build_gauges([])]

    def collect(self) -> list[Metric]:
        """Return the metrics. While the store is unavailable, the gauges have no samples."""
        statuses = []
        with suppress(Error):
            snapshot = StoreSnapshot(self._hub.database.store)
            statuses = list_system_statuses(snapshot, read_registry(snapshot))
        return [*self._build_counters(), *self._build_gauges(statuses)]

    def _build_counters(self) -> Iterator[Metric]:
        counters = self._hub.counters
        yield _build_counter(
            "requests", "HTTP responses.", ("system", "operation", "status"), counters.requests
        )
        yield _build_counter(
            "published_events", "Published events.", ("system", "status"), counters.published_events
        )
        yield _build_counter(
            "delivered_events", "Deliveries of events.", ("system",), counters.delivered_events
        )
        yield _build_counter(
            "acknowledged_events", "Acknowledged events.", ("system",), counters.acknowledged_events
        )

    def _build_gauges(self, statuses: list[SystemStatus]) -> Iterator[Metric]:
        def build_gauge(name: str, description: str, values: list[float]) -> Metric:
            gauge = GaugeMetricFamily(
                f"sendoff_hub_{name}", description, labels=("company", "system")
            )
            for status, value in zip(statuses, values, strict=True):
                gauge.add_metric((status.system.company, status.system.name), value)
            return gauge

        for field, (name, description) in _STATUS_GAUGES.items():
            yield build_gauge(name, description, [getattr(row, field) or 0 for row in statuses])
        if quotas := self._hub.attachments.quotas:
            yield build_gauge(
                "upload_bytes",
                "The size of the system's stored files.",
                [quotas.get_stored_bytes(status.system.name) for status in statuses],
            )
            yield build_gauge(
                "upload_quota_bytes",
                "The system's upload quota.",
                [quotas.get_quota(status.system) for status in statuses],
            )


def _build_counter[Key](
    name: str, description: str, label_names: tuple[str, ...], counts: Mapping[Key, int]
) -> Metric:
    counter = CounterMetricFamily(f"sendoff_hub_{name}", description, labels=label_names)
    # The copy is atomic, and the event loop changes `counts` in another thread.
    for key, count in dict(counts).items():
        counter.add_metric([*map(str, key if isinstance(key, tuple) else [key])], count)
    return counter

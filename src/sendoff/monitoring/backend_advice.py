"""Advises a larger backend when workers measure high contention on the current one."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from sendoff.core.counters import QueueCounters
from sendoff.monitoring.checks.finding import Finding
from sendoff.monitoring.formatting import format_count, format_number
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.monitoring.timeseries import get_resolution, sum_periods

type Advice = Literal["stay", "postgresql", "broker"]

DAY = 86400
MAX_CONTENTION = 0.5
# The smallest divisors of the contention ratios, so that a short spike does not trigger advice.
MIN_SERVED_SECONDS = 600
MIN_CLAIM_COUNT = 600


class _BackendProfile(NamedTuple):
    """A backend's description, its load threshold and the advice for exceeding it."""

    location: str
    # Jobs per second. Below this sustained rate, high store latency is not attributed to the load.
    min_sustained_rate: int
    upgrade: Advice


_BACKENDS = {
    "memory": _BackendProfile("in memory", 100, "postgresql"),
    "sqlite": _BackendProfile("on SQLite", 10, "postgresql"),
    "postgresql": _BackendProfile("on PostgreSQL", 100, "broker"),
}
_REMEDIES = {
    "postgresql": "Move to PostgreSQL",
    "broker": "Move the busiest queues or subscribers to a separate database, and connect the "
    "Apps with bus=",
}


class BackendAdvice(Struct):
    """The load of the last day, and whether the current backend is sufficient for it."""

    advice: Advice
    summary: str
    jobs_per_day: float
    # Jobs per second in the busiest interval between two rollups, which is a few seconds long.
    peak_rate: float
    # The fraction of workers' time spent on the store, or of their claims lost to each other.
    contention: float
    write_share: float | None


def get_backend_advice(snapshot: StoreSnapshot) -> BackendAdvice:
    """Measure the last day's load and contention, and derive the advice."""
    periods = snapshot.read_periods(DAY)
    queue_counters = sum_periods(periods).values()
    total = sum(queue_counters, QueueCounters())
    # Arrivals detected after a gap in sampling have no known rate, so they are excluded.
    arrival_counts = (
        sum(point.counters.observed_arrivals for point in period.queues.values())
        for period in periods
    )
    sustained_rate = max(arrival_counts, default=0) / get_resolution(DAY)
    peak_rate = max([sustained_rate, *(period.peak_rate for period in periods)])
    served_seconds = max((counters.served_seconds for counters in queue_counters), default=0)
    store_time_ratio = total.store_time / max(served_seconds, MIN_SERVED_SECONDS)
    collision_ratio = total.collisions / max(total.claims, MIN_CLAIM_COUNT)
    contention = min(1, max(store_time_ratio, collision_ratio))

    backend = _BACKENDS[snapshot.health.kind]
    result = BackendAdvice(
        "stay", "", total.arrivals, peak_rate, contention, snapshot.health.write_share
    )
    if contention > MAX_CONTENTION and sustained_rate > backend.min_sustained_rate:
        result.advice = backend.upgrade
        result.summary = f"{_describe_contention(result)}. {_REMEDIES[result.advice]}."
    else:
        result.summary = (
            f"Stay {backend.location}: no broker is needed for {_describe_load(result)}."
        )
    return result


def check_backend(advice: BackendAdvice) -> Iterator[Finding]:
    """Yield a warning if `advice` recommends another backend."""
    if advice.advice != "stay":
        yield Finding("backend", "warning", _describe_contention(advice), _REMEDIES[advice.advice])


def _describe_load(advice: BackendAdvice) -> str:
    return (
        f"{format_count(advice.jobs_per_day, 'job')} in the last day, "
        f"{format_number(advice.peak_rate)} a second at the peak"
    )


def _describe_contention(advice: BackendAdvice) -> str:
    return (
        f"With {_describe_load(advice)}, workers lose {advice.contention:.0%} of their time or "
        "their claims to contention"
    )

"""Estimates the concurrency that a queue needs, and the time to clear its backlog.

By Little's law, the mean number of busy slots is the arrival rate times the run time.
"""

from collections.abc import Sequence
from itertools import pairwise, takewhile
from math import ceil, inf

from msgspec import Struct

from sendoff.core.counters import QueueCounters
from sendoff.core.queue import QueueStatus
from sendoff.monitoring.formatting import format_duration, format_number, format_precise_duration
from sendoff.monitoring.partitions import count_blocked_jobs
from sendoff.monitoring.snapshot import RATE_WINDOW, StoreSnapshot
from sendoff.monitoring.timeseries import DataPoint, Sample

# The estimate uses the first window that meets both of the following minimums.
WINDOWS = (RATE_WINDOW, 600.0, 3600.0, 86400.0)
MIN_RUNS_PER_WINDOW = 4
MIN_ENDED_JOBS = 5
# No rate is computed from a shorter observation.
MIN_OBSERVED_SECONDS = 1.5
# A burst has this many times the arrival rate of the other samples. While a burst of more than
# MAX_BURST_SAMPLES continues, it is treated as the new rate.
BURST_RATE_FACTOR = 4
MAX_BURST_SAMPLES = 2
# From this run time in seconds, a worker's overhead between jobs is negligible.
LONG_RUN_TIME = 0.5
# Above this mean utilization of the slots, wait times increase steeply.
TARGET_UTILIZATION = 0.8


class CapacityEstimate(Struct):
    """One queue's demand and throughput. Rates are in jobs per second."""

    queue: str
    arrival_rate: float
    # The slot-seconds per job, including failed attempts.
    run_time: float
    concurrency: int
    concurrency_needed: int
    # The maximum throughput of the current workers.
    service_rate: float
    backlog: int
    # The seconds until the backlog is cleared, or None if it never is.
    catch_up: float | None
    # The ready jobs that wait for their partition's limit or pause. They are not in `backlog`.
    partition_backlog: int

    @property
    def summary(self) -> str:
        """The estimate as text, without a final period."""
        if self.partition_backlog and self.backlog <= self.concurrency:
            return (
                f"Its backlog of {self.partition_backlog:,} waits for throttled or paused "
                "partitions, and not for workers"
            )
        demand = (
            f"{format_number(self.arrival_rate)} jobs arrive a second and each runs for "
            f"{format_precise_duration(self.run_time)}, which needs a concurrency of "
            f"{self.concurrency_needed:,}; it has {self.concurrency:,}"
        )
        if not self.backlog:
            return f"{demand}, and no backlog"
        forecast = (
            "never clears"
            if self.catch_up is None
            else f"clears in about {format_duration(self.catch_up)}"
        )
        return (
            f"{demand}. At {format_number(self.service_rate)} a second, "
            f"the backlog of {self.backlog:,} {forecast}"
        )


def estimate_capacity(snapshot: StoreSnapshot, queue: QueueStatus) -> CapacityEstimate | None:
    """Return the estimate for `queue`, or None unless workers have recently run its jobs."""
    slot_count = snapshot.count_slots(queue.name)
    has_jobs = queue.ready or queue.waiting or queue.running
    if not slot_count or queue.paused:
        return None
    if not (has_jobs or snapshot.recent_counters[queue.name].runs):
        return None
    counters, samples = _read_measurements(snapshot, queue.name)
    arrival_rate = _estimate_arrival_rate([sample for sample in samples if sample.observed_seconds])
    if arrival_rate is None or not (counters.ended and counters.runs):
        return None
    attempts_per_job = max(1, (counters.completions + counters.failures) / counters.ended)
    run_time = counters.run_seconds / counters.runs * attempts_per_job
    backlog = queue.ready + (queue.waiting if _are_keys_advancing(snapshot, queue) else 0)
    concurrency = min(slot_count, queue.global_concurrency or slot_count)
    if blocked_count := count_blocked_jobs(snapshot, queue, concurrency):
        # The jobs behind order keys are assumed to be distributed like the ready ones.
        backlog = backlog * (queue.ready - blocked_count) // queue.ready
    rate_limit = snapshot.stats.settings.get(queue.name, {}).get("refill") or inf
    service_rate = min(concurrency / max(run_time, 1e-5), rate_limit)
    is_key_bound = backlog > queue.ready and queue.ready < concurrency
    is_short = run_time < LONG_RUN_TIME
    if is_key_bound or (is_short and (queue.rate or concurrency < slot_count)):
        # Slots are not the bottleneck, so use the measured throughput.
        service_rate = min(service_rate, _measure_backlog_throughput(samples) or inf)
    elif (
        is_short
        and counters.ended_while_saturated
        and counters.saturated_slot_seconds >= slot_count
    ):
        rate_per_slot = counters.ended_while_saturated / counters.saturated_slot_seconds
        service_rate = min(service_rate, rate_per_slot * slot_count)
    net_rate = service_rate - arrival_rate
    catch_up = 0 if not backlog else (backlog + queue.running) / net_rate if net_rate > 0 else None
    needed = max(1, ceil(arrival_rate * run_time / TARGET_UTILIZATION))
    return CapacityEstimate(
        queue.name,
        arrival_rate,
        run_time,
        concurrency,
        needed,
        service_rate,
        backlog,
        catch_up,
        blocked_count,
    )


def _read_measurements(snapshot: StoreSnapshot, queue: str) -> tuple[QueueCounters, list[Sample]]:
    points: list[DataPoint] = []
    for window in WINDOWS:
        periods = snapshot.read_periods(window)
        points = [period.queues[queue] for period in periods if queue in period.queues]
        counters = sum((point.counters for point in points), QueueCounters())
        min_window = (counters.mean_run or 0) * MIN_RUNS_PER_WINDOW
        if counters.ended >= MIN_ENDED_JOBS and window >= min_window:
            break
    samples = [
        sample
        for point in points
        for sample in point.samples or [Sample.from_counters(point.counters, point.depth)]
    ]
    return counters, samples


def _estimate_arrival_rate(samples: Sequence[Sample]) -> float | None:
    """Return the arrival rate without a single burst, whose jobs are already in the backlog."""
    if sum(sample.observed_seconds for sample in samples) < MIN_OBSERVED_SECONDS:
        return None
    mean_rate = _get_mean_rate(samples)
    if mean_rate and len(samples) <= MAX_BURST_SAMPLES:
        return None
    indexes = [
        index for index, sample in enumerate(samples) if _get_mean_rate([sample]) > mean_rate
    ]
    if not indexes or len(indexes) == len(samples) or indexes[-1] - indexes[0] >= len(indexes):
        return mean_rate
    start, stop = indexes[0], indexes[-1] + 1
    before, burst, after = samples[:start], samples[start:stop], samples[stop:]
    other_samples = [*before, *after]
    if _get_mean_rate(burst) <= BURST_RATE_FACTOR * _get_mean_rate(other_samples):
        return mean_rate
    if len(burst) > MAX_BURST_SAMPLES and not after:
        return _get_mean_rate(burst)
    # The adjacent samples may contain the first and last jobs of the burst.
    distant_samples = [*before[:-1], *after[1:]] or other_samples
    return min(_get_mean_rate(other_samples), _get_mean_rate(distant_samples))


def _get_mean_rate(samples: Sequence[Sample]) -> float:
    offered_count = sum(sample.offered for sample in samples)
    return offered_count / sum(sample.observed_seconds for sample in samples)


def _measure_backlog_throughput(samples: Sequence[Sample]) -> float:
    """Return the throughput over the latest samples that began and ended with a backlog."""
    pairs = takewhile(lambda pair: pair[0].backlog and pair[1].backlog, pairwise(reversed(samples)))
    backlog_samples = [later for later, _ in pairs if later.observed_seconds]
    seconds = sum(sample.observed_seconds for sample in backlog_samples)
    return sum(sample.ended for sample in backlog_samples) / (seconds or inf)


def _are_keys_advancing(snapshot: StoreSnapshot, queue: QueueStatus) -> bool:
    """Return False if waiting jobs are blocked by dead or retrying jobs instead of by slots."""
    retrying_count = sum(
        count.head_count
        for count in snapshot.stats.counts
        if (count.queue, count.state) == (queue.name, "scheduled")
    )
    return not queue.held_keys and retrying_count <= queue.ready + queue.running

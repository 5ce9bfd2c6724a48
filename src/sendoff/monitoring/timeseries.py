"""Stores each queue's counters as a time series in the store's metadata, at three resolutions.

Workers submit reports. The holder of the rollup lease merges them with current job counts.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from random import sample
from typing import Protocol, Self

from msgspec import Struct, json

from sendoff.core.arrivals import ArrivalState, estimate_arrivals
from sendoff.core.counters import QueueCounters
from sendoff.core.job import UNSTARTED_STATES, JobFilter
from sendoff.core.queue import QueueStatus
from sendoff.core.stats import extrapolate_counts
from sendoff.core.validation import RESERVED_PREFIX
from sendoff.monitoring.task_statistics import merge_task_reports
from sendoff.stores.roles import JobAdmin, LeaseStore, MetadataStore

SECTION = "history"
# The seconds per period, and the number of periods retained: an hour, two days and 400 days.
RESOLUTIONS = {10: 360, 600: 288, 86400: 400}
# A rollup runs every few seconds, so its limit for exact counts is lower than a command's.
ROLLUP_EXACT_COUNT_LIMIT = 20_000
NEW_JOB_SAMPLE_SIZE = 200
MIN_SAMPLE_SECONDS = 1.0
ROLLUP_LEASE_DURATION = 10.0

_ROLLUP_LEASE = f"{RESERVED_PREFIX}{SECTION}"
# Stored keys. They sort in this order, so one range read returns the state and the reports.
_STATE_KEY = "books"
_REPORT_PREFIX = "books+"
_REPORTS_END = "books,"


class RollupStore(MetadataStore, LeaseStore, JobAdmin, Protocol):
    """The store roles that a rollup uses."""


class Sample(Struct, array_like=True):
    """One queue's activity between two rollups. `offered` counts arrivals and shed jobs."""

    observed_seconds: float
    offered: float
    ended: float
    backlog: int

    @classmethod
    def from_counters(cls, counters: QueueCounters, backlog: int) -> Self:
        """Build the sample for the interval that `counters` covers."""
        offered = counters.observed_arrivals + counters.shed
        return cls(round(counters.observed_seconds, 3), offered, counters.ended, backlog)


# `rename` gives the keys under which the fields are stored, here and in `_RollupState`.
class DataPoint(Struct, omit_defaults=True, rename={"counters": "tally", "samples": "steps"}):
    """One queue's counters in one period, with its last depth and oldest due job's age (`lag`)."""

    counters: QueueCounters
    depth: int = 0
    lag: float = 0
    # Only at the finest resolution. They distinguish a burst from a sustained rate.
    samples: list[Sample] = []


class Period(Struct):
    """The data points of all queues for the interval that begins at `start`."""

    start: int
    queues: dict[str, DataPoint] = {}
    # The highest result of `_get_job_rate` among the period's rollups.
    peak_rate: float = 0


class _RollupState(Struct, rename={"arrivals": "marks", "open_periods": "latest"}):
    """The state that is stored between rollups: arrivals, totals and open periods."""

    arrivals: ArrivalState
    totals: dict[str, QueueCounters] = {}
    # By resolution.
    open_periods: dict[int, Period] = {}


def submit_counters(store: MetadataStore, counters: Mapping[str, QueueCounters]) -> None:
    """Store a report of counter increments by queue, for the next rollup to merge."""
    key = _REPORT_PREFIX + secrets.token_hex(8)
    store.write_entries(SECTION, {key: json.encode(counters).decode()})


def run_rollup(store: RollupStore, min_interval: float) -> bool:
    """Merge the submitted reports into the time series, and return True.

    Returns False if a rollup ran in the last `min_interval` seconds, or the lease is held.
    """
    section = store.read_entries(SECTION, _STATE_KEY, _REPORT_PREFIX)
    if abs(section.now - _decode_state(section.entries).arrivals.sampled_at) < min_interval:
        return False
    holder_id = secrets.randbits(53)
    if not store.acquire_lease(_ROLLUP_LEASE, holder_id, ROLLUP_LEASE_DURATION):
        return False
    try:
        _merge_reports(store)
        merge_task_reports(store)
    finally:
        store.release_lease(_ROLLUP_LEASE, holder_id)
    return True


def get_resolution(duration: float) -> int:
    """Return the finest resolution that is retained for at least `duration` seconds."""
    candidates = (seconds for seconds, count in RESOLUTIONS.items() if seconds * count >= duration)
    return min(candidates, default=max(RESOLUTIONS))


def read_periods(store: MetadataStore, resolution: int, since: float) -> list[Period]:
    """Return the periods from `since`, oldest first. Those in which no worker ran are absent."""
    first_key = _build_period_key(resolution, int(since // resolution * resolution))
    entries = store.read_entries(SECTION, first_key, f"{resolution};").entries
    periods = [json.decode(entries[key], type=Period) for key in sorted(entries)]
    open_period = _read_state(store).open_periods.get(resolution)
    if open_period and open_period.start + resolution > since:
        periods = [period for period in periods if period.start != open_period.start]
        periods.append(open_period)
    return periods


def read_totals(store: MetadataStore) -> dict[str, QueueCounters]:
    """Return each queue's counters since the store was created."""
    return _read_state(store).totals


def sum_periods(periods: Iterable[Period]) -> defaultdict[str, QueueCounters]:
    """Return each queue's counters, summed over `periods`."""
    sums: defaultdict[str, QueueCounters] = defaultdict(QueueCounters)
    for period in periods:
        for queue, point in period.queues.items():
            sums[queue] += point.counters
    return sums


def _merge_reports(store: RollupStore) -> None:
    entries = store.read_entries(SECTION, _STATE_KEY, _REPORTS_END).entries
    state, stats = _decode_state(entries), store.get_stats(ROLLUP_EXACT_COUNT_LIMIT)
    reported: defaultdict[str, QueueCounters] = defaultdict(QueueCounters)
    for key in entries.keys() - {_STATE_KEY}:
        for queue, counters in json.decode(entries[key], type=dict[str, QueueCounters]).items():
            reported[queue] += counters
    ended_counts = {queue: counters.ended for queue, counters in reported.items()}
    state.arrivals, arrivals = estimate_arrivals(
        state.arrivals, stats, ended_counts, partial(_estimate_pending_jobs, store)
    )
    changes: dict[str, str | None] = dict.fromkeys(entries)
    job_rate = _get_job_rate([counters + reported[queue] for queue, counters in arrivals.items()])
    for resolution in RESOLUTIONS:
        changes |= _rotate_period(store, state, resolution, stats.now)
        period = state.open_periods[resolution]
        period.peak_rate = max(period.peak_rate, job_rate)
    for status in stats.build_queue_statuses():
        counters = arrivals.get(status.name, QueueCounters()) + reported[status.name]
        state.totals[status.name] = state.totals.get(status.name, QueueCounters()) + counters
        for resolution, period in state.open_periods.items():
            point = period.queues.setdefault(status.name, DataPoint(QueueCounters()))
            _update_point(point, counters, status, add_sample=resolution == min(RESOLUTIONS))
    store.write_entries(SECTION, changes | {_STATE_KEY: json.encode(state).decode()})


def _get_job_rate(queue_counters: list[QueueCounters]) -> float:
    """Return the jobs per second that arrived or ended, whichever is higher.

    A burst that is enqueued while no worker runs has no arrival rate, but has a rate of ending.
    """
    return max(
        sum(counters.get_rate(counters.observed_arrivals) or 0 for counters in queue_counters),
        sum(counters.get_rate(counters.ended) or 0 for counters in queue_counters),
    )


def _estimate_pending_jobs(store: JobAdmin, job_ids: range) -> dict[str, float]:
    """Estimate from a random sample how many of `job_ids` are unfinished in each queue."""
    sample_ids = sample(job_ids, min(len(job_ids), NEW_JOB_SAMPLE_SIZE))
    job_filter = JobFilter(ids=sample_ids, states=(*UNSTARTED_STATES, "running"), preview_only=True)
    jobs = store.list_jobs(job_filter) if sample_ids else []
    return extrapolate_counts((job.queue for job in jobs), len(sample_ids), len(job_ids))


def _update_point(
    point: DataPoint, counters: QueueCounters, status: QueueStatus, *, add_sample: bool
) -> None:
    backlog = status.ready + status.waiting
    point.counters += counters
    point.depth, point.lag = backlog + status.running + status.scheduled, status.oldest_age or 0
    if not add_sample:
        return
    if point.samples and counters.observed_seconds < MIN_SAMPLE_SECONDS:
        previous = point.samples.pop()
        counters += QueueCounters(
            arrivals=previous.offered,
            completions=previous.ended,
            observed_seconds=previous.observed_seconds,
        )
    point.samples.append(Sample.from_counters(counters, backlog))


def _rotate_period(
    store: MetadataStore, state: _RollupState, resolution: int, now: float
) -> dict[str, str | None]:
    """Open the period that contains `now`, unless it is open.

    Returns the metadata changes that store the previous period and delete the expired ones.
    """
    start, previous = int(now // resolution * resolution), state.open_periods.get(resolution)
    if previous and previous.start == start:
        return {}
    state.open_periods[resolution] = Period(start)
    oldest_key = _build_period_key(resolution, start - resolution * RESOLUTIONS[resolution])
    expired_entries = store.read_entries(SECTION, f"{resolution}:", oldest_key).entries
    changes: dict[str, str | None] = dict.fromkeys(expired_entries)
    if previous:
        changes[_build_period_key(resolution, previous.start)] = json.encode(previous).decode()
    return changes


def _read_state(store: MetadataStore) -> _RollupState:
    return _decode_state(store.read_entries(SECTION, _STATE_KEY, _REPORT_PREFIX).entries)


def _decode_state(entries: Mapping[str, str]) -> _RollupState:
    if _STATE_KEY not in entries:
        return _RollupState(ArrivalState())
    return json.decode(entries[_STATE_KEY], type=_RollupState)


def _build_period_key(resolution: int, start: int) -> str:
    return f"{resolution}:{max(start, 0):012}"

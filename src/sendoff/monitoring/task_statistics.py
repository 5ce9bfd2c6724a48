"""Stores each task's counters in the store's metadata: in total, and at three resolutions.

Workers submit reports, and the holder of the rollup lease merges them. Each task has an entry of
its own in each period, so that a rollup rewrites only the tasks that have run.
"""

import secrets
from collections import defaultdict
from collections.abc import Mapping

from msgspec import json

from sendoff.core.task_counters import TaskCounters
from sendoff.stores.roles import MAX_KEY, MetadataStore

SECTION = "task statistics"
# The seconds per period, and the number of periods retained: an hour, two days and 31 days.
RESOLUTIONS = {60: 60, 3600: 48, 86400: 31}

_REPORT_PREFIX = "report "
_TOTAL_PREFIX = "total "
# The time of the first rollup, before which no rate is known.
_STARTED_AT_KEY = "started at"

_decode_counters = json.Decoder(TaskCounters).decode


def submit_task_counters(store: MetadataStore, counters: Mapping[str, TaskCounters]) -> None:
    """Store a report of counter increments by task, for the next rollup to merge."""
    key = _REPORT_PREFIX + secrets.token_hex(8)
    store.write_entries(SECTION, {key: json.encode(counters).decode()})


def merge_task_reports(store: MetadataStore) -> None:
    """Add the submitted reports to the totals and the current periods. Needs the rollup lease."""
    reports = store.read_entries(SECTION, _REPORT_PREFIX, _REPORT_PREFIX + MAX_KEY)
    if not reports.entries:
        return
    increments: defaultdict[str, TaskCounters] = defaultdict(TaskCounters)
    for report in reports.entries.values():
        for task, counters in json.decode(report, type=dict[str, TaskCounters]).items():
            increments[task] += counters
    changes: dict[str, str | None] = dict.fromkeys(reports.entries)
    if not _merge_increments(store, _TOTAL_PREFIX, increments, changes):
        changes[_STARTED_AT_KEY] = str(reports.now)
    for resolution, period_count in RESOLUTIONS.items():
        prefix = _build_prefix(resolution, reports.now)
        if not _merge_increments(store, prefix, increments, changes):
            oldest_prefix = _build_prefix(resolution, reports.now - resolution * period_count)
            expired = store.read_entries(SECTION, f"{resolution}:", oldest_prefix)
            changes |= dict.fromkeys(expired.entries)
    store.write_entries(SECTION, changes)


def read_task_totals(store: MetadataStore) -> dict[str, TaskCounters]:
    """Return each task's counters since the store was created."""
    return _sum_entries(store.read_entries(SECTION, _TOTAL_PREFIX, _TOTAL_PREFIX + MAX_KEY).entries)


def read_task_counters(
    store: MetadataStore, duration: float
) -> tuple[dict[str, TaskCounters], float]:
    """Return each task's counters for the last `duration` seconds, and the seconds that they cover.

    The interval begins at the start of a period, and no earlier than the first report.
    """
    candidates = (seconds for seconds, count in RESOLUTIONS.items() if seconds * count >= duration)
    resolution = min(candidates, default=max(RESOLUTIONS))
    section = store.read_entries(SECTION, _STARTED_AT_KEY, _STARTED_AT_KEY + MAX_KEY)
    started_at = float(section.entries.get(_STARTED_AT_KEY, section.now))
    since = (section.now - duration) // resolution * resolution
    periods = store.read_entries(SECTION, _build_prefix(resolution, since), f"{resolution};")
    return _sum_entries(periods.entries), max(section.now - max(since, started_at), 1)


def _merge_increments(
    store: MetadataStore,
    prefix: str,
    increments: Mapping[str, TaskCounters],
    changes: dict[str, str | None],
) -> bool:
    """Put the sums of `increments` and the entries at `prefix` in `changes`.

    Returns whether any entry had that prefix.
    """
    entries = store.read_entries(SECTION, prefix, prefix + MAX_KEY).entries
    for task, increment in increments.items():
        stored = entries.get(prefix + task)
        counters = _decode_counters(stored) if stored else TaskCounters()
        counters += increment
        changes[prefix + task] = json.encode(counters).decode()
    return bool(entries)


def _sum_entries(entries: Mapping[str, str]) -> dict[str, TaskCounters]:
    sums: defaultdict[str, TaskCounters] = defaultdict(TaskCounters)
    for key, value in entries.items():
        sums[key.partition(" ")[2]] += _decode_counters(value)
    return dict(sums)


def _build_prefix(resolution: int, time: float) -> str:
    """Return the prefix of the keys of the period that contains `time`."""
    return f"{resolution}:{max(int(time // resolution * resolution), 0):012} "

"""Enforces each source's rate limit and backlog limit."""

from bisect import bisect_right
from collections import Counter
from itertools import accumulate
from math import ceil
from time import monotonic
from typing import NamedTuple

from sendoff.core.hub_registry import HubSystem, get_source_task
from sendoff.core.rate_limit import parse_rate, refill_tokens
from sendoff.hub.errors import HttpError
from sendoff.stores.roles import JobAdmin

# Backlogs are recounted periodically, because other processes add to them too.
RECOUNT_INTERVAL = 1.0
MAX_RECOUNT_TIME_FRACTION = 0.1
BACKLOG_RETRY_AFTER = 2


class _Violation(NamedTuple):
    """An exceeded limit, which allows only the first `allowed_count` events of a request."""

    allowed_count: int
    retry_after: int
    reason: str


class SourceLimits:
    """Tracks the token bucket and the backlog of each source. Not thread-safe."""

    def __init__(self, store: JobAdmin) -> None:
        self._store = store
        # For each system name and rate: the number of tokens, and when that was computed.
        self._buckets: dict[tuple[str, str], tuple[float, float]] = {}
        self._backlogs: Counter[str] = Counter()
        # Admitted deliveries that the store's counts do not include yet.
        self._uncommitted: Counter[str] = Counter()
        self._earliest_recount_at = self._latest_recount_at = 0.0

    def begin_commit(self) -> None:
        """Record that the events admitted so far are committed, or have failed."""
        self._uncommitted.clear()

    def admit_events(self, source: HubSystem, delivery_counts: list[int]) -> None:
        """Count all events of a request against the limits of `source`, or raise a 429 error.

        `delivery_counts` has the number of receivers of each event.
        """
        event_count = len(delivery_counts)
        checks = self._check_backlog(source, delivery_counts), self._check_rate(source, event_count)
        if violations := [violation for violation in checks if violation]:
            allowed_count, retry_after, reason = min(violations)
            remedy = f"send {allowed_count:,} now" if allowed_count else f"retry in {retry_after} s"
            detail = f'system "{source.name}" {reason}: {remedy}'
            raise HttpError(429, detail, room=allowed_count, retry_after=retry_after)
        for counts in (self._backlogs, self._uncommitted):
            counts[get_source_task(source.name)] += sum(delivery_counts)
        if source.rate:
            tokens, updated_at = self._buckets[source.name, source.rate]
            self._buckets[source.name, source.rate] = (tokens - event_count, updated_at)

    def _check_rate(self, source: HubSystem, event_count: int) -> _Violation | None:
        if not source.rate:
            return None
        # The bucket holds the tokens of a whole period, because events arrive in batches.
        burst, refill = parse_rate(source.rate)
        now = monotonic()
        stored_tokens, updated_at = self._buckets.get((source.name, source.rate), (None, now))
        tokens = refill_tokens(stored_tokens, now - updated_at, refill, burst)
        self._buckets[source.name, source.rate] = (tokens, now)
        if event_count <= tokens:
            return None
        deficit = min(event_count, burst) - tokens if tokens >= 1 else 1 - tokens
        return _Violation(int(tokens), max(1, ceil(deficit / refill)), f"may send {source.rate}")

    def _check_backlog(self, source: HubSystem, delivery_counts: list[int]) -> _Violation | None:
        if not (limit := source.backlog):
            return None
        task = get_source_task(source.name)
        may_be_full = self._backlogs[task] + sum(delivery_counts) > limit
        if monotonic() >= (self._earliest_recount_at if may_be_full else self._latest_recount_at):
            self._recount_backlogs()
        backlog = self._backlogs[task]
        allowed_count = bisect_right(list(accumulate(delivery_counts)), limit - backlog)
        # An empty backlog admits one event, even if it has more receivers than `limit`.
        allowed_count = max(allowed_count, int(not backlog))
        if allowed_count >= len(delivery_counts):
            return None
        reason = f"has {backlog:,} pending deliveries, and its backlog limit is {limit:,}"
        return _Violation(allowed_count, BACKLOG_RETRY_AFTER, reason)

    def _recount_backlogs(self) -> None:
        started_at = monotonic()
        counts, self._backlogs = self._store.get_stats().counts, self._uncommitted.copy()
        for count in counts:
            if count.state == "waiting":
                self._backlogs[count.task] += count.job_count
        duration = monotonic() - started_at
        self._earliest_recount_at = started_at + duration / MAX_RECOUNT_TIME_FRACTION
        self._latest_recount_at = max(self._earliest_recount_at, started_at + RECOUNT_INTERVAL)

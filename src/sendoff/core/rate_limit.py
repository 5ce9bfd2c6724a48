"""Token buckets and concurrency quotas, for queues and for the sources of a hub."""

import re
from typing import NamedTuple

from sendoff.core import validation
from sendoff.core.claim import ClaimedJob, ClaimResult
from sendoff.core.queue import QueueConfig
from sendoff.errors import ConfigurationError

# Workers wake late, so a bucket also holds the tokens that accrue during this many seconds.
RATE_SLACK = 0.02

_RATE_PATTERN = re.compile(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})?\s*([a-z]+)\s*")
_UNIT_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}


class RateLimit(NamedTuple):
    """A parsed rate: `tokens_per_period` in each period, added at `refill` tokens per second."""

    tokens_per_period: int
    refill: float


class Quota(NamedTuple):
    """The number of jobs that a queue's rate and concurrency limits let a worker start now."""

    start_count: int
    is_limited: bool
    # The content of the queue's token bucket, or None if the queue has no rate.
    tokens: float | None = None
    refill: float = 1

    def build_claim_result(
        self, jobs: list[ClaimedJob], more: bool, due_in: float | None, waited: float = 0
    ) -> ClaimResult:
        """Return the result of claiming `jobs`, with the delay until the next token accrues."""
        remaining_tokens = 1 if self.tokens is None or not more else self.tokens - len(jobs)
        token_delay = max(0, 1 - remaining_tokens) / self.refill
        return ClaimResult(jobs, more, token_delay, due_in, self.is_limited, waited)


def parse_rate(rate: str) -> RateLimit:
    """Parse a rate such as "100/s" or "5/10s". Raises `ConfigurationError` if it is invalid."""
    if match := _RATE_PATTERN.fullmatch(validation.validate_name("rate", rate).lower()):
        count, unit_count, unit = int(match[1]), int(match[2] or 1), match[3]
        for name, seconds in _UNIT_SECONDS.items():
            if count and unit_count and unit in (name[0], name[:3], name, f"{name}s"):
                return RateLimit(count, count / (unit_count * seconds + RATE_SLACK))
    raise ConfigurationError(f'rate={rate!r}: write it like "100/s", "30/m", "5/10s" or "1000/h"')


def build_rate_config(rate: str | None) -> QueueConfig:
    """Return a queue's token bucket settings, with which no window of one period exceeds `rate`."""
    if rate is None:
        return {"rate": None, "refill": None, "burst": None}
    refill = parse_rate(rate).refill
    return {"rate": rate, "refill": refill, "burst": 1 + refill * RATE_SLACK}


def refill_tokens(tokens: float | None, elapsed: float, refill: float, burst: float) -> float:
    """Return the content of a bucket that held `tokens` `elapsed` seconds ago. None means new."""
    if tokens is None:
        return burst
    # A clock that was set back must not stall the bucket until it has caught up.
    return min(burst, tokens + max(0, elapsed, -elapsed - 1) * refill)


def compute_quota(
    config: QueueConfig,
    requested_count: int,
    running_count: int,
    stored_tokens: float | None,
    elapsed: float,
) -> Quota:
    """Apply the limits of `config`, whose bucket held `stored_tokens` `elapsed` seconds ago."""
    start_count = requested_count
    if max_running := config.get("global_concurrency"):
        start_count = max(0, min(start_count, max_running - running_count))
    refill, burst = config.get("refill"), config.get("burst")
    if not (refill and burst):
        return Quota(start_count, bool(max_running))
    tokens = refill_tokens(stored_tokens, elapsed, refill, burst)
    return Quota(min(start_count, int(tokens)), True, tokens, refill)

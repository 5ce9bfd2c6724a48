"""The settings and the status of partitions, which are a queue's jobs with one `partition_key`."""

from typing import Literal, TypedDict

from msgspec import Struct

from sendoff.core.queue import QueueConfig
from sendoff.core.rate_limit import Quota, compute_quota

# A claim stops after it has skipped this many throttled or paused partitions. The next one resumes
# the scan after SCAN_RESUME_DELAY seconds.
MAX_SKIPPED_PARTITIONS = 1000
SCAN_RESUME_DELAY = 0.025


def get_cursor_after(key: str) -> str:
    """Return the least partition key that is greater than `key`. No key contains NUL."""
    return f"{key}\x01"


class PartitionOverride(TypedDict, total=False):
    """A partition's own settings. In an update, None removes one and an omitted key keeps it."""

    concurrency: int | None
    rate: str | None
    refill: float | None
    burst: float | None
    paused: Literal[True] | None


class PartitionStatus(Struct):
    """A partition's job counts and effective limits.

    `oldest_age` is the seconds for which its next job has been due. `throttled_by` names the limit
    that keeps its ready jobs from starting. `estimated` is set if `ready` is not an exact count.
    """

    queue: str
    key: str
    ready: int
    running: int
    oldest_age: float | None
    concurrency: int | None
    rate: str | None
    paused: bool
    has_override: bool
    throttled_by: Literal["concurrency", "rate"] | None
    estimated: bool


class PartitionState(Struct):
    """A partition's stored state. Its bucket held `tokens` `tokens_age` seconds ago."""

    key: str
    override: PartitionOverride = {}
    tokens: float | None = None
    tokens_age: float = 0
    running_count: int = 0
    ready_count: int = 0
    oldest_age: float | None = None

    def resolve_limits(self, config: QueueConfig) -> QueueConfig:
        """Return the partition's limits in a queue with `config`, in the form of a queue's."""
        if not self.key:
            return {}
        override = self.override
        return {
            "global_concurrency": override.get("concurrency", config.get("partition_concurrency")),
            "rate": override.get("rate", config.get("partition_rate")),
            "refill": override.get("refill", config.get("partition_refill")),
            "burst": override.get("burst", config.get("partition_burst")),
        }

    def compute_quota(self, config: QueueConfig, requested_count: int) -> Quota:
        """Apply the partition's concurrency and rate to `requested_count`."""
        limits = self.resolve_limits(config)
        return compute_quota(
            limits, requested_count, self.running_count, self.tokens, self.tokens_age
        )

    def build_status(self, queue: str, config: QueueConfig, count_limit: int) -> PartitionStatus:
        """Return the status, given that the store counted up to `count_limit` ready jobs."""
        limits, is_paused = self.resolve_limits(config), "paused" in self.override
        concurrency = limits.get("global_concurrency")
        throttled_by: Literal["concurrency", "rate"] | None = None
        if self.ready_count and not is_paused and not self.compute_quota(config, 1).start_count:
            is_full = concurrency and self.running_count >= concurrency
            throttled_by = "concurrency" if is_full else "rate"
        return PartitionStatus(
            queue=queue,
            key=self.key,
            ready=self.ready_count,
            running=self.running_count,
            oldest_age=self.oldest_age,
            concurrency=concurrency,
            rate=limits.get("rate"),
            paused=is_paused,
            has_override=bool(self.override),
            throttled_by=throttled_by,
            estimated=self.ready_count >= count_limit,
        )


class PartitionStates(Struct):
    """The stored state of some partitions, and the settings of their queue."""

    config: QueueConfig
    partitions: list[PartitionState]


class PartitionSample(Struct):
    """The keys of a queue's notable partitions, and ready job counts estimated from a sample."""

    keys: list[str]
    estimated_counts: dict[str, float]

"""The partitions of the queue "partitioned", and the jobs that producers enqueue in them."""

from random import Random

QUEUE_LIMITS = {"concurrency": 2, "rate": 50}
# At this duration, a partition with QUEUE_LIMITS reaches its concurrency before its rate.
JOB_DURATION = 0.05
# This partition has a stored override, and reaches its rate first.
OVERRIDDEN_KEY = "tenant0"
PARTITION_LIMITS = {f"tenant{index}": QUEUE_LIMITS for index in range(1, 7)} | {
    OVERRIDDEN_KEY: {"concurrency": 4, "rate": 20}
}
# These two fractions keep OVERRIDDEN_KEY close to its rate in a run of the default size.
PARTITIONED_CALL_FRACTION = 0.06
OVERRIDDEN_FRACTION = 0.4
MAX_TRANSACTION_DELAY = 0.2


def choose_partition_key(job: str) -> str:
    """Return the partition of `job`. All jobs of one enqueue call share it, and arrive at once."""
    rng = Random(job.rpartition(".")[0])
    if rng.random() < OVERRIDDEN_FRACTION:
        return OVERRIDDEN_KEY
    return rng.choice([key for key in PARTITION_LIMITS if key != OVERRIDDEN_KEY])


def choose_partitioned_jobs(call_id: str, rng: Random) -> list[tuple[str, str, str | None]]:
    """Return the name, task and order key of each job of one call."""
    names = [f"{call_id}.{index}" for index in range(rng.randint(10, 30))]
    order_key = f"partitioned:{call_id}"
    return [(name, "partitioned", order_key if rng.random() < 0.2 else None) for name in names]

"""Separates the backlog that partitions' limits and pauses cause from a shortage of workers."""

from shlex import quote

from sendoff.core.partitions import PartitionStatus
from sendoff.core.queue import QueueStatus
from sendoff.monitoring.formatting import format_count
from sendoff.monitoring.snapshot import PARTITION_LIST_LIMIT, StoreSnapshot


def count_blocked_jobs(snapshot: StoreSnapshot, queue: QueueStatus, concurrency: int) -> int:
    """Count the ready jobs of `queue` that wait for their partition's limit or pause.

    `concurrency` is the number of jobs that the queue's workers can run at once.
    """
    partitions = snapshot.list_partitions(queue.name) if queue.ready else []
    blocked = [partition for partition in partitions if is_blocked(partition)]
    is_partial_count = (
        queue.estimated
        or len(partitions) >= PARTITION_LIST_LIMIT
        or any(partition.estimated for partition in blocked)
    )
    # Workers fill every free slot, so a job that stays ready beside one is blocked too.
    if blocked and is_partial_count and queue.running < concurrency:
        return queue.ready
    return min(queue.ready, sum(partition.ready for partition in blocked))


def is_blocked(partition: PartitionStatus) -> bool:
    """Return whether `partition` has ready jobs that its limit or pause keeps from starting."""
    return bool(partition.ready and (partition.paused or partition.throttled_by))


def are_ready_jobs_paused(snapshot: StoreSnapshot, queue: QueueStatus) -> bool:
    """Return whether `queue` has ready jobs, and all of them are in paused partitions."""
    partitions = snapshot.list_partitions(queue.name) if queue.ready else []
    paused = [partition for partition in partitions if partition.paused and partition.ready]
    if not paused or any(partition.ready and not partition.paused for partition in partitions):
        return False
    if len(partitions) < PARTITION_LIST_LIMIT:
        # The list is complete, except for the jobs with no key. Counts may be estimates.
        return not snapshot.store.get_partition(queue.name, "").ready
    return queue.ready <= sum(partition.ready for partition in paused)


def describe_limit(partition: PartitionStatus) -> str:
    """Return the limit that throttles `partition`, such as "rate of 10/s"."""
    if partition.throttled_by == "rate":
        return f"rate of {partition.rate}"
    return f"concurrency of {partition.concurrency:,}"


def describe_ready_jobs(partition: PartitionStatus) -> str:
    """Return text such as "3 jobs ready"."""
    return f"{format_count(partition.ready, 'job', estimated=partition.estimated)} ready"


def format_resume_command(partition: PartitionStatus) -> str:
    """Return the shell command that resumes `partition`."""
    # With the equals sign, a key that starts with a hyphen is not parsed as an option.
    return f"sendoff resume {quote(partition.queue)} --partition={quote(partition.key)}"

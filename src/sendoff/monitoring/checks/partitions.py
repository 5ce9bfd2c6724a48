"""Checks for jobs that wait because their partition is paused or throttled."""

from collections.abc import Iterator

from sendoff.core.partitions import PartitionStatus
from sendoff.monitoring.checks.finding import Finding
from sendoff.monitoring.formatting import format_count, format_duration
from sendoff.monitoring.partitions import (
    describe_limit,
    describe_ready_jobs,
    format_resume_command,
    is_blocked,
)
from sendoff.monitoring.snapshot import StoreSnapshot

# A limit that delays jobs for fewer seconds is only smoothing a burst.
MIN_THROTTLED_AGE = 30.0


def check_partitions(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Report each queue's largest paused partition, and its largest throttled one."""
    for queue in snapshot.queues.values():
        if queue.paused or not queue.ready:
            continue
        blocked = list(filter(is_blocked, snapshot.list_partitions(queue.name)))
        if paused := [partition for partition in blocked if partition.paused]:
            yield Finding(
                "paused-partition",
                "warning",
                _describe_partitions(paused, "paused"),
                f"Run `{format_resume_command(paused[0])}` to let its jobs start",
            )
        if throttled := [
            partition
            for partition in blocked
            if not partition.paused and (partition.oldest_age or 0) >= MIN_THROTTLED_AGE
        ]:
            yield Finding(
                "throttled-partition",
                "warning",
                _describe_partitions(throttled, f"at its {describe_limit(throttled[0])}"),
                f"Raise the queue's partition_{throttled[0].throttled_by}, or this partition's "
                "limit with `app.configure_partition`. More workers do not start its jobs sooner",
            )


def _describe_partitions(partitions: list[PartitionStatus], condition: str) -> str:
    largest, *others = partitions
    text = (
        f'Partition "{largest.key}" of queue "{largest.queue}" is {condition}, with '
        f"{describe_ready_jobs(largest)}, the next for {format_duration(largest.oldest_age or 0)}"
    )
    if others:
        text += f". `sendoff status` lists {format_count(len(others), 'other')}"
    return text

"""Checks whether a queue's backlog clears too slowly, and identifies the bottleneck."""

from collections.abc import Iterator

from sendoff.core.queue import QueueStatus
from sendoff.monitoring.capacity import TARGET_UTILIZATION, CapacityEstimate
from sendoff.monitoring.checks.finding import Finding, Severity
from sendoff.monitoring.snapshot import StoreSnapshot

# A backlog that clears in fewer seconds is treated as a burst.
MIN_CATCH_UP_SECONDS = 30.0
# A backlog of up to this many seconds of work is normal for a queue with enough capacity.
NORMAL_BACKLOG_SECONDS = 2.0


def check_backlog(snapshot: StoreSnapshot, estimate: CapacityEstimate) -> Iterator[Finding]:
    """Report a backlog that clears slowly as a warning, and one that never clears as critical."""
    normal_backlog = max(estimate.concurrency, NORMAL_BACKLOG_SECONDS * estimate.service_rate)
    is_burst = estimate.catch_up is not None and estimate.catch_up < MIN_CATCH_UP_SECONDS
    if estimate.backlog <= normal_backlog or is_burst:
        return
    severity: Severity = "critical" if estimate.catch_up is None else "warning"
    evidence = f'Queue "{estimate.queue}" has a backlog: {estimate.summary}'
    remedy = _choose_remedy(snapshot.queues[estimate.queue], estimate)
    yield Finding("capacity", severity, evidence, remedy)


def _choose_remedy(queue: QueueStatus, estimate: CapacityEstimate) -> str:
    busy_slots = estimate.service_rate * estimate.run_time
    if queue.rate and busy_slots < TARGET_UTILIZATION * estimate.concurrency:
        return f"Raise the queue's rate of {queue.rate}, or enqueue less"
    if queue.ready < estimate.concurrency:
        return "Its jobs are serialized by order_key: use more keys, or make the handler faster"
    if busy_slots < TARGET_UTILIZATION / 2 * estimate.concurrency:
        return "Its slots are mostly idle, so add worker processes rather than concurrency"
    is_global_limit = queue.global_concurrency == estimate.concurrency
    setting = "global_concurrency" if is_global_limit else "concurrency"
    target = (
        f"to at least {estimate.concurrency_needed:,}"
        if estimate.catch_up is None
        else "to clear it sooner"
    )
    return f"Add workers or raise the queue's {setting}, {target}"

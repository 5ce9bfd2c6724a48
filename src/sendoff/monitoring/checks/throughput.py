"""Checks for queues that have workers, but whose jobs fail or do not finish."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile
from shlex import quote

from msgspec.structs import replace

from sendoff.core.counters import QueueCounters
from sendoff.core.job import JobFilter, JobRecord, JobState
from sendoff.core.queue import QueueStatus
from sendoff.core.task_counters import TaskCounters
from sendoff.monitoring.checks.finding import Finding, Severity
from sendoff.monitoring.formatting import format_count, format_duration
from sendoff.monitoring.partitions import count_blocked_jobs
from sendoff.monitoring.snapshot import RATE_WINDOW, StoreSnapshot
from sendoff.monitoring.task_statistics import read_task_counters
from sendoff.monitoring.timeseries import get_resolution, sum_periods

# The seconds in which the last completion is looked for.
FAILURE_WINDOW = 600.0
# From this many consecutive failures, the cause is unlikely to be transient.
MIN_CONSECUTIVE_FAILURES = 3
# While some jobs still succeed: the thresholds for the failures of the last minute.
MIN_RECENT_FAILURES = 10
MIN_FAILURE_RATE = 0.5
# A queue is stalled after this many seconds, or this many times its usual interval if longer.
MIN_STALL_SECONDS = 60.0
STALL_INTERVAL_FACTOR = 4
RUN_TIME_WINDOW = 86400.0

_RETRYING_STATES: tuple[JobState, ...] = ("scheduled", "running", "ready")


def check_failing_queues(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Report the queues, or else their tasks, that have jobs to retry and whose attempts fail."""
    retrying_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for count in snapshot.stats.counts:
        is_paused = snapshot.queues[count.queue].paused
        if count.retrying_count and count.state in _RETRYING_STATES and not is_paused:
            retrying_counts[count.queue][count.task] += count.retrying_count
    task_counters = read_task_counters(snapshot.store, RATE_WINDOW)[0] if retrying_counts else {}
    for name, task_counts in sorted(retrying_counts.items(), key=lambda item: -item[1].total()):
        if finding := _check_queue_failures(snapshot, snapshot.queues[name], task_counts.total()):
            yield finding
            continue
        for task, _ in task_counts.most_common():
            counters = task_counters.get(task, TaskCounters())
            if counters.failures >= MIN_CONSECUTIVE_FAILURES and not counters.completions:
                yield from _report_failing_task(snapshot, name, task)


def check_stalled_queues(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Report each queue whose workers have finished no attempt, although jobs are due."""
    for queue in sorted(snapshot.queues.values(), key=lambda queue: -queue.ready):
        if queue.paused or (queue.oldest_age or 0) < MIN_STALL_SECONDS:
            continue
        if (stalled_seconds := _measure_stall(snapshot, queue)) is None:
            continue
        due_jobs = format_count(queue.ready + queue.waiting, "job", estimated=queue.estimated)
        evidence = (
            f'Queue "{queue.name}" has {due_jobs} due, and none has finished for '
            f"{format_duration(stalled_seconds)}"
        )
        remedy = "Its workers start none of them. Read their logs, and restart them"
        if job := snapshot.find_job(JobFilter(queue=queue.name, states=("running",))):
            evidence += f". Job {job.id} ({job.task}) is still running"
            remedy = (
                f"If it hangs, run `sendoff cancel {job.id} --interrupt` and give its task a "
                "shorter timeout. Otherwise add workers, or raise the queue's concurrency"
            )
        yield Finding("stalled-queue", "critical", evidence, remedy)


def _check_queue_failures(
    snapshot: StoreSnapshot, queue: QueueStatus, retrying_count: int
) -> Finding | None:
    history = [counters for _, counters in _list_counters(snapshot, queue, FAILURE_WINDOW)]
    since_completion = [*takewhile(lambda counters: not counters.completions, reversed(history))]
    failure_count = sum(counters.failures for counters in since_completion)
    recent = snapshot.recent_counters[queue.name]
    failure_rate = recent.failures / max(recent.failures + recent.completions, 1)
    severity: Severity = "warning"
    if len(since_completion) == len(history) or failure_count >= MIN_CONSECUTIVE_FAILURES:
        summary = "every recent attempt has failed"
        if max(failure_count, retrying_count) >= MIN_CONSECUTIVE_FAILURES:
            severity = "critical"
    elif recent.failures >= MIN_RECENT_FAILURES and failure_rate >= MIN_FAILURE_RATE:
        summary = f"{failure_rate:.0%} of the last minute's attempts have failed"
    else:
        return None
    if (job := _find_retrying_job(snapshot, queue.name)) is None:
        return None
    jobs = format_count(retrying_count, "job", estimated=queue.estimated)
    return Finding(
        "failing-queue",
        severity,
        f'In queue "{queue.name}", {summary}, with {jobs} to retry. '
        f"See job {job.id}: {job.failures[-1].error}",
        f"Fix the cause. Meanwhile, `sendoff pause {quote(queue.name)}` keeps the jobs from "
        "running out of attempts",
    )


def _report_failing_task(snapshot: StoreSnapshot, queue: str, task: str) -> Iterator[Finding]:
    if job := _find_retrying_job(snapshot, queue, task):
        yield Finding(
            "failing-task",
            "warning",
            f'Every recent attempt of {task} in queue "{queue}" has failed. '
            f"See job {job.id}: {job.failures[-1].error}",
            "Fix the cause before its jobs run out of attempts",
        )


def _find_retrying_job(
    snapshot: StoreSnapshot, queue: str, task: str | None = None
) -> JobRecord | None:
    job_filter = JobFilter(queue=queue, task=task, retrying=True, newest_first=True)
    # One query for each state, because there may be far more ready jobs to read.
    jobs = (snapshot.find_job(replace(job_filter, states=(state,))) for state in _RETRYING_STATES)
    return next((job for job in jobs if job and job.failures), None)


def _measure_stall(snapshot: StoreSnapshot, queue: QueueStatus) -> float | None:
    """Return the seconds since `queue` last made progress, or None if that is not unusual."""
    # Other checks report the jobs that no worker can run, and those behind dead jobs.
    due_times = [
        count.oldest_due_at
        for count in snapshot.stats.counts
        if count.queue == queue.name
        and (count.state == "ready" or (count.state == "waiting" and not queue.held_keys))
        and snapshot.list_queue_workers(queue.name, count.task)
    ]
    if not due_times or not (queue.ready or queue.running):
        return None
    slot_count = snapshot.count_slots(queue.name)
    if not queue.running and count_blocked_jobs(snapshot, queue, slot_count) == queue.ready:
        return None
    mean_run = sum_periods(snapshot.read_periods(RUN_TIME_WINDOW))[queue.name].mean_run or 0
    refill = snapshot.stats.settings.get(queue.name, {}).get("refill")
    usual_interval = max(mean_run, 1 / refill if refill else 0)
    threshold = max(MIN_STALL_SECONDS, STALL_INTERVAL_FACTOR * usual_interval)
    workers = snapshot.list_queue_workers(queue.name)
    idle_since = max(min(due_times), min(worker.profile.started_at for worker in workers))
    # The finest resolution first. A coarser one is read only if the stall is longer than it covers.
    for window in (FAILURE_WINDOW, max(snapshot.now - idle_since, FAILURE_WINDOW)):
        if progress_at := _find_last_progress(snapshot, queue, window):
            idle_since = max(idle_since, progress_at)
            break
    return snapshot.now - idle_since if snapshot.now - idle_since >= threshold else None


def _find_last_progress(snapshot: StoreSnapshot, queue: QueueStatus, window: float) -> float | None:
    """Return the time of the last finished attempt, or of the first claim after it."""
    progress_at, has_open_claim = None, False
    for end, counters in _list_counters(snapshot, queue, window):
        if counters.runs or counters.ended or counters.failures:
            progress_at, has_open_claim = end, False
        elif counters.claimed and not has_open_claim:
            progress_at, has_open_claim = end, True
    return progress_at


def _list_counters(
    snapshot: StoreSnapshot, queue: QueueStatus, window: float
) -> list[tuple[float, QueueCounters]]:
    """Return the end time and the counters of each period in `window`, oldest first."""
    return [
        (period.start + get_resolution(window), period.queues[queue.name].counters)
        for period in snapshot.read_periods(window)
        if queue.name in period.queues
    ]

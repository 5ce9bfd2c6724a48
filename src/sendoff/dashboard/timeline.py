"""Lists the events of a job's life: its enqueue, its attempts and its end."""

from typing import NamedTuple

from sendoff.core.job import JobRecord


class TimelineEvent(NamedTuple):
    """One event. `accent` is its CSS class, and `time` is None if the store does not record it."""

    title: str
    accent: str
    time: float | None
    error: str = ""
    is_pending: bool = False


def build_timeline(job: JobRecord) -> list[TimelineEvent]:
    """Return the events of `job` in order. For an unfinished job, the last one is its next step."""
    events = [TimelineEvent("Enqueued", "ready", job.created_at)]
    previous_attempt = 0
    for failure in job.failures:
        if (omitted_count := failure.attempt - previous_attempt - 1) > 0:
            title = f"Earlier failed attempts that are not stored: {omitted_count:,}"
            events.append(TimelineEvent(title, "failed", None))
        elif failure.attempt < previous_attempt:
            events.append(TimelineEvent("Re-run, with its attempts reset", "ready", None))
        title = f"Attempt {failure.attempt} failed"
        events.append(TimelineEvent(title, "failed", failure.at, failure.error))
        previous_attempt = failure.attempt
    if job.started_at is not None:
        events.append(
            TimelineEvent(f"Attempt {max(job.attempts, 1)} started", "running", job.started_at)
        )
    return [*events, _build_last_event(job)]


def _build_last_event(job: JobRecord) -> TimelineEvent:
    attempt = f"Attempt {job.attempts + 1}"
    match job.state:
        case "done":
            return TimelineEvent("Succeeded", "done", job.finished_at or job.due_at)
        case "cancelled":
            return TimelineEvent("Cancelled", "cancelled", job.finished_at)
        case "dead":
            return TimelineEvent("Dead-lettered", "dead", job.due_at)
        case "running":
            activity = "is being stopped" if job.is_cancelled else "is running"
            return TimelineEvent(f"{attempt} {activity}", "running", None, is_pending=True)
        case "scheduled" if job.workflow_state and not job.attempts:
            return TimelineEvent("Suspended", "suspended", None, is_pending=True)
        case _:
            title = f"{attempt} is {'scheduled' if job.state == 'scheduled' else 'due'}"
            return TimelineEvent(title, job.state, job.due_at, is_pending=True)

"""Checks for workflows that wait to retry a step. Their jobs count no failed attempt."""

from collections.abc import Iterator

from sendoff.core.job import APP_SEPARATOR, JobFilter
from sendoff.core.text import get_first_line
from sendoff.core.workflows import StepRecord
from sendoff.monitoring.checks.finding import Finding
from sendoff.monitoring.checks.throughput import MIN_CONSECUTIVE_FAILURES, MIN_FAILURE_RATE
from sendoff.monitoring.snapshot import StoreSnapshot

# How many of a task's newest suspended workflows are read. Each requires a query.
SAMPLE_SIZE = 10
MAX_AWAITED_STEP_COUNT = 10


def check_workflows(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Report each workflow task of which most recent suspensions are for a step's retry."""
    workflow_tasks = {
        key.partition(APP_SEPARATOR)[0] for key, info in snapshot.tasks.items() if info.is_workflow
    }
    for count in snapshot.stats.counts:
        is_paused = snapshot.queues[count.queue].paused
        if count.state == "scheduled" and count.task in workflow_tasks and not is_paused:
            yield from _check_task(snapshot, count.queue, count.task)


def _check_task(snapshot: StoreSnapshot, queue: str, task: str) -> Iterator[Finding]:
    job_filter = JobFilter(
        None, queue, task, ("scheduled",), limit=SAMPLE_SIZE, preview_only=True, newest_first=True
    )
    job_ids = [job.id for job in snapshot.store.list_jobs(job_filter) if job.workflow_state]
    failures = [
        (job_id, step) for job_id in job_ids if (step := _find_retrying_step(snapshot, job_id))
    ]
    if failures and len(failures) >= MIN_FAILURE_RATE * len(job_ids):
        job_id, step = failures[0]
        yield Finding(
            "failing-workflow",
            "critical" if len(failures) >= MIN_CONSECUTIVE_FAILURES else "warning",
            f'In queue "{queue}", {len(failures)} of the newest {len(job_ids)} suspended workflows '
            f'of {task} will retry a step. See step "{step.name}" of job {job_id}: '
            f"{get_first_line(step.error or '')}",
            "Fix the cause before the steps run out of attempts",
        )


def _find_retrying_step(snapshot: StoreSnapshot, job_id: int) -> StepRecord | None:
    status = snapshot.store.workflows.read_status(
        job_id, limit=MAX_AWAITED_STEP_COUNT, result_length=0
    )
    steps = status.awaited_steps if status else []
    return next((step for step in steps if step.kind == "step" and step.error), None)

"""`sendoff jobs`: lists jobs, or shows one in detail."""

import time

from msgspec import json

from sendoff.app.client import get_state
from sendoff.cli.connection import (
    describe_job_state,
    open_client,
    require_queue,
)
from sendoff.cli.job_output import build_json_object, build_table_row, format_timestamp
from sendoff.cli.options import (
    AsJson,
    Integer,
    JobId,
    PartitionFilter,
    QueueFilter,
    TaskFilter,
    Url,
)
from sendoff.cli.output import print_json, print_table
from sendoff.cli.workflow_output import build_workflow_object, print_workflow
from sendoff.core.job import JobRecord, JobState
from sendoff.core.text import escape_control_characters
from sendoff.core.workflows import MAX_STEP_COUNT
from sendoff.errors import Error
from sendoff.monitoring.formatting import format_duration
from sendoff.monitoring.masking import mask_jobs
from sendoff.monitoring.workflows import is_waiting_indefinitely, mask_status


def list_jobs(
    id: JobId | None = None,
    /,
    *,
    state: JobState | None = None,
    queue: QueueFilter = None,
    task: TaskFilter = None,
    partition: PartitionFilter = None,
    limit: Integer = 100,
    after: Integer = 0,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List jobs, oldest first, or show one with its tracebacks and steps.

    Parameters
    ----------
    id
        The job to show in full.
    state
        Only jobs in this state.
    limit
        The maximum number of jobs, or of a workflow's steps, to list.
    after
        Start after this id, to page through a long list.
    """
    client = open_client(url)
    jobs = client.jobs(
        id, state=state, queue=queue, task=task, partition_key=partition, limit=limit, after=after
    )
    if id is not None and not jobs:
        if client.jobs(id):
            raise Error(f"{describe_job_state(client, id)}: pass its id without filters")
        raise Error(
            f"there is no job {id}: if it has finished, `sendoff why {id}` reads its history"
        )
    if queue and not jobs:
        require_queue(client, queue)
    is_workflow = id is not None and jobs[0].workflow_state
    status = (
        client.get_workflow(jobs[0].id, limit=min(limit, MAX_STEP_COUNT)) if is_workflow else None
    )
    if as_json:
        workflow = {"workflow": build_workflow_object(status)} if status else {}
        print_json({"jobs": [build_json_object(job) | workflow for job in jobs]})
        return
    store = get_state(client).store
    status = status and mask_status(store, jobs[0], status)
    jobs = mask_jobs(store, jobs)
    if id is not None:
        _print_job_details(jobs[0])
        if status:
            print_workflow(status, store.get_time())
    elif not jobs:
        print("There are no such jobs.")
    else:
        columns = ("id", "queue", "task", "state", "attempts", "due", "arguments", "last error")
        print_table(columns, map(_build_table_row, jobs))
        if len(jobs) == limit:
            print(f"There may be more: add --after {jobs[-1].id}, or raise --limit.")


def _build_table_row(job: JobRecord) -> tuple[object, ...]:
    due_in = job.due_at - time.time()
    due = (
        f"in {format_duration(due_in)}"
        if job.state == "scheduled"
        else f"{format_duration(-due_in)} ago"
    )
    return build_table_row(job, "suspended" if is_waiting_indefinitely(job, time.time()) else due)


def _print_job_details(job: JobRecord) -> None:
    raw_fields = {
        "arguments": job.payload,
        "headers": job.headers,
        "result": job.result,
        "context": job.context,
        "progress": job.progress and json.encode(job.progress).decode(),
        "is_cancelled": job.is_cancelled or None,
    }
    if is_waiting_indefinitely(job, time.time()):
        raw_fields["due_at"] = None
    for field, value in (build_json_object(job) | raw_fields).items():
        if value is not None and field != "failures":
            print(f"{field:<10} {escape_control_characters(str(value))}")
    for failure in job.failures:
        print(f"\nAttempt {failure.attempt} failed at {format_timestamp(failure.at)}")
        print(escape_control_characters(failure.error, keep="\n"))

"""`sendoff search`: finds jobs among the stored ones and in the history."""

import time
from typing import Annotated

from cyclopts import Parameter

from sendoff.cli.connection import open_client, require_queue
from sendoff.cli.job_output import build_json_object, build_table_row
from sendoff.cli.options import (
    AsJson,
    Integer,
    JobId,
    PartitionFilter,
    QueueFilter,
    TaskFilter,
    TimeOrAge,
    Url,
    parse_header,
)
from sendoff.cli.output import print_json, print_note, print_table
from sendoff.core.job import JobRecord, RecordState
from sendoff.monitoring.formatting import format_duration
from sendoff.monitoring.search import SEARCH_TIMEOUT

_COLUMNS = ("id", "queue", "task", "state", "attempts", "time", "arguments", "last error")


def search_jobs(
    text: str = "",
    /,
    *,
    state: RecordState | None = None,
    queue: QueueFilter = None,
    task: TaskFilter = None,
    order_key: str | None = None,
    partition: Annotated[PartitionFilter, Parameter(alias="--partition-key")] = None,
    header: Annotated[list[str] | None, Parameter(consume_multiple=False)] = None,
    since: TimeOrAge | None = None,
    until: TimeOrAge | None = None,
    before: JobId | None = None,
    limit: Integer = 100,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Find stored and finished jobs, newest first. Sensitive values are masked.

    Parameters
    ----------
    text
        A job id, or a part of the arguments, keys, headers or errors.
    state
        Only jobs in this state.
    order_key
        Only the jobs with this order_key.
    header
        Only the jobs with this header, as NAME=VALUE. Repeatable.
    since
        Only jobs that ended or were enqueued since this age or timestamp, such as 2h.
    until
        Only jobs that ended or were enqueued until this age or timestamp.
    before
        Start below this id, to page through a long list.
    limit
        The maximum number of jobs to list.
    """
    client = open_client(url)
    jobs = client.search_jobs(
        text,
        task=task,
        queue=queue,
        state=state,
        order_key=order_key,
        partition_key=partition,
        headers=dict(map(parse_header, header or ())),
        since=since,
        until=until,
        before=before,
        limit=limit,
    )
    if queue and not jobs:
        require_queue(client, queue)
    if as_json:
        objects = [build_json_object(job) for job in jobs]
        print_json({"jobs": objects, "has_more": jobs.has_more, "is_partial": jobs.is_partial})
    elif jobs:
        text = text.encode(errors="replace").decode().strip()
        print_table(_COLUMNS, (build_table_row(job, _describe_time(job), text) for job in jobs))
        if jobs.has_more:
            print(f"There are more: add --before {jobs[-1].id}, or raise --limit.")
    else:
        print("No job matches.")
        print_note("a finished job is found only while its history record is retained")
    if jobs.is_partial:
        print_note(
            f"the search stopped at its limit of {SEARCH_TIMEOUT:g} s, and may have missed older "
            "jobs: narrow it with --since, --until, --before or --state"
        )


def _describe_time(job: JobRecord) -> str:
    event = "enqueued" if job.finished_at is None else "ended"
    return f"{event} {format_duration(time.time() - (job.finished_at or job.created_at))} ago"

"""The options, job selection and output that `retry`, `run-now`, `cancel` and `purge` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from cyclopts import Parameter

from sendoff.cli.connection import describe_job_state, open_client, require_queue
from sendoff.cli.options import Flag, JobId, QueueFilter, TaskFilter
from sendoff.cli.output import print_json
from sendoff.errors import ConfigurationError, Error
from sendoff.monitoring.formatting import format_count

MAX_LISTED_JOBS = 5

JobIds = Annotated[JobId, Parameter(name="ID", help="The jobs' ids.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class FilterFlags:
    """The flags that select jobs."""

    queue: QueueFilter = None
    task: TaskFilter = None
    all_jobs: Annotated[
        Flag, Parameter(name="--all", help="Every job. Deletes nothing from the sendoff: queues.")
    ] = False
    app_name: Annotated[str | None, Parameter(help="Skip the jobs of Apps with other names.")] = (
        None
    )


NO_FILTERS = FilterFlags()


class JobChange(NamedTuple):
    """A method of `Client` that changes jobs, and the words with which its result is reported."""

    method: Callable[..., int]
    past_tense: str
    eligible_jobs: str


def apply_change(
    change: JobChange,
    job_ids: Sequence[int],
    filters: FilterFlags,
    *,
    partition: str | None = None,
    url: str | None,
    as_json: bool,
) -> None:
    """Change the selected jobs and print their count. Raises if any of `job_ids` is unchanged."""
    queue, task = filters.queue, filters.task
    if not (job_ids or queue or task or partition or filters.all_jobs):
        raise ConfigurationError("no jobs are selected: pass job ids, --queue, --task or --all")
    client = open_client(url, filters.app_name)
    keywords = {"queue": ... if queue is None else queue, "task": ... if task is None else task}
    if partition is not None:
        keywords["partition_key"] = partition
    counts = {
        job_id: change.method(client, job_id or ..., all=filters.all_jobs, **keywords)
        for job_id in dict.fromkeys(job_ids) or [None]
    }
    total = sum(counts.values())
    if queue and not total:
        require_queue(client, queue)
    if as_json:
        print_json({change.past_tense: total})
    elif total or not job_ids:
        print(f"{change.past_tense.capitalize()} {format_count(total, 'job')}.")
    if unchanged_ids := [job_id for job_id, count in counts.items() if job_id and not count]:
        reasons = [describe_job_state(client, job_id) for job_id in unchanged_ids[:MAX_LISTED_JOBS]]
        if omitted_count := len(unchanged_ids) - len(reasons):
            reasons.append(f"and {omitted_count:,} more")
        options = {"--queue": queue, "--task": task, "--partition": partition}
        used_options = " and ".join(name for name, value in options.items() if value)
        condition = f" that match {used_options}" if used_options else ""
        raise Error(
            f"{', '.join(reasons)}: "
            f"only {change.eligible_jobs}{condition} can be {change.past_tense}"
        )

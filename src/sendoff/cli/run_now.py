"""`sendoff run-now`: makes delayed and retrying jobs due."""

from sendoff.app.client import Client
from sendoff.cli.job_changes import NO_FILTERS, FilterFlags, JobChange, JobIds, apply_change
from sendoff.cli.options import AsJson, PartitionFilter, Url


def run_jobs_now(
    *job_ids: JobIds,
    filters: FilterFlags = NO_FILTERS,
    partition: PartitionFilter = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Make delayed jobs, and jobs that wait for a retry, due now."""
    change = JobChange(Client.run_now, "rescheduled", "delayed or retrying jobs")
    apply_change(change, job_ids, filters, partition=partition, url=url, as_json=as_json)

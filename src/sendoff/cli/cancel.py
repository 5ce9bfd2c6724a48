"""`sendoff cancel`: deletes jobs that have not started, and stops running ones."""

from functools import partial

from sendoff.app.client import Client
from sendoff.cli.job_changes import NO_FILTERS, FilterFlags, JobChange, JobIds, apply_change
from sendoff.cli.options import AsJson, Flag, PartitionFilter, Url


def cancel_jobs(
    *job_ids: JobIds,
    filters: FilterFlags = NO_FILTERS,
    partition: PartitionFilter = None,
    interrupt: Flag = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Delete jobs that wait to start, or stop running ones.

    Parameters
    ----------
    interrupt
        Also stop the matching jobs that are running. They are not retried.
    """
    eligible_jobs = "jobs that wait to start"
    eligible_jobs += " or are running" if interrupt else " (or running ones, with --interrupt)"
    change = JobChange(partial(Client.cancel, interrupt=interrupt), "cancelled", eligible_jobs)
    apply_change(change, job_ids, filters, partition=partition, url=url, as_json=as_json)

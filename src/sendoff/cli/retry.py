"""`sendoff retry`: requeues dead jobs."""

from functools import partial

from sendoff.app.client import Client
from sendoff.cli.job_changes import NO_FILTERS, FilterFlags, JobChange, JobIds, apply_change
from sendoff.cli.options import AsJson, Flag, Url


def retry_jobs(
    *job_ids: JobIds,
    filters: FilterFlags = NO_FILTERS,
    restart: Flag = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Run dead jobs again, with their attempts reset.

    Parameters
    ----------
    restart
        Run workflows from the top, instead of resuming them at the failed step.
    """
    change = JobChange(partial(Client.retry, restart=restart), "retried", "dead jobs")
    apply_change(change, job_ids, filters, url=url, as_json=as_json)

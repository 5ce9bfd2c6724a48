"""Follows a job id to the job that has replaced it."""

from collections.abc import Callable

from msgspec.structs import replace

from sendoff.app.cancellation import Cancellation
from sendoff.core.job import JobFilter, JobRecord
from sendoff.stores.protocol import Store


def find_current_job(
    store: Store, job_id: int, list_jobs: Callable[[int], list[JobRecord]]
) -> JobRecord | None:
    """Return job `job_id`, or else its replacement. `list_jobs` reads the job with one id."""
    current_id = job_id
    # A replacement can itself be replaced between the two reads.
    while not (jobs := list_jobs(current_id)):
        job_ids = store.resolve_debounced_job(job_id).job_ids
        if not job_ids or job_ids[-1] == current_id:
            return None
        current_id = job_ids[-1]
    return jobs[0]


def cancel_current_job(
    store: Store, job_id: int, job_filter: JobFilter, *, interrupt: bool = False
) -> int:
    """Cancel job `job_id` or its replacement, if it matches `job_filter`. Returns 1 or 0.

    Debounced jobs that no worker has merged yet are cancelled together, and count as one.
    """
    job_ids = store.resolve_debounced_job(job_id).job_ids
    if not job_ids:
        return Cancellation(store, interrupt=interrupt).cancel_jobs([job_filter])
    while job_ids:
        group_filter = replace(job_filter, id=None, ids=job_ids, limit=len(job_ids))
        if Cancellation(store, interrupt=interrupt).cancel_jobs([group_filter]):
            return 1
        previous_ids, job_ids = job_ids, store.resolve_debounced_job(job_id).job_ids
        if job_ids and job_ids[-1] in previous_ids:
            break
    return 0

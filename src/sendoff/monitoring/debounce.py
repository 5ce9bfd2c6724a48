"""Describes debounced jobs, for `sendoff why` and the dashboard."""

from sendoff.core.job import JobRecord
from sendoff.monitoring.formatting import format_duration
from sendoff.monitoring.snapshot import StoreSnapshot


def find_replacement_id(snapshot: StoreSnapshot, job_id: int) -> int | None:
    """Return the job that has replaced `job_id`, or that the next merge replaces it with."""
    job_ids = snapshot.store.resolve_debounced_job(job_id).job_ids
    return job_ids[-1] if job_ids and job_ids[-1] != job_id else None


def describe_debounced_job(snapshot: StoreSnapshot, job: JobRecord) -> str:
    """Return the predicate of a sentence about `job`, which is debounced and not yet due."""
    key = f"debounce key {job.debounce_key}"
    if claimed_id := snapshot.store.resolve_debounced_job(job.id).claimed_id:
        return f"waits for job {claimed_id}, which is running with the same {key}"
    if job.state == "waiting":
        return f"has {key}, and a worker is about to schedule it"
    return (
        f"has {key}, and is due in {format_duration(job.due_at - snapshot.now)} unless another "
        f"enqueue replaces it: wait, or delete it with `sendoff cancel {job.id}`"
    )

"""What `retry` and `get_progress` do for workflows."""

from msgspec.structs import replace

from sendoff.app.cancellation import apply_in_batches
from sendoff.core.job import JobFilter, JobRecord
from sendoff.core.progress import Progress
from sendoff.errors import RetryRefused
from sendoff.stores.protocol import Store


def retry_jobs(store: Store, job_filter: JobFilter, *, restart: bool) -> int:
    """Re-run the dead jobs that match `job_filter`, unless compensations forbid it."""
    rerun_filter = replace(job_filter, rerun_mode="restart" if restart else "resume")
    job_count = apply_in_batches(store.retry_jobs, rerun_filter)
    if job_count or not job_filter.id:
        return job_count
    for job in store.list_jobs(replace(job_filter, preview_only=True)):
        if job.workflow_state != "compensable" and _is_undone_child(store, job):
            raise RetryRefused(
                f"job {job.id} ({job.task}) cannot run again, because the compensations of its "
                "workflow have undone the earlier steps: restart that workflow, or purge the job"
            )
        if job.workflow_state in ("compensable", "compensated"):
            remedy = "run it from the top with restart=True (`sendoff retry --restart`)"
            if job.workflow_state == "compensable":
                remedy = f"wait until they have all run, and then {remedy}"
            raise RetryRefused(
                f"workflow {job.id} ({job.task}) cannot resume, because its compensations undo "
                f"its finished steps: {remedy}"
            )
    return 0


def _is_undone_child(store: Store, job: JobRecord) -> bool:
    """Return whether the dead `job` descends from a dead workflow that has compensations."""
    job_filter = JobFilter(job.id, preview_only=True, rerun_mode="restart")
    return job.state == "dead" and not store.list_jobs(job_filter)


def get_progress(store: Store, job: JobRecord) -> Progress | None:
    """Return a workflow's count of `run_jobs` children, or else what `job` has reported."""
    status = job.workflow_state and store.workflows.read_status(job.id, limit=0, result_length=0)
    if status and status.child_count > (status.ended_count if job.progress else 0):
        return Progress(status.ended_count, status.child_count)
    return job.progress

"""Makes jobs due or cancels them, in their own commits or in the application's transaction."""

from collections.abc import Sequence
from functools import partial
from types import EllipsisType
from typing import TypedDict

from msgspec.structs import replace

from sendoff.app.cancellation import Cancellation, apply_in_batches
from sendoff.app.debounce import cancel_current_job
from sendoff.app.state import AppState
from sendoff.core.job import JobFilter
from sendoff.runtime.operations import Operation
from sendoff.stores.lifecycle import JobAction
from sendoff.stores.protocol import Store


class JobSelection(TypedDict, total=False):
    """The filters of `Client.cancel` and `Client.run_now`."""

    queue: str | EllipsisType
    task: str | EllipsisType
    partition_key: str | EllipsisType
    all: bool


def cancel_jobs(
    state: AppState, job_filters: Sequence[JobFilter], tx: object, *, interrupt: bool
) -> Operation[int]:
    """Cancel the jobs that match `job_filters`, and return their number."""
    # Cancelling a workflow enqueues its compensations, which the same filter could then match.
    job_filters = [
        replace(item, skips_compensations=not (item.id or item.task)) for item in job_filters
    ]
    if tx is None:
        step = state.create_step(partial(_cancel_and_commit, state, job_filters, interrupt))
        job_count: int = yield step
        return job_count
    if interrupt:
        job_filters = [replace(item, states=(*item.states, "running")) for item in job_filters]
    return (yield from _change_in_transaction(state, "cancel", job_filters, tx))


def run_jobs_now(state: AppState, job_filters: Sequence[JobFilter], tx: object) -> Operation[int]:
    """Make the scheduled jobs that match `job_filters` due, and return their number."""
    if tx is None:
        job_count: int = yield state.create_step(partial(_run_now_and_commit, state, job_filters))
        return job_count
    return (yield from _change_in_transaction(state, "run_now", job_filters, tx))


def _cancel_and_commit(state: AppState, job_filters: Sequence[JobFilter], interrupt: bool) -> int:
    store = state.get_checked_store()
    if job_filters and (job_id := job_filters[0].id):
        return cancel_current_job(store, job_id, job_filters[0], interrupt=interrupt)
    return Cancellation(store, interrupt=interrupt).cancel_jobs(job_filters)


def _run_now_and_commit(state: AppState, job_filters: Sequence[JobFilter]) -> int:
    store = state.get_checked_store()
    # A debounced job is scheduled only once it is merged.
    store.merge_debounced_jobs()
    return sum(
        apply_in_batches(store.run_jobs_now, _follow_replacement(store, job_filter))
        for job_filter in job_filters
    )


def _change_in_transaction(
    state: AppState, action: JobAction, job_filters: Sequence[JobFilter], tx: object
) -> Operation[int]:
    store, job_count = state.store, 0
    change_jobs = partial(store.change_jobs_in_transaction, store.adapt_transaction(tx), action)
    for job_filter in job_filters:
        if job_filter.id:
            job_count += len((yield from change_jobs(job_filter)))
            resolved = yield state.create_step(partial(_follow_replacement, store, job_filter))
            if resolved.ids:
                job_count = min(1, job_count + len((yield from change_jobs(resolved))))
            continue
        while job_ids := (yield from change_jobs(job_filter)):
            job_count += len(job_ids)
            job_filter = replace(job_filter, after=max(job_ids))
    return job_count


def _follow_replacement(store: Store, job_filter: JobFilter) -> JobFilter:
    """Return `job_filter`, or if its id is a debounced job's, one for the jobs that it leads to."""
    # The schema may exist only in the caller's open transaction.
    if not job_filter.id or not store.get_version():
        return job_filter
    job_ids = store.resolve_debounced_job(job_filter.id).job_ids
    return replace(job_filter, id=None, ids=job_ids, limit=len(job_ids)) if job_ids else job_filter

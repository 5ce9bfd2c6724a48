"""The list and search of jobs, and the page of one job."""

import re

from msgspec.structs import replace

from sendoff.core import validation
from sendoff.core.job import JOB_STATES, MAX_JOB_ID, JobFilter, RecordState
from sendoff.core.search import MAX_TEXT_LENGTH, RECORD_STATES, JobQuery, SearchResult
from sendoff.core.workflows import decode_parent_link
from sendoff.dashboard.query import (
    PAGE_SIZE,
    Context,
    Query,
    parse_cursor,
    parse_job_id,
    parse_optional,
)
from sendoff.dashboard.timeline import build_timeline
from sendoff.dashboard.totals import JobTotals
from sendoff.dashboard.workflow_page import build_workflow_view
from sendoff.errors import ConfigurationError
from sendoff.monitoring import search
from sendoff.monitoring.explain import explain_job
from sendoff.monitoring.masking import mask_jobs
from sendoff.stores.protocol import Store

# Below the time for which a page waits for its refresh.
SEARCH_TIMEOUT = 5.0

# The states that each value of the parameter `state` selects.
_STATES: dict[str, tuple[RecordState, ...]] = {
    "": RECORD_STATES,
    **{str(state): (state,) for state in RECORD_STATES},
    "retrying": ("scheduled",),
    "delayed": ("scheduled",),
}
_RETRYING = {"retrying": True, "delayed": False}
_JOB_REFERENCE = re.compile(r"\s*#([1-9][0-9]{0,17})\s*")


def parse_job_reference(query: Query) -> str | None:
    """Return the id if the search text is a job's id as the pages display it: "#3282"."""
    match = _JOB_REFERENCE.fullmatch(query.get("text", ""))
    return match[1] if match else None


def build_jobs_context(totals: JobTotals, query: Query) -> Context:
    """List one page of the stored jobs and history records that match `query`, newest first."""
    state = validation.validate_choice("state", query.get("state", ""), _STATES)
    job_query = JobQuery(
        _parse_search_text(query),
        task=(task := parse_optional(query, "task")),
        queue=(queue := parse_optional(query, "queue")),
        states=_STATES[state],
        partition_key=(key := parse_optional(query, "partition", validation.validate_key)),
        before=parse_cursor(query) or MAX_JOB_ID,
        limit=PAGE_SIZE,
    )
    store = totals.snapshot.store
    if job_query.text or "done" in job_query.states or state == "cancelled":
        jobs = search.search_jobs(store, job_query, SEARCH_TIMEOUT)
    else:
        jobs = _list_stored_jobs(store, job_query, _RETRYING.get(state))
    return {
        "job_query": job_query,
        "partition": store.get_partition(queue, key) if queue and key else None,
        "tasks": sorted({*totals.list_tasks(queue), *filter(None, [task])}),
        # A search cannot select by attempts.
        "jobs": [
            job for job in jobs if state not in _RETRYING or _RETRYING[state] == bool(job.attempts)
        ],
        "next_cursor": jobs[-1].id if jobs.has_more else None,
        "is_partial": jobs.is_partial,
    }


def build_job_context(totals: JobTotals, query: Query) -> Context:
    """Describe one job, and explain its state."""
    snapshot, job_id = totals.snapshot, parse_job_id(query)
    job = search.find_job(snapshot.store, job_id)
    return {
        "id": job_id,
        "job": job,
        "head": snapshot.find_head_job(job) if job and job.state == "waiting" else None,
        "explanation": explain_job(snapshot, job_id).format_sentence(job_id),
        "parent": job and decode_parent_link(job.context),
        "workflow": build_workflow_view(snapshot, job_id, parse_cursor(query))
        if job and job.workflow_state
        else None,
        "timeline": job and build_timeline(job),
    }


def _parse_search_text(query: Query) -> str:
    # The error does not quote the text, which may be a secret.
    if len(text := query.get("text", "").strip()) > MAX_TEXT_LENGTH:
        raise ConfigurationError(
            f"the search text is over the limit of {MAX_TEXT_LENGTH:,} characters: search for a "
            "part of it"
        )
    return text


def _list_stored_jobs(store: Store, job_query: JobQuery, retrying: bool | None) -> SearchResult:
    """Read the jobs through their state's index, which needs no timeout."""
    job_filter = JobFilter(
        queue=job_query.queue,
        task=job_query.task,
        states=tuple(state for state in JOB_STATES if state in job_query.states),
        partition_key=job_query.partition_key,
        retrying=retrying,
        before=job_query.before,
        limit=job_query.limit + 1,
    )
    jobs = store.list_jobs(replace(job_filter, newest_first=True, preview_only=True))
    has_more = len(jobs) > job_query.limit
    return SearchResult(mask_jobs(store, jobs[: job_query.limit]), has_more=has_more)

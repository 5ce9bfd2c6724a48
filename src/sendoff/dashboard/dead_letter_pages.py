"""The pages of dead letters, error groups and held keys, and the actions on several dead jobs."""

from collections.abc import Iterator
from itertools import chain, islice
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from sendoff.app.client import Client, get_state
from sendoff.app.workflows.admin import retry_jobs
from sendoff.core.job import MAX_JOB_ID, JobFilter, JobRecord
from sendoff.core.validation import RESERVED_PREFIX
from sendoff.dashboard.query import (
    PAGE_SIZE,
    Context,
    Query,
    parse_cursor,
    parse_integer,
    parse_optional,
    parse_timestamp,
)
from sendoff.dashboard.totals import JobTotals
from sendoff.errors import ConfigurationError
from sendoff.monitoring import dead_letters
from sendoff.monitoring.formatting import format_count
from sendoff.monitoring.masking import mask_jobs
from sendoff.stores.roles import JobAdmin

# Each key requires a query.
KEYS_PAGE_SIZE = 25
# The page of a group reads at most this many dead jobs to find its members.
MAX_SCANNED_JOBS = 20_000


class _Selection(Struct):
    """The dead jobs that a page showed: those of one group, or all if `group_id` is None."""

    job_filter: JobFilter
    group_id: str | None
    died_by: float

    def select_jobs(self, jobs: list[JobRecord]) -> list[JobRecord]:
        """Return those of `jobs`, which match `job_filter`, that belong to the selection."""
        return [
            job
            for job in jobs
            if job.due_at <= self.died_by
            and (self.group_id is None or dead_letters.get_group_id(job) == self.group_id)
        ]


def build_dead_letters_context(totals: JobTotals, query: Query) -> Context:
    """List one page of the error groups."""
    groups = dead_letters.group_dead_letters(totals.snapshot)
    start = parse_cursor(query)
    stop = start + PAGE_SIZE
    page = groups[start:stop]
    examples = mask_jobs(totals.snapshot.store, (group.example for group in page))
    return {
        "groups": [replace(group, example=job) for group, job in zip(page, examples, strict=True)],
        "next_cursor": stop if len(groups) > stop else None,
        "is_sampled": any(group.estimated for group in groups),
        "bounds": _get_bounds(totals, [group.last_failed_at for group in groups]),
    }


def build_group_context(totals: JobTotals, query: Query) -> Context:
    """List one page of the members of an error group, newest first."""
    before = parse_cursor(query) or MAX_JOB_ID
    job_filter = replace(_parse_group_filter(query), before=before, newest_first=True)
    selection = _Selection(job_filter, query.get("group", ""), inf)
    batches = dead_letters.scan_dead_jobs(totals.snapshot.store, job_filter)
    members: list[JobRecord] = []
    next_cursor = None
    for index, job in enumerate(islice(chain.from_iterable(batches), MAX_SCANNED_JOBS), 1):
        members += selection.select_jobs([job])
        if len(members) > PAGE_SIZE or index == MAX_SCANNED_JOBS:
            next_cursor = members[PAGE_SIZE - 1].id if len(members) > PAGE_SIZE else job.id
            break
    bounds = _get_bounds(totals, [job.due_at for job in members])
    jobs = mask_jobs(totals.snapshot.store, members[:PAGE_SIZE])
    return {"jobs": jobs, "next_cursor": next_cursor, "bounds": bounds}


def build_keys_context(totals: JobTotals, query: Query) -> Context:
    """List one page of the order keys that dead jobs hold."""
    after = parse_cursor(query)
    held_keys = dead_letters.list_held_keys(totals.snapshot.store, KEYS_PAGE_SIZE + 1, after)
    page = held_keys[:KEYS_PAGE_SIZE]
    heads = mask_jobs(totals.snapshot.store, (held_key.head for held_key in page))
    return {
        "held_keys": [replace(key, head=head) for key, head in zip(page, heads, strict=True)],
        "has_more": len(held_keys) > KEYS_PAGE_SIZE,
        "max_waiting_count": dead_letters.MAX_WAITING_COUNT,
    }


def change_dead_jobs(app: Client, query: Query, *, purge: bool) -> str:
    """Retry or purge the dead jobs that a page showed, and return the notice."""
    state = get_state(app)
    store, selection = state.get_checked_store(), _parse_selection(query, state.system.name)
    # The reserved queues hold messages in transit, which only an explicit group may delete.
    skips_messages = purge and selection.group_id is None
    changed_count = 0
    for job_ids in _list_selected_ids(store, selection, skips_messages):
        job_filter = JobFilter(ids=job_ids, states=("dead",), limit=len(job_ids))
        if purge:
            changed_count += len(store.delete_jobs(job_filter))
        else:
            changed_count += retry_jobs(store, job_filter, restart=False)
    if not changed_count:
        exception = "" if purge else ", or are workflows that were compensated"
        return f"Nothing was changed: the jobs changed state after the page was loaded{exception}."
    scope = f' of {query["task"]} in queue "{query["queue"]}"' if selection.group_id else ""
    return f"{'Purged' if purge else 'Retried'} {format_count(changed_count, 'dead job')}{scope}."


def _get_bounds(totals: JobTotals, death_times: list[float]) -> dict[str, float]:
    """Return the parameters that keep an action from the jobs that die after this page is read."""
    stats = totals.snapshot.stats
    return {"died_by": max([stats.now, *death_times]), "last_id": stats.last_id}


def _parse_group_filter(query: Query) -> JobFilter:
    queue, task = parse_optional(query, "queue"), parse_optional(query, "task")
    if not (queue and task and query.get("group")):
        raise ConfigurationError("no group is selected: pass queue, task and group")
    return JobFilter(queue=queue, task=task)


def _parse_selection(query: Query, app_name: str | None) -> _Selection:
    if "group" in query:
        job_filter = _parse_group_filter(query)
    elif query.get("all") == "dead" and not query.keys() & {"queue", "task"}:
        job_filter = JobFilter(app=app_name or None)
    else:
        raise ConfigurationError("no jobs are selected: pass id, group or all=dead")
    last_id = parse_integer(query, "last_id", default=MAX_JOB_ID)
    died_by = parse_timestamp(query, "died_by") if "died_by" in query else inf
    job_filter = replace(job_filter, before=min(last_id + 1, MAX_JOB_ID))
    return _Selection(job_filter, query.get("group"), died_by)


def _list_selected_ids(
    store: JobAdmin, selection: _Selection, skips_messages: bool
) -> Iterator[list[int]]:
    # Oldest first, so that the jobs of one order key are retried in their order.
    for jobs in dead_letters.scan_dead_jobs(store, selection.job_filter):
        job_ids = [
            job.id
            for job in selection.select_jobs(jobs)
            if not (skips_messages and job.queue.startswith(RESERVED_PREFIX))
        ]
        if job_ids:
            yield job_ids

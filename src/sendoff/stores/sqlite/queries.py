"""Lists and counts jobs through indexes and samples, so that large stores respond quickly.

A category is a set of jobs that one index covers: a state, "due" or "head".
"""

from collections.abc import Mapping
from functools import cache, partial
from itertools import product
from typing import Any

from msgspec import Struct, json
from msgspec.structs import asdict, replace

from sendoff.core.job import JOB_STATES, PREVIEW_LENGTH, JobFilter, JobRecord
from sendoff.core.stats import JobCount, StoreStats, UndecodableJobs
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, encode_json, fill_placeholders
from sendoff.stores.transactions import run_on_sqlite3

# How many ids a search scans in order before it uses the category indexes.
MAX_SCANNED_IDS = 20_000
# Counting index entries is cheap, so totals are exact up to this multiple of `exact_up_to`.
EXACT_TOTAL_FACTOR = 5
SAMPLE_SIZE = 2000
MIN_SAMPLE_HITS = 40

_decode_ids = json.Decoder(list[int]).decode


class _JobSample(Struct):
    """The id distance between sampled jobs, and the hit count for each "category queue" key."""

    stride: float
    hit_counts: dict[str, int]


def list_jobs(session: Session, job_filter: JobFilter, now: float) -> list[JobRecord]:
    """Return the jobs that match `job_filter`."""
    job_ids = encode_json(_find_matching_ids(session, job_filter, now))
    response = session.execute(
        "list_jobs", **build_parameters(job_filter, now), candidate_ids=job_ids
    )
    return json.decode(response, type=list[JobRecord], strict=False)


def find_modifiable_ids(session: Session, job_filter: JobFilter, now: float) -> list[int]:
    """Return the ids that match `job_filter`, except the waiting messages of a leased queue."""
    while matching_ids := _find_matching_ids(session, job_filter, now):
        response = session.execute("filter_leased_ids", ids=encode_json(matching_ids), now=now)
        leased_ids = set(_decode_ids(response))
        if job_ids := [job_id for job_id in matching_ids if job_id not in leased_ids]:
            return job_ids
        job_filter = replace(job_filter, after=matching_ids[-1])
    return []


def count_undecodable_jobs(
    session: Session, due_within: float, now: float
) -> list[UndecodableJobs]:
    """Count the scheduled jobs that workers could not decode, by queue and task."""
    response = session.execute("count_undecodable_jobs", due_before=now + due_within)
    return json.decode(response, type=list[UndecodableJobs])


def get_stats(session: Session, exact_up_to: int, now: float) -> StoreStats:
    """Count each queue's jobs by category. Above `exact_up_to`, a sample gives the task split."""
    stats = json.decode(session.execute("get_store_summary", now=now), type=StoreStats)
    max_exact_count = exact_up_to * EXACT_TOTAL_FACTOR
    get_sample = cache(partial(_sample_jobs, session, now))
    totals = []
    for queue, category in product(stats.shed, (*JOB_STATES, "due")):
        count_jobs = partial(_query_category, session, "count_category", category)
        parameters = {"queue": queue, "now": now}
        total, is_estimated = count_jobs(parameters | {"limit": max_exact_count}), False
        if total == max_exact_count:
            hit_count = get_sample().hit_counts.get(f"{category} {queue}", 0)
            # Few hits mean that the ids have wide gaps, which requires an exact count.
            is_estimated = hit_count >= MIN_SAMPLE_HITS
            if is_estimated:
                total = max(max_exact_count, round(hit_count * get_sample().stride))
            else:
                total = count_jobs(parameters | {"limit": -1})
        if total:
            totals.append((queue, category, total, is_estimated))
    job_count = sum(total for _, _, total, _ in totals)
    limit = job_count if job_count <= exact_up_to else max(500, exact_up_to // 5 // len(totals))
    for queue, category, total, is_estimated in totals:
        parameters = {"queue": queue, "now": now, "limit": limit}
        response = _query_category(session, "count_category_by_task", category, parameters)
        task_counts = json.decode(response, type=list[JobCount])
        _scale_counts(task_counts, category, total, is_estimated)
        stats.counts += task_counts
    return stats


def _sample_jobs(session: Session, now: float) -> _JobSample:
    response = session.execute("sample_jobs", sample_size=SAMPLE_SIZE, now=now)
    return json.decode(response, type=_JobSample)


def _scale_counts(counts: list[JobCount], category: str, total: int, is_estimated: bool) -> None:
    """Scale `counts` in place so that their job counts add up to `total`."""
    scale = total / sum(count.job_count for count in counts)
    for count in counts:
        job_count = total if count is counts[-1] else int(count.job_count * scale)
        count.head_count = job_count * count.head_count // count.job_count
        count.retrying_count = job_count * count.retrying_count // count.job_count
        count.job_count = job_count
        count.apportioned = scale > 1
        is_mixed = category == "due" or (category == "dead" and count.head_count > 0)
        count.estimated = is_estimated or (count.apportioned and is_mixed)
        total -= job_count


def _find_matching_ids(session: Session, job_filter: JobFilter, now: float) -> list[int]:
    parameters = build_parameters(job_filter, now)
    candidate_ids = job_filter.ids if job_filter.id is None else [job_filter.id]
    if job_filter.sequence_key is not None:
        candidate_ids = _decode_ids(session.execute("list_sequence_ids", **parameters))
    if candidate_ids is not None:
        parameters["candidate_ids"] = encode_json(candidate_ids)
        return _decode_ids(session.execute("filter_matching_ids", **parameters))
    # A short scan by id finds common jobs. Rare ones are found faster through the indexes.
    job_ids = _scan_matching_ids(session, job_filter, parameters)
    if len(job_ids) == job_filter.limit:
        return job_ids
    job_ids = []
    for queue in json.decode(session.execute("list_candidate_queues", **parameters)):
        for category in _list_categories(job_filter):
            parameters |= {"queue": queue, "is_state": category in JOB_STATES}
            response = _query_category(session, "list_category_ids", category, parameters)
            job_ids += _decode_ids(response)
    return sorted(job_ids, reverse=job_filter.newest_first)[: job_filter.limit]


def _scan_matching_ids(
    session: Session, job_filter: JobFilter, parameters: dict[str, Any]
) -> list[int]:
    """Return the matches among the first `MAX_SCANNED_IDS` ids in the order of `job_filter`."""
    if job_filter.newest_first:
        first_id = session.execute("get_previous_id", **parameters) or 0
        id_range = {"after": max(job_filter.after, first_id - MAX_SCANNED_IDS)}
        return _decode_ids(session.execute("scan_newest_matching_ids", **parameters | id_range))
    first_id = session.execute("get_next_id", **parameters) or 0
    id_range = {"before": min(job_filter.before, first_id + MAX_SCANNED_IDS)}
    return _decode_ids(session.execute("scan_matching_ids", **parameters | id_range))


def _list_categories(job_filter: JobFilter) -> list[str]:
    """Return the categories that can contain jobs that match `job_filter`."""
    if job_filter.heads_only:
        return ["head"]
    includes_due_jobs = "ready" in job_filter.states or "waiting" in job_filter.states
    return [*job_filter.states, "due"] if includes_due_jobs else [*job_filter.states]


def build_parameters(job_filter: JobFilter, now: float) -> dict[str, Any]:
    """Return the parameters of the statements that include `matching_jobs`."""
    return asdict(job_filter) | {
        "states": " ".join(job_filter.states),
        "app_tasks": None if job_filter.app_tasks is None else encode_json(job_filter.app_tasks),
        "direction": -1 if job_filter.newest_first else 1,
        "preview_length": PREVIEW_LENGTH,
        "now": now,
    }


def _query_category(
    session: Session, statement_name: str, category: str, parameters: Mapping[str, object]
) -> Any:
    sql = _build_category_statement(statement_name, category)
    return run_on_sqlite3(session.connection, sql, parameters)


@cache
def _build_category_statement(statement_name: str, category: str) -> str:
    return fill_placeholders(SQL[statement_name], {"category": SQL[f"{category}_jobs"]})

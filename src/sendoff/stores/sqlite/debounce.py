"""Merges debounced jobs, by the rules of `sendoff.core.debounce`.

Triggers mark a job's row in sendoff_debounced_jobs as changed when the job is inserted,
rescheduled, retried or ended. SQLite has one writer at a time, so ids are in order of commit.
"""

from operator import attrgetter

from msgspec import Struct, json
from msgspec.structs import asdict

from sendoff.core import debounce
from sendoff.core.debounce import DebouncedJob, DebounceGroup
from sendoff.runtime.operations import run_operation
from sendoff.stores.sqlite import transitions
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import encode_json


class _KeyState(Struct):
    """The unclaimed jobs of a key. Times are offsets from now, since JSON rounds timestamps."""

    jobs: list[DebouncedJob]
    is_blocked: int


def has_unmerged_jobs(session: Session) -> bool:
    """Return whether `merge_jobs` has work to do. Needs no write lock."""
    return bool(session.execute("has_changed_debounced_jobs"))


def merge_jobs(session: Session, now: float) -> bool:
    """Merge and schedule the keys of one batch of changed jobs. Returns whether more may remain."""
    changed_ids = session.execute("list_changed_debounced_ids", limit=debounce.MERGE_BATCH_SIZE)
    session.execute("consume_debounce_changes", ids=changed_ids)
    response = session.execute("list_debounce_keys", ids=changed_ids, now=now)
    session.execute("record_ended_references", ids=changed_ids, now=now)
    session.execute("delete_ended_references", ids=changed_ids)
    session.execute("delete_debounced_entries", ids=changed_ids)
    session.execute("mark_superseded_jobs", ids=changed_ids)
    replaced_ids: list[int] = []
    for key in json.decode(response, type=list[_KeyState]):
        if not (jobs := sorted(key.jobs, key=attrgetter("id"))):
            continue
        latest = debounce.merge_jobs(jobs)
        if len(jobs) > 1:
            _store_burst(session, jobs, latest, now)
            replaced_ids += [job.id for job in jobs[:-1]]
        due_at = now + latest.due_at
        session.execute(
            "schedule_debounced_job", id=latest.id, due_at=due_at, is_blocked=key.is_blocked
        )
    run_operation(transitions.end_jobs(session.adapter, now, replaced_ids=replaced_ids))
    session.execute("delete_debounced_entries", ids=encode_json(replaced_ids))
    return len(json.decode(changed_ids)) == debounce.MERGE_BATCH_SIZE


def resolve_job(session: Session, job_id: int) -> DebounceGroup:
    """Return the stored jobs that `job_id` leads to."""
    group = json.decode(session.execute("resolve_debounced_job", job_id=job_id), type=DebounceGroup)
    group.job_ids.sort()
    return group


def _store_burst(
    session: Session, jobs: list[DebouncedJob], latest: DebouncedJob, now: float
) -> None:
    """Store the totals of `latest`, and make every id of the bursts of `jobs` lead to it."""
    burst_id, kept_count = latest.burst_id, debounce.MAX_REFERENCE_COUNT
    if old_burst_ids := {job.burst_id for job in jobs if job.enqueue_count > 1} - {burst_id}:
        session.execute(
            "move_references", burst_id=burst_id, old_burst_ids=encode_json(old_burst_ids)
        )
    replaced_ids = encode_json([job.id for job in jobs[:-1]])
    session.execute("insert_references", burst_id=burst_id, ids=replaced_ids)
    if latest.enqueue_count // kept_count > max(job.enqueue_count for job in jobs) // kept_count:
        session.execute("trim_references", burst_id=burst_id, kept_count=kept_count)
    session.execute("update_burst", **asdict(latest), now=now)

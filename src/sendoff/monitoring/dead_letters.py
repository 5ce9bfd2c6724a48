"""Groups dead jobs by error, and lists the order keys that dead jobs hold."""

from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256

from msgspec import Struct, json
from msgspec.structs import replace

from sendoff.core.error_signature import get_error_signature
from sendoff.core.job import JobFilter, JobRecord
from sendoff.core.queue import QueueStatus
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.stores.roles import JobAdmin

# The number of dead jobs read to form the groups, divided among the queues.
SAMPLE_SIZE = 20_000
MIN_QUEUE_SAMPLE_SIZE = 50
# A queue with more dead jobs is sampled at this many evenly spaced ids, and at its newest jobs.
SAMPLE_WINDOW_COUNT = 10
MAX_WAITING_COUNT = 100

DEAD_JOBS = JobFilter(states=("dead",), preview_only=True)


class ErrorGroup(Struct):
    """Dead jobs of one queue and task whose last errors have the same signature."""

    # A hash, because the signature may contain secrets.
    id: str
    # The member with the highest id that was read.
    example: JobRecord
    job_count: float
    last_failed_at: float
    estimated: bool
    has_several_errors: bool = False


class HeldKey(Struct):
    """A dead job that holds an order key, and its waiting jobs, up to `MAX_WAITING_COUNT`."""

    head: JobRecord
    waiting_count: int


def get_group_id(job: JobRecord) -> str:
    """Return the id of the `ErrorGroup` that a preview of a dead job belongs to."""
    return _hash_group(job.queue, job.task, _get_last_error(job))


def group_dead_letters(snapshot: StoreSnapshot) -> list[ErrorGroup]:
    """Return the groups, most recent failure first. The counts of large queues are estimates."""
    queues = sorted(snapshot.queues.values(), key=lambda queue: queue.dead)
    groups: dict[str, ErrorGroup] = {}
    remaining_size = SAMPLE_SIZE
    for index, queue in enumerate(queues):
        sample_size = max(MIN_QUEUE_SAMPLE_SIZE, remaining_size // (len(queues) - index))
        remaining_size -= min(sample_size, queue.dead)
        for job, weight in _sample_queue(snapshot.store, queue, sample_size):
            group_id = get_group_id(job)
            if group_id not in groups:
                groups[group_id] = ErrorGroup(group_id, job, 0, 0, queue.dead > sample_size)
            group = groups[group_id]
            group.job_count += weight
            group.last_failed_at = max(group.last_failed_at, job.due_at)
            group.has_several_errors |= _get_last_error(job) != _get_last_error(group.example)
    return sorted(groups.values(), key=lambda group: (-group.last_failed_at, -group.example.id))


def scan_dead_jobs(store: JobAdmin, job_filter: JobFilter) -> Iterator[list[JobRecord]]:
    """Yield previews of all dead jobs that match `job_filter`, in batches."""
    job_filter = replace(job_filter, states=("dead",), preview_only=True)
    while jobs := store.list_jobs(job_filter):
        yield jobs
        if len(jobs) < job_filter.limit:
            return
        cursor = "before" if job_filter.newest_first else "after"
        job_filter = replace(job_filter, **{cursor: jobs[-1].id})


def list_held_keys(
    store: JobAdmin, limit: int, after: int = 0, queue: str | None = None
) -> list[HeldKey]:
    """Return up to `limit` keys that are held by dead jobs with ids above `after`."""
    held_keys = []
    head_filter = replace(DEAD_JOBS, queue=queue, heads_only=True, limit=limit, after=after)
    for head in store.list_jobs(head_filter):
        waiting_filter = JobFilter(
            queue=head.queue,
            sequence_key=head.line,
            states=("waiting",),
            limit=MAX_WAITING_COUNT,
            preview_only=True,
        )
        held_keys.append(HeldKey(head, len(store.list_jobs(waiting_filter))))
    return held_keys


def _get_last_error(job: JobRecord) -> str:
    return job.failures[-1].error if job.failures else ""


# Every refresh of the dashboard reads the same errors again.
@lru_cache(maxsize=SAMPLE_SIZE)
def _hash_group(queue: str, task: str, error: str) -> str:
    return sha256(json.encode([queue, task, get_error_signature(error)])).hexdigest()[:24]


def _sample_queue(
    store: JobAdmin, queue: QueueStatus, sample_size: int
) -> list[tuple[JobRecord, float]]:
    """Return dead jobs of `queue`, newest first, each with the job count that it represents."""
    if not queue.dead:
        return []
    job_filter = replace(DEAD_JOBS, queue=queue.name, newest_first=True)
    limit = sample_size if queue.dead <= sample_size else sample_size // 2
    newest_jobs = store.list_jobs(replace(job_filter, limit=limit))
    sample = [(job, 1.0) for job in newest_jobs]
    if queue.dead <= sample_size or len(newest_jobs) < limit:
        return sample
    job_filter = replace(job_filter, newest_first=False, before=newest_jobs[-1].id)
    window_size = max(1, limit // SAMPLE_WINDOW_COUNT)
    older_jobs: list[JobRecord] = []
    for index in range(1, SAMPLE_WINDOW_COUNT + 1):
        window = store.list_jobs(replace(job_filter, limit=window_size))
        older_jobs += window
        if len(window) < window_size:
            break
        first_id = older_jobs[0].id
        next_id = first_id + (job_filter.before - first_id) * index // SAMPLE_WINDOW_COUNT
        job_filter = replace(job_filter, after=max(window[-1].id, next_id))
    weight = max(1, (queue.dead - limit) / max(len(older_jobs), 1))
    return sample + [(job, weight) for job in reversed(older_jobs)]

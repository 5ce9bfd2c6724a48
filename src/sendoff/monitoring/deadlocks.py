"""Detects handlers that wait for work which only waiting handlers could do.

Each worker publishes its handlers' waits as metadata. A wait is deadlocked if it depends only
on slots, order keys or capacity that deadlocked handlers hold.
"""

from collections.abc import Sequence

from msgspec import Struct, json

from sendoff.core.job import JobFilter, JobRecord
from sendoff.monitoring import worker_info
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.stores.roles import MetadataStore

WAITS_SECTION = "waits"
DEADLOCKS_SECTION = "deadlocks"
# Seconds between a worker's publications. Waits that are not published again have ended.
CHECK_INTERVAL = 1.0
WAIT_TTL = 3 * CHECK_INTERVAL
WAIT_RETENTION = 600.0
# Seconds for which a deadlock is reported even though its job has ended.
REPORT_DURATION = 300.0


class Wait(Struct, frozen=True):
    """A handler in `queue` waits for the result of `awaited_job_id`, or for `full_queue`."""

    worker_id: int
    queue: str
    # A batch has several jobs and occupies one slot.
    job_ids: tuple[int, ...]
    awaited_job_id: int | None = None
    full_queue: str | None = None


class _PublishedWaits(Struct):
    """The result waits that one worker has published, with their timestamp."""

    published_at: float
    waits: list[Wait]


class Deadlock(Struct):
    """The latest deadlock that failed a handler of a queue."""

    detected_at: float
    job_id: int
    message: str


def publish_waits(store: MetadataStore, worker_id: int, waits: Sequence[Wait]) -> list[Wait]:
    """Replace the worker's published waits. Returns the current waits of all workers."""
    section = store.read_entries(WAITS_SECTION)
    own_key, current_waits = str(worker_id), list(waits)
    changes: dict[str, str | None] = {}
    for key, value in section.entries.items():
        published = json.decode(value, type=_PublishedWaits)
        age = abs(section.now - published.published_at)
        if age > WAIT_RETENTION:
            changes[key] = None
        elif age <= WAIT_TTL and key != own_key:
            current_waits += published.waits
    changes[own_key] = json.encode(_PublishedWaits(section.now, list(waits))).decode()
    store.write_entries(WAITS_SECTION, changes)
    return current_waits


def record_deadlock(store: MetadataStore, wait: Wait, message: str) -> None:
    """Store `message` as the latest deadlock of the queue of `wait`, for `sendoff doctor`."""
    deadlock = Deadlock(store.read_entries(DEADLOCKS_SECTION).now, wait.job_ids[0], message)
    store.write_entries(DEADLOCKS_SECTION, {wait.queue: json.encode(deadlock).decode()})


def list_deadlocks(snapshot: StoreSnapshot) -> dict[str, Deadlock]:
    """Return by queue the deadlocks that are recent or whose job is still pending."""
    return {
        queue: deadlock
        for queue, deadlock in worker_info.read_records(
            snapshot.store, DEADLOCKS_SECTION, Deadlock
        ).items()
        if snapshot.now - deadlock.detected_at < REPORT_DURATION
        or ((job := snapshot.get_job(deadlock.job_id)) and job.state not in ("dead", "done"))
    }


class WaitGraph:
    """The waits of all workers, and the jobs and queues on which they depend."""

    def __init__(self, snapshot: StoreSnapshot, waits: Sequence[Wait]) -> None:
        self._snapshot = snapshot
        self._waits = waits
        self._blocking_jobs = {
            job_id: self._find_blocking_job(job_id)
            for job_id in {wait.awaited_job_id for wait in waits}
            if job_id is not None
        }
        # The sandbox publishes no profile. It runs one handler at a time, whatever the queue.
        self._profiles = snapshot.store.read_entries(worker_info.PROFILES_SECTION).entries
        self._blocked_queues: dict[tuple[int, ...], str] = {}

    def find_deadlocks(self) -> dict[Wait, str]:
        """Return each deadlocked wait with its cause."""
        waits = self._waits
        # Assume that all are deadlocked, and drop those that can end until none is left to drop.
        while True:
            self._blocked_queues = {wait.job_ids: wait.queue for wait in waits}
            causes = {wait: cause for wait in waits if (cause := self._explain_wait(wait))}
            if len(causes) == len(waits):
                return causes
            waits = list(causes)

    def _find_blocking_job(self, job_id: int) -> JobRecord | None:
        """Return the job that holds the key of `job_id`, or else that job or its replacement."""
        group = self._snapshot.store.resolve_debounced_job(job_id)
        job = self._snapshot.get_job(group.claimed_id or (group.job_ids or [job_id])[-1])
        return self._snapshot.find_head_job(job) or job if job and job.state == "waiting" else job

    def _explain_wait(self, wait: Wait) -> str | None:
        if wait.full_queue is not None:
            return self._explain_full_queue(wait, wait.full_queue)
        job = self._blocking_jobs.get(wait.awaited_job_id or 0)
        if job is None or job.state in ("dead", "done"):
            return None
        if any(job.id in job_ids for job_ids in self._blocked_queues):
            if job.id == wait.awaited_job_id:
                return "that job's handler is itself blocked in a wait"
            key_type = "debounce" if job.debounce_key and job.line is None else "order"
            return f"its {key_type} key is held by job {job.id}, whose handler is blocked in a wait"
        if job.state == "running":
            return None
        if str(wait.worker_id) not in self._profiles and not self._snapshot.list_queue_workers(
            job.queue
        ):
            return "this worker runs one handler at a time"
        if job.state == "scheduled":
            return None
        return self._explain_slots(wait, job.queue, job.task) or self._explain_partition_slots(job)

    def _explain_partition_slots(self, job: JobRecord) -> str | None:
        blocked_ids = [job_id for job_ids in self._blocked_queues for job_id in job_ids]
        partition = self._snapshot.get_partition(job)
        if not (partition and partition.concurrency and blocked_ids):
            return None
        job_filter = JobFilter(
            queue=job.queue,
            ids=blocked_ids,
            partition_key=partition.key,
            preview_only=True,
            limit=partition.concurrency,
        )
        if len(self._snapshot.store.list_jobs(job_filter)) < partition.concurrency:
            return None
        return (
            f'every slot of partition "{partition.key}" in queue "{job.queue}" '
            f"({partition.concurrency}) is held by a waiting handler"
        )

    def _explain_full_queue(self, wait: Wait, queue: str) -> str | None:
        job_count = sum(len(ids) for ids, name in self._blocked_queues.items() if name == queue)
        if not job_count:
            return None
        status = self._snapshot.queues[queue]
        if status.running <= job_count and not status.ready and not status.scheduled:
            return f'every job that can run in queue "{queue}" is blocked in a wait'
        return self._explain_slots(wait, queue, None)

    def _explain_slots(self, wait: Wait, queue: str, task: str | None) -> str | None:
        blocked_count = sum(name == queue for name in self._blocked_queues.values())
        if not blocked_count:
            return None
        slot_count = self._snapshot.count_slots(queue, task)
        if not slot_count and str(wait.worker_id) in self._profiles:
            return None  # The waiter's process is retiring, and its replacement has not started.
        limit = self._snapshot.queues[queue].global_concurrency
        if blocked_count < min(slot_count, limit or slot_count):
            return None
        return f'every slot of queue "{queue}" ({blocked_count}) is held by a waiting handler'

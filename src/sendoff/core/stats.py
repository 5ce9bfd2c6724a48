"""The job counts and health measurements that a store reports."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Literal

from msgspec import Struct

from sendoff.core.job import JOB_STATES, JobState
from sendoff.core.queue import QueueConfig, QueueStatus

# A store with more jobs than this may estimate its larger counts.
EXACT_COUNT_LIMIT = 300_000


class JobCount(Struct):
    """The number of jobs with one queue, task and state."""

    queue: str
    task: str
    state: JobState
    job_count: int
    # The earliest due time among these jobs, and the number of them that hold an order key.
    oldest_due_at: float
    head_count: int
    estimated: bool = False
    # The queue's total for the state is exact, but this task's part of it is not.
    apportioned: bool = False
    # The number of them that have had a failed attempt.
    retrying_count: int = 0


class UndecodableJobs(Struct):
    """One task's jobs that wait for a worker that can decode their arguments."""

    queue: str
    task: str
    job_count: int
    first_job_id: int


class WorkerPresence(Struct):
    """A registered worker, and the seconds since its last heartbeat."""

    id: int
    name: str
    heartbeat_age: float


class DatabaseHealth(Struct):
    """Measurements of the database itself. Each backend sets the fields that apply to it."""

    kind: Literal["memory", "sqlite", "postgresql"]
    bytes: int = 0
    wal_bytes: int = 0
    # The age and the owner of the oldest snapshot, which prevents vacuum from removing rows.
    snapshot_age: float = 0
    snapshot_holder: str = ""
    # Sendoff's fraction of all the rows written to the database.
    write_share: float | None = None
    pooled: bool = False
    notifies: bool = True


class StoreStats(Struct):
    """The job counts, queue settings and registered workers of a store at the time `now`."""

    now: float
    settings: dict[str, QueueConfig]
    # The number of shed jobs. Every queue that has had a job has an entry.
    shed: dict[str, int]
    counts: list[JobCount]
    last_id: int
    workers: list[WorkerPresence]
    # The tasks that each queue has had. A rare one can be absent from estimated `counts`.
    tasks_by_queue: dict[str, list[str]] = {}

    def build_queue_statuses(self) -> list[QueueStatus]:
        """Return the status of every queue, sorted by name."""
        counts_by_queue = defaultdict(list)
        for count in self.counts:
            counts_by_queue[count.queue].append(count)
        names = sorted({*self.settings, *self.shed, *counts_by_queue})
        return [self._build_status(name, counts_by_queue[name]) for name in names]

    def _build_status(self, name: str, counts: list[JobCount]) -> QueueStatus:
        settings = self.settings.get(name, {})
        due_times = [count.oldest_due_at for count in counts if count.state in ("ready", "waiting")]
        return QueueStatus(
            name=name,
            **{
                state: sum(count.job_count for count in counts if count.state == state)
                for state in JOB_STATES
            },
            oldest_age=self.now - min(due_times) if due_times else None,
            shed=self.shed.get(name, 0),
            held_keys=sum(count.head_count for count in counts if count.state == "dead"),
            paused=settings.get("paused", False),
            capacity=settings.get("capacity"),
            overflow=settings.get("overflow", "block" if "capacity" in settings else None),
            ordered=settings.get("ordered", False),
            global_concurrency=settings.get("global_concurrency"),
            rate=settings.get("rate"),
            partition_concurrency=settings.get("partition_concurrency"),
            partition_rate=settings.get("partition_rate"),
            estimated=any(count.estimated for count in counts),
        )


def extrapolate_counts[Key: Hashable](
    sampled_keys: Iterable[Key], sample_size: int, population_size: int
) -> dict[Key, float]:
    """Estimate each key's count among `population_size` jobs from a sample of `sample_size`."""
    sample_counts = Counter(sampled_keys)
    return {key: count * population_size / sample_size for key, count in sample_counts.items()}

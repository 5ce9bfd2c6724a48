"""A lazily loaded, cached view of a store for one command, page or scrape."""

from collections import defaultdict
from functools import cached_property
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from sendoff.bus.status import MessageStatus, get_message_status
from sendoff.bus.subscriptions import SubscriptionSet
from sendoff.core.counters import QueueCounters
from sendoff.core.hub_registry import REGISTRY_SECTION
from sendoff.core.job import APP_SEPARATOR, JobFilter, JobRecord, qualify_name
from sendoff.core.message import Subscription
from sendoff.core.partitions import PartitionStatus
from sendoff.core.queue import QueueStatus
from sendoff.core.schedules import ScheduleRecord
from sendoff.core.stats import DatabaseHealth, StoreStats
from sendoff.core.validation import RESERVED_PREFIX
from sendoff.monitoring import timeseries, worker_info
from sendoff.monitoring.timeseries import Period
from sendoff.monitoring.worker_info import TaskInfo, WorkerInfo
from sendoff.stores.protocol import Store
from sendoff.stores.schedules import ListedSchedules

# The seconds over which current rates are measured.
RATE_WINDOW = 60.0
# How many of a queue's largest, of its throttled and of its paused partitions are listed.
PARTITION_LIST_LIMIT = 10
# A worker with a free slot claims a job within this many seconds, unless a limit prevents it.
MIN_INFERRED_THROTTLING_AGE = 2.0


class ScheduleSummary(Struct):
    """A stored schedule, its next run time, and whether a live worker of its App has its task."""

    record: ScheduleRecord
    next_run_at: float | None
    has_worker: bool


class StoreSnapshot:
    """Reads each property from `store` on first access, and caches it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._periods_by_duration: dict[float, list[Period]] = {}
        self._partitions_by_queue: dict[str, list[PartitionStatus]] = {}

    @cached_property
    def stats(self) -> StoreStats:
        """The job counts, queue settings and registered workers."""
        return self.store.get_stats()

    @property
    def now(self) -> float:
        """The store's time when `stats` was read."""
        return self.stats.now

    @cached_property
    def is_hub(self) -> bool:
        """Whether a hub's registry has ever been written to the store."""
        return self.store.get_revision(REGISTRY_SECTION) > 0

    @cached_property
    def queues(self) -> dict[str, QueueStatus]:
        """Each queue's status by name."""
        return {queue.name: queue for queue in self.stats.build_queue_statuses()}

    def list_partitions(self, queue: str) -> list[PartitionStatus]:
        """Return the largest, throttled and paused partitions of `queue`, largest first."""
        if queue not in self._partitions_by_queue:
            is_reserved = queue.startswith(RESERVED_PREFIX)
            partitions = (
                [] if is_reserved else self.store.list_partitions(queue, PARTITION_LIST_LIMIT)
            )
            self._partitions_by_queue[queue] = list(map(self._infer_throttling, partitions))
        return self._partitions_by_queue[queue]

    def get_partition(self, job: JobRecord) -> PartitionStatus | None:
        """Return the status of the partition of `job`, or None if it has no `partition_key`."""
        if not job.partition_key:
            return None
        return self._infer_throttling(self.store.get_partition(job.queue, job.partition_key))

    def _infer_throttling(self, partition: PartitionStatus) -> PartitionStatus:
        """Mark `partition` as throttled if only its rate explains why free slots are unused.

        The bucket of a high rate holds a token between claims, so the store may not report it.
        """
        is_delayed = (partition.oldest_age or 0) >= MIN_INFERRED_THROTTLING_AGE
        if partition.paused or partition.throttled_by or not (partition.rate and is_delayed):
            return partition
        queue = self.queues[partition.queue]
        slot_count = min(self.count_slots(queue.name), queue.global_concurrency or inf)
        if queue.paused or queue.rate or queue.running >= slot_count:
            return partition
        return replace(partition, throttled_by="rate")

    @cached_property
    def partitions(self) -> list[PartitionStatus]:
        """The result of `list_partitions` for every queue."""
        return [partition for queue in self.queues for partition in self.list_partitions(queue)]

    @cached_property
    def messages(self) -> MessageStatus:
        """The message counts by delivery status, and the state of the bus connections."""
        return get_message_status(self.store, self.stats)

    @cached_property
    def subscriptions(self) -> list[Subscription]:
        """The stored subscriptions of all Apps."""
        return SubscriptionSet(self.store).subscriptions

    @cached_property
    def health(self) -> DatabaseHealth:
        """The measurements of the database itself."""
        return self.store.get_health()

    @cached_property
    def workers(self) -> list[WorkerInfo]:
        """The registered workers that have stored a profile, sorted by name."""
        return worker_info.read_workers(self.store, self.stats)

    @property
    def live_workers(self) -> list[WorkerInfo]:
        """The `workers` whose lease has not expired."""
        return [worker for worker in self.workers if worker.is_alive]

    def list_queue_workers(self, queue: str, task: str | None = None) -> list[WorkerInfo]:
        """Return the live workers that serve `queue` and, if it is given, have `task`."""
        return [
            worker
            for worker in self.live_workers
            if queue in worker.profile.queues and (task is None or task in worker.profile.tasks)
        ]

    def count_slots(self, queue: str, task: str | None = None) -> int:
        """Return the total concurrency of the workers that `list_queue_workers` returns."""
        return sum(worker.profile.queues[queue] for worker in self.list_queue_workers(queue, task))

    @cached_property
    def tasks(self) -> dict[str, TaskInfo]:
        """The stored task options, by the key that `qualify_name` builds."""
        return worker_info.read_records(self.store, worker_info.TASKS_SECTION, TaskInfo)

    def get_task_info(self, job: JobRecord) -> TaskInfo | None:
        """Return the task options that the App of `job` stored, or any App's if it has no App."""
        if task_info := self.tasks.get(qualify_name(job.task, job.app)):
            return task_info
        prefix = f"{job.task}{APP_SEPARATOR}"
        matches = (task_info for key, task_info in self.tasks.items() if key.startswith(prefix))
        return None if job.app else next(matches, None)

    @cached_property
    def schedules(self) -> list[ScheduleSummary]:
        """The first page of `list_schedules`."""
        return self.list_schedules()

    def list_schedules(
        self, text: str = "", after: tuple[str, str] | None = None, limit: int = 100
    ) -> list[ScheduleSummary]:
        """Return up to `limit` schedules of every App, as `ListedSchedules` selects them."""
        page = self.store.read_schedules(ListedSchedules(None, text, after or ("", ""), limit))
        profiles = [worker.profile for worker in self.live_workers]
        return [
            ScheduleSummary(
                record,
                record.find_next_run(page.now),
                any(
                    record.app in (profile.system, "")
                    and (record.task in profile.tasks or record.task.startswith(RESERVED_PREFIX))
                    for profile in profiles
                ),
            )
            for record in page.records
        ]

    def read_periods(self, duration: float) -> list[Period]:
        """Return the time series of the last `duration` seconds, at `get_resolution(duration)`."""
        if duration not in self._periods_by_duration:
            self._periods_by_duration[duration] = timeseries.read_periods(
                self.store, timeseries.get_resolution(duration), self.now - duration
            )
        return self._periods_by_duration[duration]

    @cached_property
    def recent_counters(self) -> defaultdict[str, QueueCounters]:
        """Each queue's counters over the last `RATE_WINDOW` seconds."""
        return timeseries.sum_periods(self.read_periods(RATE_WINDOW))

    @cached_property
    def total_counters(self) -> dict[str, QueueCounters]:
        """Each queue's counters since the store was created."""
        return timeseries.read_totals(self.store)

    def get_job(self, job_id: int) -> JobRecord | None:
        """Return the full record of a job, or None if it is not stored."""
        return next(iter(self.store.list_jobs(JobFilter(job_id))), None)

    def find_job(self, job_filter: JobFilter) -> JobRecord | None:
        """Return a preview of the oldest job that matches `job_filter`."""
        jobs = self.store.list_jobs(replace(job_filter, limit=1, preview_only=True))
        return next(iter(jobs), None)

    def find_head_job(self, job: JobRecord) -> JobRecord | None:
        """Return the job that holds the order key of `job`."""
        if job.line is None:
            return None
        head = self.find_job(JobFilter(queue=job.queue, sequence_key=job.line, heads_only=True))
        if head is None and self.queues[job.queue].ordered:
            # A job that held its own key when the queue became ordered still runs first.
            return self.find_job(JobFilter(queue=job.queue, heads_only=True))
        return head

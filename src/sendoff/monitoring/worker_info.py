"""The worker profiles and task options that workers store as metadata."""

from collections.abc import Mapping

from msgspec import Struct, json

from sendoff.core.history import DEFAULT_POLICY, POLICIES_SECTION
from sendoff.core.job import qualify_name
from sendoff.core.liveness import LEASE_DURATION
from sendoff.core.stats import StoreStats
from sendoff.stores.roles import MetadataStore
from sendoff.worker.config import Handler

PROFILES_SECTION = "workers"
TASKS_SECTION = "tasks"


class WorkerProfile(Struct):
    """The queues and tasks that a worker process serves."""

    # The name of its App.
    system: str
    # The concurrency of each queue.
    queues: dict[str, int]
    tasks: list[str]
    # Whether it receives the store's notifications of new jobs.
    listening: bool
    started_at: float


class WorkerInfo(Struct):
    """A registered worker with its profile."""

    id: int
    name: str
    heartbeat_age: float
    profile: WorkerProfile

    @property
    def is_alive(self) -> bool:
        """Whether its lease has not expired."""
        return self.heartbeat_age < LEASE_DURATION


class TaskInfo(Struct):
    """The options of a task, for processes that do not import its code."""

    attempts: int
    timeout: float
    # The SQL enqueue function reads these keys as the task's defaults.
    queue: str
    priority: int
    idempotency_window: float
    is_workflow: bool = False
    aliases: tuple[str, ...] = ()


def read_records[Record](
    store: MetadataStore, section: str, record_type: type[Record]
) -> dict[str, Record]:
    """Return every entry of a metadata `section`, decoded as `record_type`."""
    return {
        key: json.decode(value, type=record_type)
        for key, value in store.read_entries(section).entries.items()
    }


def store_task_info(store: MetadataStore, handlers: Mapping[str, Handler], app_name: str) -> None:
    """Store the options of those `handlers` that are new or have changed."""
    stored = read_records(store, TASKS_SECTION, TaskInfo) if handlers else {}
    changes = {}
    for name, handler in handlers.items():
        key = qualify_name(name, app_name)
        task_info = TaskInfo(
            handler.policy.retry.attempts,
            handler.policy.timeout,
            handler.queue,
            handler.priority,
            handler.idempotency_window,
            handler.is_workflow,
            handler.aliases,
        )
        if stored.get(key) != task_info:
            changes[key] = json.encode(task_info).decode()
    if changes:
        store.write_entries(TASKS_SECTION, changes)
    # An App stores its other policies itself, before it first uses a task.
    default_keys = {
        qualify_name(name, app_name)
        for name, handler in handlers.items()
        if handler.history == DEFAULT_POLICY
    }
    if outdated_keys := default_keys & store.read_entries(POLICIES_SECTION).entries.keys():
        store.write_entries(POLICIES_SECTION, dict.fromkeys(outdated_keys))


def read_workers(store: MetadataStore, stats: StoreStats) -> list[WorkerInfo]:
    """Return the workers in `stats` that have stored a profile, sorted by name."""
    profiles = read_records(store, PROFILES_SECTION, WorkerProfile)
    workers = [
        WorkerInfo(worker.id, worker.name, worker.heartbeat_age, profiles[str(worker.id)])
        for worker in stats.workers
        if str(worker.id) in profiles
    ]
    return sorted(workers, key=lambda worker: worker.name)

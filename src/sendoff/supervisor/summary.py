"""The lines that `sendoff worker` logs at its start: what it serves, and with which limits."""

from collections.abc import Sequence

from msgspec import Struct

from sendoff.core.queue import QueueStatus
from sendoff.stores.protocol import Store
from sendoff.worker.config import WorkerConfig
from sendoff.worker.limiter import DEFAULT_MAX_CONCURRENCY

MAX_LISTED_COUNT = 20
# The stored queue options, with the value that removes each.
STORED_LIMITS = {
    "capacity": None,
    "global_concurrency": None,
    "rate": None,
    "partition_concurrency": None,
    "partition_rate": None,
    "ordered": False,
}


class StartupSummary(Struct):
    """A worker's queues and limits: `lines` to log at the info level, and `warnings`."""

    lines: list[str] = []
    warnings: list[str] = []


def build_summary(store: Store, config: WorkerConfig, queues: Sequence[str]) -> StartupSummary:
    """Describe `queues` as a worker with `config` serves them, and their limits in `store`."""
    statuses = {status.name: status for status in store.list_queue_statuses()}
    lines = [_describe_queue(queue, config, statuses.get(queue)) for queue in queues]
    warnings = [
        f'queue "{queue}" has the stored limit {option}={value!r}, which this App does not '
        f"declare and which still applies: declare it, or remove it with "
        f'app.queue("{queue}", {option}={STORED_LIMITS[option]})'
        for queue in queues
        for option, value in _list_limits(statuses.get(queue))
        if option not in config.queue_configs.get(queue, {})
    ]
    lines = _truncate(lines, "queues")
    lines.append(
        f"each process runs up to {config.max_concurrency or DEFAULT_MAX_CONCURRENCY} sync handlers"
        f"{'' if config.max_concurrency else ', besides those of queues that declare concurrency'}"
    )
    return StartupSummary(lines, _truncate(warnings, "undeclared limits"))


def _describe_queue(queue: str, config: WorkerConfig, status: QueueStatus | None) -> str:
    handlers = {task: item for task, item in config.handlers.items() if item.queue == queue}
    limits = [f"{option}={value}" for option, value in _list_limits(status)]
    is_dedicated = handlers and all(handler.is_dedicated for handler in handlers.values())
    if not is_dedicated or queue in config.concurrency:
        limits.insert(0, f"concurrency={config.get_concurrency(queue)}")
    if status and status.paused:
        limits.append("paused")
    tasks = [
        f"{task} (dedicated process)" if handler.is_dedicated else task
        for task, handler in sorted(handlers.items())
    ]
    task_list = ", ".join(_truncate(tasks, "tasks")) or "none declares it"
    return f'queue "{queue}": {"; ".join(filter(None, [", ".join(limits), f"tasks: {task_list}"]))}'


def _list_limits(status: QueueStatus | None) -> list[tuple[str, object]]:
    values = [(option, getattr(status, option)) for option in STORED_LIMITS] if status else []
    return [(option, value) for option, value in values if value]


def _truncate(items: list[str], noun: str) -> list[str]:
    omitted_count = len(items) - MAX_LISTED_COUNT
    return items[:MAX_LISTED_COUNT] + [f"and {omitted_count:,} more {noun}"] * (omitted_count > 0)

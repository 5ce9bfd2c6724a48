"""Divides an App's tasks between ordinary processes and those for `dedicated_process` tasks."""

from msgspec.structs import replace

from sendoff.core.queue_patterns import select_queues
from sendoff.errors import ConfigurationError
from sendoff.worker.config import WorkerConfig


def list_dedicated_queues(config: WorkerConfig) -> list[str]:
    """Return the served queues that a task with `dedicated_process` declares."""
    handlers = config.handlers.values()
    queues = {handler.queue for handler in handlers if handler.is_dedicated}
    queues &= set(select_queues(config.queues, sorted(queues))) if config.queues else queues
    for handler in handlers:
        if not handler.is_dedicated and handler.queue in queues & config.concurrency.keys():
            raise ConfigurationError(
                f'queue "{handler.queue}" declares a concurrency, which tasks with and without '
                "dedicated_process cannot share: give the dedicated tasks a queue of their own"
            )
    return sorted(queues)


def select_tasks(config: WorkerConfig, queues: list[str], *, is_dedicated: bool) -> WorkerConfig:
    """Return `config` with only the dedicated tasks of `queues`, or else with only the others."""
    dedicated_tasks = {
        task
        for task, handler in config.handlers.items()
        if handler.is_dedicated and handler.queue in queues
    }
    handlers = {
        task: handler
        for task, handler in config.handlers.items()
        if (task in dedicated_tasks) == is_dedicated
    }
    if is_dedicated:
        return replace(
            config,
            handlers=handlers,
            discover_handlers=lambda _: {},
            is_dedicated=True,
            concurrency={},
            max_concurrency=1,
        )
    return replace(
        config,
        handlers=handlers,
        discover_handlers=lambda tasks: config.discover_handlers(
            [task for task in tasks if task not in dedicated_tasks]
        ),
        dedicated_queues=queues,
    )

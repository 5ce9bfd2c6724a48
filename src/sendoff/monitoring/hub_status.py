"""The backlog and the dead letters of each of a hub's systems."""

from collections import Counter

from msgspec import Struct

from sendoff.core.hub_registry import (
    REGISTRY_SECTION,
    HubRegistry,
    HubSystem,
    get_receiver_queue,
    get_source_task,
)
from sendoff.monitoring.snapshot import StoreSnapshot


class SystemStatus(Struct):
    """A system, with its queue as a receiver and its pending deliveries as a source."""

    system: HubSystem
    queue: str
    waiting_count: int
    # The age of the oldest waiting event, in seconds.
    oldest_age: float | None
    dead_count: int
    sent_waiting_count: int
    valid_token_count: int
    is_paused: bool


def read_registry(snapshot: StoreSnapshot) -> HubRegistry:
    """Return the hub's registry, which is empty if the store does not belong to a hub."""
    return HubRegistry(snapshot.store.read_entries(REGISTRY_SECTION))


def list_system_statuses(snapshot: StoreSnapshot, registry: HubRegistry) -> list[SystemStatus]:
    """Return the status of each system in `registry`, ordered by company and name."""
    waiting_by_task = Counter[str]()
    for count in snapshot.stats.counts:
        if count.state == "waiting":
            waiting_by_task[count.task] += count.job_count
    token_counts = Counter(
        token.system for token in registry.tokens.values() if token.is_valid(registry.now)
    )
    statuses = []
    for system in sorted(registry.systems.values(), key=lambda entry: (entry.company, entry.name)):
        queue = snapshot.queues.get(queue_name := get_receiver_queue(system.name))
        statuses.append(
            SystemStatus(
                system,
                queue_name,
                waiting_count=queue.waiting if queue else 0,
                oldest_age=queue.oldest_age if queue else None,
                dead_count=queue.dead if queue else 0,
                sent_waiting_count=waiting_by_task[get_source_task(system.name)],
                valid_token_count=token_counts[system.name],
                is_paused=bool(queue and queue.paused),
            )
        )
    return statuses

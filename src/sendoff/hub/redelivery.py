"""Counts deliveries, finds the event that a receiver cannot process, and dead-letters it.

Only the first event of a batch is counted, since the receiver may never have reached the others.
"""

import logging
from typing import Protocol

from msgspec import Struct, json

from sendoff.bus.held_keys import lease_deliverable_messages
from sendoff.core.message_move import DeadLetter, LeaseRequest, PendingMessage
from sendoff.stores.roles import LeaseStore, MessageStore

log = logging.getLogger("sendoff")

ATTEMPTS_BEFORE_ISOLATION = 3


class DeliveryStore(MessageStore, LeaseStore, Protocol):
    """The store roles that `BatchSelector` uses."""


class _KeyedEvent(Struct, gc=False):
    """The one attribute of a stored event that delivery needs."""

    partitionkey: object = None


class BatchSelector:
    """Leases batches, and delivers the events of a repeatedly failing batch individually."""

    def __init__(self, store: DeliveryStore) -> None:
        self._store = store
        # For each queue, the id of the last event of a batch that failed repeatedly.
        self._last_isolated_ids: dict[str, int] = {}

    def select_batch(self, request: LeaseRequest, max_attempts: int) -> list[PendingMessage]:
        """Lease the next batch. With `max_attempts` 0, nothing is dead-lettered."""
        queue, has_dead_lettered = request.queue, False
        while (batch := lease_deliverable_messages(self._store, request, _get_partition_key)).jobs:
            first_event = batch.jobs[0]
            if not max_attempts:
                return batch.jobs
            attempt_count = self._store.count_delivery_attempt(first_event.id)
            if attempt_count >= max_attempts:
                self._dead_letter_event(queue, first_event, attempt_count)
                has_dead_lettered = True
                continue
            # Any event of the batch may be the cause, so each is delivered individually.
            if attempt_count >= min(ATTEMPTS_BEFORE_ISOLATION, max_attempts - 1):
                self._last_isolated_ids[queue] = batch.jobs[-1].id
            is_isolated = first_event.id <= self._last_isolated_ids.get(queue, 0)
            return [first_event] if is_isolated else batch.jobs
        if has_dead_lettered or batch.held_keys:
            self._store.release_lease(queue, request.holder_id)
        return []

    def _dead_letter_event(self, queue: str, event: PendingMessage, attempt_count: int) -> None:
        error = (
            f"Unacknowledged: the receiver got this event {attempt_count} times, and each time "
            "returned it or let its hold expire"
        )
        order_key = _get_partition_key(event.payload)
        self._store.dead_letter_message(
            DeadLetter(queue, event.id, order_key, attempt_count, error)
        )
        self._last_isolated_ids.pop(queue, None)
        log.error("Dead-lettered job %d in queue %r. %s", event.id, queue, error)


def _get_partition_key(payload: str) -> str | None:
    key = json.decode(payload, type=_KeyedEvent).partitionkey
    return str(key) if key else None

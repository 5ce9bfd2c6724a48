"""Keeps later messages of an order key behind a dead one, in an outbox or a hub's queue."""

from collections.abc import Callable

from msgspec.structs import replace

from sendoff.core.message_move import LeaseRequest, MessageBatch
from sendoff.stores.roles import MessageStore

DEFER_BATCH_SIZE = 1000


def lease_deliverable_messages(
    store: MessageStore, request: LeaseRequest, get_order_key: Callable[[str], str | None]
) -> MessageBatch:
    """Call `store.lease_messages`, but defer and omit each message whose order key is held.

    `get_order_key` takes a payload. It is called only while the queue has a held key, in which
    case the lease may have been acquired even though no message is returned.
    """
    batch = store.lease_messages(request)
    while held_keys := set(batch.held_keys):
        deferred = {
            job.id: key for job in batch.jobs if (key := get_order_key(job.payload)) in held_keys
        }
        if deferred:
            store.defer_messages(request.queue, deferred)
        batch.jobs = [job for job in batch.jobs if job.id not in deferred][: request.limit]
        if batch.jobs or not deferred:
            break
        batch = store.lease_messages(replace(request, limit=max(request.limit, DEFER_BATCH_SIZE)))
    return batch

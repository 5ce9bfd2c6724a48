"""Moves waiting deliveries to another overflow queue after their subscriber's queue has changed."""

from contextlib import suppress

from msgspec import DecodeError
from msgspec.structs import replace

from sendoff.bus.subscriptions import RoutingStore, SubscriptionSet
from sendoff.core.admission import CapacityExceeded
from sendoff.core.fanout import DeliveryPlan
from sendoff.core.job import JobFilter, JobRecord
from sendoff.core.message import decode_message
from sendoff.core.message_move import MoveMessagesRequest, StaleRequest

BATCH_SIZE = 200


def relocate_deliveries(
    store: RoutingStore, subscriptions: SubscriptionSet, overflow_queues: list[str]
) -> bool:
    """Move each delivery in `overflow_queues` to the one that `subscriptions` assigns to it.

    Newer messages would overtake one that stayed. Returns False if a full queue prevents a move.
    """
    # A list, so that one full queue does not keep the others from being processed.
    results = [_relocate_from_queue(store, subscriptions, queue) for queue in overflow_queues]
    return all(results)


def _relocate_from_queue(store: RoutingStore, subscriptions: SubscriptionSet, queue: str) -> bool:
    job_filter = JobFilter(queue=queue, states=("waiting",), limit=BATCH_SIZE)
    while jobs := store.list_jobs(job_filter):
        request = _plan_relocation(subscriptions, queue, jobs)
        match store.move_messages(request) if request.finished_ids else []:
            case list():
                job_filter = replace(job_filter, after=jobs[-1].id)
            case CapacityExceeded() if len(jobs) > 1:
                job_filter = replace(job_filter, limit=len(jobs) // 2)
            case CapacityExceeded():
                return False
            case StaleRequest(is_revision_outdated=True):
                # The caller's next move fails in the same way, so it reloads `subscriptions`.
                break
    return True


def _plan_relocation(
    subscriptions: SubscriptionSet, queue: str, jobs: list[JobRecord]
) -> MoveMessagesRequest:
    request = MoveMessagesRequest(queue, expected_revision=subscriptions.expected_revision)
    deliveries, target_queues = DeliveryPlan(), set()
    for job in jobs:
        with suppress(DecodeError):  # The router dead-letters it.
            message = decode_message(job.payload)
            if message.destination:
                destination = subscriptions.routes.refresh_destination(message.destination)
                if (target_queue := destination.select_overflow_queue(message, [queue])) != queue:
                    target_queues.add(target_queue)
                    request.finished_ids.append(job.id)
                    deliveries.add_message(message, job.payload, (destination,), job.expires_at)
    request.batches = deliveries.build_batches(target_queues)
    return request

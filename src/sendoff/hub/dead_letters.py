"""Dead letters that reached no receiver's queue, and their routing after `sendoff retry`.

A dead letter from the broker is the message itself, with its `receiver`. One from an HTTP source
has no `receiver`, and its body is the whole CloudEvent.
"""

from msgspec import Raw, json
from msgspec.structs import replace

from sendoff.bus.dead_letter_log import log_dead_letters
from sendoff.bus.deduplication import reject_conflict
from sendoff.core.admission import CapacityExceeded
from sendoff.core.hub_queues import HUB_DEAD_LETTERS, NO_HUB_ROUTE
from sendoff.core.hub_registry import get_system_name
from sendoff.core.message import Message, decode_message
from sendoff.core.message_move import FinalState, MoveMessagesRequest, PeekRequest, RejectedMessage
from sendoff.hub.admission import admit_message, format_missing_route_error
from sendoff.hub.database import AsyncStore
from sendoff.hub.events import HubEvent, parse_events
from sendoff.hub.fanout import HubDeliveryPlan

RETRY_BATCH_SIZE = 1000


def reject_conflicting_event(event: HubEvent) -> RejectedMessage:
    """Return the dead letter for an event from an HTTP source that reuses an id."""
    return reject_conflict(replace(event.message, body=Raw(json.encode(event.members))))


def route_retried_events(database: AsyncStore, *, has_broker: bool) -> list[str]:
    """Route one batch of retried dead letters, and return the queues that gained events.

    They bypass deduplication, which would reject a reused id again.
    """
    jobs = database.store.peek_messages(PeekRequest(HUB_DEAD_LETTERS, RETRY_BATCH_SIZE)).jobs
    if not jobs:
        return []
    database.refresh_registry(force=True)
    plan = HubDeliveryPlan(database.registry)
    request = MoveMessagesRequest(
        HUB_DEAD_LETTERS, expected_revision=plan.registry.expected_revision
    )
    for job in jobs:
        if rejection := _route_message(decode_message(job.payload), plan, has_broker=has_broker):
            request.final_states.append(FinalState(job.id, "dead", rejection.task, rejection.error))
        else:
            request.finished_ids.append(job.id)
        if plan.is_full:
            break
    request.batches = plan.build_batches()
    match database.store.move_messages(request):
        case list():
            log_dead_letters(HUB_DEAD_LETTERS, request.final_states)
            return plan.queues
        case CapacityExceeded() as full:
            raise full.to_error()
        case _:  # The registry has changed, or another process was first. The next poll retries.
            return []


def _route_message(
    message: Message, plan: HubDeliveryPlan, *, has_broker: bool
) -> RejectedMessage | None:
    """Add the deliveries of a retried `message` to `plan`, or return why it is dead again."""
    if message.receiver is None:
        source = get_system_name(message)
        [event] = parse_events({}, bytes(message.body), source, None)
        if not (routes := plan.registry.find_routes(source, event.message)):
            error = format_missing_route_error(message, "RECEIVER")
            return RejectedMessage(NO_HUB_ROUTE, message.to_payload(), error)
        plan.add_routed_event(event, routes, has_broker=has_broker)
        return None
    admission = admit_message(message, message.receiver, plan.registry)
    if not isinstance(admission, HubEvent):
        return admission
    plan.add_deliveries(admission, [message.receiver])
    return None

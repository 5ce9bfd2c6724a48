"""Plans and stores the deliveries of events, to receivers' queues or to the broker outbox."""

import secrets
from collections.abc import Callable, Sequence

from msgspec import Raw, json
from msgspec.structs import asdict, replace

from sendoff.bus.deduplicated_insert import insert_deduplicated
from sendoff.bus.deduplication import Deduplicator
from sendoff.core.admission import CapacityExceeded
from sendoff.core.cloudevents import convert_to_utf8_text
from sendoff.core.fifo_batches import FifoBatchBuilder
from sendoff.core.hub_queues import BROKER_OUTBOX, HUB, HUB_DEAD_LETTERS
from sendoff.core.hub_registry import (
    PRIVATE_EXCHANGE_PREFIX,
    HubRegistry,
    HubSystem,
    Route,
    get_receiver_queue,
    get_source_task,
    get_system_name,
    is_attachment_owner,
)
from sendoff.core.message import Message
from sendoff.core.message_move import InsertMessagesRequest, RejectedMessage, StaleRequest
from sendoff.hub.database import AsyncStore
from sendoff.hub.events import HubEvent


class HubDeliveryPlan(FifoBatchBuilder):
    """The deliveries and dead letters of one commit, planned from one revision of `registry`."""

    def __init__(self, registry: HubRegistry) -> None:
        super().__init__()
        self.registry = registry
        self.rejected_messages: list[RejectedMessage] = []

    def add_deliveries(self, event: HubEvent, receivers: list[str]) -> None:
        """Append `event` to the queue of each of `receivers`."""
        # Only the attachment tickets differ between receivers.
        shared_payload = "" if event.message.attachments else json.encode(event.members).decode()
        for name in receivers:
            payload = shared_payload or _encode_for_receiver(event, self.registry.systems[name])
            self._append_event(get_receiver_queue(name), event, payload)

    def add_routed_event(self, event: HubEvent, routes: list[Route], *, has_broker: bool) -> None:
        """Deliver `event` along `routes`, through the broker outbox if `has_broker`.

        A delivery for an AMQP system goes to that outbox even if no process publishes it yet.
        """
        direct_receivers, amqp_route = [], None
        for route in routes:
            receiver = self.registry.systems[route.receiver]
            if receiver.amqp:
                amqp_route = route
            elif has_broker:
                payload = _build_private_message(event, receiver).to_payload()
                self._append_event(BROKER_OUTBOX, event, payload)
            else:
                direct_receivers.append(receiver.name)
        if direct_receivers:
            self.add_deliveries(event, direct_receivers)
        if amqp_route:
            # One message suffices, because the broker copies it to each AMQP receiver.
            message = replace(event.message, type=amqp_route.binding.type)
            # Release 0.1 delivered such a string as text. A Sendoff publisher chose exact bytes.
            if event.has_data_member and "sendoff" not in event.members:
                message = convert_to_utf8_text(message)
            payload = message.to_payload()
            self._append_event(BROKER_OUTBOX, event, payload)

    def _append_event(self, queue: str, event: HubEvent, payload: str) -> None:
        self.append(queue, get_source_task(get_system_name(event.message)), event.message, payload)


def insert_events[Item](
    database: AsyncStore,
    scope: str,
    items: Sequence[Item],
    plan_item: Callable[[Item, HubDeliveryPlan, Deduplicator], None],
) -> tuple[int, list[str]]:
    """Plan a prefix of `items` with `plan_item`, and commit it with deduplication in `scope`.

    Returns the length of the prefix and the queues that gained events. Raises `QueueFull`.
    """

    def plan_insert(
        deduplicator: Deduplicator,
    ) -> tuple[InsertMessagesRequest, tuple[int, list[str]]]:
        plan, count = HubDeliveryPlan(database.registry), 0
        while count < len(items) and not plan.is_full:
            plan_item(items[count], plan, deduplicator)
            count += 1
        request = InsertMessagesRequest(
            HUB_DEAD_LETTERS,
            plan.build_batches(),
            plan.rejected_messages,
            expected_revision=plan.registry.expected_revision,
        )
        return request, (count, plan.queues)

    while True:
        match insert_deduplicated(database.store, plan_insert, scope, database.registry.now):
            case list(), inserted:
                return inserted
            case StaleRequest(), _:
                database.refresh_registry(force=True)
            case CapacityExceeded() as full, _:
                raise full.to_error()


def _build_private_message(event: HubEvent, receiver: HubSystem) -> Message:
    """Wrap an event that is already routed, for the private exchange of the HTTP `receiver`."""
    order_key = event.message.order_key
    return Message(
        PRIVATE_EXCHANGE_PREFIX + receiver.name,
        receiver.signed_routing_key,
        Raw(_encode_for_receiver(event, receiver)),
        order_key and f"{receiver.name}:{order_key}",
        type="fanout",
        nonce=secrets.token_hex(8),
        source=HUB,
    )


def _encode_for_receiver(event: HubEvent, receiver: HubSystem) -> str:
    """Return the event's JSON, with the URLs and tickets by which `receiver` gets its files."""
    links = {}
    for name, reference in event.message.attachments.items():
        # The hub has not validated the paths of an AMQP source, which could name any file.
        is_owner = is_attachment_owner(get_system_name(event.message), reference.path)
        ticket = receiver.sign_path(reference.path) if is_owner else ""
        url = f"/v1/attachments/{reference.path}?ticket={ticket}"
        links[name] = asdict(reference) | {"ticket": ticket, "url": url}
    overrides = {"attachments": json.encode(links).decode()} if links else {}
    return json.encode(event.members | overrides).decode()

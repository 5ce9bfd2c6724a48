"""Decides whether a message in a receiver's broker queue may be delivered to that receiver.

The broker matches bindings but not sources, so it delivers more than the routes allow.
"""

from shlex import quote

from msgspec import Raw, json
from msgspec.structs import replace

from sendoff.bus.transports.http.wire import build_event_members
from sendoff.core.attachment_reference import get_attachment_prefix
from sendoff.core.hub_queues import HUB, NO_HUB_ROUTE, RECEIVER_ATTRIBUTE_PREFIX
from sendoff.core.hub_registry import PRIVATE_EXCHANGE_PREFIX, HubRegistry, get_system_name
from sendoff.core.message import Message, get_publish_task
from sendoff.core.message_move import RejectedMessage
from sendoff.core.text import escape_control_characters
from sendoff.hub.events import HubEvent


def admit_message(
    message: Message, receiver: str, registry: HubRegistry
) -> HubEvent | RejectedMessage | None:
    """Return the event to deliver, a dead letter, or None if it is routed to other systems."""

    def reject_message(task: str, error: str) -> RejectedMessage:
        payload = replace(message, receiver=receiver).to_payload()
        prefix = get_attachment_prefix(message.attachments)
        return RejectedMessage(task, payload, escape_control_characters(error), prefix)

    if message.decode_error:
        return reject_message(get_publish_task(message.exchange), message.decode_error)
    if message.exchange.startswith(PRIVATE_EXCHANGE_PREFIX):
        system = registry.systems.get(receiver)
        if system and (message.source, message.key) == (HUB, system.signed_routing_key):
            return HubEvent(message, json.decode(message.body, type=dict[str, Raw]))
        error = (
            f'Not allowed: only the hub may publish to "{message.exchange}", and it did not sign '
            f'this message for the current system "{receiver}". Purge it'
        )
        return reject_message(NO_HUB_ROUTE, error)
    source_name = get_system_name(message)
    if not (source := registry.systems.get(source_name)):
        error = (
            f'Unknown source: "{source_name}" is not a system of this hub. Register it with '
            f'`sendoff hub system add {quote(source_name)} --amqp`, and add a route to "{receiver}"'
        )
        return reject_message(NO_HUB_ROUTE, error)
    if not source.amqp:
        # The hub published it for an AMQP receiver. HTTP receivers get separate deliveries.
        if any(name.startswith(RECEIVER_ATTRIBUTE_PREFIX) for name in message.attributes):
            return None
        error = (
            f'Not allowed: "{source_name}" is an HTTP system, so it must publish through the hub'
        )
        return reject_message(NO_HUB_ROUTE, error)
    receivers = [route.receiver for route in registry.find_routes(source_name, message)]
    if receiver in receivers:
        return HubEvent(message, build_event_members(message))
    if receivers:
        return None
    return reject_message(NO_HUB_ROUTE, format_missing_route_error(message, receiver))


def format_missing_route_error(message: Message, receiver: str) -> str:
    """Return the error of a dead letter that matches no route, with the command that adds one."""
    source = get_system_name(message)
    return escape_control_characters(
        f'No route: no route from "{source}" matches "{message.key}" in exchange '
        f'"{message.exchange}". Add one with '
        f"`sendoff hub route add {source} {receiver} --exchange {quote(message.exchange)}`"
    )
